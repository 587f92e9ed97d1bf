"""The private names of tf.data: a pipeline's stages, and what each of them holds."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat.types import Nest, Spec
from strategy_utils._compat.versions import private, private_import

# The first seed of a shuffle that its job has seeded. A user's own seeds are below 2**31.
JOB_SEED_MARK = 1 << 40

_NOT_DATA = ("_variant_tensor_attr", "_name", "_seed", "_seed2", "_filename", "_deterministic")
_TUNING = ("buffer", "prefetch", "parallel", "threadpool", "_self_")


def stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Every stage of the pipeline, from its sources on."""
    dataset = vars(dataset).get("_impl", dataset)  # Readers of files are such wrappers.
    for source in inputs_of(dataset):
        yield from stages(source)
    yield dataset


def inputs_of(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    return private(stage, "_inputs")()


def kind_of(stage: tf.data.Dataset) -> str:
    """Such as "Shuffle" or "TensorSlice"."""
    return type(stage).__name__.strip("_").partition("Dataset")[0]


def functions_of(stage: tf.data.Dataset) -> list[tf.Graph]:
    """The graphs of the functions that it was given."""
    held = vars(stage).values()
    return [x.function.graph for x in held if type(x).__name__ == "StructuredFunctionWrapper"]


def arguments_of(stage: tf.data.Dataset) -> dict[str, list[Any]]:
    """The tensors, numbers and strings that decide which elements it gives, but not its seeds."""
    found = {}
    for name, value in vars(stage).items():
        if not name.startswith("_") or name in _NOT_DATA or any(word in name for word in _TUNING):
            continue  # Keras adds public attributes, such as `file_paths`.
        parts = list(value) if isinstance(value, (list, tuple)) else [value]
        if parts and all(isinstance(part, (tf.Tensor, int, float, str)) for part in parts):
            found[name.strip("_")] = parts
    return found


def padding_values(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Those of a `padded_batch`, one for each part. None of them for any other stage."""
    is_padded = kind_of(stage) == "PaddedBatch"
    return tf.nest.flatten(private(stage, "_padding_values")) if is_padded else []


def may_reorder(stage: tf.data.Dataset) -> bool:
    """Whether it was given `deterministic=False`."""
    return vars(stage).get("_deterministic") == "false"


def shuffle_seeds(stage: tf.data.Dataset) -> list[int] | None:
    """None for any stage but a `shuffle`."""
    return seeds_of(stage) if kind_of(stage).startswith("Shuffle") else None


def seeds_of(stage: tf.data.Dataset) -> list[int]:
    """Those of a `shuffle` or a `random`, which are [0, 0] if the user gave none."""
    seeds = [int(private(stage, "_seed")), int(private(stage, "_seed2"))]
    return [0, 0] if seeds[0] == JOB_SEED_MARK else seeds


def dataset_of(elements: Sequence[Nest], spec: Spec) -> tf.data.Dataset:
    """Unlike `from_list`, it has the given spec, and takes sparse and ragged tensors."""
    structure = private_import("tensorflow.python.data.util.structure")
    variant = tf.raw_ops.ListDataset(
        tensors=[part for element in elements for part in structure.to_tensor_list(spec, element)],
        output_types=structure.get_flat_tensor_types(spec),
        output_shapes=structure.get_flat_tensor_shapes(spec),
    )
    return tf.data.experimental.from_variant(variant, spec)
