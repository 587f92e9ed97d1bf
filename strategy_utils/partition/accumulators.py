"""What a pass carries from one micro-batch to the next, for each kind of result."""

import dataclasses
from typing import Any, Protocol

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils.partition.placements import Division, Shard
from strategy_utils.partition.row_range import MicroBatch, neutral

Parts = dict[Division, MicroBatch]  # One micro-batch's rows.


class Accumulator(Protocol):
    """Combines the micro-batches' tensors into the one that the replica would have computed."""

    def initial_value(self) -> Any:
        """Returns the value of the loop's variable before the first micro-batch."""

    def update(self, state: Any, local: tf.Tensor, index: tf.Tensor, parts: Parts) -> Any:
        """Returns the loop's variable after micro-batch `index`, which has computed `local`."""

    def result(self, state: Any) -> tf.Tensor:
        """Returns the replica's tensor, after the last micro-batch."""


@dataclasses.dataclass
class Sum:
    """Adds up the micro-batches' terms of a partial sum, in at least 32 bits.

    Attributes:
        are_filled: Whether every micro-batch has rows of the division, if the replica has any.
    """

    dtype: tf.DType
    division: Division
    are_filled: bool

    def initial_value(self) -> tf.Tensor:
        return neutral([], tf.float32 if self.dtype in (tf.half, tf.bfloat16) else self.dtype)

    def update(self, state: tf.Tensor, local: tf.Tensor, index: tf.Tensor, parts: Parts) -> Any:
        term = local if self.are_filled else parts[self.division].of_batch.if_any(local)
        return state + tf.cast(term, state.dtype)

    def result(self, state: tf.Tensor) -> tf.Tensor:
        return tf.cast(state, self.dtype)


@dataclasses.dataclass
class Slots:
    """Keeps each micro-batch's result in a slot of its own, for a maximum or the like."""

    dtype: tf.DType
    count: Count

    def initial_value(self) -> tf.TensorArray:
        return tf.TensorArray(self.dtype, self.count, infer_shape=False)

    def update(
        self, state: tf.TensorArray, local: tf.Tensor, index: tf.Tensor, parts: Parts
    ) -> Any:
        return state.write(index, local)

    def result(self, state: tf.TensorArray) -> tf.Tensor:
        return state.concat()


@dataclasses.dataclass
class Concatenation(Slots):
    """Joins shards, which meanwhile have the shape (rows, *before, blocks, in a row, *after)."""

    shard: Shard

    def update(
        self, state: tf.TensorArray, local: tf.Tensor, index: tf.Tensor, parts: Parts
    ) -> Any:
        rows, axis, shape = parts[self.shard.division].of_replica, self.shard.axis, tf.shape(local)
        sizes = [
            self.shard.blocks,
            rows.local_count,
            rows.per_row(shape[axis] // self.shard.blocks),
        ]
        apart = tf.reshape(local, tf.concat([shape[:axis], sizes, shape[axis + 1 :]], 0))
        return state.write(index, tf.transpose(apart, self._order(apart))[: rows.count])

    def result(self, state: tf.TensorArray) -> tf.Tensor:
        joined, axis = state.concat(), self.shard.axis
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
    """Keeps a tensor that is the same for every micro-batch, such as a whole tensor's shape."""

    dtype: tf.DType

    def initial_value(self) -> tf.TensorArray:
        return tf.TensorArray(self.dtype, 1, infer_shape=False)

    def update(
        self, state: tf.TensorArray, local: tf.Tensor, index: tf.Tensor, parts: Parts
    ) -> Any:
        return state.write(0, local)

    def result(self, state: tf.TensorArray) -> tf.Tensor:
        return state.read(0)
