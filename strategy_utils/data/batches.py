"""Operations on one batch: a nest of dense, sparse and ragged tensors whose first axis is rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Count, Nest, Spec
from strategy_utils.errors import BAD_INPUT, UsageError

Batch = Any

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


def map_parts(function: Callable[..., Any], *nests: Any) -> Any:
    """Maps like `tf.nest.map_structure`, and leaves absent parts absent."""
    return tf.nest.map_structure(lambda *v: None if _absent(v[0]) else function(*v), *nests)


def _absent(part: AnyTensor) -> bool:
    return part is None or type(part).__name__ == "NoneTensorSpec"


def leaves(nest: Nest) -> list[AnyTensor]:
    return [part for part in tf.nest.flatten(nest) if not _absent(part)]


def tensors_in(nest: Nest) -> list[AnyTensor]:
    """Returns the dense, ragged and sparse tensors among any arguments."""
    return [part for part in tf.nest.flatten(nest) if isinstance(part, _TENSORS)]


def with_tensors(nest: Nest, tensors: list[AnyTensor]) -> Nest:
    """Returns `nest` with `tensors` in place of `tensors_in(nest)`."""
    given = iter(tensors)
    return tf.nest.map_structure(lambda x: next(given) if isinstance(x, _TENSORS) else x, nest)


def as_tensor(part: AnyTensor) -> AnyTensor:
    return part if isinstance(part, _TENSORS) else tf.convert_to_tensor(part)


def values_of(part: AnyTensor) -> tf.Tensor:
    """Returns the dense tensor that holds a part's values."""
    if isinstance(part, tf.RaggedTensor):
        return part.flat_values
    return part.values if isinstance(part, tf.SparseTensor) else part


def with_values(part: AnyTensor, values: tf.Tensor) -> AnyTensor:
    if isinstance(part, tf.RaggedTensor):
        return part.with_flat_values(values)
    return (
        _sparse_like(part.with_values(values), part)
        if isinstance(part, tf.SparseTensor)
        else values
    )


def components(nest: Nest) -> list[tf.Tensor]:
    """Returns the dense tensors, or their specs, of which a batch is made."""
    return tf.nest.flatten(leaves(nest), expand_composites=True)


def from_components(spec: Spec, parts: list[tf.Tensor]) -> Batch:
    rebuilt = iter(tf.nest.pack_sequence_as(leaves(spec), parts, expand_composites=True))
    return map_parts(lambda _: next(rebuilt), spec)


def placeholders(spec: Spec) -> Batch:
    made = [tf.compat.v1.placeholder(part.dtype, part.shape) for part in components(spec)]
    return from_components(spec, made)


def unpack(batch: Batch) -> tuple[Nest, Nest, Nest]:
    """Returns a batch's inputs, labels and sample weights, with None for those that it lacks."""
    parts = tuple(batch) if type(batch) in (tuple, list) else (batch,)
    if not 1 <= len(parts) <= 3:
        raise UsageError(
            f"A batch must be x, (x, y) or (x, y, sample_weight), not {len(parts)} items. "
            "Nest several inputs: ((a, b), y)."
        )
    x, y, sample_weight = (*parts, None, None)[:3]
    return x, y, sample_weight


def rows(batch: Batch) -> tf.Tensor:
    """Returns the number of examples in a batch."""
    first = leaves(batch)[0]
    if isinstance(first, tf.RaggedTensor):
        return tf.cast(first.nrows(), tf.int32)
    if tf.executing_eagerly() and first.shape.rank:
        return tf.constant(first.shape[0])  # `tf.shape` would copy it to the default device.
    return tf.shape(first)[0] if first.shape.rank != 0 else tf.constant(1)


def static_rows(batch_or_spec: Batch | Spec) -> int | None:
    """Returns the number of examples, if every part has it in its static shape."""
    sizes = {part.shape[0] if part.shape.rank else None for part in leaves(batch_or_spec)}
    return sizes.pop() if len(sizes) == 1 else None


def has_rows(batch: Batch, count: int) -> bool:
    """Tells whether each part of an eager batch has so many rows."""
    return all(part.shape.rank and int(rows(part)) == count for part in leaves(batch))


