"""Keras 2 and Keras 3 behind one set of functions: models, layers and variables.

The version is told from the model, because one process can hold both.
"""

import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Layer, Metric, Model, Variable
from strategy_utils._compat.versions import private, supported
from strategy_utils.errors import UsageError

WANTS_XLA = "strategy_utils_wants_xla"  # On a model, where Keras has turned `jit_compile` off.


def keras_of(model: Model) -> Any:
    """The `keras` or `tf_keras` module that made the model."""
    for cls in type(model).__mro__:
        if cls.__name__ == "Model" and (keras := keras_package(cls)):
            return supported(keras)
    raise UsageError(f"Expected a Keras model, got {type(model).__name__}.")


def keras_package(defined: Any) -> Any:
    """Returns the `keras` or `tf_keras` module that defines a class or a function, or None."""
    package = str(getattr(defined, "__module__", "")).partition(".")[0]
    return importlib.import_module(package) if package in ("keras", "tf_keras") else None


def is_keras_3(model: Model | None = None) -> bool:
    """Of the Keras that made the model, or else of `tf.keras`."""
    return hasattr(tf.keras if model is None else keras_of(model), "ops")


def backend_of(model: Model) -> str:
    return keras_of(model).backend.backend()


def strategy_of(model: Model) -> tf.distribute.Strategy | None:
    """The strategy in whose scope the model was made."""
    return (
        private(model, "_distribute_strategy")
        if is_keras_3(model)
        else private(model, "_distribution_strategy")
    )


def compilation(model: Model) -> Any:
    """An object that each `compile` replaces, or None before the first."""
    return private(model, "_loss_tracker") if is_keras_3(model) else model.compiled_loss


def wants_xla(model: Model, method: str = "train_step") -> bool:
    """By `compile`, or by a `tf.function` on the step, which we call without it."""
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
    """What defines a method: the same object until it is replaced."""
    return inspect.getattr_static(model, method)


def overridden_methods(model: Model, *names: str) -> list[str]:
    """Those of the methods that are not Keras's own."""
    base = keras_of(model).Model
    return [n for n in names if function_of(model, n) is not inspect.getattr_static(base, n)]


# Layers and variables.


def layers(model: Model) -> list[Layer]:
    """The model and every layer in it."""
    return list(private(model, "_flatten_layers")())


def raw(variable: Variable) -> Variable:
    """The TensorFlow variable inside a Keras 3 or a mixed-precision one."""
    if type(variable).__name__.startswith("AutoCast"):
        return private(variable, "_variable")
    is_tensorflows = isinstance(variable, tf.Variable) or hasattr(variable, "variables")
    return variable if is_tensorflows else private(variable, "_value")


def distinct(variables: Iterable[Variable]) -> list[Variable]:
    """The TensorFlow variables of `variables`, each once."""
    return list({id(raw(v)): raw(v) for v in variables if v is not None}.values())


def model_variables(model: Model) -> list[Variable]:
    """Weights and random state, in an order that freezing a layer does not change."""
    if not is_keras_3(model):
        own = [
            v
            for x in layers(model)
            for v in (*private(x, "_trainable_weights"), *private(x, "_non_trainable_weights"))
        ]
        # `weights` raises before the model is built, and lists vocabularies too.
        weights = [v for v in own + (model.weights if model.built else []) if hasattr(v, "assign")]
    else:
        weights = list(model.variables)
    counted = {id(v) for v in metric_variables(model)}
    return [v for v in distinct(weights) if id(v) not in counted]


def trainable_variables(model: Model) -> list[Variable]:
    return distinct(model.trainable_weights) if model.built or is_keras_3(model) else []


def own_attributes(layer: Layer) -> list[Any]:
    """The values of a layer's attributes, with containers opened, but not its added losses."""
    values = [value for name, value in vars(layer).items() if name != "_losses"]
    opened = (
        v.values() if isinstance(v, dict) else v if isinstance(v, (list, tuple)) else [v]
        for v in values
    )
    return [value for each in opened for value in each]


def tables(model: Model) -> list[Variable]:
    """The weights of the model's embedding layers."""
    kind = keras_of(model).layers.Embedding
    found = (x for x in layers(model) if isinstance(x, kind) or hasattr(x, "updates_rows_only"))
    return distinct(weight for layer in found for weight in layer.weights)


def seed_generators(model: Model) -> list[Any]:
    found = [
        g
        for layer in layers(model)
        if is_keras_3(model)
        for g in private(layer, "_seed_generators")
    ]
    return list({id(generator): generator for generator in found}.values())


def added_losses(model: Model) -> list[list[tf.Tensor]]:
    """The lists that `add_loss` fills, where the replicas' threads share them."""
    return [private(layer, "_losses") for layer in layers(model)] if is_keras_3(model) else []


def metrics(model: Model) -> list[Metric]:
    """The model's metrics, with Keras 3's group of compiled metrics opened."""
    found: list[Any] = []
    for metric in model.metrics:
        found += metric.metrics if type(metric).__name__ == "CompileMetrics" else [metric]
    return list({id(metric): metric for metric in found}.values())


def metric_variables(model: Model) -> list[Variable]:
    return distinct(v for metric in model.metrics for v in metric.variables)


def mask_of(tensor: AnyTensor) -> AnyTensor:
    return getattr(tensor, "_keras_mask", None)


def mapped_with_mask(function: Callable[[AnyTensor], AnyTensor], tensor: AnyTensor) -> AnyTensor:
    """`function` of a tensor, and of its mask."""
    mask = mask_of(tensor)
    return with_mask(function(tensor), None if mask is None else function(mask))


def with_mask(tensor: AnyTensor, mask: AnyTensor) -> AnyTensor:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def configured_limit(model: Model, name: str) -> int | None:
    """`max_epochs` or `max_steps_per_epoch`, in the releases that have them."""
    return getattr(keras_of(model).config, name, lambda: None)()


def all_variables(model: Model) -> list[Variable]:
    """Its weights and its metrics' state."""
    return model_variables(model) + metric_variables(model)
