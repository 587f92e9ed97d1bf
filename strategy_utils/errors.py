"""Defines the package's errors. Each message says what happened, why, and what to do."""

import difflib
from collections.abc import Iterable

BAD_INPUT = "Bad input: "  # Begins the message of an assertion in a graph that is an `InputError`.


class StrategyUtilsError(Exception):
    """This is the base class of the package's errors.

    Commands print the message, without a traceback, and exit with `exit_code`.
    """

    exit_code = 1


class UsageError(StrategyUtilsError, ValueError):
    """An argument, flag, model or cluster description is wrong. Running again cannot help."""

    exit_code = 2
    stock_may_run = False  # Whether Keras's own loops may be able to do what was refused.


class InputError(UsageError):
    """The data is missing, broken or ambiguous."""


class CheckpointError(UsageError):
    """This job must not resume from the checkpoint, which is left as it is."""


class ClusterError(StrategyUtilsError, RuntimeError):
    """A peer never started, was lost, or failed in its call. Running again may help."""


class Preempted(SystemExit):
    """`fit` raises this on every task after SIGTERM and the save. Uncaught, it exits with 143."""

    exit_code = 143

    def __init__(self) -> None:
        super().__init__(self.exit_code)


def unsupported(message: str) -> UsageError:
    """Returns a `UsageError` for something that stock Keras may be able to run."""
    error = UsageError(message)
    error.stock_may_run = True
    return error


def refusal_in_trace(message: str) -> UsageError:
    """Returns a `UsageError` that keeps its type through AutoGraph, which would wrap it."""
    error = UsageError(message)
    vars(error)["ag_pass_through"] = True
    return error


def unknown_choice(what: str, given: object, choices: Iterable[str]) -> UsageError:
    """Returns the error for a name that is not one of `choices`, suggesting the nearest."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(given).lower(), by_lower, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    return UsageError(f"Unknown {what} {given!r}.{hint} Choices: {', '.join(by_lower.values())}.")
