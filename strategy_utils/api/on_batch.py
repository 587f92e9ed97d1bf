"""Implements `train_on_batch`, `test_on_batch` and `predict_on_batch` for a global batch."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute, keras_metrics, keras_trainer
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Logs, Model, Nest, Spec
from strategy_utils._patches import adoption
from strategy_utils.api.step_arguments import kind_of
from strategy_utils.data import batches
from strategy_utils.data.predictions import Predictions
from strategy_utils.data.reader import HOST
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import checks, consistency
from strategy_utils.training.predict import turn_of
from strategy_utils.training.runners.base import as_python
from strategy_utils.training.runners.selection import traces_of
from strategy_utils.training.runners.step_call import ModelCall
from strategy_utils.training.single_steps import SingleSteps
from strategy_utils.training.step import Step

_CALLS = {"train": "fit", "test": "evaluate", "predict": "predict"}
_MISMATCH = (
    "The batch of {other} is not that of {chief}. The *_on_batch methods take the global batch, "
    "the same on every worker, and divide it themselves. Do not shard the data, and seed whatever "
    "draws the batches: keras.utils.set_random_seed."
)


def run_step(
    model: Model,
    mode: str,
    resets_metrics: bool,
    x: Nest,
    y: Nest,
    sample_weight: Nest,
    return_dict: bool,
    class_weight: Mapping[int, float] | None = None,
) -> float | list[float] | Logs:
    """Runs a "train" or "test" step. As in Keras, it always gets `(x, y, sample_weight)`."""
    if class_weight is not None:
        if sample_weight is not None:
            raise UsageError("Give class_weight or sample weights, not both.")
        sample_weight = keras_trainer.weights_of_classes(y, class_weight)
    logs = as_python(_run(model, mode, (x, y, sample_weight), resets_metrics))
    return logs if return_dict else keras_metrics.metrics_in_order(model, logs)


def predict(model: Model, x: Nest) -> Nest:
    predictions = Predictions()
    with turn_of(model):
        predictions.add(_run(model, "predict", (x,), resets_metrics=False))
    return predictions.result()


def _run(model: Model, mode: str, data: Nest, resets_metrics: bool) -> Nest:
    method, strategy = f"{mode}_step", keras_compat.strategy_of(model)
    with tf.device(HOST):
        batch = _as_tensors(data)

    def build(spec: Spec) -> ModelCall:
        adoption.adopt(model)
        checks.check_model(model, _CALLS[mode])
        consistency.compare_calls(job_of(strategy), _CALLS[mode], model, {})
        with adoption.naming_stray_optimizers():
            return ModelCall(Step(model, method), spec, batch, resets_metrics)

    if distribute.replica_count(strategy) > 1 and not batches.static_rows(batch):
        shapes = ", ".join(str(part.shape) for part in batches.leaves(batch))
        raise UsageError(
            "To be divided among replicas, every part of a batch needs the same number of rows, "
            f"and at least one. The shapes are {shapes}."
        )
    steps_by_method = traces_of(model, method).single_steps
    if method not in steps_by_method:
        steps_by_method[method] = SingleSteps(f"{mode}_on_batch", strategy, True, _MISMATCH)
    layout = repr(batches.map_parts(kind_of, batch))
    return steps_by_method[method].run(layout, batch, build)


def _as_tensors(value: Nest) -> Nest:
    """Converts a nest to tensors. Lists become tuples, which tf.data does not stack."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    if type(value) is tuple or (type(value) is list and not _are_plain_values(value)):
        return tuple(map(_as_tensors, value))
    return batches.to_tensor(value, None)


def _are_plain_values(values: list[Nest]) -> bool:
    return all(map(np.isscalar, tf.nest.flatten(values)))
