"""Starts the processes of a local cluster, relays their output, and ends them."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence

import portpicker
import psutil

from strategy_utils.cluster.tf_config import LAUNCH
from strategy_utils.errors import UsageError
from strategy_utils.launcher import guardian

Echo = Callable[[str, str, bool], None]  # Task name, line, whether it came from stderr.


class Process:
    """Represents one task, which runs in a process group of its own."""

    def __init__(self, role: str, index: int, popen: subprocess.Popen[str], mark: str) -> None:
        self.role, self.index, self.popen, self.mark = role, index, popen, mark
        self.name = f"{role} {index}"
        self.last_lines = [collections.deque[str](maxlen=20) for _ in ("stdout", "stderr")]
        self.readers: list[threading.Thread] = []

    @property
    def tail(self) -> list[str]:
        """Returns the last lines of stdout, then of stderr.

        Two pipes keep no order between them.
        """
        return [*self.last_lines[0], *self.last_lines[1]]

    @property
    def ending(self) -> str:
        """Returns how the task ended, such as "worker 1 exited with code 1"."""
        code = self.popen.returncode
        if code < 0:
            names = {member.value: member.name for member in signal.Signals}  # Not real-time ones.
            return f"{self.name} was killed by {names.get(-code, f'signal {-code}')}"
        return f"{self.name} exited with code {code}"

    def signal(self, number: int) -> None:
        """Signals the task's whole group, so that a wrapper script does not hide it."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, number)

    def has_stopped(self) -> bool:
        """Returns whether the task has exited, with its whole group if a signal ended it.

        A signal ends a wrapper script at once, while the program that it started still saves.
        """
        code = self.popen.poll()
        if code is None or code >= 0:
            return code is not None
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_ours = os.getpgid(process.pid) == self.popen.pid
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    return False
        return True

    def drain(self) -> None:
        """Waits for the last of the task's output."""
        for reader in self.readers:
            reader.join(timeout=1)


class LocalCluster:
    """Starts tasks on free loopback ports. None of them outlives `close`, or this process."""

    def __init__(
        self,
        command: Sequence[str],
        counts: Mapping[str, int],
        echo: Echo,
        log_dir: str | None = None,
        environment: Mapping[str, str] | None = None,
        scratch: str | None = None,
    ) -> None:
        self.running: list[Process] = []
        self._command, self._echo, self._log_dir = command, echo, log_dir
        self._environment = {"PYTHONUNBUFFERED": "1", **os.environ, **(environment or {})}
        self._environment.pop("STRATEGY_UTILS_CLUSTER", None)  # "off" would hide our TF_CONFIG.
        # A set of strings has one order on every task, and again when the job is resumed.
        if self._environment.get("PYTHONHASHSEED", "") in ("", "random"):
            self._environment["PYTHONHASHSEED"] = "0"
        ports: set[int] = set()
        while len(ports) < sum(counts.values()):
            ports.add(portpicker.pick_unused_port())
        self.addresses = {
            role: [f"127.0.0.1:{ports.pop()}" for _ in range(count)]
            for role, count in counts.items()
            if count
        }
        # An outer launcher's mark stays in front, so that its guardian finds these too.
        self._mark = f"{os.environ.get(guardian.MARK, '')}{uuid.uuid4().hex}/"
        self._guardian = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__, self._mark, scratch or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != guardian.MARK},
            start_new_session=True,
        )

    def start(self, role: str, index: int) -> Process:
        config = {
            "cluster": self.addresses,
            "task": {"type": role, "index": index},
            "environment": LAUNCH,
        }
        mark = f"{self._mark}{role}{index}/"
        log = self._log_file(role, index)
        try:
            popen = subprocess.Popen(
                self._command,
                env={**self._environment, "TF_CONFIG": json.dumps(config), guardian.MARK: mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"Cannot run {self._command[0]!r}: {error.strerror}.") from None
        process = Process(role, index, popen, mark)
        self._tell_guardian(process)
        self.running.append(process)
        for is_error in (False, True):
            reader = threading.Thread(
                target=self._relay, args=(process, is_error, log), daemon=True
            )
            process.readers.append(reader)
            reader.start()
        return process

    def reap(self, process: Process) -> None:
        """Kills what is left of a task, and forgets it."""
        guardian.kill([process.popen.pid], process.mark)
        process.popen.wait()
        self._tell_guardian(process)
        process.drain()
        self.running.remove(process)

    def close(self) -> None:
        """Kills every task."""
        for process in list(self.running):
            self.reap(process)
        self._guardian.communicate()

    def _tell_guardian(self, process: Process) -> None:
        assert self._guardian.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._guardian.stdin.fileno(), b"%d\n" % process.popen.pid)

    def _log_file(self, role: str, index: int) -> str:
        if not self._log_dir:
            return os.devnull
        path = os.path.join(self._log_dir, f"{role}_{index}.log")
        try:
            os.makedirs(self._log_dir, exist_ok=True)
            open(path, "ab").close()
        except OSError as error:
            raise UsageError(
                f"--task_log_dir: {path} cannot be written: {error.strerror}."
            ) from None
        return path

    def _relay(self, process: Process, is_error: bool, path: str) -> None:
        stream = process.popen.stderr if is_error else process.popen.stdout
        assert stream
        with stream, open(path, "a", buffering=1, encoding="utf-8") as log:
            for line in stream:
                line = line.rstrip("\n")
                process.last_lines[is_error].append(line)
                # A full disk or a closed pipe must not block the task.
                with contextlib.suppress(OSError):
                    log.write(line + "\n")
                with contextlib.suppress(OSError):
                    self._echo(process.name, line, is_error)
