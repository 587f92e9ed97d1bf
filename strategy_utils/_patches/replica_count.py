"""Detects a step that computes with a replica count which the program read earlier.

Inside a step the count reads 1. One that the program read earlier and kept, as `self.n`, would
scale the step by the number of devices. So the strategy gives a subclass of `int`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat.distribute import replica_count

_thread = threading.local()


def _noting_use(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        getattr(_thread, "uses", []).append(self)
        return method(self, *args, **kwargs)

    return noted


class _Share(float):
    """The reciprocal of the replica count, which records its uses too."""

    __tf_tensor__ = _noting_use(lambda self, dtype=None, name=None: tf.constant(self.real, dtype))
    __mul__ = __rmul__ = _noting_use(float.__mul__)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.real,)


class _Count(int):
    __tf_tensor__ = _noting_use(lambda self, dtype=None, name=None: tf.constant(self.real, dtype))
    __mul__ = __rmul__ = _noting_use(int.__mul__)
    __float__ = _noting_use(int.__float__)

    @_noting_use
    def __rtruediv__(self, dividend: Any) -> Any:
        is_share = isinstance(dividend, (int, float)) and dividend == 1
        return _Share(1 / self.real) if is_share else dividend / self.real

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.real,)


def track_uses(strategy: tf.distribute.Strategy | None) -> None:
    """Makes this strategy's `num_replicas_in_sync` an `int` that records when it is used."""
    count = strategy.num_replicas_in_sync if strategy else 1
    if type(count) is int and count > 1:
        members = {"num_replicas_in_sync": property(lambda self: _Count(replica_count(self)))}
        kind = type(strategy)
        strategy.__class__ = type(
            kind.__name__, (kind,), {**members, "__module__": kind.__module__}
        )


@contextlib.contextmanager
def uses() -> Iterator[list[float]]:
    """Yields a list of the replica counts that this thread computes with in the block."""
    _thread.uses = []
    try:
        yield _thread.uses
    finally:
        del _thread.uses
