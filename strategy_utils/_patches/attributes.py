"""Replaces attributes of single objects, permanently or for a block."""

import contextlib
from collections.abc import Iterator
from typing import Any

from strategy_utils._compat.versions import moved_name_error


def replace(instance: Any, **attributes: Any) -> None:
    """Replaces attributes of `instance` permanently, bypassing Keras's attribute tracking."""
    _require(instance, attributes)
    vars(instance).update(attributes)


@contextlib.contextmanager
def patched(instance: Any, **attributes: Any) -> Iterator[None]:
    """Replaces attributes of `instance` during the block, bypassing Keras's attribute tracking."""
    namespace = vars(instance)
    before = {name: namespace[name] for name in attributes if name in namespace}
    replace(instance, **attributes)
    try:
        yield
    finally:
        for name in attributes:
            namespace.pop(name, None)
        namespace.update(before)


@contextlib.contextmanager
def overridden(instance: Any, **members: Any) -> Iterator[None]:
    """Replaces properties of `instance` during the block, by giving it a subclass of its own."""
    _require(instance, members)
    original = type(instance)
    object.__setattr__(instance, "__class__", type(original.__name__, (original,), members))
    try:
        yield
    finally:
        object.__setattr__(instance, "__class__", original)


def _require(instance: Any, names: dict[str, Any]) -> None:
    """Raises if an attribute is missing, since replacing it would silently change nothing."""
    for name in names:
        if name not in vars(instance) and not hasattr(type(instance), name):
            raise moved_name_error(f"{type(instance).__name__}.{name}")
