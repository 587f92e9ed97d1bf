"""Fits the ranker, with validation and the choice of the best epoch."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Callback, Logs
from strategy_utils.api.functions import evaluate, fit
from strategy_utils.errors import StrategyUtilsError
from strategy_utils.logs import log
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.model.list_batches import ListBatches
from strategy_utils.ranking.model.network import Ranker
from strategy_utils.ranking.settings import Settings

Snapshot = list[np.ndarray]


def fit_ranker(
    model: Ranker,
    data: dict[str, Lists],
    settings: Settings,
    callbacks: list[Callback],
    model_dir: str | None,
) -> Snapshot:
    """Trains on "train". Returns the weights of the best epoch on "valid", or none without it."""
    batches = steps = None
    if "valid" in data:
        batches = ListBatches(data["valid"], settings, False, model.static)
        steps = settings.num_valid_steps and min(settings.num_valid_steps, batches.length or 0)

    def validate() -> Logs:
        return cast(Logs, evaluate(model, batches, steps=steps, verbose=0, return_dict=True))

    best = _KeepBest(settings, validate)
    fit(
        model,
        ListBatches(data["train"], settings, True, model.static),
        epochs=settings.epochs,
        verbose=2,
        callbacks=[best, *callbacks],
        model_dir=model_dir,
        checkpoint_steps=settings.checkpoint_steps,
        validation_data=batches,
        validation_steps=steps,
        validation_device=settings.eval_device if batches else None,
    )
    return best.weights


class _KeepBest(tf.keras.callbacks.Callback):
    """Holds the weights of the best epoch, and ends a run that gets no better or has diverged.

    Checkpoints hold the name of this class.
    """

    def __init__(self, settings: Settings, validate: Callable[[], Logs]) -> None:
        super().__init__()
        self._metric, self._validate = settings.best_metric, validate
        self._patience = settings.patience
        self._merit: float | None = -math.inf
        self._epochs_since = 0
        self.weights: Snapshot = []

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not math.isfinite(logs["loss"]):
            raise StrategyUtilsError(
                f"Training diverged: the loss of epoch {epoch + 1} is {logs['loss']}. Try a lower "
                "--learning_rate, in a new --model_dir."
            )
        if (value := logs.get(f"val_{self._metric}")) is None:
            return
        if self._merit is None:
            self._merit = self._measure_again()
        self._epochs_since += 1
        # Sums differ in their last bits between strategies.
        if (merit := self._merit_of(value)) > self._merit + 1e-9:
            self._merit, self.weights, self._epochs_since = merit, self.model.snapshot(), 0
        elif self._patience and self._epochs_since >= self._patience:
            self.model.stop_training = True
            log.info(
                "Stopping, because %s has not improved for %d epochs. To go on, raise --patience "
                "and --num_epochs.",
                *(self._metric, self._epochs_since),
            )

    def get_state(self) -> list:
        return [self._merit, self.weights, self._epochs_since]

    def set_state(self, state: list) -> None:
        if len(state) == 2:  # An earlier release's, which may have ranked ties in input order.
            state = [None if state[1] else -math.inf, state[1], 0]
        self._merit, self.weights, self._epochs_since = state

    def _merit_of(self, value: float) -> float:
        return -value if self._metric == "loss" else value

    def _measure_again(self) -> float:
        """Validates the best weights again, and returns their merit."""
        present = self.model.snapshot()
        self.model.restore(self.weights)
        logs = self._validate()
        self.model.restore(present)
        return self._merit_of(logs[self._metric])
