"""Steps that several replicas take together: mirrored, multi-worker and TPU."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.types import DataIterator, Nest
from strategy_utils.data import batches
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.reader import HOST, Reader, StepInput
from strategy_utils.data.sources import LocalReplicas, Source
from strategy_utils.partition import RowRange
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import checks
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.nests import global_batch
from strategy_utils.training.replicas.parallel_step import Part
from strategy_utils.training.runners import graph_loop
from strategy_utils.training.runners.base import LoopResult, Rows
from strategy_utils.training.runners.graph_loop import LoopVariables
from strategy_utils.training.runners.pace import pace_of
from strategy_utils.training.runners.shared_step import SharedStep
from strategy_utils.training.step import Step


class _Predicted(NamedTuple):
    """A step's outputs: those for each local replica's real rows, or else the whole batch's."""

    own_rows: list[Nest]
    whole: list[Nest]


def _kept(predicted: _Predicted, rows: Rows) -> Nest:
    """Returns the outputs for this task's rows, or all of them if they are not one for each row."""
    if predicted.own_rows:
        return batches.concatenate(predicted.own_rows)
    (whole,) = predicted.whole
    if not batches.has_rows(whole, rows.total):
        return whole
    return batches.slice_rows(whole, rows.start, rows.start + rows.held)


def _with_rows(part: tf.Tensor, count: int) -> tf.Tensor:
    """Returns the part with `count` static rows. At the end of the data it has none."""
    shape = tf.concat([[count], tf.shape(part)[1:]], 0)
    filled = tf.cond(batches.rows(part) > 0, lambda: part, lambda: tf.zeros(shape, part.dtype))
    return tf.ensure_shape(filled, [count, *part.shape[1:]])


