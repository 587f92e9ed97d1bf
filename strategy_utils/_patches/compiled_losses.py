"""Runs code around each compiled loss.

Keras reduces a loss over the rows that it is given, and keeps no hold of the values before that.
"""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from strategy_utils._compat.keras import is_keras_3
from strategy_utils._compat.tensorflow import autograph, do_not_convert
from strategy_utils._compat.types import Loss, Model
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched


class _WrappedLoss:
    autograph_info__ = None

    def __init__(self, loss: Loss, around: Callable[..., Any]) -> None:
        self._loss, self._around = loss, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        loss, call, unreduced = self._loss, self._loss.call, [None]

        def recording_call(*args: Any) -> Any:
            unreduced[0] = autograph(call)(*args)
            return unreduced[0]

        def run() -> Any:
            with patched(loss, call=do_not_convert(recording_call)):
                return loss(y_true, y_pred, sample_weight), unreduced[0]

        return self._around(loss, run, y_pred, sample_weight)


def losses_wrapped(
    model: Model, around: Callable[[Any, Any, Any, Any], Any]
) -> AbstractContextManager[Any]:
    """Returns a context in which each compiled loss is `around(loss, run, y_pred, weights)`.

    `run()` gives the loss's value, and its values before their reduction.
    """
    holder = private(model, "_compile_loss") if is_keras_3(model) else model.compiled_loss
    if holder is None or not holder.built:
        return contextlib.nullcontext()
    if is_keras_3(model):
        entries = private(holder, "_flat_losses")
        wrapped = [entry._replace(loss=_WrappedLoss(entry.loss, around)) for entry in entries]
        return patched(holder, _flat_losses=wrapped)
    losses = private(holder, "_losses")
    return patched(holder, _losses=[loss and _WrappedLoss(loss, around) for loss in losses])
