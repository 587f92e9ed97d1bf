"""Lets a Keras 2 loss take its mean under a strategy.

Keras 2 refuses that outside `compile`, since a replica would take the mean of its own rows. In a
step of ours it takes the whole batch's. The step may make its losses as it runs, so the answer
that they all get is changed: to their module, there is no strategy.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from strategy_utils._patches.attributes import patched


class _ModuleProxy:
    """A proxy for a module, in which some names are replaced."""

    def __init__(self, module: Any, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextlib.contextmanager
def means_allowed() -> Iterator[None]:
    """Opens a context in which Keras 2's losses reduce as they do on one device."""
    with contextlib.ExitStack() as stack:
        for module in map(sys.modules.get, ("keras.src.losses", "tf_keras.src.losses")):
            if tf := getattr(module, "tf", None):  # Keras 3's has none.
                distribute = _ModuleProxy(tf.distribute, has_strategy=lambda: False)
                stack.enter_context(patched(module, tf=_ModuleProxy(tf, distribute=distribute)))
        yield
