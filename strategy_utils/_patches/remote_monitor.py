"""A subclass of `RemoteMonitor` runs on every task, and each would post every epoch."""

import contextlib
from collections.abc import Iterator

from strategy_utils._compat.types import Callback


@contextlib.contextmanager
def without_posting(callback: Callback, remote_monitor: type) -> Iterator[None]:
    """Makes the callback's `super().on_epoch_end` do nothing in the block."""
    original = type(callback)
    silent = type(
        remote_monitor.__name__, (remote_monitor,), {"on_epoch_end": lambda *_, **__: None}
    )
    callback.__class__ = type(original.__name__, (original, silent), {})
    try:
        yield
    finally:
        callback.__class__ = original
