"""Reads tf.data's private names, to show a pipeline as a tree of stages that can be rebuilt.

A stage is built again by its raw op, with the functions that tf.data has already traced. Tracing
them anew would run the user's Python once more, when its variables may have other values.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat.dataset_functions import Function
from strategy_utils._compat.types import Nest, Spec
from strategy_utils._compat.versions import private, private_import

# The first seed of a shuffle that its job has seeded. A user's own seeds are below 2**31.
JOB_SEED_MARK = 1 << 40

_NOT_DATA = ("_variant_tensor_attr", "_name", "_seed", "_seed2", "_filename", "_deterministic")
_TUNING = ("buffer", "prefetch", "parallel", "threadpool", "_self_")

# For each kind of stage its op, and the op's arguments that the stage keeps as `_name`.
_MAP = "use_inter_op_parallelism preserve_cardinality"
_BATCH = "batch_size drop_remainder"
_PARALLEL = "num_parallel_calls deterministic"
_CYCLE = "cycle_length block_length"
_BUFFERED_CYCLE = f"{_CYCLE} buffer_output_elements prefetch_input_elements"
_OPS = {
    "Map": ("MapDataset", f"{_MAP} force_synchronous"),
    "ParallelMap": ("ParallelMapDatasetV2", f"{_MAP} {_PARALLEL} use_unbounded_threadpool"),
    "Filter": ("FilterDataset", ""),
    "TakeWhile": ("TakeWhileDataset", ""),
    "FlatMap": ("FlatMapDataset", ""),
    "Interleave": ("InterleaveDataset", _CYCLE),
    "ParallelInterleave": ("ParallelInterleaveDatasetV4", f"{_BUFFERED_CYCLE} {_PARALLEL}"),
    "ParallelReads": ("LegacyParallelInterleaveDatasetV2", f"{_BUFFERED_CYCLE} deterministic"),
    "GroupByWindow": ("GroupByWindowDataset", ""),
    "Window": ("WindowDataset", "size shift stride drop_remainder"),
    "Batch": ("BatchDatasetV2", _BATCH),
    "ParallelBatch": ("ParallelBatchDataset", f"{_BATCH} {_PARALLEL}"),
    "PaddedBatch": ("PaddedBatchDatasetV2", f"{_BATCH} padded_shapes padding_values"),
    "Rebatch": ("RebatchDatasetV2", "batch_sizes drop_remainder"),
    "Unbatch": ("UnbatchDataset", ""),
    "Shuffle": ("ShuffleDatasetV3", "buffer_size seed seed2 reshuffle_each_iteration"),
    "Random": ("RandomDatasetV2", "seed seed2"),
    "Repeat": ("RepeatDataset", "count"),
    "Take": ("TakeDataset", "count"),
    "Skip": ("SkipDataset", "count"),
    "Shard": ("ShardDataset", "num_shards index"),
    "Restructured": ("", ""),  # It only gives its input another spec.
    "Scan": ("ScanDataset", ""),
    "Unique": ("UniqueDataset", ""),
    "IgnoreErrors": ("IgnoreErrorsDataset", ""),
    "Prefetch": ("PrefetchDataset", "buffer_size"),
    "Cache": ("CacheDatasetV2", "filename"),
    "Options": ("OptionsDataset", ""),
    "AssertCardinality": ("AssertCardinalityDataset", ""),
    "Zip": ("ZipDataset", ""),
    "Concatenate": ("ConcatenateDataset", ""),
    "DirectedInterleave": ("DirectedInterleaveDataset", "stop_on_empty_dataset"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """Holds one stage of a pipeline, and through `inputs` all that come before it.

    Attributes:
        kind: Such as "Shuffle" or "TensorSlice".
        dataset: What the pipeline gives up to here.
        arguments: The arguments of its op. None if it cannot be built again.
        functions: The functions that it was given, by the names that its op has for them.
    """

    kind: str
    dataset: tf.data.Dataset
    inputs: tuple["Stage", ...] = ()
    arguments: Mapping[str, Any] | None = None
    functions: Mapping[str, Function] = dataclasses.field(default_factory=dict)

    @property
    def spec(self) -> Spec:
        return self.dataset.element_spec

    def __getitem__(self, name: str) -> Any:
        """Returns an argument of its op, or None."""
        return (self.arguments or {}).get(name)

    def walk(self) -> Iterator["Stage"]:
        """Yields every stage from the sources to this one, as often as it is read."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def then(self, transform: Callable[[tf.data.Dataset], tf.data.Dataset]) -> "Stage":
        """Returns the pipeline with the stages that `transform` adds."""
        with tf.device("/device:CPU:0"):
            return stage_of(transform(self.dataset), {id(self.dataset): self})

    def flattened(self) -> "Stage":
        """Returns a stage whose elements are tuples of the tensors that encode this one's."""
        return self.typed(flat_specs(self.spec))

    def unbatched(self) -> "Stage":
        """Returns the rows of the flat tensors, without the `map` that `unbatch` would add."""
        rows = tuple(tf.TensorSpec(part.shape[1:], part.dtype) for part in flat_specs(self.spec))
        return Stage("Unbatch", self.dataset, arguments={}).rebuilt([self], rows)

    def typed(self, spec: Spec) -> "Stage":
        """Returns this stage with another spec, of which the same flat tensors are the encoding."""
        variant = tf.data.experimental.to_variant(self.dataset)
        return dataclasses.replace(self, dataset=tf.data.experimental.from_variant(variant, spec))

    def rebuilt(
        self,
        inputs: Sequence["Stage"] | None = None,
        spec: Spec = None,
        functions: Mapping[str, Function] | None = None,
        **changes: Any,
    ) -> "Stage":
        """Returns the stage with these in place of its own, or itself if nothing changes."""
        inputs = self.inputs if inputs is None else tuple(inputs)
        if inputs == self.inputs and not functions and not changes:
            return self
        assert self.arguments is not None, self.kind
        functions = {**self.functions, **(functions or {})}
        stage = Stage(self.kind, self.dataset, inputs, {**self.arguments, **changes}, functions)
        with tf.device("/device:CPU:0"):
            return dataclasses.replace(stage, dataset=_built(stage, spec or self.spec))