def same_rows_checks(batch: Batch) -> list[tf.Operation]:
    """Returns assertions that all parts have equally many rows, unless the shapes show that."""
    if static_rows(batch) is not None or len(leaves(batch)) == 1:
        return []
    counts = tf.stack([rows(part) for part in leaves(batch)])
    message = (
        f"{BAD_INPUT}The parts of the first batch had equally many rows, so the replicas divide "
        "them alike, and those of a later one do not. If it is the last of zipped datasets, batch "
        "each with drop_remainder=True. The numbers of rows are"
    )
    return [tf.debugging.Assert(tf.reduce_all(counts == counts[0]), [message, counts], 100)]


def slice_rows(batch: Batch, start: Count, stop: Count) -> Batch:
    """Returns a batch's examples from `start` to before `stop`."""

    def slice_one(part: AnyTensor) -> AnyTensor:
        if not isinstance(part, tf.SparseTensor):
            return part[start:stop]
        begin = tf.one_hot(0, part.shape.rank, dtype=tf.int64) * tf.cast(start, tf.int64)
        size = tf.concat([[tf.cast(stop - start, tf.int64)], part.dense_shape[1:]], 0)
        return _sparse_like(tf.sparse.slice(part, begin, size), part)

    return map_parts(slice_one, batch)


def _sparse_like(made: tf.SparseTensor, original: AnyTensor) -> tf.SparseTensor:
    made.set_shape([None, *original.shape[1:]])
    return made


def concatenate(batches: list[Batch]) -> Batch:
    """Joins batches. Dense parts that differ beyond the first axis become ragged."""

    def concatenate_one(*parts: AnyTensor) -> AnyTensor:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        if parts[0].shape.rank == 0:
            return tf.stack(parts)
        if isinstance(parts[0], tf.Tensor) and len({tuple(p.shape[1:]) for p in parts}) > 1:
            depth = max(
                axis
                for axis in range(1, parts[0].shape.rank)
                if len({p.shape[axis] for p in parts}) > 1
            )
            parts = tuple(tf.RaggedTensor.from_tensor(p, ragged_rank=depth) for p in parts)
        return tf.concat(parts, 0)

    return map_parts(concatenate_one, *batches)


def concatenate_padded(batches: list[Batch]) -> Batch:
    """Joins batches. Dense parts are padded with zeros to one size beyond the first axis."""

    def concatenate_one(*parts: AnyTensor) -> AnyTensor:
        if isinstance(parts[0], tf.SparseTensor):
            return _sparse_like(
                tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True), parts[0]
            )
        if isinstance(parts[0], tf.Tensor):
            widest = tf.reduce_max([tf.shape(part) for part in parts], 0)
            parts = tuple(widened(part, widest) for part in parts)
        return tf.concat(parts, 0)

    return batches[0] if len(batches) == 1 else map_parts(concatenate_one, *batches)


