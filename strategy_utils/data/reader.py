"""A step's input, read on the host: the global batch, or the batches of this task's replicas."""

from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.types import DataIterator
from strategy_utils.data import batches
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.padding import Padding
from strategy_utils.data.splitting import BatchInfo
from strategy_utils.runtime.jobs import Job

HOST = "/device:CPU:0"


class StepInput(NamedTuple):
    """Holds what one step reads.

    Attributes:
        more: Whether any task had a batch left. If not, the rest means nothing.
        batches: The global batch, or this task's rows of it if the pipeline is split. With an input
            function, one for each of this task's replicas; an empty one if its data has ended.
        total: The examples in the step, over all tasks.
        digest: A hash of a global batch that several tasks read, or of its cheap elements.
        counts: With an input function, the examples of each replica of the job.
        seconds: The wait for it, if each of those tasks had to decode it.
    """

    more: tf.Tensor
    batches: list[batches.Batch]
    total: tf.Tensor
    digest: tf.Tensor
    counts: tf.Tensor | None = None
    seconds: tf.Tensor | None = None


class Reader:
    """Reads steps' input from the iterators of cursors over one kind of data."""

    def __init__(self, cursor: Cursor, job: Job, same_shapes: bool) -> None:
        """With `same_shapes`, the replicas need batches of one width, or the very same batch."""
        source, self._tasks = cursor.source, job.communicator.group
        self.is_split = source.is_split
        is_read_by_all = not source.per_replica and (source.obstacle or not source.is_split)
        self._is_timed = self._tasks.size > 1 and source.decodes and is_read_by_all
        self._batches_read = job.health.stalls.batch_counter()
        self.per_replica, self._width, self._shapes = (
            source.per_replica,
            cursor.width,
            cursor.shapes,
        )
        self._has_end = source.per_replica or (source.length is None and not source.endless)
        varies = not all(part.shape.is_fully_defined() for part in batches.components(cursor.spec))
        self._compares = self._tasks.size > 1 and (self._has_end or (same_shapes and varies))
        is_dense = all(isinstance(part, tf.TensorSpec) for part in batches.leaves(cursor.spec))
        # The step is traced for a static number of rows, which the end of the data must not hide.
        is_static = is_dense and not (source.per_replica or source.is_split)
        self._rows_at_the_end = (is_static and batches.static_rows(cursor.spec)) or 0
        self.padding = None
        is_joined = source.per_replica and self._tasks.size * cursor.width > 1 and same_shapes
        if is_joined or self.is_split:
            self.padding = Padding(batches.with_ranks(cursor.spec, cursor.shapes), source.pipeline)

    def read(self, iterator: DataIterator) -> StepInput:
        if not self._is_timed:
            return self._read(iterator)
        start = tf.timestamp()
        with tf.control_dependencies([start]):
            read = self._read(iterator)
        with tf.control_dependencies(batches.components(read.batches)[:1]):
            return read._replace(seconds=tf.cast(tf.timestamp() - start, tf.float32))

    def _read(self, iterator: DataIterator) -> StepInput:
        shapes: list[Any] = [[0], [0, 2], *self._shapes] if self.is_split else self._shapes
        if self._has_end:
            optionals = [iterator.get_next_as_optional() for _ in range(self._width)]
            local = [batches.value_or_empty(x, shapes, self._rows_at_the_end) for x in optionals]
            more = tf.reduce_any([optional.has_value() for optional in optionals])
        else:
            local, more = [iterator.get_next()], tf.constant(True)
        if self.is_split:
            return self._own_rows(more, *local[0])
        local = [batches.with_ranks(batch, self._shapes) for batch in local]
        total, digest = tf.add_n(list(map(batches.rows, local))), tf.constant(0, tf.int64)
        if self._tasks.size > 1 and not self.per_replica:
            digest = batches.fingerprint(local[0])
        if self._tasks.size > 1:
            with tf.control_dependencies([total, *batches.components(local)[:1]]):
                self._batches_read.assign_add(1, read_value=False)
        if self.per_replica:
            return self._joined(more, local, digest)
        if not self._compares:
            return StepInput(more, local, total, digest)
        shapes = [tf.shape(part, tf.int64) for part in batches.components(local)]
        sent = [tf.cast(more, tf.int64), tf.cast(total, tf.int64), batches.fingerprint(shapes)]
        everyones = self._all_gather(tf.stack(sent))
        agree = tf.reduce_all(everyones == everyones[:1])
        return StepInput(more & agree, local, total, tf.where(agree, digest, self._tasks.index + 1))

    def _own_rows(self, more: tf.Tensor, info: BatchInfo, rows: batches.Batch) -> StepInput:
        """Returns this task's rows of a split pipeline's batch, as wide as the whole would be."""
        assert self.padding
        rows = batches.with_ranks(rows, self._shapes)
        total, digest = tf.unstack(tf.reduce_sum(info.size_and_hash[:1], 0), 2)
        with tf.control_dependencies([total]):
            self._batches_read.assign_add(1, read_value=False)
        shapes = [tf.cast(shape, tf.int64) for shape in self.padding.shapes(rows)]
        if self._has_end or shapes:
            sent = [total[None], *shapes]
            totals, *widths = tf.split(
                self._all_gather(tf.concat(sent, 0)), [x.shape[0] for x in sent], 1
            )
            agree = tf.reduce_all(totals == total)
            more, digest = more & agree, tf.where(agree, digest, self._tasks.index + 1)
            widest = [tf.cast(tf.reduce_max(each, 0), tf.int32) for each in widths]
            rows = self.padding.fitted(rows, widest)
        return StepInput(more, [rows], tf.cast(total, tf.int32), digest)

    def _joined(self, more: tf.Tensor, local: list[batches.Batch], digest: tf.Tensor) -> StepInput:
        """Returns an input function's batches as the consecutive parts of one global batch."""
        rows = list(map(batches.rows, local))
        shapes = [self.padding.shapes(batch) if self.padding else [] for batch in local]
        widest = [
            tf.reduce_max(tf.where(tf.stack(rows)[:, None] > 0, tf.stack(each), 0), 0)
            for each in zip(*shapes, strict=True)
        ]
        sent = [tf.cast(more, tf.int32)[None], tf.stack(rows), *widest]
        everyones = tf.cast(self._all_gather(tf.cast(tf.concat(sent, 0), tf.int64)), tf.int32)
        mores, counts, *widest = tf.split(everyones, [part.shape[0] for part in sent], 1)
        if self.padding:
            widest = [tf.reduce_max(each, 0) for each in widest]
            local = [self.padding.fitted(batch, widest) for batch in local]
        counts = tf.reshape(counts, [-1])
        return StepInput(tf.reduce_any(mores > 0), local, tf.reduce_sum(counts), digest, counts)

    def _all_gather(self, sent: tf.Tensor) -> tf.Tensor:
        """Gathers a vector from each task, as the rows of a matrix."""
        slots = tf.one_hot(self._tasks.index, self._tasks.size, dtype=tf.int64)[:, None] * sent
        return tf.reshape(self._tasks.sum(tf.reshape(slots, [-1])), [self._tasks.size, -1])
