"""Asynchronous steps on the workers of a parameter-server job."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import DataIterator
from strategy_utils._patches import optimizer_updates
from strategy_utils.data import batches
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.own_shares import OwnShares
from strategy_utils.data.sources import Source
from strategy_utils.errors import BAD_INPUT
from strategy_utils.logs import log
from strategy_utils.runtime import replica
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import checks
from strategy_utils.training.runners import graph_loop, packing
from strategy_utils.training.runners.base import LoopResult, as_python
from strategy_utils.training.runners.pace import pace_of
from strategy_utils.training.runners.worker_input import WorkerCursor, WorkerInput
from strategy_utils.training.signals import Interrupted, pending_signal
from strategy_utils.training.step import Step, outputs_weighted_by_rows

_PACKS_PER_WORKER = 2  # The second travels while the first is worked on.


class CoordinatorRunner:
    """Runs steps on parameter-server workers, each with its own share of the data.

    Any other data the chief reads and sends to whichever worker is free, as it does with a share
    whose worker cannot read it or is lost. Either way each batch is used once.
    """

    seconds_per_loop = 1.0
    needs_whole_batch = True

    def __init__(self, step: Step) -> None:
        self.step, self.job, self._model = step, job_of(step.strategy), step.model
        self._workers = distribute.worker_count(step.strategy)

    def input_contexts(self) -> list[tf.distribute.InputContext]:
        return [tf.distribute.InputContext(self._workers, i) for i in range(self._workers)]

    def cursor(self, source: Source) -> Cursor:
        return WorkerCursor(source) if isinstance(source, OwnShares) else Cursor(source)

    def build(self, cursor: Cursor) -> None:
        checks.check_asynchronous(self.step)
        self._spec = cursor.spec
        self.step.build(cursor.spec)
        checks.check_step(self.step)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self.step.strategy)
        self._pace = pace_of(self.step)
        pack = functools.partial(packing.pack, may_begin=self._pace.may_begin)
        self._pack = graph_loop.Traced(pack)
        signature = [packing.spec_for(cursor.spec)]
        self._work = tf.function(self._steps_on_worker, signature, autograph=False)
        self._read_and_work = graph_loop.Traced(self._steps_from)
        self._read_logs = graph_loop.Traced(self._logs)
        self._tracing = threading.Lock()

    def session(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def run(self, cursor: Cursor, count: int) -> LoopResult:
        size = -(-count // (self._workers * _PACKS_PER_WORKER))
        if isinstance(cursor, WorkerCursor):
            result = self._run_shares(cursor.shares, count)
        else:
            result, _ = self._send(cursor.next_iterator(), count, size)
            self._wait(self._coordinator.done)
        own = self.step.zero_logs()
        if own and result.steps:
            own = batches.map_parts(tf.constant, self._coordinator.fetch(result.logs))
        return LoopResult(result.steps, result.examples, as_python(self._read_logs(own)))

    def _send(self, iterator: DataIterator, count: int, size: int) -> tuple[LoopResult, bool]:
        """Schedules `count` steps, `size` at a time, and says whether the data has ended.

        The logs are those that the last step will give.
        """
        result = LoopResult(0, 0, {})
        while result.steps < count and not (result.steps and self._pace.is_overdue):
            with self._tracing:
                packed, rows = self._pack(iterator, tf.constant(min(size, count - result.steps)))
                if not len(packed.layout):
                    return result, True
                logs = self._coordinator.schedule(self._work, [packed])
            result = LoopResult(
                result.steps + len(packed.layout), result.examples + int(rows), logs
            )
        return result, False

    def _run_shares(self, shares: list[WorkerInput], count: int) -> LoopResult:
        """Has each share take runs of steps, at its own pace, until `count` have been taken."""
        total, lock = LoopResult(0, 0, {}), threading.Lock()
        unclaimed = count

        def claim() -> int:
            nonlocal unclaimed
            if total.steps and self._pace.is_overdue:
                unclaimed = 0
            size = min(unclaimed, -(-count // (len(shares) * _PACKS_PER_WORKER)))
            unclaimed -= size
            return size

        def work(share: WorkerInput, size: int) -> None:
            nonlocal unclaimed
            while size:
                result, has_ended = self._steps_of(share, size)
                self.job.health.progress()
                with lock:
                    share.advance(result.steps, has_ended)
                    unclaimed += size - result.steps
                    total.steps += result.steps
                    total.examples += result.examples
                    total.logs = result.logs if result.steps else total.logs
                    size = 0 if share.has_ended else claim()

        while unclaimed and (live := [share for share in shares if not share.has_ended]):
            claims = [(share, claim()) for share in sorted(live, key=lambda each: each.position)]
            futures = [_in_background(work, share, size) for share, size in claims if size]
            self._wait(lambda: all(each.done() for each in futures))  # noqa: B023
            for future in futures:
                future.result()
        return total

    def _steps_of(self, share: WorkerInput, count: int) -> tuple[LoopResult, bool]:
        """Runs up to `count` steps, and also tells whether the share has ended."""
        try:
            with tf_compat.own_executor(share.number):
                iterator = share.iterator()
                if share.device:
                    arguments = iterator, tf.constant(count)
                    with self._tracing:
                        function = self._read_and_work.prepared(*arguments)
                    with tf.device(share.device):
                        steps, examples, logs, more = function(*arguments)
                    logs = batches.map_parts(np.asarray, logs)
                    return LoopResult(int(steps), int(examples), logs), not more
        except tf.errors.OpError as error:
            if not share.device or BAD_INPUT in error.message:
                raise
            log.warning(
                "worker %d has failed in its share of the data (%s). The chief reads that share "
                "again, and sends the workers what is left of it.",
                share.number,
                type(error).__name__,
            )
            share.move_to_chief()
        result, has_ended = self._send(share.iterator(), count, count)
        result.logs = self._coordinator.fetch(result.logs)
        self._coordinator.done()  # Raises the error of a step that failed.
        return result, has_ended

    def _wait(self, is_done: Callable[[], bool]) -> None:
        """Waits until the workers are done. A chief with none left still saves when signalled."""
        while not is_done():
            lost = [task for task in self.job.health.lost if task.role == "worker"]
            if pending_signal() and len(lost) == self._workers:
                raise Interrupted(pending_signal())
            time.sleep(0.002)

    def _steps_from(self, iterator: DataIterator, count: tf.Tensor) -> Any:
        def advance(carried: graph_loop.LoopVariables) -> graph_loop.LoopVariables:
            def consume(batch: batches.Batch) -> graph_loop.LoopVariables:
                return carried.after_step(batches.rows(batch), self._step(batch))

            optional = iterator.get_next_as_optional()
            return tf.cond(
                optional.has_value(), lambda: consume(optional.get_value()), carried.ended
            )

        def is_in_time(index: tf.Tensor) -> tf.Tensor:
            """Reads the worker's own clock, since asking the chief would slow every step."""
            with tf.control_dependencies([index]):
                return (index == 0) | (tf.timestamp() < deadline)

        deadline = tf.timestamp() + self.seconds_per_loop
        start = graph_loop.LoopVariables.start(self.step)
        carried = graph_loop.repeat(advance, start, count, self.step, is_in_time)
        return carried.steps, carried.examples, carried.logs, carried.more

    def _steps_on_worker(self, packed: packing.PackedBatches) -> dict[str, tf.Tensor]:
        def step(index: tf.Tensor, _: Any) -> Any:
            batch = packing.unpack(packed, index, self._spec)
            return index + 1, self._step(batch)

        return tf.while_loop(
            lambda index, _: index < tf.shape(packed.layout)[0],
            step,
            (0, self.step.zero_logs()),
            (tf.TensorShape([]), self.step.own_logs),
            parallel_iterations=1,
        )[1]

    def _step(self, batch: batches.Batch) -> dict[str, tf.Tensor]:
        with (
            optimizer_updates.atomic_updates(self._model),
            replica.alone(self._model),
            self.step.updating(),
            outputs_weighted_by_rows(self._model, lambda: batches.rows(batch)),
        ):
            return self.step(batch)

    def _logs(self, own: dict[str, Any]) -> dict[str, Any]:
        with replica.alone(self._model):
            return self.step.logs(own)


def _in_background(function: Callable[..., None], *args: Any) -> Future[None]:
    """Runs the function on a thread that, unlike a pool's, does not keep the process alive."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            function(*args)
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