class SynchronousRunner:
    """Runs steps on replicas, from whole batches, a task's own rows, or an input function.

    Input is divided on the host. While one step runs, the next one's parts go to their devices.
    """

    seconds_per_loop = 0.25

    def __init__(self, step: Step) -> None:
        self.step, self.job = step, job_of(step.strategy)
        self._model, self._on_tpu = step.model, is_tpu(step.strategy)
        self._size = distribute.replica_count(step.strategy)
        self._mine = distribute.local_replicas(step.strategy)
        self._local_replicas = LocalReplicas(self._mine[0], self._mine[-1] + 1, self._size)

    def input_contexts(self) -> list[tf.distribute.InputContext]:
        context = self.job.context
        return [tf.distribute.InputContext(context.size, context.rank, self._size)]

    def cursor(self, source: Source) -> Cursor:
        return Cursor(source, len(self._mine), self._local_replicas)

    def build(self, cursor: Cursor) -> None:
        step, per_replica = self.step, cursor.source.per_replica
        spec = batches.with_ranks(cursor.spec, cursor.shapes)
        checks.check_synchronous_input(step, cursor)
        rows = (cursor.shapes[0][0] or 1) * (self._size if per_replica else 1)
        self._shared = SharedStep(step, spec, rows, per_replica, cursor.rows_differ)
        self.needs_whole_batch, self._spec = self._shared.needs_whole_batch, spec
        sample = self._first_batch(cursor) if per_replica else None
        self._example = None if sample is None else batches.slice_rows(sample, 0, 1)

        fixed = all(part.shape.is_fully_defined() for part in batches.components(spec))
        is_eager = step.is_eager
        # A TPU's steps need a trace for each shape, so batches that vary are read in Python.
        self._in_python = is_eager or (self._on_tpu and (per_replica or not fixed))
        self._in_python |= step.method == "predict_step"
        self._trace: Any = (lambda function, **_: function) if is_eager else graph_loop.Traced
        self._begin, self._end = self._trace(self._shared.begin), self._trace(self._shared.end)
        self._readings: dict[tuple[bool, bool], tuple[Any, ...]] = {}

    def _read_like(self, cursor: Cursor) -> None:
        """Takes the reader and the traces for a split pipeline, or for any other data."""
        is_split, trace = cursor.source.is_split, self._trace
        has_own_shapes = is_split or cursor.source.per_replica

        def for_any_batch(specs: tuple[StepInput]) -> tuple[StepInput]:
            """Tasks must trace together, though each may have its own shapes."""
            (read,) = specs
            if self._on_tpu or not has_own_shapes:
                return specs
            return (read._replace(batches=[batches.any_size(self._spec)] * len(read.batches)),)

        key = is_split, self._shared.is_checking
        if key not in self._readings:
            reader = Reader(cursor, self.job, same_shapes=self._shared.needs_same_shapes)
            read = trace(reader.read) if self.step.method == "predict_step" else reader.read
            one_step = trace(self._step_on, for_each_shape=self._on_tpu, loosened=for_any_batch)
            self._readings[key] = reader, read, trace(self._steps), one_step
        self._reader, self._read, self._call, self._one_step = self._readings[key]

    def session(self) -> AbstractContextManager[Any]:
        return running_state.session(self._model, self.job.context)

    def run(self, cursor: Cursor, count: int) -> LoopResult:
        self._read_like(cursor)
        return self._shared.run_call(lambda: self._run(cursor, count))

    def _run(self, cursor: Cursor, count: int) -> LoopResult:
        iterator = cursor.next_iterator()
        if not self._in_python:
            return graph_loop.result(*self._call(iterator, tf.constant(count)))
        carried, outputs, rows = LoopVariables.start(self.step), [], []
        self._begin()
        while carried.steps < count and pace_of(self.step).may_begin(carried.steps):
            with tf.device(HOST):
                read = self._read(iterator)
                carried = carried.with_digest(read.digest)
                if not read.more:
                    break
                if self._on_tpu:
                    read = read._replace(batches=[global_batch(self._reader, read, self.job)])
            results = self._one_step(read)
            is_prediction = self.step.method == "predict_step"
            carried = carried.after_step(read.total, {} if is_prediction else results)
            if is_prediction:
                outputs.append(results)
                rows.append(self._rows_of(read))
        if self.step.method != "predict_step":
            return graph_loop.result(carried, self._end(carried.logs))
        with tf.device(HOST):
            is_kept = cursor.source.keeps_outputs
            outputs = list(map(_kept, outputs, rows)) if is_kept else self._joined(outputs)
        return dataclasses.replace(graph_loop.result(carried, {}), outputs=outputs, rows=rows)

    # Building.

    def _first_batch(self, cursor: Cursor) -> batches.Batch | None:
        """Returns one batch on every task, which is empty only if no task has an example."""
        with tf.device(HOST):
            tasks = self.job.communicator.all_gather_tensors(
                "the first batch", [batches.components(batch) for batch in cursor.samples]
            )
            found = [batches.from_components(cursor.spec, each) for task in tasks for each in task]
            found = [batch for batch in found if batches.rows(batch)]
            return batches.concatenate_padded(found) if found else None

    # Steps.

    def _steps(self, iterator: DataIterator, count: tf.Tensor) -> Any:
        def fetch() -> Any:
            read = self._reader.read(iterator)
            return read._replace(batches=self._parts(read))

        self._shared.begin()
        with tf.device(HOST):
            first = fetch()
        like = batches.spec_of(first)

        def advance(carried: LoopVariables) -> LoopVariables:
            now = batches.from_components(like, list(carried.pending))
            with tf.device(HOST):
                fetched = tf.cond(
                    (carried.steps + 1 < count) & pace_of(self.step).may_begin(carried.steps + 1),
                    lambda: batches.components(fetch()),
                    lambda: batches.zero_components(like),
                )
            upcoming = self._sent(batches.from_components(like, fetched))
            logs = self._shared(now.batches)[0]
            return self._holding(carried.after_step(now.total, logs), upcoming)

        start = self._holding(LoopVariables.start(self.step), self._sent(first))
        carried = graph_loop.repeat(advance, start, count, self.step)._replace(pending=())
        return carried, self._shared.end(carried.logs)

    def _holding(self, carried: LoopVariables, read: StepInput) -> LoopVariables:
        pending = tuple(batches.components(read))
        if read.seconds is not None:
            carried = carried._replace(input_seconds=carried.input_seconds + read.seconds)
        return carried.with_digest(read.digest)._replace(more=read.more, pending=pending)

    def _sent(self, read: StepInput) -> StepInput:
        """Puts each part on its replica's device. A TPU takes its input only with a step."""
        if self._on_tpu:
            return read
        parts = []
        devices = self.step.strategy.extended.worker_devices  # type: ignore[union-attr]
        for part, device in zip(read.batches, devices, strict=True):
            with tf.device(device):
                copies = list(map(tf.identity, batches.components(part)))
            parts.append(batches.from_components(part, copies))
        return read._replace(batches=parts)

    def _step_on(self, read: StepInput) -> Any:
        """Runs one step, and returns its logs or its `_Predicted`."""
        with tf.device(HOST):
            parts = self._parts(read)
        results = self._shared(parts)
        if self.step.method != "predict_step":
            return results[0]
        if not self._shared.predicts_own_rows(parts):
            return _Predicted([], [results[0]])
        return _Predicted(list(map(Part.real_rows_of, parts, results)), [])

    def _parts(self, read: StepInput) -> list[Part]:
        if self._on_tpu:
            return self._shared.cut(read.batches[0])
        if self._reader.is_split:
            return self._split_parts(read)
        if self._shared.needs_whole_batch:
            return self._shared.cut(global_batch(self._reader, read, self.job))
        with tf.control_dependencies(
            [x for own in read.batches for x in batches.same_rows_checks(own)]
        ):
            return (
                self._own_parts(read)
                if self._reader.per_replica
                else self._shared.cut(read.batches[0])
            )

    def _split_parts(self, read: StepInput) -> list[Part]:
        """Makes from this task's rows the parts that `cut` would have made of the global batch."""
        (rows,), size = read.batches, self._size
        total = batches.static_rows(self._spec)
        if (
            total
            and total % size == 0
            and all(isinstance(x, tf.Tensor) for x in batches.leaves(rows))
        ):
            count = total // size
            rows = batches.map_parts(lambda x: _with_rows(x, count * len(self._mine)), rows)
            starts = range(0, count * len(self._mine), count)
            return [Part(batches.slice_rows(rows, start, start + count)) for start in starts]
        parts, ranges = [], [RowRange.of(read.total, index, size) for index in self._mine]
        for own in ranges:
            offset = tf.where(own.count > 0, own.start - ranges[0].start, 0)
            held = batches.slice_rows(rows, offset, offset + own.local_count)
            parts.append(Part(held, tf.stack([own.start, own.count, own.total])))
        return parts

    def _own_parts(self, read: StepInput) -> list[Part]:
        """Returns the parts of this task's replicas, from an input function's batches."""
        parts, padding, counts = [], self._reader.padding, read.counts
        assert counts is not None
        for index, own in zip(self._mine, read.batches, strict=True):
            example = self._example
            if padding and example is not None:
                example = padding.fitted(example, padding.shapes(own))
            shard = tf.stack([tf.reduce_sum(counts[:index]), counts[index], read.total])
            parts.append(Part(batches.or_else(own, example), shard, counts))
        return parts

    # Predictions.

    def _rows_of(self, read: StepInput) -> Rows:
        total, edges = int(read.total), (self._local_replicas.first, self._local_replicas.stop)
        if read.counts is None:
            start, stop = (self._local_replicas.start_of(replica, total) for replica in edges)
        else:
            start, stop = (int(read.counts.numpy()[:replica].sum()) for replica in edges)
        return Rows(start, stop - start, total)

    def _joined(self, steps: list[_Predicted]) -> list[Any]:
        """Returns each step's predictions from every task, in the order of the replicas."""
        is_chief = self.job.context.is_chief
        with tf.device(HOST):
            sent = (step.own_rows + step.whole * is_chief for step in steps)
            own = [[batches.components(output) for output in outputs] for outputs in sent]
            tasks = self.job.communicator.all_gather_tensors("predict", own)
            loose = batches.any_size(self.step.output_spec, lambda axis: False)
            found = (
                [batches.from_components(loose, each) for task in step for each in task]
                for step in zip(*tasks, strict=True)
            )
            return [batches.concatenate(outputs) for outputs in found]
