"""Notices, in the background, that a peer is gone."""

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence

from strategy_utils.cluster import peers
from strategy_utils.cluster.spec import Task
from strategy_utils.errors import UsageError

_INTERVAL = 1.0
_REFUSED_SECONDS = 2.0
# Between giving up its placeholder and serving, a task starts its devices.
_STARTING_SECONDS = 25.0
_GONE = (peers.REFUSED, peers.STARTING)


def peer_timeout() -> float:
    """Returns the seconds of silence after which a peer counts as frozen or cut off."""
    text = os.environ.get("STRATEGY_UTILS_PEER_TIMEOUT", "60")
    if not text.isdigit() or int(text) == 0:
        raise UsageError(f"STRATEGY_UTILS_PEER_TIMEOUT is {text!r}; give a number of seconds.")
    return float(text)


@dataclasses.dataclass
class _Absence:
    cause: str
    seconds: float = 0.0


class Heartbeat:
    """Probes `tasks` every second and calls `on_round` with the lost ones, on its own thread.

    A task that has exited stays lost: whatever answers at its address later has none of its state.
    """

    def __init__(self, tasks: Sequence[Task], on_round: Callable[[dict[Task, str]], None]) -> None:
        self.tasks = tasks
        self.lost: dict[Task, str] = {}
        self._on_round = on_round
        self._timeout = peer_timeout()
        self._served: set[Task] = set()
        self._absent: dict[Task, _Absence] = {}
        self._exited: dict[Task, str] = {}
        self._replaceable: Sequence[Task] = ()
        self._all_served_at: float | None = None
        self._stopped = False
        threading.Thread(target=self._run, name="strategy_utils heartbeat", daemon=True).start()

    def mark_all_serving(self) -> None:
        """Ends the grace period for starting tasks.

        Connections refused before now no longer count.
        """
        self._all_served_at = time.monotonic()

    def allow_restart(self, tasks: Sequence[Task]) -> None:
        """Marks `tasks` as stateless, so that one which has restarted is no longer lost."""
        self._replaceable = tasks

    def stop(self) -> None:
        """Ends the probing after this round."""
        self._stopped = True

    def missing(self) -> dict[Task, str]:
        """Returns the tasks that are lost, or else those that do not answer now."""
        causes = {} if self.lost else peers.probe_all(self.tasks)
        return self.lost or {task: _describe(cause) for task, cause in causes.items() if cause}

    def _run(self) -> None:
        while not self._stopped:
            start = time.monotonic()
            try:
                causes = peers.probe_all(self.tasks)
            except RuntimeError:  # No new threads: the interpreter is exiting.
                return
            time.sleep(_INTERVAL)
            if self._all_served_at is not None and start > self._all_served_at:
                self._all_served_at = None
                self._served.update(self.tasks)
                self._absent.clear()
            # Capped, so that a pause of this process is not held against its peers.
            elapsed = min(time.monotonic() - start, 5.0)
            for task, cause in causes.items():
                if cause is None:
                    self._served.add(task)
                if cause is None or (cause == peers.STARTING and task not in self._served):
                    self._absent.pop(task, None)
                else:
                    # One failed probe is never enough, however long its round took.
                    absence = self._absent.setdefault(task, _Absence(cause, -elapsed))
                    absence.cause = cause
                    absence.seconds += elapsed
            lost = {t: a.cause for t, a in self._absent.items() if self._is_lost(t, a)}
            for task, cause in lost.items():
                if cause in _GONE and task in self._served and task not in self._replaceable:
                    self._exited.setdefault(task, cause)
            self.lost = {task: _describe(cause) for task, cause in (lost | self._exited).items()}
            self._on_round(self.lost)

    def _is_lost(self, task: Task, absence: _Absence) -> bool:
        if absence.cause == peers.STARTING:  # It has served, so this is another process.
            return True
        if absence.cause != peers.REFUSED:
            return absence.seconds >= self._timeout
        return absence.seconds > (_REFUSED_SECONDS if task in self._served else _STARTING_SECONDS)


def _describe(cause: str) -> str:
    if cause == peers.STARTING:
        return "it has restarted, and a task cannot rejoin a running job"
    if cause == peers.REFUSED:
        return f"{peers.REFUSED}, so it has exited or was killed"
    return f"{cause}, so it is frozen or cut off"


def lost_message(lost: dict[Task, str], activity: str) -> str:
    """Returns the error message for lost peers, the earliest first."""
    lines = [f"Lost {task} during {activity}: {cause}." for task, cause in lost.items()]
    return "\n".join(lines) + (
        "\nIts own log says why. Start the job again; with model_dir it resumes from its last "
        "checkpoint."
    )
