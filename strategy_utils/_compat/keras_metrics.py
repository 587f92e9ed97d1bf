"""Reads compiled losses and metrics, and the logs that they give, in Keras 2 and Keras 3."""

import importlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import is_keras_3, keras_of, keras_package, metrics
from strategy_utils._compat.tensorflow import autograph
from strategy_utils._compat.types import AnyTensor, Logs, Loss, Metric, Model
from strategy_utils._compat.versions import private


def metric_results(model: Model) -> Logs:
    ready = [m for m in model.metrics if type(m).__name__ != "CompileMetrics" or m.built]
    results: dict[str, Any] = {}
    for metric in ready:
        results |= flat_logs({metric.name: metric.result()})
    return results


def has_own_reset(model: Model) -> bool:
    """Tells whether `reset_metrics` runs code of the user's, which may act outside any graph."""
    resets = [model.reset_metrics, *(metric.reset_state for metric in metrics(model))]
    return not all(map(keras_package, resets))


def flat_logs(logs: Logs) -> Logs:
    """Flattens the logs, in which a metric may have given a dictionary of values."""
    flat = {}
    for name, value in logs.items():
        flat.update(flat_logs(value) if isinstance(value, dict) else {name: value})
    return flat


def output_loss_trackers(model: Model) -> list[Metric]:
    """Returns Keras 3's mean of each output's loss. These weight a batch only by a static size."""
    compiled = private(model, "_compile_loss") if is_keras_3(model) else None
    return list(compiled.metrics) if compiled else []


def per_example_loss_trackers(model: Model) -> list[Metric]:
    """Returns Keras 2's loss means, which weight an unreduced loss's values by the batch size."""
    return [] if is_keras_3(model) or not model.compiled_loss else model.compiled_loss.metrics


def metric_function(
    model: Model, metric: Metric
) -> Callable[[AnyTensor, AnyTensor], AnyTensor] | None:
    """Returns the function whose mean the metric is, or None if the metric does more than that."""
    wrapper = keras_of(model).metrics.MeanMetricWrapper
    if type(metric).update_state is not wrapper.update_state:
        return None

    def function(y_true: AnyTensor, y_pred: AnyTensor) -> AnyTensor:
        if not is_keras_3(model):  # Its `update_state` prepares the arguments like this.
            y_true, y_pred = (
                tf.cast(getattr(y, "flat_values", y), metric.dtype) for y in (y_true, y_pred)
            )
            utilities = importlib.import_module(wrapper.__module__).losses_utils
            y_pred, y_true = utilities.squeeze_or_expand_dimensions(y_pred, y_true)
        return autograph(private(metric, "_fn"))(y_true, y_pred, **private(metric, "_fn_kwargs"))

    return function


def is_plain_tracker(model: Model, metric: Metric) -> bool:
    """Tells whether the metric is a `Mean` or `Sum` of the values that it is given."""
    kinds = keras_of(model).metrics
    return type(metric).update_state in (kinds.Mean.update_state, kinds.Sum.update_state)


def wrapped_function(loss_or_metric: Loss | Metric) -> Any:
    """Returns the function that Keras has wrapped in this loss or metric, or None."""
    attributes = getattr(loss_or_metric, "__dict__", {})
    return attributes.get("fn", attributes.get("_fn"))


def metrics_in_order(model: Model, logs: Logs) -> Any:
    """Returns the logs in the form that `Model.evaluate` gives without `return_dict`."""
    if is_keras_3(model):
        return private(model, "_flatten_metrics_in_order")(logs)
    names = [name for name in model.metrics_names if name in logs]
    values = [logs[name] for name in names + sorted(set(logs) - set(names))]
    return values[0] if len(values) == 1 else values
