"""What is known to treat examples separately: Keras's own, by name, and what is declared so."""

import inspect
from typing import Any, TypeVar

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_metrics
from strategy_utils._compat.types import Layer, Model
from strategy_utils.errors import UsageError

_Declared = TypeVar("_Declared")

_MARK = "declared_per_example"
_FUNCTIONS = {
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error"),
    *("mean_squared_logarithmic_error", "huber", "log_cosh", "poisson", "kl_divergence"),
    *("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"),
    *("binary_focal_crossentropy", "categorical_focal_crossentropy", "cosine_similarity"),
    *("hinge", "squared_hinge", "categorical_hinge", "ctc", "dice", "tversky"),
    *("accuracy", "binary_accuracy", "categorical_accuracy", "sparse_categorical_accuracy"),
    *("top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy", "binary_matches"),
    *("sparse_categorical_matches", "sparse_top_k_categorical_matches"),
}
_SUMMING_METRICS = {
    *("Accuracy", "BinaryAccuracy", "CategoricalAccuracy", "SparseCategoricalAccuracy"),
    *("TopKCategoricalAccuracy", "SparseTopKCategoricalAccuracy", "RootMeanSquaredError"),
    *("TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives", "AUC"),
    *("Precision", "Recall", "F1Score", "FBetaScore", "PrecisionAtRecall", "RecallAtPrecision"),
    *("SensitivityAtSpecificity", "SpecificityAtSensitivity", "Mean", "Sum", "R2Score"),
    *("IoU", "MeanIoU", "BinaryIoU", "OneHotIoU", "OneHotMeanIoU"),
}
# They run code of the user's, or may pair examples.
_OPEN_LAYERS = ("Lambda", "TFOpLambda", "Slicing", "Instance", "ClassMethod", "MixUp", "CutMix")


def per_example(function_or_object: _Declared) -> _Declared:
    """Declares a plain mean over examples, so that nothing is gathered for it.

    It takes a loss, a metric, or a model's `compute_loss`, `train_step` or `test_step`, returns
    what it was given, and changes speed and memory only.

    >>> @per_example
    ... def cubed_error(y_true, y_pred):
    ...     return abs(y_true - y_pred) ** 3
    >>> cubed_error(1, 3)
    8
    """
    given: Any = function_or_object
    if not callable(given):
        raise UsageError(f"per_example takes a loss, a metric or a method, not {given!r}.")
    if inspect.ismethod(given):  # Of this one object, not of its class.
        declared = vars(given.__self__).get(_MARK, ())
        object.__setattr__(given.__self__, _MARK, (*declared, given.__name__))
    elif inspect.isclass(given):
        setattr(given, _MARK, ("__call__",))
    else:
        vars(given)[_MARK] = ("__call__",)
    return function_or_object


def is_declared(thing: Any, method: str = "__call__") -> bool:
    """Whether `thing`, or that method of it, was given to `per_example`. Subclasses are not."""
    if inspect.ismethod(thing):
        return is_declared(thing.__self__, thing.__name__)
    marks = [*getattr(thing, "__dict__", {}).get(_MARK, ()), *vars(type(thing)).get(_MARK, ())]
    if {"__call__", method} & set(marks):
        return True
    inner = getattr(thing, "python_function", None)
    if method != "__call__":
        inner = inspect.getattr_static(thing, method, None)
    return inner is not None and is_declared(inner)


def is_declared_loss_or_metric(thing: Any) -> bool:
    function = keras_metrics.wrapped_function(thing)
    return any(is_declared(thing, name) for name in ("call", "update_state")) or (
        function is not None and is_declared(function)
    )


def is_keras_own(thing: Any) -> bool:
    return thing.__module__.partition(".")[0] in ("keras", "tf_keras")


def is_ours(thing: Any) -> bool:
    return type(thing).__module__.startswith("strategy_utils.")


def runs_users_code(layer: Layer) -> bool:
    return type(layer).__name__.startswith(_OPEN_LAYERS)


def is_per_example(loss_or_metric: Any, rank: int | None) -> bool:
    """Whether it is one of Keras's that treats the rows of outputs of this rank separately."""
    if not is_keras_own(type(loss_or_metric)) or not rank:
        return False
    options = {**vars(loss_or_metric), **keras_metrics.function_options(loss_or_metric)}
    function = keras_metrics.wrapped_function(loss_or_metric)
    axes = options.get("axis", -1 if function or options.get("top_k") else ())
    axes = axes if isinstance(axes, (list, tuple)) else [axes]
    if None in axes or any(axis in (0, -rank) for axis in axes):
        return False
    if type(loss_or_metric).__name__ in _SUMMING_METRICS:
        return True
    if not inspect.isfunction(function):
        return False
    return is_keras_own(function) and function.__name__ in _FUNCTIONS


def may_mix_examples(model: Model) -> list[Any]:
    """The layers and operations in the model that are not known to keep examples apart."""

    def is_known(layer: Layer) -> bool:
        kind, axis = type(layer), getattr(layer, "axis", -1)
        if is_ours(layer):
            return True
        is_layer = isinstance(layer, keras_compat.keras_of(model).layers.Layer)
        axes = axis if isinstance(axis, (list, tuple)) else [axis]
        activation = vars(layer).get("activation")
        return (
            is_layer
            and is_keras_own(kind)
            and not runs_users_code(layer)
            and 0 not in axes
            and (activation is None or is_keras_own(activation))
        )

    return [layer for layer in keras_compat.operations(model) if not is_known(layer)]
