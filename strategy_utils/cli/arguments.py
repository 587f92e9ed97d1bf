"""Holds the argument parsing that several commands share."""

import argparse
import textwrap
from collections.abc import Callable

from absl import flags

from strategy_utils.errors import UsageError


def at_least(minimum: int) -> Callable[[str], int]:
    """Returns an argparse type for whole numbers from `minimum` up."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more")
        return int(text)

    return integer


def split_command(argv: list[str]) -> tuple[list[str], list[str]]:
    """Splits the arguments at `--` into the subcommand's options and the user's command."""
    cut = argv.index("--") if "--" in argv else len(argv)
    return argv[:cut], argv[cut + 1 :]


def parse_flags(values: flags.FlagValues, argv: list[str], command: str, description: str) -> None:
    """Parses `argv` into `values`, or prints the help. absl's `--flagfile` and `--noflag` work."""
    if {"-h", "--help", "--helpfull", "--helpshort"} & set(argv):
        print(
            f"usage: strategy-utils {command} [--flag=value ...] "
            f"[--flagfile=FILE]\n\n{description}\n"
        )
        for flag in (values[name] for name in values):
            default = f" Default: {flag.default_as_str}." if flag.default not in (None, "") else ""
            text = textwrap.indent(textwrap.fill(flag.help + default, 90), " " * 6)
            print(f"  --{flag.name}\n{text}")
        raise SystemExit(0)
    try:
        unexpected = values([command, *argv])[1:]
    except flags.Error as error:
        raise UsageError(f"{error} (see: strategy-utils {command} --help)") from None
    if unexpected:
        raise UsageError(
            f"Unexpected argument {unexpected[0]!r}. Write flags as --name=value, and quote globs."
        )
