"""Turning the data arguments of `fit`, `evaluate` and `predict` into a `Source`."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_data
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import AnyTensor, Model
from strategy_utils.data import arrays, batches, datasets, generators, own_shares, sources
from strategy_utils.errors import UsageError, unsupported
from strategy_utils.runtime.global_generators import generators_of
from strategy_utils.runtime.jobs import job_of


@dataclasses.dataclass(frozen=True)
class DataArguments:
    """Holds the data arguments of a call as the user gave them."""

    x: Any
    y: Any = None
    sample_weight: Any = None
    batch_size: int | None = None
    shuffle: bool | str = False
    class_weight: Mapping[int, float] | None = None
    like_keras: bool = False

    @property
    def is_arrays(self) -> bool:
        x = self.x
        streams = (tf.data.Dataset, sources.Source, Iterator, tf.distribute.DistributedDataset)
        is_loader = keras_data.is_py_dataset(x) or keras_data.is_foreign_dataset(x)
        return not (isinstance(x, streams) or is_loader or callable(x))

    @property
    def is_input_function(self) -> bool:
        is_loader = keras_data.is_py_dataset(self.x) or keras_data.is_foreign_dataset(self.x)
        return callable(self.x) and not (is_loader or isinstance(self.x, Iterator))

    def labels_digest(self) -> list[int] | None:
        """Returns the sum of a hash of each dense label and their number, as format 2 stored."""
        if self.y is None or not self.is_arrays:
            return None
        parts = batches.leaves(_nest(self.y))
        if any(
            hasattr(part, "tocoo") or hasattr(part, "indices") or hasattr(part, "row_splits")
            for part in parts
        ):
            return None
        total, count = 0, len(parts[0])
        with tf.device("/device:CPU:0"):
            for part in map(np.asarray, parts):
                rows = max(1, (1 << 22) // max(1, part[:1].size))
                for start in range(0, count, rows):
                    labels = batches.to_tensor(part[start : start + rows], "float32")
                    labels = (
                        labels if labels.dtype == tf.string else tf.cast(labels, tf.float32) + 0.0
                    )
                    hashes = tf.fingerprint(tf.reshape(labels, [len(labels), -1])).numpy()
                    total += int(hashes.view(np.uint32)[:, 0].sum(dtype=np.uint64))
        return [total, count]

    def split(self, fraction: float) -> tuple["DataArguments", "DataArguments"]:
        """Returns the first rows for training, and the last `fraction` for validation."""
        if not self.is_arrays:
            raise UsageError("validation_split needs arrays. Pass validation_data instead.")
        parts = _nest((self.x, self.y, self.sample_weight))
        count = batches.leaves(parts)[0].shape[0]
        at = math.floor(count * (1 - fraction))
        if not 0 < at < count:
            raise UsageError(f"validation_split={fraction} of {count} rows leaves one side empty.")
        halves = []
        for start, stop in ((0, at), (at, count)):
            x, y, weight = batches.map_parts(functools.partial(_rows, start, stop), parts)
            halves.append(dataclasses.replace(self, x=x, y=y, sample_weight=weight))
        return halves[0], DataArguments(halves[1].x, halves[1].y, halves[1].sample_weight)


def are_same_labels(digest: list[int], other: list[int]) -> bool:
    """Tells whether two digests have the same labels, in any order and however often repeated."""
    return digest[0] * other[1] == other[0] * digest[1]


def _rows(start: int, stop: int, part: AnyTensor) -> Any:
    return batches.slice_rows(part.tocsr() if hasattr(part, "tocsr") else part, start, stop)


def _nest(value: Any) -> Any:
    """Turns lists of numbers into arrays and other lists into tuples, as tf.data needs."""
    if isinstance(value, Mapping):
        return {key: _nest(item) for key, item in value.items()}
    if type(value) not in (list, tuple):
        return value
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, (int, float, str, bytes, np.generic, list)):
        return np.asarray(value)
    return tuple(_nest(item) for item in value)


def source_of(
    model: Model,
    data: DataArguments,
    steps: int | None,
    pipelines: list[tf.distribute.InputContext],
) -> sources.Source:
    """Returns the data as a source. An input function is called for each of `pipelines`."""
    global_generators = generators_of(job_of(keras_compat.strategy_of(model)))
    if data.is_input_function:
        global_generators.set_apart()
        shares = [_source(model, _share(data, pipeline), steps, False) for pipeline in pipelines]
        trained = getattr(getattr(model, "optimizer", None), "iterations", 0)
        joined = own_shares.OwnShares(shares, pipelines, int(np.asarray(trained)))
        joined.steps = steps
        return joined
    if keras_data.is_py_dataset(data.x) or isinstance(data.x, Iterator):
        global_generators.take_chiefs()
    source = _source(model, data, steps, pipelines[0].num_replicas_in_sync > 1)
    if source.pipeline and pipelines[0].num_input_pipelines > 1 and source.randomness().is_opaque:
        global_generators.take_chiefs()
    source.steps = steps
    return source


def _share(data: DataArguments, pipeline: tf.distribute.InputContext) -> DataArguments:
    """Returns what an input function gives one pipeline. Arrays come as `(x, y, sample_weight)`."""
    _require_no(data, "y", "sample_weight")
    share = dataclasses.replace(data, x=data.x(pipeline))
    if share.x is None or share.is_input_function:
        raise UsageError(
            f"The input function returned {share.x!r}. Return a dataset, a loader, a generator, or "
            "arrays as (x, y)."
        )
    if not share.is_arrays:
        return share
    x, y, weight = batches.unpack(share.x if isinstance(share.x, tuple) else (share.x,))
    size = -(-(data.batch_size or 32) // pipeline.num_replicas_in_sync)
    if data.batch_size and data.batch_size % pipeline.num_replicas_in_sync:
        raise UsageError(
            f"batch_size={data.batch_size} cannot be divided among {pipeline.num_replicas_in_sync} "
            "replicas, each of which batches its own arrays. Pass a multiple of that."
        )
    return dataclasses.replace(share, x=x, y=y, sample_weight=weight, batch_size=size)


def _require_no(data: DataArguments, *names: str) -> None:
    for name in names:
        if getattr(data, name) is not None:
            raise UsageError(
                f"{name} applies to arrays only. With a {type(data.x).__name__}, the batches "
                "themselves decide it; leave the argument out."
            )


def _source(
    model: Model, data: DataArguments, steps: int | None, is_divided: bool
) -> sources.Source:
    """Returns the source for one kind of data. With `is_divided`, replicas share each batch."""
    x, keras = data.x, keras_compat.keras_of(model)
    float_type = keras.backend.floatx()

    def weigh(*batch: Any) -> Any:
        return _with_class_weight(batch, data.class_weight or {}, float_type)

    def prepare(batch: Any) -> Any:
        """Returns what stock Keras makes of arrays, or of one batch from Python code."""
        is_packed_anew = data.is_arrays or not keras_compat.is_keras_3(model)
        with tf.device("/device:CPU:0"):
            is_bare = isinstance(batch, np.ndarray) and keras_data.is_py_dataset(x)
            batch = (batch,) if is_bare else batch
            batch = _nest(tuple(batch) if type(batch) is list else batch)
            to_type = float_type if is_packed_anew else None
            batch = batches.map_parts(lambda part: batches.to_tensor(part, to_type), batch)
            if data.class_weight:
                return weigh(*batches.unpack(batch))
            return (
                keras.utils.pack_x_y_sample_weight(*batches.unpack(batch))
                if is_packed_anew
                else batch
            )

    if x is None:
        raise UsageError("x is None. Pass arrays, a tf.data.Dataset or an input function.")
    if data.is_arrays:
        y, weight = _nest(data.y), _nest(data.sample_weight)
        is_for_all = weight is not None and tf.nest.is_nested(y) and not tf.nest.is_nested(weight)
        if is_for_all and keras_compat.is_keras_3(model):
            weight = tf.nest.map_structure(lambda _: weight, y)
        whole = prepare((x, y, weight))
        size = data.batch_size or (math.ceil(int(batches.rows(whole)) / steps) if steps else 32)
        return arrays.ArraySource(whole, int(size) or 1, data.shuffle)

    _require_no(data, "y", "sample_weight", "batch_size")
    if isinstance(x, sources.Source):
        return x
    if isinstance(x, tf.distribute.DistributedDataset):
        raise unsupported("Pass the dataset or input function itself, not a distributed dataset.")
    has_loose_shapes = not keras_compat.is_keras_3(model) and model.built
    if keras_data.is_py_dataset(x):
        source = generators.PyDatasetSource(x, bool(data.shuffle), prepare, has_loose_shapes)
        if data.like_keras:
            x.on_epoch_end()  # Keras 3 begins so, and datasets that shuffle there rely on it.
        return source
    if isinstance(x, Iterator):
        return generators.GeneratorSource(x, prepare, has_loose_shapes)
    dataset = keras_data.foreign_dataset(x) if keras_data.is_foreign_dataset(x) else x
    finish, begin_pass = weigh if data.class_weight else None, keras_data.begin_pass_of(x)
    return datasets.DatasetSource(_checked(dataset, is_divided), finish, begin_pass)


def _checked(dataset: tf.data.Dataset, is_divided: bool) -> tf.data.Dataset:
    """Refuses a dataset whose batches cannot be used, and returns it as it is to be read."""
    x, *_ = batch = batches.unpack(dataset.element_spec)
    if all(part.shape.rank == 0 for part in batches.leaves(x)):
        raise unsupported("The dataset is not batched. End it with .batch(global_batch_size).")
    if any(getattr(part, "name", None) for part in batches.leaves(batch)):
        dataset = tf.data.Dataset.zip((dataset,)).map(do_not_convert(lambda nameless: nameless))
    if is_divided:
        if any(part.shape.rank == 0 for part in batches.leaves(batch)):
            raise unsupported("A batch holds a scalar, which cannot be divided among replicas.")
        options = tf.data.Options()
        options.deterministic = True
        dataset = dataset.with_options(options)
    return dataset


def _with_class_weight(batch: Any, class_weight: Mapping[int, float], float_type: str) -> Any:
    x, y, sample_weight = batches.unpack(batch)
    if sample_weight is not None:
        raise UsageError("Give class_weight or sample weights, not both.")
    if y is None or tf.nest.is_nested(y):
        raise UsageError("class_weight needs labels for a single output. Use sample_weight.")
    if y.shape.rank > 1 and y.shape[-1] != 1:
        classes = tf.argmax(y, axis=-1)
    else:
        labels = tf.cast(y[..., 0] if y.shape.rank > 1 else y, tf.float64)
        classes = tf.cast(tf.round(labels), tf.int64)
    by_class = {int(key): float(value) for key, value in class_weight.items()}
    table = tf.constant(
        [by_class.get(k, 1.0) for k in range(max(by_class) + 1)] + [1.0], float_type
    )
    listed = (classes >= 0) & (classes <= max(by_class))
    return x, y, tf.gather(table, tf.where(listed, classes, max(by_class) + 1))
