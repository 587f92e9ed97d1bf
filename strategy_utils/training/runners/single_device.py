"""Steps on whole batches, on one device."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import DataIterator, Logs, Nest
from strategy_utils._compat.versions import raise_if_moved
from strategy_utils._patches import variable_access
from strategy_utils.data import batches
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.reader import Reader
from strategy_utils.data.sources import Source
from strategy_utils.runtime import replica
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import checks
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.nests import global_batch
from strategy_utils.training.runners import graph_loop
from strategy_utils.training.runners.base import LoopResult, Rows
from strategy_utils.training.runners.pace import pace_of
from strategy_utils.training.step import Step, outputs_weighted_by_rows


class SingleDeviceRunner:
    """Where there are several tasks, each of them takes every step."""

    seconds_per_loop = 0.25
    needs_whole_batch = True

    def __init__(self, step: Step, device: str | None) -> None:
        self.step, self.device, self.job = step, device, job_of(step.strategy)
        self._model = step.model

    def input_contexts(self) -> list[tf.distribute.InputContext]:
        context, replicas = self.job.context, distribute.replica_count(self.step.strategy)
        return [tf.distribute.InputContext(context.size, context.rank, replicas)]

    def cursor(self, source: Source) -> Cursor:
        return Cursor(source, len(distribute.local_replicas(self.step.strategy)))

    def build(self, cursor: Cursor) -> None:
        is_eager = self._model.run_eagerly or tf.config.functions_run_eagerly()
        is_joined = cursor.source.per_replica and distribute.replica_count(self.step.strategy) > 1
        try:
            self.step.build(batches.any_size(cursor.spec) if is_joined else cursor.spec)
        except Exception as error:
            raise_if_moved(error)
            if not is_eager:
                raise
            self.step.build_untraced(cursor.samples[0])
        checks.check_step(self.step)
        self._reader = Reader(cursor, self.job, same_shapes=True)
        self._reads_plainly = self.job.context.size == 1 and not is_joined
        self._has_end = cursor.source.length is None and not cursor.source.endless
        self._body: Callable[[batches.Batch], Nest] = self._step_alone
        if (
            keras_compat.wants_xla(self._model, self.step.method)
            and not is_eager
            and self._holds_the_weights()
        ):
            self._body = tf.function(self._step_alone, jit_compile=True, autograph=False)
        function = self._predict if self.step.method == "predict_step" else self._steps
        self._call: Callable[..., Nest] = function if is_eager else graph_loop.Traced(function)

    def session(self) -> AbstractContextManager[Any]:
        return running_state.session(self._model, self.job.context)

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

    def _holds_the_weights(self) -> bool:
        """XLA compiles for one device, which must hold the variables."""
        weights = keras_compat.model_variables(self._model)
        if self.device is None or not weights:
            return True
        wanted, held = map(tf.DeviceSpec.from_string, (self.device, weights[0].device))
        places = [(each.device_type, each.device_index) for each in (wanted, held)]
        return held.job != "ps" and places[0] == places[1]

    def _next(self, iterator: DataIterator) -> tuple[Any, batches.Batch, Any]:
        if self._reads_plainly:
            optional = iterator.get_next_as_optional()
            more = bool(optional.has_value())
            return more, optional.get_value() if more else None, 0
        read = self._reader.read(iterator)
        return read.more, global_batch(self._reader, read, self.job), read.digest

    def _predict(self, batch: batches.Batch) -> Nest:
        with self._placed():
            return self._body(batch)

    def _steps(
        self, iterator: DataIterator, count: tf.Tensor
    ) -> tuple[graph_loop.LoopVariables, Logs]:
        def consume(
            batch: batches.Batch, carried: graph_loop.LoopVariables
        ) -> graph_loop.LoopVariables:
            with self._placed():
                return carried.after_step(batches.rows(batch), self._body(batch))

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
        with self._placed(), self._alone():
            return carried, self.step.logs(carried.logs)

    def _step_alone(self, batch: batches.Batch) -> Nest:
        with (
            self._alone(),
            self.step.updating(),
            outputs_weighted_by_rows(self._model, lambda: batches.rows(batch)),
        ):
            return self.step.noting_logs(batch) if tf.executing_eagerly() else self.step(batch)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        touched = [*self.step.variables, *keras_compat.all_variables(self._model)]
        tasks = self.job.communicator.group
        with replica.alone(self._model, tasks), variable_access.written_locally(touched):
            yield

    def _placed(self) -> AbstractContextManager[Any]:
        return tf.device(self.device) if self.device else contextlib.nullcontext()
