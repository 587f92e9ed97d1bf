"""Keeps each strategy's `micro_batch_size`, and words the error that points to it."""

import contextlib
import weakref
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat.types import Strategy
from strategy_utils.errors import UsageError

AUTO = "auto"
Setting = int | str | None

_settings: "weakref.WeakKeyDictionary[tf.distribute.Strategy, Setting]"
_settings = weakref.WeakKeyDictionary()


def parse(given: object) -> Setting:
    """Returns a number of rows, `AUTO` or None, from an argument or a flag's text."""
    text = str(given).strip().lower()
    if given is None or text == "":
        return None
    if text == AUTO:
        return AUTO
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise UsageError(
            f"--micro_batch_size={given}: give a number of rows from 1 to 999999999, or auto."
        )
    return int(text)


def set_for(strategy: tf.distribute.Strategy, setting: Setting) -> None:
    _settings[strategy] = setting


def of(strategy: Strategy) -> Setting:
    return _settings.get(strategy) if strategy else None


@contextlib.contextmanager
def named_if_memory_runs_out(strategy: Strategy) -> Iterator[None]:
    """Opens a context in which TensorFlow's error for a lack of memory begins with the remedy."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        advice = (
            "Give --micro_batch_size a smaller number of rows"
            if of(strategy)
            else "Pass --micro_batch_size=auto, or a number of rows, to compute on part of the "
            "batch at a time and get the same model"
        )
        message = (
            f"The device ran out of memory. {advice}. The weights and the optimizer's state must "
            f"fit in any case.\n{error.message}"
        )
        raise tf.errors.ResourceExhaustedError(None, None, message) from None
