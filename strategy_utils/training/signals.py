"""Holds back SIGTERM and Ctrl-C until all tasks can stop after the same step."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from strategy_utils._patches.attributes import patched
from strategy_utils.runtime import early_sigterm, servers
from strategy_utils.runtime.stalls import StallWatchdog

_signals: list[int] = []
_fits: list[object] = []  # One entry for each `fit` that is running.


class Interrupted(Exception):
    """Raised on every task, after the same step, when any of them has got a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def pending_signal() -> int:
    """Returns the number of the signal that is being held back, or 0."""
    if _signals:
        return _signals[0]
    if _fits and (servers.has_notice() or early_sigterm.has_come()):
        return signal.SIGTERM
    return 0


@contextlib.contextmanager
def signals_deferred(stalls: StallWatchdog) -> Iterator[None]:
    """Holds back SIGTERM, here or on a ps task, and Ctrl-C until the tasks next agree.

    A second Ctrl-C is not held back, nor is SIGTERM in a task that has stalled.
    """
    _fits.append(stalls)
    try:
        with _handlers(stalls):
            yield
    finally:
        _fits.pop()


@contextlib.contextmanager
def _handlers(stalls: StallWatchdog) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in _signals:
            raise KeyboardInterrupt
        _signals.append(number)

    numbers = [n for n in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        with _sigterm_seen() as seen, patched(stalls, is_terminated=seen):
            yield
        late = _signals[:1]
    finally:
        _signals.clear()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if late:  # The signal came after the last agreement.
        signal.raise_signal(late[0])


@contextlib.contextmanager
def _sigterm_seen() -> Iterator[Callable[[], bool]]:
    """Yields a test for SIGTERM that works even while a long op keeps handlers from running."""
    receiver, sender = socket.socketpair()
    noted = bytearray()

    def seen() -> bool:
        with contextlib.suppress(OSError):
            noted.extend(receiver.recv(64))
        return signal.SIGTERM in noted

    with receiver, sender:
        receiver.setblocking(False)
        sender.setblocking(False)
        before = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
        try:
            yield seen
        finally:
            signal.set_wakeup_fd(before)
