"""Turns a peer that is lost, or whose call has failed, into an error."""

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
from strategy_utils.runtime.notices import NoticeBoard, failure_message
from strategy_utils.runtime.stalls import StallWatchdog

_EXIT_SECONDS = 8.0  # An aborted call gets this long to return, and then the process exits.
_BLAME_SECONDS = 5.0  # A task that fails takes a while to say so, or to exit.
_STUCK_SECONDS = 1.5  # In one op, after a peer has failed. This task may be about to fail alike.


class HealthMonitor:
    """Watches the peers once it is started, and ends the waits that cannot finish without one."""

    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self.heartbeat: Heartbeat | None = None
        self.stalls = StallWatchdog(context)
        self.notices = NoticeBoard(context)
        self.has_given_up = False
        self.is_exchanging = False  # The failed task comes to an exchange, so that wait will end.
        self._waiting: tuple[object, float] = (None, 0.0)  # The op that runs, and since when.
        self._vital: Callable[[dict[Task, str]], dict[Task, str]] = dict
        self._doomed_at: float | None = None
        self._activities: list[str] = []  # The activities of the open guards, on every thread.
        self._lock = threading.RLock()

    @property
    def lost(self) -> dict[Task, str]:
        """Returns the peers that are gone, each with the cause."""
        return self.heartbeat.lost if self.heartbeat else {}

    def start(self, vital: Callable[[dict[Task, str]], dict[Task, str]] = dict) -> Heartbeat:
        """Watches the peers. `vital` picks, from the lost ones, those that end the job."""
        assert self._context.cluster
        self._vital = vital
        self.heartbeat = Heartbeat(self._context.cluster.peers, self._on_round)
        return self.heartbeat

    @contextlib.contextmanager
    def guard(self, activity: str) -> Iterator[None]:
        """Turns a peer's loss in the block into a `ClusterError` that names it, never a hang."""
        if (notice := self.notices.standing) and notice.is_final:
            raise ClusterError(self._message({}, activity))
        with self._lock:
            self._activities.append(activity)
            self.stalls.begin(activity)
        try:
            yield
        except Exception as error:
            if self.heartbeat and _is_tensorflow_error(error):
                self._blame_a_peer(self.heartbeat, error, activity)
            raise
        finally:
            with self._lock:  # Threads may leave in any order.
                del self._activities[-1 - self._activities[::-1].index(activity)]
                self.stalls.begin(self._activities[-1] if self._activities else None)

    def progress(self) -> None:
        """Tells the watchdog that the job has moved."""
        self.stalls.progress()

    def give_up(self) -> None:
        """Ends every wait for a collective, here and on the other tasks. None can run after it."""
        self.has_given_up = True
        self.notices.make_final()
        tf_compat.abort_collectives("A peer was lost, or has failed.")

    def _blame_a_peer(self, heartbeat: Heartbeat, error: Exception, activity: str) -> None:
        """Raises a `ClusterError` if one of TensorFlow's errors comes from a peer's end."""
        may_be_a_peers = self._context.size == 1 or _may_be_from_a_peer(error)
        deadline = time.monotonic() + _BLAME_SECONDS
        while not (lost := self._vital(heartbeat.missing())):
            if not may_be_a_peers or time.monotonic() > deadline:
                return
            if self.notices.read():
                break
            time.sleep(0.25)
        if self._context.size > 1 and activity != "start-up":
            self.give_up()
        raise ClusterError(self._message(lost, activity)) from None

    def _message(self, lost: dict[Task, str], activity: str) -> str:
        """Names the task whose failure came first, and those that are lost."""
        parts = [lost_message(lost, activity)] if lost else []
        if (notice := self.notices.standing) and (notice.rank != self._context.rank or not lost):
            parts.append(failure_message(self._context, notice.rank, notice.error, True))
        return "\n".join(parts)

    def _on_round(self, lost: dict[Task, str]) -> None:
        lost, activity, now = self._vital(lost), self.stalls.activity, time.monotonic()
        if activity and not lost:
            self._stop_waiting_for_a_failed_peer(activity)
        if lost and activity is None and tf_compat.in_collective_op():
            activity = "a TensorFlow call that every task must make"
        if activity is None:
            self._doomed_at = None
        elif lost and self._doomed_at is None:
            self._doomed_at = now
            if self.stalls.activity is None:
                log.error("%s", self._message(lost, activity))
            if self._context.size > 1 and activity != "start-up":
                self.give_up()
        elif lost and self._doomed_at and now - self._doomed_at > _EXIT_SECONDS:
            # TensorFlow does not return from every wait, and nothing else can interrupt it.
            log.error("%s", self._message(lost, activity))
            exit_now(1)

    def _stop_waiting_for_a_failed_peer(self, activity: str) -> None:
        notice = self.notices.read()
        op = self.stalls.running_op() if notice else None
        if op is None or op is not self._waiting[0]:
            self._waiting = op, time.monotonic()
        seconds = time.monotonic() - self._waiting[1]
        if notice and (notice.is_final or (seconds > _STUCK_SECONDS and not self.is_exchanging)):
            self.give_up()
            if seconds > _STUCK_SECONDS + _EXIT_SECONDS:
                log.error("%s", self._message({}, activity))
                exit_now(1)


def _may_be_from_a_peer(error: Exception) -> bool:
    """Tells whether a collective may end so when a peer has failed, exited or restarted."""
    kinds = (
        *(tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError),
        *(tf.errors.FailedPreconditionError, tf.errors.InternalError),
    )
    return isinstance(error, kinds) or "Collective ops is aborted" in str(error)


def _is_tensorflow_error(error: Exception) -> bool:
    original = getattr(error, "original_exception", error)  # ClusterCoordinator wraps errors.
    return isinstance(original, tf.errors.OpError)
