"""Implements `strategy_utils.launch`."""

import numbers
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from strategy_utils.errors import ClusterError, Preempted, UsageError
from strategy_utils.launcher import task_main
from strategy_utils.launcher.pickled_call import PickledCall
from strategy_utils.launcher.processes import Process
from strategy_utils.launcher.supervisor import MAX_LOCAL_TASKS, Launcher

Result = TypeVar("Result")


class TaskTraceback(Exception):
    """Carries a task's traceback as text, as the `__cause__` of the exception that it raised."""


def launch(
    function: Callable[..., Result],
    *,
    args: Sequence[Any] = (),
    workers: int = 2,
    ps: int = 0,
    max_restarts: int = 0,
    private_network: bool = False,
) -> Result:
    """Runs `function(*args)` as every task of a local cluster, and returns the chief's result.

    Each task is a new process, so this works in a notebook and after TensorFlow has been used.
    The function calls `get_strategy` first. The first exception in a task is raised here, with
    its traceback.

    Args:
      function: It is pickled with the classes, functions and global variables that it uses.
      args: Its arguments, the same for every task.
      workers: Worker tasks.
      ps: Parameter servers. With any, there is also a chief, and only it gets past `get_strategy`.
      max_restarts: Restarts of a job that fails or is preempted, unless by a `UsageError`.
      private_network: Whether the job gets a network that no other process can reach (Linux).

    Raises:
      UsageError: A bad argument, or one that cannot be pickled.
      ClusterError: A task ended without an exception, as when it is killed.
      KeyboardInterrupt: After an interrupt, once the tasks have saved and stopped.
      Preempted: After SIGTERM, once the tasks have saved and stopped.
    """
    _check(function, args, workers, ps, max_restarts)
    call = PickledCall(function, tuple(args))
    with tempfile.TemporaryDirectory(prefix="strategy_utils-") as scratch:
        folder = Path(scratch)
        launcher = Launcher(
            [sys.executable, "-P", "-m", task_main.__name__, scratch],
            workers=int(workers),
            ps=int(ps),
            max_restarts=max_restarts,
            private_network=private_network,
            quote_failure=False,
            scratch=scratch,
            environment={"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            on_attempt=lambda: _forget_outcomes(folder),
        )
        with open(folder / task_main.CALL, "wb") as file:
            call.dump(file)
        code = launcher.run()
        if launcher.signals[:1] == [signal.SIGINT]:
            raise KeyboardInterrupt
        if launcher.failure and code:
            raise _first_error(call, folder, launcher.failure)
        if code == Preempted.exit_code:
            raise Preempted
        if code:
            raise ClusterError("Stopped by SIGTERM, and a task was killed before it had saved.")
        result = folder / task_main.RESULT  # There is none after sys.exit(0).
        return call.load_result(result.read_bytes() if result.exists() else call.dump_result(None))


def _check(function: object, args: object, workers: int, ps: int, max_restarts: int) -> None:
    if task_main.LOADING in os.environ:
        raise UsageError(
            "launch was called while a task imported the function's module, so tasks would start "
            'tasks without end. In that module, put the call under `if __name__ == "__main__":`.'
        )
    if not callable(function):
        raise UsageError(
            f"launch needs a function, not a {type(function).__name__}. Write "
            "launch(train, args=(x, y)), without calling train."
        )
    if not isinstance(args, (tuple, list)):
        raise UsageError(
            f"args must be a tuple, not a {type(args).__name__}. For one argument: args=(x,)."
        )
    counts = (("workers", workers, 1), ("ps", ps, 0), ("max_restarts", max_restarts, 0))
    for name, count, least in counts:
        if not isinstance(count, numbers.Integral) or count < least:
            raise UsageError(f"{name} must be a whole number from {least} up, not {count!r}.")
    if workers + ps > MAX_LOCAL_TASKS:
        raise UsageError(f"At most {MAX_LOCAL_TASKS} tasks can run on one machine. Ask for fewer.")


def _forget_outcomes(folder: Path) -> None:
    for path in folder.iterdir():
        if path.name != task_main.CALL:
            path.unlink()


def _first_error(call: PickledCall, folder: Path, failure: Process) -> BaseException:
    """Returns the job's earliest error. Peers that fail because of a task may exit before it."""
    errors = sorted(folder.glob(f"*{task_main.ERROR}"), key=lambda path: path.stat().st_mtime_ns)
    was_killed = failure.popen.returncode < 0 and failure.name not in (p.stem for p in errors)
    if errors and not was_killed:
        error, text = call.load_result(errors[0].read_bytes())
        error.__cause__ = TaskTraceback(f"In {errors[0].stem}:\n{text}")
        return error
    output = "".join(f"\n  | {line}" for line in failure.tail)
    if not output:
        return ClusterError(f"{failure.ending}.")
    return ClusterError(f"{failure.ending}. Its last output:{output}")
