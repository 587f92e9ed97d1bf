"""Steps that several replicas take together: mirrored, multi-worker and TPU."""

import dataclasses
import random
import warnings
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils import logs
from strategy_utils._compat import distribute
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import DataIterator, Spec
from strategy_utils._compat.versions import raise_if_moved
from strategy_utils._patches import model_calls
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import batch_statistics, checks, consistency
from strategy_utils.training.data import batches
from strategy_utils.training.data.cursor import Cursor
from strategy_utils.training.data.reader import HOST, Reader, StepInput
from strategy_utils.training.data.shards import Shard
from strategy_utils.training.data.sources import Source
from strategy_utils.training.planning.plan import Plan, Way, make_plan
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.declared_step import DeclaredStep
from strategy_utils.training.replicas.divided_step import DividedStep
from strategy_utils.training.replicas.nests import global_batch
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds
from strategy_utils.training.replicas.undivided_step import UndividedStep
from strategy_utils.training.runners import graph_loop
from strategy_utils.training.runners.base import LoopResult
from strategy_utils.training.runners.graph_loop import LoopVariables
from strategy_utils.training.runners.pace import pace_of
from strategy_utils.training.step import Step

_STEPS: dict[Way, type[ParallelStep]] = {
    Way.DIVIDED: DividedStep,
    Way.DECLARED: DeclaredStep,
    Way.UNDIVIDED: UndividedStep,
}


