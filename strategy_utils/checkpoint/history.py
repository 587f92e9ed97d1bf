"""Converts Keras's `History` to and from a checkpoint's state."""

from typing import Any

import numpy as np

from strategy_utils._compat.types import History


def get_state(history: History) -> dict[str, Any]:
    """Returns the history, with a vector metric as one array, to which each epoch adds a row."""
    values = {name: _stacked(by_epoch) for name, by_epoch in history.history.items()}
    return {"history": values, "epoch": history.epoch}


def set_state(history: History, state: dict[str, Any]) -> None:
    history.history = {name: list(by_epoch) for name, by_epoch in state["history"].items()}
    history.epoch = state["epoch"]


def _stacked(values: list[Any]) -> list[Any] | np.ndarray:
    if not values or not hasattr(values[0], "shape") or not len(values[0].shape):
        return values
    arrays = list(map(np.asarray, values))
    return np.stack(arrays) if len({(x.shape, x.dtype) for x in arrays}) == 1 else values
