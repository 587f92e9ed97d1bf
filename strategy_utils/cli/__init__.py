"""Implements the `strategy-utils` command. Each subcommand is a module with a `main(argv)`."""

import argparse
import gc
import os
import sys
from collections.abc import Callable, Sequence

from strategy_utils.errors import StrategyUtilsError
from strategy_utils.logs import log
from strategy_utils.version import __version__

COMMANDS = {
    "train": "train, evaluate and export a ranker",
    "evaluate": "judge rankers, compare them and rank their columns",
    "predict": "score a file with a trained ranker",
    "launch": "run any command as a local cluster",
    "doctor": "say what TensorFlow can use here, and if not, why not",
    "bench": "compare strategies on a training script",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit code."""
    if argv is None:  # The process is ours, so no library's handler changes the form of our lines.
        log.propagate = False
        gc.set_threshold(50_000)  # Python would spend a second searching TensorFlow's objects.
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="strategy-utils",
        description="\n".join(f"  {name:<8} {text}" for name, text in COMMANDS.items()),
        epilog="For a command's flags: strategy-utils COMMAND --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    command = parser.parse_args(argv[:1]).command
    if command in ("train", "evaluate", "predict"):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        return _main_of(command)(argv[1:])
    except StrategyUtilsError as error:
        print(f"strategy-utils {command}: {error}", file=sys.stderr)
        # As for an uncaught error: a parameter-server chief tells its servers how the job ended.
        sys.last_value = error
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        print(f"strategy-utils {command}: interrupted.", file=sys.stderr)
        sys.last_value = interrupt
        return 1


def _main_of(command: str) -> Callable[[list[str]], int]:
    """Imports only the chosen command, because some load TensorFlow, and `doctor` must not."""
    match command:
        case "train":
            from strategy_utils.cli.train import main
        case "evaluate":
            from strategy_utils.cli.evaluate import main
        case "predict":
            from strategy_utils.cli.predict import main
        case "launch":
            from strategy_utils.cli.launch import main
        case "doctor":
            from strategy_utils.cli.doctor import main
        case _:
            from strategy_utils.cli.bench import main
    return main
