"""Checks the versions of TensorFlow and Keras, and reports a private name that has moved."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from packaging.version import Version

from strategy_utils.errors import UsageError
from strategy_utils.logs import log

TESTED = (
    "TensorFlow 2.22 with Keras 3.16 or tf-keras 2.22, TensorFlow 2.19 with Keras 3.10, and "
    "TensorFlow 2.15.1 with Keras 2.15"
)
OLDEST_KERAS_3 = "3.10"
NEWEST_KERAS_3 = "3.16"


class MovedNameError(UsageError):
    """Raised for a private name that this release of TensorFlow or Keras does not have."""


def keras_refusal(version: str) -> str | None:
    """Returns why this release of Keras cannot work, or None if it can."""
    if not Version("3").release <= Version(version).release < Version(OLDEST_KERAS_3).release:
        return None
    return (
        f"Keras {version} is not supported: before {OLDEST_KERAS_3}, Keras 3 does not keep a "
        "metric's state for each replica, so it cannot train on several."
    )


def require_supported(keras: ModuleType) -> ModuleType:
    """Returns the `keras` module, or raises if its release cannot work."""
    if refusal := keras_refusal(keras.__version__):
        raise UsageError(f"{refusal} Run pip install 'keras>={OLDEST_KERAS_3}'.")
    _note_if_untested(keras.__version__)
    return keras


@functools.cache
def _note_if_untested(version: str) -> None:
    if Version(version).release[:2] > Version(NEWEST_KERAS_3).release:
        log.info(
            "Keras %s is newer than the tested %s. To check it here: strategy-utils doctor "
            "--selftest",
            version,
            NEWEST_KERAS_3,
        )


def in_use() -> dict[str, str]:
    """Returns the versions of TensorFlow, Keras and tf-keras, for those that are imported."""
    loaded = [name for name in ("tensorflow", "keras", "tf_keras") if name in sys.modules]
    return {name: sys.modules[name].__version__ for name in loaded}


def moved_name_error(name: str) -> MovedNameError:
    """Returns the error for a missing private name, which lists the used and tested releases."""
    used = ", ".join(f"{package} {version}" for package, version in in_use().items())
    return MovedNameError(
        f"strategy_utils needs {name}, which is not there with {used}. It is tested on {TESTED}. "
        "Install one of those, or a newer strategy_utils."
    )


def raise_if_moved(error: BaseException | None) -> None:
    """Raises any `MovedNameError` in the error's chain, where Keras may have wrapped it."""
    while error is not None:
        if isinstance(error, MovedNameError):
            raise error from None
        error = error.__context__


def private(owner: Any, *path: str) -> Any:
    """Returns `owner.a.b`, or raises `MovedNameError`: callers may swallow an `AttributeError`."""
    for name in path:
        try:
            owner = getattr(owner, name)
        except AttributeError:
            raise moved_name_error(
                f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
            ) from None
    return owner


def private_import(module: str, *path: str) -> Any:
    """Returns a private module or a name in it, or raises `MovedNameError`."""
    try:
        return private(importlib.import_module(module), *path)
    except ImportError:
        raise moved_name_error(module) from None
