"""Keras 2 and Keras 3 behind one set of functions: models, layers and variables.

The version is told from the model, because one process can hold both.
"""

import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Layer, Metric, Model, Variable
from strategy_utils._compat.versions import private, require_supported
from strategy_utils.errors import UsageError

WANTS_XLA = "strategy_utils_wants_xla"  # On a model, where Keras has turned `jit_compile` off.


def keras_of(model: Model) -> Any:
    """Returns the `keras` or `tf_keras` module that made the model."""
    for cls in type(model).__mro__:
        if cls.__name__ == "Model" and (keras := keras_package(cls)):
            return require_supported(keras)
    raise UsageError(f"Expected a Keras model, got {type(model).__name__}.")


def keras_package(defined: Any) -> Any:
    """Returns the `keras` or `tf_keras` module that defines a class or a function, or None."""
    package = str(getattr(defined, "__module__", "")).partition(".")[0]
    return importlib.import_module(package) if package in ("keras", "tf_keras") else None


def is_keras_3(model: Model | None = None) -> bool:
    """Tells whether the model is Keras 3's, or with no model, whether `tf.keras` is Keras 3."""
    return hasattr(tf.keras if model is None else keras_of(model), "ops")


def backend_of(model: Model) -> str:
    return keras_of(model).backend.backend()


def strategy_of(model: Model) -> tf.distribute.Strategy | None:
    """Returns the strategy in whose scope the model was made."""
    return (
        private(model, "_distribute_strategy")
        if is_keras_3(model)
        else private(model, "_distribution_strategy")
    )


def compilation(model: Model) -> Any:
    """Returns an object that each `compile` replaces, or None before the first."""
    return private(model, "_loss_tracker") if is_keras_3(model) else model.compiled_loss


def wants_xla(model: Model, method: str = "train_step") -> bool:
    """Tells whether `compile`, or a `tf.function` on the step, has asked for XLA."""
    step = function_of(model, method)
    if isinstance(step, tf.types.experimental.GenericFunction) and private(step, "_jit_compile"):
        return True
    return compilation(model) is not None and bool(model.jit_compile or vars(model).get(WANTS_XLA))


def steps_per_execution(model: Model) -> int:
    steps = (
        model.steps_per_execution if is_keras_3(model) else private(model, "_steps_per_execution")
    )
    return 1 if steps is None else int(steps.numpy() if hasattr(steps, "numpy") else steps)


def function_of(model: Model, method: str) -> Any:
    """Returns the function behind a model's method, which is one object until it is replaced."""
    return inspect.getattr_static(model, method)


def overridden_methods(model: Model, *names: str) -> list[str]:
    """Returns those of the named methods that the model overrides."""
    base = keras_of(model).Model
    return [n for n in names if function_of(model, n) is not inspect.getattr_static(base, n)]


# Layers and variables.


def layers(model: Model) -> list[Layer]:
    """Returns the model and every layer in it, at any depth."""
    return list(private(model, "_flatten_layers")())


def raw(variable: Variable) -> Variable:
    """Returns the TensorFlow variable inside a Keras 3 or a mixed-precision variable."""
    if type(variable).__name__.startswith("AutoCast"):
        return private(variable, "_variable")
    is_tensorflows = isinstance(variable, tf.Variable) or hasattr(variable, "variables")
    return variable if is_tensorflows else private(variable, "_value")


def distinct(variables: Iterable[Variable]) -> list[Variable]:
    """Returns the TensorFlow variables inside `variables`, each once."""
    return list({id(raw(v)): raw(v) for v in variables if v is not None}.values())


def model_variables(model: Model) -> list[Variable]:
    """Returns the weights and random state, in an order that freezing a layer does not change."""
    if not is_keras_3(model):
        held = [
            v
            for x in layers(model)
            for v in (*private(x, "_trainable_weights"), *private(x, "_non_trainable_weights"))
        ]
        # `weights` raises before the model is built, and lists vocabularies too.
        weights = [v for v in held + (model.weights if model.built else []) if hasattr(v, "assign")]
    else:
        weights = list(model.variables)
    counted = {id(v) for v in metric_variables(model)}
    return [v for v in distinct(weights) if id(v) not in counted]


def trainable_variables(model: Model) -> list[Variable]:
    return distinct(model.trainable_weights) if model.built or is_keras_3(model) else []


def own_attributes(layer: Layer) -> list[Any]:
    """Returns the values of a layer's attributes, with containers opened, except added losses."""
    values = [value for name, value in vars(layer).items() if name != "_losses"]
    opened = (
        v.values() if isinstance(v, dict) else v if isinstance(v, (list, tuple)) else [v]
        for v in values
    )
    return [value for items in opened for value in items]


def tables(model: Model) -> list[Variable]:
    """Returns the weights of the model's embedding layers."""
    kind = keras_of(model).layers.Embedding
    kept = (x for x in layers(model) if isinstance(x, kind) or hasattr(x, "updates_rows_only"))
    return distinct(weight for layer in kept for weight in layer.weights)


def seed_generators(model: Model) -> list[Any]:
    generators = [
        g
        for layer in layers(model)
        if is_keras_3(model)
        for g in private(layer, "_seed_generators")
    ]
    return list({id(generator): generator for generator in generators}.values())


def added_losses(model: Model) -> list[list[tf.Tensor]]:
    """Returns the lists that `add_loss` fills, which on Keras 3 the replicas' threads share."""
    return [private(layer, "_losses") for layer in layers(model)] if is_keras_3(model) else []


def metrics(model: Model) -> list[Metric]:
    """Returns the model's metrics, with Keras 3's container of compiled metrics opened."""
    flat: list[Any] = []
    for metric in model.metrics:
        flat += metric.metrics if type(metric).__name__ == "CompileMetrics" else [metric]
    return list({id(metric): metric for metric in flat}.values())


def metric_variables(model: Model) -> list[Variable]:
    return distinct(v for metric in model.metrics for v in metric.variables)


def mask_of(tensor: AnyTensor) -> AnyTensor:
    return getattr(tensor, "_keras_mask", None)


def mapped_with_mask(function: Callable[[AnyTensor], AnyTensor], tensor: AnyTensor) -> AnyTensor:
    """Applies `function` to a tensor and to its Keras mask."""
    mask = mask_of(tensor)
    return with_mask(function(tensor), None if mask is None else function(mask))


def with_mask(tensor: AnyTensor, mask: AnyTensor) -> AnyTensor:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def configured_limit(model: Model, name: str) -> int | None:
    """Returns Keras's `max_epochs` or `max_steps_per_epoch`, in the releases that have them."""
    return getattr(keras_of(model).config, name, lambda: None)()


def all_variables(model: Model) -> list[Variable]:
    """Returns the model's weights, its random state and its metrics' variables."""
    return model_variables(model) + metric_variables(model)
