"""Steps on whole batches, on one device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.types import DataIterator, Logs, Nest
from strategy_utils.data import batches
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.reader import Reader
from strategy_utils.data.sources import Source
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.nests import global_batch
from strategy_utils.training.runners import graph_loop
from strategy_utils.training.runners.base import LoopResult, Rows
from strategy_utils.training.runners.lone_step import LoneStep
from strategy_utils.training.runners.pace import pace_of
from strategy_utils.training.step import Step


class SingleDeviceRunner:
    """Runs steps on one device. Where there are several tasks, each of them takes every step."""

    seconds_per_loop = 0.25
    needs_whole_batch = True

    def __init__(self, step: Step, device: str | None) -> None:
        self.step, self.device, self.job = step, device, job_of(step.strategy)

    def input_contexts(self) -> list[tf.distribute.InputContext]:
        context, replicas = self.job.context, distribute.replica_count(self.step.strategy)
        return [tf.distribute.InputContext(context.size, context.rank, replicas)]

    def cursor(self, source: Source) -> Cursor:
        return Cursor(source, len(distribute.local_replicas(self.step.strategy)))

    def build(self, cursor: Cursor) -> None:
        is_joined = cursor.source.per_replica and distribute.replica_count(self.step.strategy) > 1
        spec = batches.any_size(cursor.spec) if is_joined else cursor.spec
        self._lone = LoneStep(self.step, self.device, spec, lambda: cursor.samples[0])
        self._reader = Reader(cursor, self.job, same_shapes=True)
        self._reads_plainly = self.job.context.size == 1 and not is_joined
        self._has_end = cursor.source.length is None and not cursor.source.endless
        function: Callable[..., Nest] = self._steps
        if self.step.method == "predict_step":
            function = self._lone
        self._call = function if self.step.is_eager else graph_loop.Traced(function)

    def session(self) -> AbstractContextManager[Any]:
        return running_state.session(self.step.model, self.job.context)

    def run(self, cursor: Cursor, count: int) -> LoopResult:
        iterator = cursor.next_iterator()
        if self.step.method != "predict_step":
            return graph_loop.result(*self._call(iterator, tf.constant(count)))
        result = LoopResult(0, 0, {})
        while result.steps < count and pace_of(self.step).may_begin(result.steps):
            more, batch, digest = self._next(iterator)
            result.digest = graph_loop.folded(result.digest, digest)
            if not more:
                break
            result.outputs.append(self._call(batch))
            result.rows.append(Rows(0, *[int(batches.rows(batch))] * 2))
            result.steps += 1
        return result

    def _next(self, iterator: DataIterator) -> tuple[Any, batches.Batch, Any]:
        if self._reads_plainly:
            optional = iterator.get_next_as_optional()
            more = bool(optional.has_value())
            return more, optional.get_value() if more else None, 0
        read = self._reader.read(iterator)
        return read.more, global_batch(self._reader, read, self.job), read.digest

    def _steps(
        self, iterator: DataIterator, count: tf.Tensor
    ) -> tuple[graph_loop.LoopVariables, Logs]:
        def consume(
            batch: batches.Batch, carried: graph_loop.LoopVariables
        ) -> graph_loop.LoopVariables:
            with self._lone.placed():
                return carried.after_step(batches.rows(batch), self._lone(batch))

        def advance(carried: graph_loop.LoopVariables) -> graph_loop.LoopVariables:
            if not self._reads_plainly:
                more, batch, digest = self._next(iterator)
                carried = carried.with_digest(digest)
                return tf.cond(more, lambda: consume(batch, carried), carried.ended)
            if not self._has_end:
                return consume(iterator.get_next(), carried)
            optional = iterator.get_next_as_optional()
            return tf.cond(
                optional.has_value(), lambda: consume(optional.get_value(), carried), carried.ended
            )

        start, may_begin = graph_loop.LoopVariables.start(self.step), pace_of(self.step).may_begin
        carried = graph_loop.repeat(advance, start, count, self.step, may_begin)
        return carried, self._lone.end(carried.logs)
