"""The rows of a batch that one replica holds."""

import dataclasses

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils.data import batches


@dataclasses.dataclass(frozen=True)
class Shard:
    """One replica's `count` rows of `total`, from `start` on.

    The counts are Python numbers if every replica has as many, and otherwise tensors. A replica
    with no rows computes on the first row of the whole, and its results are dropped.
    """

    start: Count
    count: Count
    total: Count

    @classmethod
    def of(cls, whole: batches.Batch, index: Count, size: int) -> "Shard":
        """Replica `index`'s part of a batch. Parts differ by at most one row."""
        total = batches.static_rows(whole)
        if total and total % size == 0:
            return cls(index * (total // size), total // size, total)
        total = batches.unknown(batches.rows(whole))
        start, stop = ((total * part + size - 1) // size for part in (index, index + 1))
        return cls(start, stop - start, total)

    @property
    def is_even(self) -> bool:
        return isinstance(self.count, int)

    def fraction(self, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """Its fraction of the rows."""
        if self.is_even:
            return tf.constant(self.count / self.total, dtype)
        count, total = (tf.cast(number, tf.float32) for number in (self.count, self.total))
        return tf.cast(tf.math.divide_no_nan(count, total), dtype)

    def if_any(self, value: tf.Tensor, otherwise: tf.Tensor | None = None) -> tf.Tensor:
        """`value` on a replica that has rows, or else zero."""
        if self.is_even:
            return value
        otherwise = tf.zeros_like(value) if otherwise is None else otherwise
        return tf.where(self.count > 0, value, otherwise)

    def weighted(self, mean: tf.Tensor) -> tf.Tensor:
        """What a mean over its rows adds to the mean over all."""
        return self.if_any(mean) * self.fraction(mean.dtype)

    def take(self, whole: batches.Batch) -> batches.Batch:
        if not self.is_even:
            start = tf.where(self.count > 0, self.start, 0)
            return batches.slice_rows(whole, start, start + tf.maximum(self.count, 1))
        if isinstance(self.start, int):
            return batches.slice_rows(whole, self.start, self.start + self.count)
        # A TPU's replicas share one trace, in which the start is a tensor.
        return batches.map_parts(
            lambda x: tf.slice(
                x, [self.start] + [0] * (x.shape.rank - 1), [self.count, *x.shape[1:]]
            ),
            whole,
        )

    def place(self, own: tf.Tensor) -> tf.Tensor:
        """Its rows where they stand in the whole, between zeros."""
        rest = own.shape[1:]
        if self.is_even and own.shape.is_fully_defined():
            mine = tf.range(self.total // self.count) == self.start // self.count
            placed = tf.where(
                tf.reshape(mine, [-1] + [1] * own.shape.rank), own, tf.zeros_like(own)
            )
            return tf.reshape(placed, [self.total, *rest])
        own, after = own[: self.count], self.total - self.start - self.count
        if own.dtype.is_floating:
            placed = tf.pad(own, [[self.start, after]] + [[0, 0]] * len(rest))
        else:  # A GPU cannot pad every type.
            shapes = (tf.concat([[count], tf.shape(own)[1:]], 0) for count in (self.start, after))
            placed = tf.concat(
                [tf.zeros(next(shapes), own.dtype), own, tf.zeros(next(shapes), own.dtype)], 0
            )
        return tf.ensure_shape(placed, [self.total if self.is_even else None, *rest])
