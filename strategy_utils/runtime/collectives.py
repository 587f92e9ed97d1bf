"""The collectives that graphs use: a sum, a gather and an all-to-all over a group of devices.

They are TensorFlow's raw ops, which unlike `merge_call` work inside `cond`, `while_loop` and a
nested `tf.function`, and are the same for every collective back end.
"""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Count

# An instance key allows one shape. So a vector whose size varies is padded to one of these sizes,
# four for each doubling, and has a key for each.
_SIZES = np.unique([n << shift for n in range(4, 8) for shift in range(2, 29)]).astype(np.int32)
# All-to-all sends its padding to every member, so it has sixteen.
_FINE_SIZES = np.unique([n << shift for n in range(16, 32) for shift in range(27)]).astype(np.int32)
# Up to this many values from all members, a ring's round trips cost more than its bytes.
_FEW_VALUES = 1 << 17
# A longer vector is summed in pieces, since the network's buffers hold several copies of each.
_MOST_VALUES = 1 << 22


class InstanceKeys:
    """Numbers the collectives of a trace. Every member of a group counts from the same start."""

    unused = 1_000_000_000  # Far above the keys that strategies count up from 1.

    def __init__(self, start: int | None = None) -> None:
        self._next = start

    def take(self, count: int) -> int:
        """The first of `count` keys."""
        first = InstanceKeys.unused if self._next is None else self._next
        self._next = self._next and first + count
        InstanceKeys.unused = max(InstanceKeys.unused, first + count)
        return first


@dataclasses.dataclass
class Group:
    """A group of devices, as member number `index` sees it.

    Attributes:
        token: A resource that keeps this member's collectives in program order.
        device: The member's, unless it is the current one.
        are_hosts: Whether each member is the CPU of another task.
    """

    index: Count
    size: int
    key: int = 0
    token: tf.Tensor | None = None
    hint: str = "ring"
    keys: InstanceKeys = dataclasses.field(default_factory=InstanceKeys)
    device: str | None = None
    are_hosts: bool = False

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        """Over the members, whose vectors have one size. Booleans are or-ed."""
        if self.size == 1 or vector.shape[0] == 0:
            return vector
        with tf.device(self.device) if self.device else contextlib.nullcontext():
            total = self._sum(tf.cast(vector, self.carrier(vector.dtype)))
        return tf.cast(tf.ensure_shape(total, vector.shape), vector.dtype)

    def gathered(self, vector: tf.Tensor) -> tf.Tensor:
        """A row for each member, with its vector. Their vectors have one size."""
        own, key = self._keyed(tf.cast(vector, self.carrier(vector.dtype)))
        rows = tf.reshape(
            tf.raw_ops.CollectiveGatherV2(input=own, **self._wiring(key)), [self.size, -1]
        )
        rows = rows[:, : tf.size(vector)] if vector.shape[0] is None else rows
        return tf.cast(tf.ensure_shape(rows, [self.size, vector.shape[0]]), vector.dtype)

    def all_to_all(self, rows: tf.Tensor) -> tf.Tensor:
        """Row `i` goes to member `i`, and row `i` of the result comes from it."""
        own, key = self._keyed(tf.cast(rows, self.carrier(rows.dtype)), _FINE_SIZES)
        swapped = tf.raw_ops.CollectiveAllToAllV2(input=own, **self._wiring(key))
        return tf.cast(swapped[:, : tf.shape(rows)[1]], rows.dtype)

    def carrier(self, dtype: tf.DType) -> tf.DType:
        """The type in which values travel: one that every back end sums, on GPUs too."""
        if dtype.is_floating:
            return tf.float64 if dtype == tf.float64 else tf.float32
        return tf.int64

    def _sum(self, vector: tf.Tensor) -> tf.Tensor:
        size = vector.shape[0]
        if size is not None and self.are_hosts and self.size * size <= _FEW_VALUES:
            # A gather goes round the ring once, not twice. A scan adds in one order everywhere.
            return tf.cumsum(self.gathered(vector))[-1]
        if size is not None and size > _MOST_VALUES:
            sizes = [min(_MOST_VALUES, size - start) for start in range(0, size, _MOST_VALUES)]
            return tf.concat(list(map(self._sum, tf.split(vector, sizes))), 0)
        own, key = self._keyed(vector)
        total = tf.raw_ops.CollectiveReduceV2(
            input=own, merge_op="Add", final_op="Id", **self._wiring(key)
        )
        return total[: tf.size(vector)] if size is None else total

    def _keyed(self, x: tf.Tensor, sizes: np.ndarray = _SIZES) -> tuple[tf.Tensor, Count]:
        """`x`, with its last axis padded if that varies, and the instance key for its size."""
        if x.shape[-1] is not None:
            return x, self.keys.take(1)
        size = tf.shape(x)[-1]
        place = tf.reduce_sum(tf.cast(size > sizes, tf.int32))
        padding = tf.zeros([*x.shape[:-1], tf.constant(sizes)[place] - size], x.dtype)
        return tf.concat([x, padding], -1), self.keys.take(len(sizes)) + place

    def _wiring(self, key: Count) -> dict[str, Any]:
        return {
            "group_size": self.size,
            "group_key": self.key,
            "instance_key": key,
            "ordering_token": [self.token],
            "communication_hint": self.hint,
        }


class TPUGroup(Group):
    """The replicas of a TPU, which sum 32-bit numbers only."""

    def carrier(self, dtype: tf.DType) -> tf.DType:
        return tf.float32 if dtype.is_floating else tf.int64 if dtype.size > 4 else tf.int32

    def _sum(self, vector: tf.Tensor) -> tf.Tensor:
        if vector.dtype != tf.int64:
            return tf.compat.v1.tpu.cross_replica_sum(vector)
        digits = tf.cast(tf.stack([vector // 2**20, vector % 2**20]), tf.int32)
        high, low = tf.unstack(tf.cast(tf.compat.v1.tpu.cross_replica_sum(digits), tf.int64))
        return high * 2**20 + low


class MergingGroup(Group):
    """Sums with the strategy's own reduction, for which every replica must be at the top level."""

    def _sum(self, vector: tf.Tensor) -> tf.Tensor:
        def reduce(strategy: tf.distribute.Strategy, value: Any) -> Any:
            return strategy.extended.batch_reduce_to("SUM", [(value, value)])[0]

        own = tf.identity(vector)  # Gives it a device, and tells it from the other replicas'.
        return tf.distribute.get_replica_context().merge_call(reduce, [own])
