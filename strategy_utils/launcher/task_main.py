"""Runs the call as one task of `launch`, and leaves its result or its exception in a folder."""

import json
import os
import sys
import traceback
from pathlib import Path

from strategy_utils.errors import StrategyUtilsError, UsageError
from strategy_utils.launcher.pickled_call import PickledCall

CALL, RESULT, ERROR = "call.pickle", "result.pickle", ".error"
LOADING = "STRATEGY_UTILS_LAUNCH_LOADING"  # Set while the function's modules are imported.


def main(folder: Path) -> int:
    """Runs the call that is pickled in `folder`, and returns the exit code."""
    config = json.loads(os.environ["TF_CONFIG"])
    role, index = config["task"]["type"], config["task"]["index"]
    is_chief = index == 0 and role == ("chief" if "chief" in config["cluster"] else "worker")
    call = PickledCall(main, ())  # Until the real one has loaded, an error names no definitions.
    try:
        os.environ[LOADING] = "1"
        with open(folder / CALL, "rb") as file:
            call = PickledCall.load(file)
        del os.environ[LOADING]
        _leave_result(call, call.function(*call.args), folder / RESULT if is_chief else None)
    except KeyboardInterrupt as interrupt:
        sys.last_value = interrupt
        return 1
    except Exception as error:
        _write(folder / f"{role} {index}{ERROR}", _pickled_error(call, error))
        traceback.print_exception(error)
        # As for an uncaught error: a parameter-server chief tells its servers how the job ended.
        sys.last_value = error
        return error.exit_code if isinstance(error, StrategyUtilsError) else 1
    return 0


def _leave_result(call: PickledCall, value: object, path: Path | None) -> None:
    """Pickles the result, and writes it to `path` if there is one.

    Every task pickles its own, because saving a model reads variables that they all share.
    """
    try:
        pickled = call.dump_result(value)
    except StrategyUtilsError:
        raise
    except Exception as error:
        if path:
            raise UsageError(
                f"The function ran, but its result cannot be pickled: {error}. Return numbers, "
                "arrays or a path, and save the rest inside the function."
            ) from error
    else:
        if path:
            _write(path, pickled)


def _pickled_error(call: PickledCall, error: Exception) -> bytes:
    """Pickles the exception, and the text of its traceback."""
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        pickled = call.dump_result((error, text))
        call.load_result(pickled)
    except Exception:
        stand_in = StrategyUtilsError(f"{type(error).__name__}, which cannot be pickled: {error}")
        return call.dump_result((stand_in, text))
    return pickled


def _write(path: Path, contents: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(contents)
    partial.replace(path)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