class SynchronousRunner:
    """Every task reads every global batch, or with an input function its own batches.

    Input is divided on the host. While one step runs, the next one's parts go to their devices.
    """

    seconds_per_loop = 0.25

    def __init__(self, step: Step) -> None:
        self.step, self.job = step, job_of(step.strategy)
        self._model, self._on_tpu = step.model, is_tpu(step.strategy)
        self._size = distribute.replica_count(step.strategy)
        self._mine = distribute.local_replicas(step.strategy)

    def input_contexts(self) -> list[tf.distribute.InputContext]:
        context = self.job.context
        return [tf.distribute.InputContext(context.size, context.rank, self._size)]

    def cursor(self, source: Source) -> Cursor:
        return Cursor(source, len(self._mine))

    def build(self, cursor: Cursor) -> None:
        step, per_replica = self.step, cursor.source.per_replica
        spec = batches.with_ranks(cursor.spec, cursor.shapes)
        checks.check_synchronous_input(step, cursor)
        with batch_statistics.marked(self._model):
            self._build_step(spec, per_replica)
        checks.check_step(step)
        consistency.compare_steps(self.job, step)
        rows = (cursor.shapes[0][0] or 1) * (self._size if per_replica else 1)
        plan = make_plan(step, rows, per_replica, cursor.rows_differ)
        checks.check_plan(step, plan)
        communicator = self.job.communicator
        communicator.require_same("tracing", {"what the replicas exchange": plan.exchanges})

        seeds = Seeds(*communicator.all_gather_object("seeding", _seeds())[0])
        self._global_seeds = model_calls.GlobalSeeds(
            step.seed_generator, lambda own: communicator.all_gather_object("seeding", own)[0]
        )
        self._shared = _STEPS[plan.way](step, plan, seeds)
        self._undivided = UndividedStep(step, plan, seeds)
        self._reader = Reader(cursor, self.job, same_shapes=plan.way is not Way.DECLARED)
        self._announce(plan)
        sample = self._first_batch(cursor) if per_replica else None
        self._example = None if sample is None else batches.slice_rows(sample, 0, 1)

        fixed = all(part.shape.is_fully_defined() for part in batches.components(spec))
        is_eager = self._model.run_eagerly or tf.config.functions_run_eagerly()
        # A TPU's steps need a trace for each shape, so batches that vary are read in Python.
        self._in_python = is_eager or (self._on_tpu and (per_replica or not fixed))
        self._in_python |= step.method == "predict_step"
        trace: Any = (lambda function, **_: function) if is_eager else graph_loop.Traced
        self._call = trace(self._steps)
        self._begin, self._end = trace(self._shared.begin), trace(self._shared.end)
        self._read = (
            trace(self._reader.read) if step.method == "predict_step" else self._reader.read
        )

        def for_any_batch(specs: tuple[StepInput]) -> tuple[StepInput]:
            """Tasks must trace together, and an input function gives each its own shapes."""
            (read,) = specs
            if self._on_tpu or not per_replica:
                return specs
            return (read._replace(batches=[batches.any_size(spec)] * len(read.batches)),)

        self._one_step = trace(self._step_on, for_each_shape=self._on_tpu, loosened=for_any_batch)

    def session(self) -> AbstractContextManager[Any]:
        return running_state.session(self._model, self.job.context)

    def run(self, cursor: Cursor, count: int) -> LoopResult:
        self._global_seeds.take()
        result = self._run(cursor, count)
        self._global_seeds.give_back()
        return result

    def _run(self, cursor: Cursor, count: int) -> LoopResult:
        iterator = cursor.next_iterator()
        if not self._in_python:
            return graph_loop.result(*self._call(iterator, tf.constant(count)))
        carried, outputs = LoopVariables.start(self.step), []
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
        if self.step.method != "predict_step":
            return graph_loop.result(carried, self._end(carried.logs))
        return dataclasses.replace(graph_loop.result(carried, {}), outputs=self._joined(outputs))

    # Building.

    def _build_step(self, spec: Spec, per_replica: bool) -> None:
        try:
            self.step.build(batches.any_size(spec))
        except Exception as error:
            raise_if_moved(error)
            if per_replica or not all(map(batches.static_rows, batches.leaves(spec))):
                checks.require_traceable(self.step)
                raise
            self.step.needs_static_rows = True
        if self.step.needs_static_rows:
            self.step.build(spec)

    def _announce(self, plan: Plan) -> None:
        """What a model's training step has said, its other steps do not repeat."""
        for note in logs.not_yet_said(self._model, plan.notes):
            log.info("%s", note)
        for warning in logs.not_yet_said(self._model, plan.warnings):
            warnings.warn(warning, stacklevel=2)

    def _first_batch(self, cursor: Cursor) -> batches.Batch | None:
        """The same on every task, and with no example only if no task has one."""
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
            logs = self._sharing(now.batches)(now.batches)[0]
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
        """With each part on its replica's device. A TPU takes its input only with a step."""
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
        """One step's logs, or each local replica's predictions for its real rows."""
        with tf.device(HOST):
            parts = self._parts(read)
        shared = self._sharing(parts)
        results = shared(parts)
        if self.step.method != "predict_step":
            return results[0]
        if not shared.predicts_own_rows:
            return results[:1] if self.job.context.is_chief else []
        return [
            result if part.place is None else batches.slice_rows(result, 0, part.place[1])
            for result, part in zip(results, parts, strict=True)
        ]

    def _sharing(self, parts: list[Part]) -> ParallelStep:
        return self._undivided if isinstance(parts[0], _UndividedPart) else self._shared

    def _parts(self, read: StepInput) -> list[Part]:
        if self._on_tpu:
            return self._cut(read.batches[0])
        plan = self._shared.plan
        if plan.way is Way.UNDIVIDED or plan.rows_differ:
            return self._cut(global_batch(self._reader, read, self.job))
        with tf.control_dependencies(
            [x for own in read.batches for x in batches.same_rows_checks(own)]
        ):
            return self._own_parts(read) if self._reader.per_replica else self._cut(read.batches[0])

    def _own_parts(self, read: StepInput) -> list[Part]:
        """From an input function."""
        parts, padding, counts = [], self._reader.padding, read.counts
        assert counts is not None
        for index, own in zip(self._mine, read.batches, strict=True):
            example = self._example
            if padding and example is not None:
                example = padding.fitted(example, padding.shapes(own))
            shard = tf.stack([tf.reduce_sum(counts[:index]), counts[index], read.total])
            parts.append(Part(batches.or_else(own, example), shard, counts))
        return parts

    def _cut(self, batch: batches.Batch) -> list[Part]:
        shards = [Shard.of(batch, index, self._size) for index in self._mine]
        if self._shared.plan.way is Way.UNDIVIDED or (self._on_tpu and not shards[0].is_even):
            return [_UndividedPart(batch)] * len(shards)
        if self._shared.plan.rows_differ:
            return [Part(batch, tf.stack([x.start, x.count, x.total])) for x in shards]
        parts = [shard.take(batch) for shard in shards]
        # A slice of a sparse tensor has no static size.
        is_even = shards[0].is_even and batches.static_rows(parts[0]) is not None
        return [
            Part(own, None if is_even else tf.stack([shard.start, shard.count, shard.total]))
            for own, shard in zip(parts, shards, strict=True)
        ]

    def _joined(self, steps: list[list[Any]]) -> list[Any]:
        """Each step's predictions from every task, in the order of the replicas."""
        with tf.device(HOST):
            own = [[batches.components(output) for output in outputs] for outputs in steps]
            tasks = self.job.communicator.all_gather_tensors("predict", own)
            loose = batches.any_size(self.step.output_spec, lambda axis: False)
            found = (
                [batches.from_components(loose, each) for task in step for each in task]
                for step in zip(*tasks, strict=True)
            )
            return [batches.concatenate(outputs) for outputs in found]


class _UndividedPart(Part):
    """A whole batch for every replica: see `UndividedStep`."""


def _seeds() -> tuple[int, int, int]:
    seed, draw = tf_compat.global_seed(), random.SystemRandom().getrandbits
    if seed is None:
        return tf_compat.default_seed(), draw(30), draw(30)
    return seed, 0, random.Random(seed).getrandbits(30)
