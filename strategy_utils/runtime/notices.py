"""Tells tasks that no collective can reach that a peer's call has failed.

A task that waits inside a step hears nothing but that step's collectives. So the failure is also
posted in the key-value store of the job, where each task's heartbeat thread reads it.
"""

import contextlib
import json
from typing import NamedTuple

import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils.cluster import peers
from strategy_utils.runtime.context import TaskContext

_KEY = "strategy_utils/failure"
_QUOTED_CHARACTERS = 2000


class Notice(NamedTuple):
    """One task's failure.

    Attributes:
        exchanges: How many exchanges the task had finished. The next one settles the failure.
        is_final: Some task has aborted its collectives because of it, so the job cannot go on.
    """

    rank: int
    error: str
    exchanges: int
    is_final: bool = False


class NoticeBoard:
    """Holds the job's latest failure.

    Attributes:
        exchanges: How many exchanges of the `Communicator` this task has finished.
    """

    def __init__(self, context: TaskContext) -> None:
        self._context, self._is_open = context, False
        self._seen: Notice | None = None
        self.exchanges = 0

    def open(self) -> None:
        """Begins to use the store, once TensorFlow has joined the job."""
        if self._context.is_chief:  # Reading a key that is not there would wait.
            self._write(None)
        self._is_open = True

    @property
    def standing(self) -> Notice | None:
        """Returns the last notice that was read or posted, unless the tasks have settled it."""
        seen = self._seen
        return seen if seen and (seen.is_final or seen.exchanges == self.exchanges) else None

    def read(self) -> Notice | None:
        """Asks the store, and returns `standing`."""
        if self._is_open and not (self._seen and self._seen.is_final):
            with contextlib.suppress(tf.errors.OpError, RuntimeError):  # The chief may be lost.
                if fields := json.loads(tf_compat.published(_KEY) or "null"):
                    self._seen = Notice(*fields)
        return self.standing

    def post(self, error: BaseException) -> None:
        """Posts this task's failure, unless another task's came first."""
        if self._is_open and not self.read():
            self._seen = Notice(self._context.rank, error_text(error), self.exchanges)
            self._write(self._seen)

    def make_final(self) -> None:
        """Marks the standing notice as the end of the job."""
        if (notice := self.standing) and not notice.is_final:
            self._seen = notice._replace(is_final=True)
            self._write(self._seen)

    def _write(self, notice: Notice | None) -> None:
        assert self._context.cluster
        if self._context.is_chief or not peers.probe(self._context.cluster.chief):
            with contextlib.suppress(tf.errors.OpError, RuntimeError):
                tf_compat.publish(_KEY, json.dumps(notice))


def error_text(error: BaseException) -> str:
    """Returns an error's type and message. Of a long one, the middle is left out."""
    text, half = f"{type(error).__name__}: {error}".removesuffix(": "), _QUOTED_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n...\n{text[-half:]}"


def failure_message(context: TaskContext, rank: int, error: str, is_final: bool) -> str:
    """Returns the message of the `ClusterError` with which the other tasks leave the call."""
    assert context.cluster
    advice = "Its own log has the traceback."
    if is_final:
        advice += " A step was cut short, so these processes cannot go on: start the job again."
    return f"{context.cluster.trainers[rank]} has failed with {error}\n{advice}"
