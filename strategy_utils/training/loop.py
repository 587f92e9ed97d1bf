"""The outer loop, in Python: calls of many steps, and between them callbacks and agreement."""

import contextlib
import dataclasses
import re
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from strategy_utils import logs
from strategy_utils._compat.types import Logs
from strategy_utils.data.agreement import compare_digests
from strategy_utils.data.cursor import Cursor
from strategy_utils.errors import BAD_INPUT, InputError
from strategy_utils.runtime import micro_batch_size
from strategy_utils.training.runners.base import LoopResult, Runner
from strategy_utils.training.runners.pace import MAX_STEPS, pace_of
from strategy_utils.training.signals import Interrupted, pending_signal

_INPUT_SECONDS = 2.0  # The wait for input is judged over this long.


@dataclasses.dataclass
class BatchCallbacks:
    """The batch hooks that the loop calls, and how many steps they enclose."""

    begin: Callable[[int], None] = lambda step: None
    end: Callable[[int, Logs], None] = lambda step, logs: None
    wants_stop: Callable[[], bool] = lambda: False
    steps_per_loop: int | None = None  # None: as many as fit in the runner's time.


@dataclasses.dataclass
class Agreement:
    """The tasks' joint decision between two calls: how many steps, and whether to stop or save."""

    steps: int
    stop: bool
    save: bool


@contextlib.contextmanager
def naming_bad_input() -> Iterator[None]:
    """Opens a context that turns a step's failed assertion about its input into an `InputError`."""
    try:
        yield
    except Exception as error:
        if match := re.search(rf"\[{BAD_INPUT}(.*?)\] \[(.*?)\]", str(error)):
            raise InputError(f"{match[1]} {match[2]}.") from None
        raise


class Loop:
    """Takes steps at a cursor. Timing decides only how they are grouped, never their results."""

    def __init__(self, runner: Runner, cursor: Cursor) -> None:
        self.runner, self.cursor, self.job = runner, cursor, runner.job
        if cursor.source.is_split and runner.needs_whole_batch:
            cursor.read_whole_batches()
        self._pace = pace_of(runner.step)
        self._pace.expect_other_data()
        self.logs: Logs = {}
        self.ran_out = False
        self._digest = 0
        self._times = np.zeros(2)

    def steps(
        self,
        on_batch: BatchCallbacks,
        step: int,
        limit: int | None,
        room: Callable[[], int] = lambda: MAX_STEPS,
        wants_save: Callable[[], bool] = lambda: False,
    ) -> Iterator[LoopResult | Agreement]:
        """Runs from `step` to `limit` or the pass's end. Yields each agreement and each result.

        `room` bounds the next call. The callbacks enclose their `steps_per_loop`, if set.
        """
        first, self.ran_out = step, False
        begun: int | None = None
        group = on_batch.steps_per_loop
        while True:
            stop = on_batch.wants_stop()
            size = group - step % group if group else self._pace.steps
            # As in Keras, a stop is noticed after a step.
            agreed = self.agree(
                min(size, room(), 1 if stop else size), stop and step > first, wants_save()
            )
            self.ran_out = self.ran_out or self.cursor.left == 0
            if agreed.stop or self.ran_out or (limit and step >= limit):
                if begun is not None and step > begun:
                    on_batch.end(step - 1, dict(self.logs))
                return
            yield agreed
            count = self.cursor.bounded(min(agreed.steps, limit - step) if limit else agreed.steps)
            if begun is None:
                on_batch.begin(begun := step)
            self.job.health.stalls.pass_point()
            start = time.monotonic()
            result = self._run(count)
            seconds = time.monotonic() - start
            self._pace.adapt(result.steps, seconds, self.runner.seconds_per_loop)
            if result.input_seconds and self.cursor.position:
                self._notice_slow_input(result.input_seconds + self.cursor.seconds_reading, seconds)
            self.job.health.progress()
            self.cursor.advance(result.steps)
            self.ran_out = result.steps < count and not (result.steps and self._pace.is_overdue)
            self._digest = result.digest
            step += result.steps
            if result.steps:
                self.logs = {"outputs": result.outputs[-1]} if result.outputs else result.logs
                yield result
                if not group or step % group == 0:
                    begun = None
                    on_batch.end(step - 1, dict(self.logs))

    def _run(self, count: int) -> LoopResult:
        with (
            naming_bad_input(),
            micro_batch_size.named_if_memory_runs_out(self.runner.step.strategy),
            self._pace.call(count, self.runner.seconds_per_loop),
        ):
            return self.runner.run(self.cursor, count)

    def _notice_slow_input(self, waited: float, seconds: float) -> None:
        """Warns once if every worker reads the whole dataset, and the steps wait for that."""
        self._times += [waited, seconds]
        if self._times[1] > _INPUT_SECONDS:
            share, self._times = self._times[0] / self._times[1], np.zeros(2)
            obstacle = self.cursor.source.obstacle or "Python code makes its batches"
            message = (
                "Every worker reads and decodes the whole dataset, and the steps mostly wait for "
                f"that. It cannot be divided among them: {obstacle}. Change that, or "
                "give fit an input function, so that each reads its own shard: lambda "
                "context: files.shard(context.num_input_pipelines, context.input_pipeline_id)"
                ".map(decode).batch(context.get_per_replica_batch_size(batch_size))."
            )
            if share > 0.75 and logs.unlogged_messages(self.runner.step.model, [message]):
                warnings.warn(message, stacklevel=2)

    def agree(self, steps: int = 1, stop: bool = False, save: bool = False) -> Agreement:
        """Settles the next call with the other tasks. Raises `Interrupted` if any got a signal."""
        proposal = [steps, stop, save, pending_signal(), self._digest]
        proposals = self.job.communicator.all_gather_object("a step", proposal)
        sizes, stops, saves, numbers, digests = zip(*proposals, strict=True)
        compare_digests(self.job, digests)
        self._digest = 0
        if any(numbers):
            raise Interrupted(max(numbers))
        return Agreement(min(sizes), any(stops), any(saves))
