"""What a pass carries from one micro-batch to the next, for each kind of result."""

import dataclasses
from typing import Any, Protocol

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils.partition.placements import Division, Shard
from strategy_utils.partition.row_range import MicroBatch, neutral

Parts = dict[Division, MicroBatch]  # One micro-batch's rows.


class Total(Protocol):
    """Makes of each micro-batch's tensor the one that the replica would have computed at once."""

    def start(self) -> Any:
        """Returns the value of the loop's variable before the first micro-batch."""

    def added(self, so_far: Any, local: tf.Tensor, index: tf.Tensor, parts: Parts) -> Any:
        """Returns its value after micro-batch `index`, which has computed `local`."""

    def finished(self, so_far: Any) -> tf.Tensor:
        """Returns the replica's tensor, after the last micro-batch."""


@dataclasses.dataclass
class Sum:
    """A partial sum is added up, in at least 32 bits.

    Attributes:
        are_filled: Whether every micro-batch has rows of the division, if the replica has any.
    """

    dtype: tf.DType
    division: Division
    are_filled: bool

    def start(self) -> tf.Tensor:
        return neutral([], tf.float32 if self.dtype in (tf.half, tf.bfloat16) else self.dtype)

    def added(self, so_far: tf.Tensor, local: tf.Tensor, index: tf.Tensor, parts: Parts) -> Any:
        term = local if self.are_filled else parts[self.division].of_batch.if_any(local)
        return so_far + tf.cast(term, so_far.dtype)

    def finished(self, so_far: tf.Tensor) -> tf.Tensor:
        return tf.cast(so_far, self.dtype)


@dataclasses.dataclass
class Slots:
    """Results that are combined otherwise, such as maxima, each keep a slot of their own."""

    dtype: tf.DType
    count: Count

    def start(self) -> tf.TensorArray:
        return tf.TensorArray(self.dtype, self.count, infer_shape=False)

    def added(
        self, so_far: tf.TensorArray, local: tf.Tensor, index: tf.Tensor, parts: Parts
    ) -> Any:
        return so_far.write(index, local)

    def finished(self, so_far: tf.TensorArray) -> tf.Tensor:
        return so_far.concat()


@dataclasses.dataclass
class Joined(Slots):
    """Shards are joined. Meanwhile each has the shape (rows, *before, blocks, in a row, *after)."""

    shard: Shard

    def added(
        self, so_far: tf.TensorArray, local: tf.Tensor, index: tf.Tensor, parts: Parts
    ) -> Any:
        rows, axis, shape = parts[self.shard.division].of_replica, self.shard.axis, tf.shape(local)
        sizes = [
            self.shard.blocks,
            rows.local_count,
            rows.per_row(shape[axis] // self.shard.blocks),
        ]
        apart = tf.reshape(local, tf.concat([shape[:axis], sizes, shape[axis + 1 :]], 0))
        return so_far.write(index, tf.transpose(apart, self._order(apart))[: rows.count])

    def finished(self, so_far: tf.TensorArray) -> tf.Tensor:
        joined, axis = so_far.concat(), self.shard.axis
        apart = tf.transpose(joined, tf.math.invert_permutation(self._order(joined)))
        shape = tf.shape(apart)
        size = tf.reduce_prod(shape[axis : axis + 3])
        return tf.reshape(apart, tf.concat([shape[:axis], [size], shape[axis + 3 :]], 0))

    def _order(self, apart: tf.Tensor) -> tf.Tensor:
        """Returns the order of axes that begins with the rows."""
        rows = self.shard.axis + 1
        return tf.concat([[rows], tf.range(rows), tf.range(rows + 1, tf.rank(apart))], 0)


@dataclasses.dataclass
class Last:
    """A tensor that is the same for every micro-batch, such as a whole tensor's shape."""

    dtype: tf.DType

    def start(self) -> tf.TensorArray:
        return tf.TensorArray(self.dtype, 1, infer_shape=False)

    def added(
        self, so_far: tf.TensorArray, local: tf.Tensor, index: tf.Tensor, parts: Parts
    ) -> Any:
        return so_far.write(0, local)

    def finished(self, so_far: tf.TensorArray) -> tf.Tensor:
        return so_far.read(0)