def widened(part: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Returns the part padded with zeros to `shape`, beyond the first axis."""
    if tf.is_symbolic_tensor(part) and part.shape[1:].is_fully_defined():
        return part
    missing = tf.maximum(shape - tf.shape(part), 0) * ([0] + [1] * (part.shape.rank - 1))
    zero = tf.zeros([], part.dtype)
    padded = tf.pad(part, tf.stack([0 * missing, missing], 1), constant_values=zero)
    return padded if tf.executing_eagerly() else tf.ensure_shape(padded, part.shape)


def empty(spec: Spec, shapes: list[list[int | None]], count: int = 0) -> Batch:
    """Returns `count` rows of zeros. `shapes`, one for each part, fill in what `spec` omits."""
    known = iter(shapes)

    def empty_one(part: AnyTensor) -> AnyTensor:
        shape = [count, *(1 if size is None else size for size in next(known)[1:])]
        if isinstance(part, tf.SparseTensorSpec):
            indices = tf.zeros([0, len(shape)], tf.int64)
            return tf.SparseTensor(indices, tf.zeros([0], part.dtype), shape)
        zeros = tf.zeros(shape, part.dtype)
        if isinstance(part, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(
                zeros, ragged_rank=part.ragged_rank, row_splits_dtype=part.row_splits_dtype
            )
        return zeros

    return map_parts(empty_one, spec)


def value_or_empty(
    optional: tf.experimental.Optional, shapes: list[list[int | None]], count: int = 0
) -> Batch:
    """Returns the batch, or else `empty`. A `count` must be the batch's static number of rows."""
    spec = optional.element_spec
    parts = tf.cond(
        optional.has_value(),
        lambda: dict(enumerate(components(optional.get_value()))),
        lambda: dict(enumerate(components(empty(spec, shapes, count)))),
    )
    return from_components(
        spec if count else any_size(spec), [parts[index] for index in range(len(parts))]
    )


def or_else(batch: Batch, example: Batch | None) -> Batch:
    """Returns `batch`, or `example` if the batch has no rows."""
    if example is None:
        return batch
    spec = any_size(spec_of(batch))
    parts = tf.cond(rows(batch) > 0, lambda: components(batch), lambda: components(example))
    return from_components(spec, tf.nest.flatten(parts))


def zero_components(spec: Spec) -> list[tf.Tensor]:
    return [tf.zeros([size or 0 for size in part.shape], part.dtype) for part in components(spec)]


def any_size(spec: Spec, keep: Callable[[int], bool] = lambda axis: axis > 0) -> Spec:
    """Returns `spec` with an unknown size on every axis but those to `keep`."""

    def relax(part: AnyTensor) -> Spec:
        if part.shape.rank is None:
            return part
        return _reshaped(part, [n if keep(axis) else None for axis, n in enumerate(part.shape)])

    return map_parts(relax, spec)


def with_ranks(batch_or_spec: Batch | Spec, shapes: list[list[int | None]]) -> Batch | Spec:
    """Gives a part of unknown rank, as after a `py_function`, that of its entry in `shapes`."""

    def ranked(part: AnyTensor, shape: list[int | None]) -> AnyTensor:
        if part.shape.rank is not None:
            return part
        is_spec = isinstance(part, tf.TypeSpec)
        return _reshaped(part, shape) if is_spec else tf.ensure_shape(part, shape)

    known = iter(shapes)
    return map_parts(lambda part: ranked(part, [None] * len(next(known))), batch_or_spec)


def _reshaped(part: AnyTensor, shape: list[int | None]) -> Spec:
    if isinstance(part, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, part.dtype, part.ragged_rank, part.row_splits_dtype)
    return type(part)(shape, part.dtype)


def spec_of(batch: Batch) -> Spec:
    return map_parts(tf.type_spec_from_value, batch)


def fits(spec: Spec, other: Spec) -> bool:
    """Tells whether every value of `spec` is also a value of `other`."""
    return all(a.is_subtype_of(b) for a, b in zip(leaves(spec), leaves(other), strict=True))


def common_spec(spec: Spec, other: Spec) -> Spec:
    return map_parts(lambda a, b: a.most_specific_common_supertype([b]) or a, spec, other)


def fingerprint(nest: Nest) -> tf.Tensor:
    """Returns an int64 hash of the values in `nest`."""
    total = tf.constant(0, tf.int64)
    for part in components(nest):
        of_part = tf.bitcast(tf.fingerprint(tf.reshape(part, [1, -1]))[0], tf.int64)
        total = total * 31 + tf.where(tf.size(part) > 0, of_part, 0)  # An empty part has none.
    return total


def size_in_bytes(batch: Batch) -> int:
    """Returns the size of an eager batch's values."""
    size = 0
    for part in components(batch):
        if part.dtype == tf.string:
            size += int(tf.reduce_sum(tf.strings.length(part)))
        else:
            size += part.shape.num_elements() * part.dtype.size
    return size


def to_tensor(value: Any, float_type: str | None) -> AnyTensor:
    """Converts an array, pandas object or SciPy matrix as Keras does. Floats get `float_type`."""
    if hasattr(value, "tocoo"):
        matrix = value.tocoo()
        indices = np.stack([matrix.row, matrix.col], 1).astype(np.int64)
        value = tf.sparse.reorder(tf.SparseTensor(indices, matrix.data, matrix.shape))
    elif not isinstance(value, _TENSORS):
        is_series = type(value).__name__ == "Series"
        array = np.asarray(value)[:, None] if is_series else np.asarray(value)
        if array.dtype == object and array.size and not isinstance(array.flat[0], (str, bytes)):
            array = array.astype(float_type or "float32")
        is_cast = float_type and array.dtype.kind == "f"
        value = tf.convert_to_tensor(array.astype(float_type, copy=False) if is_cast else array)
    return tf.cast(value, float_type) if float_type and value.dtype.is_floating else value
