"""Builds a graph's collectives: a sum, a gather and an all-to-all over a group of devices.

They are TensorFlow's raw ops, which unlike `merge_call` work inside `cond`, `while_loop` and a
nested `tf.function`, and are the same for every collective back end.

TensorFlow ranks a group's members in an order of its own: tasks by their names as text, and a
task's GPUs along their links. A gather and an all-to-all undo that order.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.graphs import current_graph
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
# Nothing overlaps the last bucket, so it should be small, but a ring cuts it into a message for
# each member. An NCCL collective drains the queue of kernels, so there buckets hold 25 MB.
_MESSAGE_VALUES, _NCCL_BUCKET_VALUES = 1 << 17, 25 << 18


class InstanceKeys:
    """Numbers the collectives of a trace. Every member of a group counts from the same start."""

    unused = 1_000_000_000  # Far above the keys that strategies count up from 1.

    def __init__(self, start: int | None = None) -> None:
        self._next = start

    def take(self, count: int) -> int:
        """Reserves `count` keys, and returns the first."""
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
        lanes: Variables that take the token's place, in turn, for collectives in the background.
        order: What `learn_order` gives, once that is known.
    """

    index: Count
    size: int
    key: int = 0
    token: tf.Tensor | None = None
    hint: str = "ring"
    keys: InstanceKeys = dataclasses.field(default_factory=InstanceKeys)
    device: str | None = None
    are_hosts: bool = False
    lanes: Iterator[tf.Variable] | None = None
    is_in_background: bool = False
    order: tuple[int, ...] | None = None

    @property
    def is_tpu(self) -> bool:
        return False

    @property
    def uses_nccl(self) -> bool:
        return self.hint == "nccl"

    @property
    def bucket_values(self) -> int:
        """Returns how many values should travel together."""
        if self.uses_nccl:
            return _NCCL_BUCKET_VALUES
        return min(_MESSAGE_VALUES * self.size, _MOST_VALUES)

    def in_background(self) -> "Group":
        """Returns the group with other chains of collectives. NCCL's must stay in one chain."""
        if self.uses_nccl or self.lanes is None:
            return self
        return dataclasses.replace(self, is_in_background=True)

    def learn_order(self) -> tf.Tensor:
        """Returns the members' numbers, in the order in which TensorFlow ranks them."""
        with self._on_device():
            return tf.cast(
                self._gather_by_rank(tf.constant([self.index], tf.int64))[:, 0], tf.int32
            )

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns the sum over the members, whose vectors have one size. Booleans are or-ed."""
        if self.size == 1 or vector.shape[0] == 0:
            return vector
        with self._on_device():
            total = self._sum(tf.cast(vector, self.carrier(vector.dtype)))
        return tf.cast(tf.ensure_shape(total, vector.shape), vector.dtype)

    def gather(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns a matrix whose row `i` is member `i`'s vector. Their vectors have one size."""
        with self._on_device():
            return self._reordered(self._gather_by_rank(vector), tf.math.invert_permutation)

    def all_to_all(self, rows: tf.Tensor) -> tf.Tensor:
        """Sends row `i` to member `i`, and returns a tensor whose row `i` comes from it."""
        with self._on_device():
            sent = self._reordered(tf.cast(rows, self.carrier(rows.dtype)), tf.identity)
            sent, key = self._keyed(sent, _FINE_SIZES)
            # NCCL's all-to-all reaches only the devices of one process.
            wiring = self._wiring(key) | {"communication_hint": "ring"}
            swapped = tf.raw_ops.CollectiveAllToAllV2(input=sent, **wiring)[:, : tf.shape(rows)[1]]
            return tf.cast(self._reordered(swapped, tf.math.invert_permutation), rows.dtype)

    def carrier(self, dtype: tf.DType) -> tf.DType:
        """Returns the type in which values travel: one that every back end sums, on GPUs too."""
        if dtype.is_floating:
            return tf.float64 if dtype == tf.float64 else tf.float32
        return tf.int64

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return tf.device(self.device) if self.device else contextlib.nullcontext()

    def _gather_by_rank(self, vector: tf.Tensor) -> tf.Tensor:
        sent, key = self._keyed(tf.cast(vector, self.carrier(vector.dtype)))
        rows = tf.raw_ops.CollectiveGatherV2(input=sent, **self._wiring(key))
        rows = tf.reshape(rows, [self.size, -1])
        rows = rows[:, : tf.size(vector)] if vector.shape[0] is None else rows
        return tf.cast(tf.ensure_shape(rows, [self.size, vector.shape[0]]), vector.dtype)

    def _reordered(self, rows: tf.Tensor, permute: Callable[[Any], tf.Tensor]) -> tf.Tensor:
        if self.order == tuple(range(self.size)):
            return rows
        return tf.gather(rows, permute(self.order or self.learn_order()))

    def _sum(self, vector: tf.Tensor) -> tf.Tensor:
        size = vector.shape[0]
        if size is not None and self.are_hosts and self.size * size <= _FEW_VALUES:
            # A gather goes round the ring once, not twice. All add its rows in one order.
            return functools.reduce(tf.add, tf.unstack(self._gather_by_rank(vector)))
        if size is not None and size > _MOST_VALUES and not self.uses_nccl:
            sizes = [min(_MOST_VALUES, size - start) for start in range(0, size, _MOST_VALUES)]
            return tf.concat(list(map(self._sum, tf.split(vector, sizes))), 0)
        own, key = self._keyed(vector)
        total = tf.raw_ops.CollectiveReduceV2(
            input=own, merge_op="Add", final_op="Id", **self._wiring(key)
        )
        return total[: tf.size(vector)] if size is None else total

    def _keyed(self, x: tf.Tensor, sizes: np.ndarray = _SIZES) -> tuple[tf.Tensor, Count]:
        """Returns `x`, with its last axis padded if that varies, and the key for its size."""
        if x.shape[-1] is not None:
            return x, self.keys.take(1)
        size = tf.shape(x)[-1]
        place = tf.reduce_sum(tf.cast(size > sizes, tf.int32))
        padding = tf.zeros([*x.shape[:-1], tf.constant(sizes)[place] - size], x.dtype)
        return tf.concat([x, padding], -1), self.keys.take(len(sizes)) + place

    def _wiring(self, key: Count) -> dict[str, Any]:
        lanes = self.lanes if self.is_in_background else None
        return {
            "group_size": self.size,
            "group_key": self.key,
            "instance_key": key,
            "ordering_token": [next(lanes).handle if lanes else self.token],
            "communication_hint": self.hint,
        }


