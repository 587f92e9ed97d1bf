"""Reads the private parts of Keras's callbacks."""

from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import strategy_of
from strategy_utils._compat.types import Callback, Model
from strategy_utils._compat.versions import private


def in_order(callbacks: Any) -> Any:
    """Makes a `CallbackList` call its hooks in order on this thread, and returns it."""
    for name in ("_async_train", "_async_test", "_async_predict", "_check_timing"):
        if name in vars(callbacks):  # Keras 2 would compare a hook with the time of many steps.
            setattr(callbacks, name, False)
    return callbacks


def load_backup(model: Model, callback: Callback) -> int | None:
    """Loads what Keras 3's own `BackupAndRestore` has written. Returns its epoch."""
    callback.set_model(model)
    with (strategy_of(model) or tf.distribute.get_strategy()).scope():
        callback.on_train_begin()
    epoch, model._initial_epoch = private(model, "_initial_epoch"), None
    return epoch


def profiles(tensorboard: Callback) -> bool:
    return bool(private(tensorboard, "_should_trace"))


def start_monitoring(early_stopping: Callback) -> None:
    """Sets the monitor's direction now. Some releases do it later, and reset the best value."""
    if early_stopping.monitor_op is None:
        private(early_stopping, "_set_monitor_op")()


CALLBACK_MEMORY = (
    "best",
    "best_epoch",
    "best_weights",
    "cooldown_counter",
    "stopped_epoch",
    "wait",
    "epochs_since_last_save",
    "_batches_seen_since_last_saving",
    "_last_batch_seen",
    "_global_train_batch",
    "_ema_weights_in_model",
)
