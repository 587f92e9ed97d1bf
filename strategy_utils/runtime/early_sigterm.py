"""Detects a SIGTERM that comes while the workers join.

TensorFlow installs a handler then, which only notes the signal in the job's store. `fit` reads that
note, or the job would train on until it is killed.
"""

import signal
import threading
import time

from strategy_utils._compat import tensorflow as tf_compat

_NOTE_SECONDS = 2.0  # TensorFlow looks each second whether its handler has run.
_ask_at: float | None = None


def restore_handler(is_chief: bool) -> None:
    """Gives SIGTERM back to the program's own handler, once the workers have joined."""
    global _ask_at
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    if is_chief:
        _ask_at = time.monotonic() + _NOTE_SECONDS


def has_come() -> bool:
    """Returns True once, on the chief, if any task got SIGTERM while the workers joined."""
    global _ask_at
    if _ask_at is None or time.monotonic() < _ask_at:
        return False
    _ask_at = None
    return tf_compat.has_noted_sigterm()