def stage_of(dataset: tf.data.Dataset, known: dict[int, Stage] | None = None) -> Stage:
    """Returns the last stage of the dataset's pipeline."""
    known = {} if known is None else known
    if id(dataset) not in known:
        stage = vars(dataset).get("_impl", dataset)  # Readers of files are such wrappers.
        inputs = tuple(stage_of(source, known) for source in private(stage, "_inputs")())
        acting = vars(stage).get("_mapped_dataset", stage)  # That of `ragged_batch`.
        is_reader = type(acting).__name__ == "ParallelInterleaveDataset"
        kind = "ParallelReads" if is_reader else kind_of(acting)
        functions = {
            "f" if name in ("_map_func", "_scan_func") else name.strip("_"): Function(held.function)
            for name, held in vars(acting).items()
            if type(held).__name__ == "StructuredFunctionWrapper"
        }
        known[id(dataset)] = Stage(kind, stage, inputs, _op_arguments(kind, acting), functions)
    return known[id(dataset)]


def kind_of(dataset: tf.data.Dataset) -> str:
    """Returns the name of the dataset's class, such as "Shuffle" or "TensorSlice"."""
    return type(dataset).__name__.strip("_").partition("Dataset")[0]


def _op_arguments(kind: str, dataset: tf.data.Dataset) -> dict[str, Any] | None:
    if kind not in _OPS or not type(dataset).__module__.startswith("tensorflow."):
        return None
    held = vars(dataset)
    arguments = {name: held[f"_{name}"] for name in _OPS[kind][1].split() if f"_{name}" in held}
    if kind == "Shuffle":
        is_once = arguments["reshuffle_each_iteration"] not in (None, True)
        arguments["reshuffle_each_iteration"] = not is_once
    elif kind == "Random":
        arguments["rerandomize_each_iteration"] = bool(private(dataset, "_rerandomize"))
    elif kind == "PaddedBatch":
        for name in ("padded_shapes", "padding_values"):
            arguments[name] = _nest("flatten")(arguments[name])
    elif kind == "AssertCardinality":
        arguments["cardinality"] = private(dataset, "_expected_cardinality")
    elif kind == "Scan":
        state = private(dataset, "_state_structure"), private(dataset, "_initial_state")
        arguments |= {
            "initial_state": _structure("to_tensor_list")(*state),
            "preserve_cardinality": True,
        }
    elif kind == "Options":
        options = private(dataset.options(), "_to_proto")()
        arguments["serialized_options"] = options.SerializeToString()
    elif kind == "Prefetch":
        arguments["legacy_autotune"] = int(arguments["buffer_size"]) == tf.data.AUTOTUNE
    elif kind == "IgnoreErrors":
        arguments["log_warning"] = True  # The stage does not keep the user's choice.
    return arguments


