"""A replica's range of rows: cutting it out of any axis of a tensor, and putting it back.

The axis may have several entries for each row. Sizes are Python numbers where the trace knows
them, so that shapes stay static, as a TPU needs. Others are chosen by arithmetic on 32-bit
integers, which a GPU leaves to the host: the result of a `tf.where` would have to be copied there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.types import Count

_CHECK = "strategy_utils_plan_holds"


class RowRange:
    """One replica's `count` rows of `total`, from `start` on.

    The count is a Python number if every replica has as many, and otherwise a tensor. A replica
    with no rows computes on the first row of the whole, and its results are dropped.

    Attributes:
        local_start, local_count: The rows that the replica computes on.
        contributes: Whether its results are used. Of no rows at all, the first replica's do.
    """

    def __init__(self, start: Count, count: Count, total: Count, is_first: Any = False) -> None:
        self.start, self.count, self.total, self._is_first = start, count, total, is_first
        self.local_start, self.local_count = start, count
        self.contributes: Any = True
        if not self.is_even:
            self.local_start = start * tf.minimum(count, 1)
            self.local_count = tf.minimum(tf.maximum(count, 1), total)
            self.contributes = count > 0
            if is_first is not False:
                self.contributes |= tf.equal(total, 0) & is_first

    @classmethod
    def of(cls, total: Count, index: Count, size: int) -> "RowRange":
        """Returns the range of replica `index` of `size`. Their counts differ by at most one."""
        if isinstance(total, int) and total and total % size == 0:
            return cls(index * (total // size), total // size, total)
        # The replicas must infer the same static shapes, or their collectives would not match.
        start, stop = (first_row(without_static_value(total), i, size) for i in (index, index + 1))
        return cls(start, stop - start, total, isinstance(index, int) and index == 0)

    def part(self, index: tf.Tensor, parts: Count) -> "MicroBatch":
        """Returns part `index` of this range. The sizes of the parts differ by at most one."""
        held = self.local_count
        if self.is_even and isinstance(parts, int) and held % parts == 0:
            start, size = index * (held // parts), held // parts
            return MicroBatch(
                RowRange(self.start + start, size, self.total), RowRange(start, size, held)
            )
        start = index * (held // parts) + tf.minimum(index, held % parts)
        size = held // parts + tf.minimum(tf.maximum(held % parts - index, 0), 1)
        is_first = (self._is_first or self.is_even) and tf.equal(index, 0)
        counted = RowRange(
            self.start + start, size * tf.minimum(self.count, 1), self.total, is_first
        )
        own = RowRange(start, size, held)
        # An empty part computes on the replica's first row, in shards and in cuts alike.
        counted.local_start = self.local_start + own.local_start
        return MicroBatch(counted, own)

    @property
    def is_even(self) -> bool:
        """Tells whether every replica is known to have the same number of rows."""
        return isinstance(self.count, int)

    def fraction(self, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """Returns the replica's fraction of the rows."""
        if self.is_even:
            return tf.constant(self.count / self.total, dtype)
        exact = tf.float64 if dtype == tf.float64 else tf.float32
        count, total = tf.cast(self.count, exact), tf.cast(self.total, exact)
        return tf.cast(tf.math.divide_no_nan(count, total), dtype)

    def if_any(self, value: tf.Tensor, otherwise: tf.Tensor | None = None) -> tf.Tensor:
        """Returns `value` on a replica that contributes, and zeros or `otherwise` on any other."""
        if self.is_even:
            return value
        otherwise = neutral([], value.dtype) if otherwise is None else otherwise
        if (value.shape.rank or 0) > 8:  # `tf.where` takes no more axes.
            otherwise = otherwise if otherwise.shape.rank else tf.fill(tf.shape(value), otherwise)
            return tf.compat.v1.where(self.contributes, value, otherwise)
        return tf.where(self.contributes, value, otherwise)

    def weighted(self, mean: tf.Tensor) -> tf.Tensor:
        """Returns what a mean over the replica's rows adds to the mean over all rows."""
        return self.if_any(mean) * self.fraction(mean.dtype)

    def per_row(self, local_size: Count) -> Count:
        """Returns the entries for each row, in an axis of which the replica has `local_size`."""
        return local_size // at_least_one(self.local_count)

    def local_size(self, whole_size: Count) -> Count:
        """Returns the replica's share of an axis. Fails unless each row has as many entries."""
        total = at_least_one(self.total)
        message = "An axis cannot be divided as the rows are. Its size and their number are"
        whole_size = checked(whole_size, _equal(whole_size % total, 0), message, whole_size, total)
        return whole_size // total * self.local_count

    def cut(
        self, whole: tf.Tensor, axis: int = 0, blocks: int = 1, or_broadcast: bool = False
    ) -> tf.Tensor:
        """Returns the replica's range of an axis. With `or_broadcast`, a size of 1 stays whole."""
        if blocks > 1:
            return _in_blocks(self.cut, whole, axis, blocks, or_broadcast)
        size = size_of(whole, axis)
        stays = _is_one(size) if or_broadcast else 0
        length = self.local_size(size - stays)
        begin, length = self.per_row(length) * self.local_start, length + stays
        return tf.slice(whole, _on_axis(whole, axis, begin, 0), _on_axis(whole, axis, length, None))

    def place(
        self, local: tf.Tensor, axis: int = 0, blocks: int = 1, factor: Count | None = None
    ) -> tf.Tensor:
        """Returns the replica's range between zeros, so that the replicas' sum is the whole.

        Args:
            factor: The entries for each row, if `local` may have spare ones.
        """
        if blocks > 1:
            return _in_blocks(self.place, local, axis, blocks)
        factor = self.per_row(size_of(local, axis)) if factor is None else factor
        before, length, total = self.start * factor, self.count * factor, self.total * factor
        if self.is_even and not isinstance(self.start, int):  # A TPU's replicas share one trace.
            repeated = tf.concat([local] * (self.total // self.count), axis)
            is_local = tf.range(total) // length == self.start // self.count
            is_local = tf.reshape(is_local, _on_axis(local, axis, -1, 1))
            return tf.where(is_local, repeated, neutral([], local.dtype))
        if not self.is_even:
            local = tf.slice(
                local, _on_axis(local, axis, 0, 0), _on_axis(local, axis, length, None)
            )
        first, last = (  # A GPU cannot pad every type.
            neutral(_on_axis(local, axis, size, None), local.dtype)
            for size in (before, total - before - length)
        )
        return tf.concat([first, local, last], axis)


class MicroBatch(NamedTuple):
    """A micro-batch's range among the rows of the batch, and among those that its replica holds."""

    of_batch: RowRange
    of_replica: RowRange


def first_row(total: Count, index: Count, size: int) -> Count:
    """Returns the row at which the range of replica `index` of `size` starts."""
    return (total * index + size - 1) // size


def neutral(shape: Any, dtype: tf.DType) -> tf.Tensor:
    """Returns what changes no number when it is added. For floats that is -0.0, and not 0.0."""
    if not dtype.is_floating:
        return tf.zeros(shape, dtype)
    if dtype.size == 1:  # No kernel fills a float8 tensor.
        return tf.cast(neutral(shape, tf.float32), dtype)
    zero = tf.constant(-0.0, dtype)
    return (
        zero if isinstance(shape, list) and not shape else tf.fill(tf.cast(shape, tf.int32), zero)
    )


def size_of(x: tf.Tensor, axis: int) -> Count:
    """Returns the size of an axis, as a Python number if it is static."""
    static = x.shape[axis] if x.shape.rank is not None else None
    return tf.shape(x)[axis] if static is None else static


def at_least_one(count: Count) -> Count:
    return max(count, 1) if isinstance(count, int) else tf.maximum(count, 1)


def checked(value: Any, holds: Any, message: str, *shown: Any) -> Any:
    """Returns `value`, which cannot be used unless the condition holds."""
    if holds is True:
        return value
    if holds is False:  # The code may be in a branch that never runs.
        value = without_static_value(value)
    check = tf.raw_ops.Assert(condition=holds, data=[message, *shown], name=_CHECK)
    with tf.control_dependencies([check]):
        return tf.nest.map_structure(tf.identity, value)


def checked_conditions(graph: tf.Graph) -> list[tf.Tensor]:
    """Returns the conditions that `checked` has put into the graph."""
    return [
        op.inputs[0] for op in graph.get_operations() if op.type == "Assert" and _CHECK in op.name
    ]


def without_static_value(value: Count) -> tf.Tensor:
    """Returns a value as a tensor from which no static shape can be inferred."""
    tensor = tf.convert_to_tensor(value)
    if tf.executing_eagerly():
        return tensor
    return tf.compat.v1.placeholder_with_default(tensor, tensor.shape)


def with_static_shape(x: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Returns `x` with the shape. One that does not fit fails only if its branch is taken."""
    if not x.shape.is_compatible_with(shape):
        return tf.ensure_shape(tf.compat.v1.placeholder_with_default(x, None), shape)
    x.set_shape(shape)
    return x


def _is_one(size: Count) -> Count:
    """Returns 1 if the size is 1, and otherwise 0."""
    return 1 - tf.minimum(tf.abs(size - 1), 1)


def _equal(first: Count, second: int) -> Any:
    return first == second if isinstance(first, int) else tf.equal(first, second)


def _on_axis(x: tf.Tensor, axis: int, size: Count, others: int | None) -> list[Count] | tf.Tensor:
    """Returns a vector with `size` for one axis of `x`, and `others` or else its own sizes."""
    if x.shape.rank is None:
        rest = tf.shape(x) if others is None else others
        return tf.where(tf.range(tf.rank(x)) == axis, size, rest)
    vector = [size_of(x, i) if others is None else others for i in range(x.shape.rank)]
    vector[axis] = size
    return vector


def _in_blocks(
    function: Callable[..., tf.Tensor],
    x: tf.Tensor,
    axis: int,
    blocks: int,
    or_broadcast: bool = False,
) -> tf.Tensor:
    """Applies `cut` or `place` to each block of the axis."""

    def reshaped(x: tf.Tensor, count: int, sizes: list[Count]) -> tf.Tensor:
        shape = tf.shape(x)
        return tf.reshape(x, tf.concat([shape[:axis], sizes, shape[axis + count :]], 0))

    size, count = size_of(x, axis), blocks
    if or_broadcast:
        count = blocks - (blocks - 1) * _is_one(size)
    apart = reshaped(x, 1, [count, size // count])
    done = function(apart, axis + 1, **({"or_broadcast": True} if or_broadcast else {}))
    return reshaped(done, 2, [count * size_of(done, axis + 1)])
