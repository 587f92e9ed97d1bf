"""Turning a lost peer into an error."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils.cluster.heartbeat import Heartbeat, lost_message
from strategy_utils.cluster.spec import Task
from strategy_utils.errors import ClusterError
from strategy_utils.logs import log
from strategy_utils.runtime.context import TaskContext
from strategy_utils.runtime.exiting import exit_now
from strategy_utils.runtime.stalls import StallWatchdog

_EXIT_SECONDS = 8.0  # For an aborted call to return, before the process is ended from outside.


class HealthMonitor:
    """It looks at the peers once it is started."""

    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self.heartbeat: Heartbeat | None = None
        self.stalls = StallWatchdog(context)
        self._vital: Callable[[dict[Task, str]], dict[Task, str]] = dict
        self._doomed_at: float | None = None
        self._activities: list[str] = []  # Those of the open guards, on every thread.
        self._lock = threading.RLock()

    @property
    def lost(self) -> dict[Task, str]:
        """The peers that are gone, each with the cause."""
        return self.heartbeat.lost if self.heartbeat else {}

    def start(self, vital: Callable[[dict[Task, str]], dict[Task, str]] = dict) -> Heartbeat:
        """Watches the peers. `vital` picks, from the lost ones, those that end the job."""
        assert self._context.cluster
        self._vital = vital
        self.heartbeat = Heartbeat(self._context.cluster.peers, self._on_round)
        return self.heartbeat

    @contextlib.contextmanager
    def guard(self, activity: str) -> Iterator[None]:
        """Within the block a lost peer is a `ClusterError` that names it, never a hang."""
        with self._lock:
            self._activities.append(activity)
            self.stalls.begin(activity)
        try:
            yield
        except Exception as error:
            if self.heartbeat and _is_tensorflow_error(error):
                lost = self._vital(self.heartbeat.missing(patience=5.0))
                if lost:
                    raise ClusterError(lost_message(lost, activity)) from None
            raise
        finally:
            with self._lock:  # Threads may leave in any order.
                del self._activities[-1 - self._activities[::-1].index(activity)]
                self.stalls.begin(self._activities[-1] if self._activities else None)

    def progress(self) -> None:
        """Tells the watchdog that the job has moved."""
        self.stalls.progress()

    def _on_round(self, lost: dict[Task, str]) -> None:
        lost, activity, now = self._vital(lost), self.stalls.activity, time.monotonic()
        if lost and activity is None and tf_compat.in_collective_op():
            activity = "a TensorFlow call that every task must make"
        if activity is None:
            self._doomed_at = None
        elif lost and self._doomed_at is None:
            self._doomed_at = now
            if self.stalls.activity is None:
                log.error("%s", lost_message(lost, activity))
            if self._context.size > 1 and activity != "start-up":
                tf_compat.abort_collectives("A peer was lost.")
        elif lost and self._doomed_at and now - self._doomed_at > _EXIT_SECONDS:
            # TensorFlow does not return from every wait, and nothing else can interrupt it.
            log.error("%s", lost_message(lost, activity))
            exit_now(1)


def _is_tensorflow_error(error: Exception) -> bool:
    original = getattr(error, "original_exception", error)  # ClusterCoordinator wraps errors.
    return isinstance(original, tf.errors.OpError)
