"""Notices a job in which no peer is lost and nothing moves, says who holds it up, and ends it."""

import contextlib
import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._patches import eager_context
from strategy_utils.cluster import peers
from strategy_utils.errors import Preempted
from strategy_utils.logs import log
from strategy_utils.runtime.context import TaskContext
from strategy_utils.runtime.exiting import exit_now

STALL_SECONDS = 60.0
SIGTERM_SECONDS = 25.0  # Without progress for so long, a task that got SIGTERM will not save.
_ANSWER_SECONDS = 2.5  # For the other tasks, which notice the stall at about the same moment.
TRACING = "the step is being traced, which takes a large model minutes"
OPTIMISING = "the step has been traced, and TensorFlow optimises it before its first run"

_explanations: list[str] = []


@contextlib.contextmanager
def explained_by(cause: str) -> Iterator[None]:
    """Opens a context in which a report of no progress gives this cause."""
    _explanations.append(cause)
    try:
        yield
    finally:
        _explanations.remove(cause)


class StallWatchdog:
    """Tasks that run in step pass the same points, so the one that has passed fewest is late.

    Attributes:
        activity: What the task is doing, while it is inside one of our calls.
        timeout: Seconds after which a stall ends the task.
        is_terminated: Whether SIGTERM has come and is being held back.
    """

    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self.activity: str | None = None
        self.timeout: float | None = None
        self.is_terminated: Callable[[], bool] = lambda: False
        self._points = 0
        self._batches: tf.Variable | None = None
        self._steps_begun: Callable[[], int] | None = None
        self._moved_at, self._reports = time.monotonic(), 0
        self._watched = threading.main_thread()
        self._thread = threading.Thread(target=self._run, name="strategy_utils stalls", daemon=True)

    def begin(self, activity: str | None) -> None:
        self.activity, self._watched = activity, threading.current_thread()
        self.progress()
        if self._thread.ident is None:
            self._thread.start()

    def progress(self) -> None:
        self._moved_at, self._reports = time.monotonic(), 0

    def pass_point(self) -> None:
        """Notes that this task has come to its next wait for the other tasks."""
        self._points += 1
        self.progress()

    @contextlib.contextmanager
    def counting(self, steps_begun: Callable[[], int]) -> Iterator[None]:
        """Opens a context for a call of many steps, each of which counts as progress."""
        self._steps_begun = steps_begun
        try:
            yield
        finally:
            self._steps_begun = None

    def batch_counter(self) -> tf.Variable:
        """Returns the variable to which graphs add each batch that they read.

        Call it outside a trace, since `tf.function` traces twice whatever makes a variable.
        """
        if self._batches is None:
            with eager_context.outside_scope(), tf.device("/device:CPU:0"):
                self._batches = tf.Variable(0, dtype=tf.int64, trainable=False)
        return self._batches

    def running_op(self) -> object | None:
        """Returns the frame in which some thread waits for a collective, or ours for a graph."""
        for ident, frame in sys._current_frames().items():
            name = frame.f_code.co_filename
            is_ours = ident == self._watched.ident
            if name.endswith("gen_collective_ops.py") or (is_ours and name.endswith("execute.py")):
                return frame
        return None

    def _run(self) -> None:
        terminated_at, last_step = None, 0
        while True:
            time.sleep(0.25)
            steps_begun = self._steps_begun
            if steps_begun and time.monotonic() - self._moved_at > 0.5:
                if (step := steps_begun()) != last_step:
                    self.progress()
                last_step = step
            now, activity = time.monotonic(), self.activity
            idle = now - self._moved_at
            terminated_at = (terminated_at or now) if self.is_terminated() else None
            if terminated_at and idle > SIGTERM_SECONDS and now - terminated_at > 3:
                log.error(
                    "Stopped by SIGTERM with no progress for %.0f s, so nothing more could be "
                    "saved. This task was here:\n%s",
                    idle,
                    self._stack(),
                )
                exit_now(Preempted.exit_code)
            if activity and self.timeout and idle > self.timeout:
                log.error("%s That is past --stall_timeout=%g.", self._report(idle), self.timeout)
                exit_now(1)
            first = min(STALL_SECONDS, (self.timeout or 2 * STALL_SECONDS) / 2)
            is_watched = self._context.size > 1 or (activity and self._context.cluster)
            if is_watched and idle > first * (2**self._reports if activity else self._reports + 1):
                self._reports += 1
                if report := self._report(idle):
                    log.warning("%s No peer is lost, so the job waits.", report)

    def _report(self, idle: float) -> str | None:
        """Prints this task's stack if it may be the cause. None if all is well."""
        moved_at, activity, context = self._moved_at, self.activity, self._context
        late, is_awaited = self._late_tasks()
        if self._moved_at != moved_at:
            return None
        if (activity or is_awaited) and (not late or context.rank in late):
            lead = "The other tasks wait for this one, which" if late else "This task"
            log.warning("%s is here:\n%s", lead, self._stack())
        if not activity:
            return None
        causes = _explanations[-1:]
        if late:
            names = ", ".join(map(context.name, late))
            causes.append(f"the others wait for {names}, whose log shows where it is")
        cause = "; ".join(causes) or "look for a slow input pipeline or callback"
        return f"No progress in {activity} for {idle:.0f} s: {cause}."

    def _late_tasks(self) -> tuple[list[int], bool]:
        """Returns the ranks that are behind, and whether any task that is ahead is waiting."""
        context = self._context
        if not context.cluster or context.size == 1 or peers.probe(context.cluster.chief):
            return [], False
        mine = [
            self._points,
            0 if self._batches is None else int(self._batches),
            bool(self.activity),
        ]
        with contextlib.suppress(tf.errors.OpError, RuntimeError):  # As without coordination.
            tf_compat.publish(f"strategy_utils/{context.rank}", json.dumps(mine))
            time.sleep(_ANSWER_SECONDS)
            found = [tf_compat.published(f"strategy_utils/{rank}") for rank in range(context.size)]
            places = [json.loads(text or "[0, 0, false]") for text in found]
            furthest = max(place[:2] for place in places)
            late = [rank for rank, place in enumerate(places) if place[:2] < furthest]
            return late, any(place[2] for place in places if place[:2] == furthest)
        return [], False

    def _stack(self) -> str:
        """Returns the stack of the calling thread, and of any Python that TensorFlow is running."""
        stacks = {
            ident: traceback.extract_stack(top) for ident, top in sys._current_frames().items()
        }
        shown: list[list[traceback.FrameSummary]] = [stacks.get(self._watched.ident or 0, [])]
        shown += [s for s in stacks.values() if any("script_ops" in frame.filename for frame in s)]
        return "".join(line for stack in shown for line in traceback.format_list(stack[-12:]))
