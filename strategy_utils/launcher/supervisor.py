"""Supervises a local cluster: reports its first failure, restarts it, and passes signals on."""

import contextlib
import dataclasses
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from strategy_utils.errors import Preempted, UsageError
from strategy_utils.launcher import network
from strategy_utils.launcher.processes import Echo, LocalCluster, Process

MAX_LOCAL_TASKS = 1024

_SERVER_SECONDS = 15.0  # For servers to follow a chief that has finished.
_FAILURE_SECONDS = 5.0  # For the others to stop after a failure, when nothing can be saved.
_output_lock = threading.Lock()


def print_labelled(name: str, line: str, is_error: bool) -> None:
    with _output_lock:
        print(f"[{name}] {line}", file=sys.stderr if is_error else sys.stdout, flush=True)


@dataclasses.dataclass
class Launcher:
    """Runs `command` as every task of a cluster.

    Attributes:
        quote_failure: Whether the report of a failed task repeats its last output.
        scratch: A folder that goes with the tasks if this process is killed.
        on_attempt: Called before the job starts, and before each restart.
    """

    command: Sequence[str]
    workers: int
    ps: int = 0
    evaluator: bool = False
    max_restarts: int = 0
    log_dir: str | None = None
    grace_seconds: float = 30.0
    private_network: bool = False
    quote_failure: bool = True
    scratch: str | None = None
    environment: Mapping[str, str] | None = None
    echo: Echo = print_labelled
    on_attempt: Callable[[], None] = lambda: None
    on_poll: Callable[[LocalCluster], None] = lambda cluster: None

    def __post_init__(self) -> None:
        if not hasattr(os, "killpg"):
            raise UsageError(
                "launch and bench cannot run on native Windows: they save and stop their tasks "
                "through POSIX signals and process groups. Run them under WSL2."
            )
        self.signals: list[int] = []
        self.failure: Process | None = None
        self._restarts = 0

    def run(self) -> int:
        """Returns the job's exit code: 0, 2 (bad usage), 143 (stopped by SIGTERM) or 1."""
        with self._command() as command, self._signals_noted():
            while True:
                code = self._attempt(command)
                if code in (0, UsageError.exit_code) or self.signals or not self._may_restart():
                    break
                self._say(f"Restarting the job ({self._restarts} of {self.max_restarts}).")
        if self.failure and code:
            self._report(self.failure, "The job failed. First failure: ")
        return code

    @contextlib.contextmanager
    def _command(self) -> Iterator[Sequence[str]]:
        if not self.private_network:
            yield self.command
            return
        with network.private_network() as enter:
            if not shutil.which(self.command[0]):
                raise UsageError(f"Cannot run {self.command[0]!r}: there is no such program.")
            yield [*enter, *self.command]

    def _attempt(self, command: Sequence[str]) -> int:
        counts = {
            "chief": int(self.ps > 0),
            "worker": self.workers,
            "ps": self.ps,
            "evaluator": int(self.evaluator),
        }
        self.failure = None
        self.on_attempt()
        cluster = LocalCluster(
            command, counts, self.echo, self.log_dir, self.environment, self.scratch
        )
        with contextlib.closing(cluster):
            for role, count in counts.items():
                for index in range(count):
                    cluster.start(role, index)
            return self._supervise(cluster)

    def _supervise(self, cluster: LocalCluster) -> int:
        deadline = None  # When the servers of a finished job have had their time.
        evaluator_failed = False
        while cluster.running:
            self.on_poll(cluster)
            if self.signals:
                self._say("Stopping the job; the tasks have time to save.")
                self._stop(cluster, self.signals[0], self.grace_seconds)
                saved = self._stopped_cleanly(cluster)
                return Preempted.exit_code if saved and self.signals[0] != signal.SIGINT else 1
            ended = [process for process in cluster.running if process.popen.poll() is not None]
            # Of those that ended together, one that was killed is the cause.
            for process in sorted(ended, key=lambda task: task.popen.returncode):
                cluster.reap(process)
                code = process.popen.returncode
                if code == 0:
                    if process.role == "chief":
                        deadline = time.monotonic() + _SERVER_SECONDS
                elif process.role == "evaluator":
                    self._report(process, "Training goes on, but ")
                    evaluator_failed = True
                elif deadline is None and not self._survives(cluster, process):
                    return self._fail(cluster, process)
            if deadline and time.monotonic() > deadline:
                for process in [task for task in cluster.running if task.role != "evaluator"]:
                    cluster.reap(process)
            time.sleep(0.05)
        if evaluator_failed:
            self._restarts = self.max_restarts  # Training is done; there is nothing to redo.
        return int(evaluator_failed)

    def _survives(self, cluster: LocalCluster, process: Process) -> bool:
        """Returns whether the job goes on without this task, which is restarted if it may be.

        Only a parameter-server job does, after a worker was killed or preempted.
        """
        code = process.popen.returncode
        roles = {task.role for task in cluster.running if task.popen.poll() is None}
        if not (process.role == "worker" and "chief" in roles):
            return False
        if code > 0 and code != Preempted.exit_code:
            return False
        if self._may_restart():
            self._say(f"{process.ending}. Starting it again.")
            cluster.start(process.role, process.index)
            return True
        if "worker" in roles:
            self._say(f"{process.ending}. The job goes on without it.")
        return "worker" in roles

    def _fail(self, cluster: LocalCluster, process: Process) -> int:
        code = process.popen.returncode
        if code in (Preempted.exit_code, -signal.SIGTERM):
            self._say(f"The job was preempted, and {process.name} has ended.")
            self._stop(cluster, signal.SIGTERM, self.grace_seconds)
            return Preempted.exit_code
        self.failure = process
        self._report(process, "")
        self._stop(cluster, signal.SIGTERM, _FAILURE_SECONDS)
        return code if code == UsageError.exit_code else 1

    def _stop(self, cluster: LocalCluster, number: int, seconds: float) -> None:
        """Signals the tasks and waits, until one deadline or another signal. Servers go last."""
        deadline, signals = time.monotonic() + seconds, len(self.signals)
        for roles in ({"chief"}, {"worker", "ps", "evaluator"}):
            tasks = [process for process in cluster.running if process.role in roles]
            for process in tasks:
                process.signal(number)
            while time.monotonic() < deadline and len(self.signals) == signals:
                if all(process.has_stopped() for process in tasks):
                    break
                time.sleep(0.05)

    def _stopped_cleanly(self, cluster: LocalCluster) -> bool:
        """Returns whether the tasks that write checkpoints stopped cleanly, and names late ones."""
        savers = [p for p in cluster.running if p.role == ("chief" if self.ps else "worker")]
        late = [process for process in savers if not process.has_stopped()]
        for process in late:
            self._say(f"{process.name} has not stopped within the grace period, and is killed.")
        clean = (None, 0, Preempted.exit_code, -signal.SIGTERM)
        failed = [process for process in savers if process.popen.returncode not in clean]
        if failed and self.signals[0] != signal.SIGINT:
            self.failure = failed[0]
        return not late and not failed

    def _may_restart(self) -> bool:
        if self._restarts >= self.max_restarts:
            return False
        self._restarts += 1
        return True

    def _report(self, process: Process, lead: str) -> None:
        tail = process.tail if self.quote_failure else []
        ending = f"{lead}{process.ending}."
        self._say(f"{ending} Its last output:" if tail else ending)
        for line in tail:
            self._say(f"  | {line}")

    def _say(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self.echo("launch", message, True)

    @contextlib.contextmanager
    def _signals_noted(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # It gets no signals.
            yield
            return

        def note(number: int, _: object) -> None:
            self.signals.append(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Ignored under nohup.
            numbers.append(signal.SIGHUP)
        previous_handlers = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
