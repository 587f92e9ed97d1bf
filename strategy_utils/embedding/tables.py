"""Tables whose rows are divided, in contiguous shards, among the workers or the ps tasks."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils import differentiable_collectives, partition
from strategy_utils._compat import distribute
from strategy_utils._compat.types import Gradient, Variable
from strategy_utils._patches import variable_creation
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils._patches.virtual_variable import VirtualVariable
from strategy_utils.embedding.routing import Route
from strategy_utils.partition import RowRange
from strategy_utils.runtime import replica, variable_io
from strategy_utils.runtime.jobs import job_of

_HOST = "/device:CPU:0"


class ShardedTable(VirtualVariable):
    """A table that Keras sees as one variable. Reading or assigning it whole takes every task.

    Attributes:
        bounds: Shard `i` has the rows from `bounds[i]` to `bounds[i + 1]`.
        shards: The variables of the shards that this task can reach, by number.
    """

    def __init__(self, stand_in: Variable, bounds: list[int], name: str, trainable: bool) -> None:
        """Creates the shards, filled with zeros."""
        self.bounds, self.shards = bounds, {}
        self._job = job_of(distribute.strategy_of_variable(stand_in))
        rest = stand_in.shape.as_list()[1:]
        with outside_scope():
            super().__init__(stand_in, [bounds[-1], *rest], name, trainable)
            for number, device in self._places():
                with tf.device(device):
                    zeros = tf.zeros([bounds[number + 1] - bounds[number], *rest], self.dtype)
                    self.shards[number] = tf.Variable(
                        zeros, trainable=False, name=f"{name}_{number}"
                    )

    def _places(self) -> list[tuple[int, str]]:
        raise NotImplementedError

    def held_rows(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the rows of a vector of ids, with zeros for those that this replica lacks."""
        raise NotImplementedError

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the rows of a vector of ids that is the same on every replica."""
        raise NotImplementedError

    def scatter_add(self, sparse_delta: tf.IndexedSlices, **_: Any) -> None:
        """Adds to rows, each once. Every replica must pass at least the rows that it holds."""
        raise NotImplementedError

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """Returns the rows at `indices`, which is what `tf.gather` calls."""
        indices, current = tf.convert_to_tensor(indices), replica.current()
        ids = tf.cast(tf.reshape(indices, [-1]), tf.int64)
        if current is None and tf.executing_eagerly():
            rows = self._lookup_from_python(ids)
        elif current is None:
            rows = self.exported_rows(
                ids,
                "A ShardedEmbedding on a cluster runs only in fit, evaluate and predict, in an "
                "eager call on every task, or once it has been exported.",
            )
        elif current.rows is None or current.group.size == 1:
            rows = self._with_gradient(self._lookup_in_step(ids), ids)
        else:
            (part,), _ = differentiable_collectives.row_ranges(current.group, [ids], current.rows)
            (all_ids,) = differentiable_collectives.gather(current.group, part, [ids])
            whole = self.lookup(all_ids)
            rows = part.cut(whole) if part.is_even else whole[part.start : part.start + part.count]
            rows = tf.pad(rows, [[0, tf.size(ids) - tf.shape(rows)[0]], [0, 0]])
            rows = self._with_gradient(rows, ids)
        rows = tf.reshape(rows, tf.concat([tf.shape(indices), self.shape[1:]], 0))
        return tf.ensure_shape(rows, indices.shape.concatenate(self.shape[1:]))

    def _with_gradient(self, values: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        def gradient(upstream: Gradient) -> tuple[None, tf.IndexedSlices]:
            shape = tf.constant(self.shape.as_list(), tf.int64)
            return None, tf.IndexedSlices(tf.convert_to_tensor(upstream), ids, shape)

        attach = tf.custom_gradient(lambda rows, carrier: (tf.identity(rows), gradient))
        return attach(tf.stop_gradient(values), self.carrier())

    def _lookup_in_step(self, ids: tf.Tensor) -> tf.Tensor:
        return self.lookup(ids)

    def _lookup_from_python(self, ids: tf.Tensor) -> tf.Tensor:
        return self.lookup(ids)

    def read_pieces(self) -> Iterator[tf.Tensor]:
        for shard in self.shards.values():
            yield from variable_io.read_pieces(shard)

    def write_piece(self, start: int, piece: tf.Tensor) -> None:
        for number, shard in self.shards.items():
            first = self.bounds[number]
            low, high = max(first, start), min(self.bounds[number + 1], start + len(piece))
            if low < high:
                variable_io.write_piece(shard, low - first, piece[low - start : high - start])

    def held_shards(self) -> list[Variable]:
        return list(self.shards.values())

    def held_runs(self) -> list[range]:
        """Returns the ranges of rows that this task stores."""
        return [range(self.bounds[number], self.bounds[number + 1]) for number in self.shards]

    def whole(self) -> tf.Tensor:
        values, start = np.empty(self.shape, self.dtype.as_numpy_dtype), 0
        with self._job.health.guard("reading a ShardedEmbedding"), tf.device(None):
            for piece in self.read_pieces():
                values[start : start + len(piece)], start = piece, start + len(piece)
            with tf.device(variable_io.own_host()):
                return tf.convert_to_tensor(values)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> "ShardedTable":
        with tf.device(None), tf.device(variable_io.own_host()):
            value = tf.convert_to_tensor(value, self.dtype)
            self.shape.assert_is_compatible_with(value.shape)
            rows = variable_io.rows_per_piece(self.shape.as_list(), self.dtype)
            for start in range(0, len(value), rows):
                self.write_piece(start, value[start : start + rows])
        return self

    def new_slot(self, small: Variable) -> "ShardedTable | None":
        """Returns an optimizer slot that is sharded like this table, initialised like `small`.

        `small` is the slot that the optimizer has made for the stand-in. The result is None unless
        that is a copy of the weights, or one row repeated.
        """
        values = small.numpy()
        is_copy = np.array_equal(values, self.stand_in.numpy())
        if not is_copy and (values != values[:1]).any():
            return None
        slot = type(self)(small, self.bounds, f"{self.name.partition(':')[0]}_slot", False)
        if not values.any():
            return slot
        for number, shard in slot.shards.items():
            with tf.device(shard.device):
                if is_copy:
                    shard.assign(self.shards[number])
                    continue
                rows = variable_io.rows_per_piece(shard.shape.as_list(), shard.dtype)
                for start in range(0, shard.shape[0], rows):
                    piece = tf.repeat(values[:1], min(rows, shard.shape[0] - start), 0)
                    variable_io.write_piece(shard, start, piece)
        return slot


class WorkerTable(ShardedTable):
    """A table with one shard in each worker's host memory, served by its first replica."""

    def _places(self) -> list[tuple[int, str]]:
        return [(self._job.context.rank, _HOST)]

    def _locate(self, ids: tf.Tensor) -> tuple[tf.Variable, tf.Tensor, tf.Tensor]:
        """Returns the local shard, the positions of the ids that it holds, and their rows in it."""
        ((number, shard),) = self.shards.items()
        low, high = self.bounds[number : number + 2]
        places = tf.where((ids >= low) & (ids < high) & self._is_keeper())
        return shard, places, tf.gather_nd(ids, places) - low

    def _is_keeper(self) -> bool | tf.Tensor:
        return replica.required().leads_process if replica.current() else True

    def held_rows(self, ids: tf.Tensor) -> tf.Tensor:
        shape = tf.concat([tf.shape(ids, tf.int64), self.shape.as_list()[1:]], 0)
        values = tf.zeros(shape, self.dtype)
        if self._is_keeper() is not False:
            with tf.device(_HOST):
                shard, places, rows = self._locate(ids)
                values = tf.scatter_nd(places, tf.gather(shard, rows), shape)
        return tf.ensure_shape(values, [ids.shape[0], *self.shape[1:]])

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        return partition.all_reduce(replica.required().group, [self.held_rows(ids)])[0]

    def _route(self, ids: tf.Tensor) -> Route:
        group = replica.required().group
        owners = tf.searchsorted(tf.constant(self.bounds[1:-1], ids.dtype), ids, "right")
        return Route(group, owners * (group.size // self._job.context.size))

    def _lookup_in_step(self, ids: tf.Tensor) -> tf.Tensor:
        def from_owners(rows: RowRange, local_ids: tf.Tensor) -> list[tf.Tensor]:
            distinct, places = tf.unique(local_ids)
            route = self._route(distinct)
            return [tf.gather(route.answer(self.held_rows(route.send(distinct))), places)]

        return partition.on_local_rows(lambda ids: [self.lookup(ids)], from_owners, [ids], True)[0]

    def for_owners(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        def routed(rows: RowRange, ids: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
            count = rows.if_any(tf.size(ids))
            route = self._route(ids[:count])
            return [route.send(ids[:count]), route.send(values[:count])]

        def unchanged(*parts: tf.Tensor) -> list[tf.Tensor]:
            return [
                x
                if tf.executing_eagerly()
                else tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]])
                for x in parts
            ]

        values = tf.ensure_shape(gradient.values, [None, *self.shape[1:]])
        ids, values = partition.on_local_rows(unchanged, routed, [gradient.indices, values], False)
        return tf.IndexedSlices(values, ids)

    def scatter_add(self, sparse_delta: tf.IndexedSlices, **_: Any) -> None:
        if self._is_keeper() is not False:
            with tf.device(_HOST):
                shard, places, rows = self._locate(sparse_delta.indices)
                shard.scatter_add(tf.IndexedSlices(tf.gather_nd(sparse_delta.values, places), rows))

    def _lookup_from_python(self, ids: tf.Tensor) -> tf.Tensor:
        topic, communicator = "calling a ShardedEmbedding", self._job.communicator
        with self._job.health.guard(topic):
            asked = communicator.all_gather_tensors(topic, [ids])
            answers = communicator.all_gather_tensors(topic, [self.held_rows(x) for (x,) in asked])
        return tf.add_n([answer[communicator.rank] for answer in answers])

    def read_pieces(self) -> Iterator[tf.Tensor]:
        rows = variable_io.rows_per_piece(self.shape.as_list(), self.dtype)
        for owner, (low, high) in enumerate(itertools.pairwise(self.bounds)):
            held = variable_io.read_pieces(self.shards[owner]) if owner in self.shards else iter(())
            for _ in range(low, high, rows):
                sent = list(itertools.islice(held, 1))
                topic = "reading a ShardedEmbedding"
                yield self._job.communicator.all_gather_tensors(topic, sent)[owner][0]


class ServerTable(ShardedTable):
    """A table whose shards are placed round-robin on the ps tasks, which gather the rows."""

    def _places(self) -> list[tuple[int, str]]:
        assert self._job.context.cluster
        servers = itertools.cycle(self._job.context.cluster.with_role("ps"))
        numbered = zip(range(len(self.bounds) - 1), servers, strict=False)
        return [(number, f"/job:ps/task:{server.index}{_HOST}") for number, server in numbered]

    def _by_shard(
        self, ids: tf.Tensor, values: tf.Tensor
    ) -> Iterator[tuple[tf.Variable, tf.Tensor, tf.Tensor]]:
        """Yields each shard, with the rows in it that `ids` name and their entries of `values`."""
        owners = tf.searchsorted(tf.constant(self.bounds[1:], ids.dtype), ids, "right")
        parts = (tf.dynamic_partition(x, owners, len(self.shards)) for x in (ids, values))
        for (number, shard), rows, entries in zip(self.shards.items(), *parts, strict=True):
            yield shard, rows - self.bounds[number], entries

    def lookup(self, ids: tf.Tensor) -> tf.Tensor:
        parts = list(self._by_shard(ids, tf.range(tf.size(ids))))
        values = [tf.gather(shard, rows) for shard, rows, _ in parts]
        return tf.dynamic_stitch([places for _, _, places in parts], values)

    held_rows = lookup

    def scatter_add(self, sparse_delta: tf.IndexedSlices, **_: Any) -> None:
        for shard, rows, values in self._by_shard(sparse_delta.indices, sparse_delta.values):
            shard.scatter_add(tf.IndexedSlices(values, rows))


def sharded_table(shape: tuple[int, int], dtype: str, name: str) -> ShardedTable | None:
    """Returns a table of zeros, or None if the strategy has no tasks to divide it among."""
    strategy = tf.distribute.get_strategy()
    job = job_of(strategy)
    kind: type[ShardedTable] = WorkerTable
    count = job.context.size
    if job.context.cluster and isinstance(strategy, tf.distribute.ParameterServerStrategy):
        partitioner, kind = job.partitioner, ServerTable
        count = len(job.context.cluster.with_role("ps"))
        count = partitioner(tf.TensorShape(shape), tf.as_dtype(dtype))[0] if partitioner else count
        count = min(count, shape[0])
    elif count == 1:
        return None
    with tf.init_scope(), outside_scope():
        # Its rows differ, so that `new_slot` can tell a copy of them from a constant.
        values = tf.cast(tf.linspace([1.0] * shape[1], [2.0] * shape[1], shape[1] + 1), dtype)
        with strategy.scope(), variable_creation.unpartitioned(strategy):
            stand_in = tf.Variable(values, name=name)
        return kind(
            stand_in, [-(-shape[0] * part // count) for part in range(count + 1)], name, True
        )
