"""The public `per_example` and `per_replica`, with which a user makes a model's step faster."""

import inspect
from typing import Any, TypeVar

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_metrics
from strategy_utils._compat.types import Layer, Metric, Model
from strategy_utils.errors import UsageError

_Declared = TypeVar("_Declared")

_PER_EXAMPLE, _PER_REPLICA = "declared_per_example", "declared_per_replica"


def per_example(function_or_object: _Declared) -> _Declared:
    """Declares a plain mean over examples, so that nothing is gathered for it.

    Where a step would gather rows, each replica then runs it on its own rows instead.
    In micro-batches the declaration has no effect.

    Args:
        function_or_object: A model or its class, or its `train_step` or `test_step`. Or a metric
            of such a model, whose state is a sum over examples. A loss needs no declaration.

    Returns:
        The argument itself, so that the function can wrap or decorate it.

    >>> import tensorflow as tf
    >>> model = tf.keras.Sequential()
    >>> per_example(model) is model
    True
    """
    given: Any = function_or_object
    if not callable(given):
        raise UsageError(f"per_example takes a model, a method or a metric, not {given!r}.")
    if inspect.ismethod(given):  # The mark goes on this one object, not on its class.
        declared = vars(given.__self__).get(_PER_EXAMPLE, ())
        object.__setattr__(given.__self__, _PER_EXAMPLE, (*declared, given.__name__))
    elif inspect.isclass(given):
        setattr(given, _PER_EXAMPLE, ("__call__",))
    else:
        vars(given)[_PER_EXAMPLE] = ("__call__",)
    return function_or_object


def per_replica(model_or_layer: _Declared) -> _Declared:
    """Lets a model's BatchNormalization layers normalise over each replica's own rows.

    That is faster, and no longer one device's result. A layer with `synchronized=True` stays
    synchronised.

    Args:
        model_or_layer: A Keras model or layer.

    Returns:
        The argument itself, so that the function can wrap or decorate it.

    >>> import tensorflow as tf
    >>> layer = tf.keras.layers.BatchNormalization()
    >>> per_replica(layer) is layer
    True
    """
    if inspect.isclass(model_or_layer) or not hasattr(model_or_layer, "trainable_weights"):
        raise UsageError(f"per_replica takes a Keras model or layer, not {model_or_layer!r}.")
    vars(model_or_layer)[_PER_REPLICA] = True
    return model_or_layer


def is_per_example(thing: Any, method: str = "__call__") -> bool:
    """Tells whether `thing`, or its `method`, was given to `per_example`. It is not inherited."""
    if inspect.ismethod(thing):
        return is_per_example(thing.__self__, thing.__name__)
    attributes = getattr(thing, "__dict__", {})
    marks = [*attributes.get(_PER_EXAMPLE, ()), *vars(type(thing)).get(_PER_EXAMPLE, ())]
    if {"__call__", method} & set(marks):
        return True
    inner = getattr(thing, "python_function", None)
    if method != "__call__":
        inner = inspect.getattr_static(thing, method, None)
    return inner is not None and is_per_example(inner)


def is_summed(metric: Metric) -> bool:
    """Tells whether the metric, or the function that it averages, was given to `per_example`."""
    function = keras_metrics.wrapped_function(metric)
    return is_per_example(metric, "update_state") or (
        function is not None and is_per_example(function)
    )


def is_per_replica(layer: Layer) -> bool:
    """Tells whether this very model or layer was given to `per_replica`."""
    return _PER_REPLICA in vars(layer)


def per_replica_layers(model: Model) -> list[Layer]:
    """Returns the layers inside each model or layer that was given to `per_replica`."""
    declared = [layer for layer in keras_compat.layers(model) if is_per_replica(layer)]
    return [inner for layer in declared for inner in keras_compat.layers(layer)]
