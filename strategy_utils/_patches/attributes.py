"""Temporary attributes on single objects."""

import contextlib
from collections.abc import Iterator
from typing import Any

from strategy_utils._compat.versions import moved


def replace(instance: Any, **attributes: Any) -> None:
    """Replaces attributes of `instance` for good, past Keras's attribute tracking."""
    _require(instance, attributes)
    vars(instance).update(attributes)


@contextlib.contextmanager
def patched(instance: Any, **attributes: Any) -> Iterator[None]:
    """Like `replace`, for the block."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    replace(instance, **attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def overridden(instance: Any, **members: Any) -> Iterator[None]:
    """Like `patched`, for properties: `instance` alone gets a subclass for the block."""
    _require(instance, members)
    original = type(instance)
    object.__setattr__(instance, "__class__", type(original.__name__, (original,), members))
    try:
        yield
    finally:
        object.__setattr__(instance, "__class__", original)


def _require(instance: Any, names: dict[str, Any]) -> None:
    """Replacing what is not there would change nothing, and say nothing."""
    for name in names:
        if name not in vars(instance) and not hasattr(type(instance), name):
            raise moved(f"{type(instance).__name__}.{name}")
