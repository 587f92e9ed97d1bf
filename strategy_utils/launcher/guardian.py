"""Kills a job's processes when its launcher is gone, even by SIGKILL.

It runs as a process of its own, reads process-group ids from the launcher, and acts at the end
of that pipe. Descendants that left their group are found by a mark in their environment.
Its arguments are that mark and the job's scratch folder, if it has one.
"""

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Iterable

import psutil

MARK = "STRATEGY_UTILS_LAUNCH_ID"


def kill(groups: Iterable[int], mark: str) -> None:
    """Kills the process groups and every process whose mark starts with `mark`."""
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK, "").startswith(mark):
                process.kill()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    live: set[int] = set()
    for line in sys.stdin:  # A group's id comes when it starts, and again when it is gone.
        live ^= {int(line)}
    mark, scratch = sys.argv[1:]
    kill(live, mark)
    if live and scratch:
        shutil.rmtree(scratch, ignore_errors=True)