class TPUGroup(Group):
    """The replicas of a TPU, which sum 32-bit numbers only."""

    @property
    def is_tpu(self) -> bool:
        return True

    def carrier(self, dtype: tf.DType) -> tf.DType:
        return tf.float32 if dtype.is_floating else tf.int64 if dtype.size > 4 else tf.int32

    def _sum(self, vector: tf.Tensor) -> tf.Tensor:
        if vector.dtype != tf.int64:
            return tf.compat.v1.tpu.cross_replica_sum(vector)
        digits = tf.cast(tf.stack([vector // 2**20, vector % 2**20]), tf.int32)
        high, low = tf.unstack(tf.cast(tf.compat.v1.tpu.cross_replica_sum(digits), tf.int64))
        return high * 2**20 + low


@dataclasses.dataclass
class MergingGroup(Group):
    """Sums floats of a fixed size with the strategy's own reduction, in the graph `top_level`.

    That reduction needs every replica to be there, and not in a branch. Eagerly it sums anything.
    """

    top_level: tf.Graph | None = None

    def _sum(self, vector: tf.Tensor) -> tf.Tensor:
        def reduce(strategy: tf.distribute.Strategy, value: Any) -> Any:
            return strategy.extended.batch_reduce_to("SUM", [(value, value)])[0]

        is_plain = vector.dtype.is_floating and vector.shape.is_fully_defined()
        if not tf.executing_eagerly() and not (is_plain and current_graph() is self.top_level):
            return super()._sum(vector)
        own = tf.identity(vector)  # Gives it a device, and tells it from the other replicas'.
        return tf.distribute.get_replica_context().merge_call(reduce, [own])