def _built(stage: Stage, spec: Spec) -> tf.data.Dataset:
    arguments = dict(stage.arguments or {})
    inputs = [tf.data.experimental.to_variant(source.dataset) for source in stage.inputs]
    if stage.kind == "Restructured":
        return tf.data.experimental.from_variant(inputs[0], spec)
    if stage.kind == "Zip":
        arguments["input_datasets"] = inputs
    elif stage.kind == "DirectedInterleave":
        arguments |= {"selector_input_dataset": inputs[0], "data_input_datasets": inputs[1:]}
    else:
        arguments |= dict(zip(("input_dataset", "another_dataset"), inputs, strict=False))
    for name, function in stage.functions.items():
        captures = f"{name}_other_arguments" if len(stage.functions) > 1 else "other_arguments"
        arguments |= {name: function.callee, captures: function.captured}
    if stage.kind in ("Shuffle", "Random"):
        generator = arguments.pop("generator", None)
        handle = generator.handle if generator else tf.raw_ops.DummySeedGenerator()
        arguments["seed_generator"] = handle
    elif stage.kind == "Cache":
        arguments["cache"] = tf.raw_ops.DummyMemoryCache()
    arguments["output_shapes"] = [part.shape for part in flat_specs(spec)]
    if stage.kind != "PaddedBatch":
        arguments["output_types"] = [part.dtype for part in flat_specs(spec)]
    variant = getattr(tf.raw_ops, _OPS[stage.kind][0])(**arguments)
    return tf.data.experimental.from_variant(variant, spec)


def flat_specs(spec: Spec) -> tuple[tf.TensorSpec, ...]:
    """Returns the specs of the tensors that encode an element. A ragged part is one variant."""
    return tuple(_structure("get_flat_tensor_specs")(spec))


def graphs_of(dataset: tf.data.Dataset) -> list[tf.Graph]:
    """Returns the graphs of the functions that the dataset's last stage was given."""
    held = vars(dataset).values()
    return [x.function.graph for x in held if type(x).__name__ == "StructuredFunctionWrapper"]


def data_arguments(dataset: tf.data.Dataset) -> dict[str, list[Any]]:
    """Returns the values, but for seeds, that decide which elements the last stage gives."""
    arguments = {}
    for name, value in vars(dataset).items():
        if not name.startswith("_") or name in _NOT_DATA or any(word in name for word in _TUNING):
            continue  # Keras adds public attributes, such as `file_paths`.
        parts = list(value) if isinstance(value, (list, tuple)) else [value]
        if parts and all(isinstance(part, (tf.Tensor, int, float, str)) for part in parts):
            arguments[name.strip("_")] = parts
    return arguments


def seeds_of(dataset: tf.data.Dataset) -> list[int] | None:
    """Returns the seeds of a stage that has some. They are [0, 0] if nobody gave it any."""
    held = vars(dataset)
    return [int(held["_seed"]), int(held["_seed2"])] if "_seed2" in held else None


def dataset_of(elements: Sequence[Nest], spec: Spec) -> tf.data.Dataset:
    """Returns a dataset like `from_list`'s, with this spec. It takes sparse and ragged tensors."""
    encode = _structure("to_tensor_list")
    variant = tf.raw_ops.ListDataset(
        tensors=[part for element in elements for part in encode(spec, element)],
        output_types=[part.dtype for part in flat_specs(spec)],
        output_shapes=[part.shape for part in flat_specs(spec)],
    )
    return tf.data.experimental.from_variant(variant, spec)


_structure = functools.partial(private_import, "tensorflow.python.data.util.structure")
_nest = functools.partial(private_import, "tensorflow.python.data.util.nest")
