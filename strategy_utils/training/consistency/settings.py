"""Describes a model's configuration as named values, for tasks and checkpoints to compare.

They hold what decides the weights, and leave out names, seeds, initialisers and metrics. Code of
the user's own shows in the step's trace. What runs outside that trace, as a schedule or a
constraint does, is described here by the numbers that it holds.
"""

import contextlib
import functools
import inspect
import re
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_settings, versions
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.keras import keras_package
from strategy_utils._compat.types import Layer, Model, Optimizer
from strategy_utils._patches import adoption
from strategy_utils.runtime.jobs import Job
from strategy_utils.version import __version__

Settings = Iterator[tuple[str, str]]

_WITH_USERS_CODE = ("Lambda", "TFOpLambda", "Slicing", "Instance", "ClassMethod")
# A vocabulary may be large, so it is compared only once, when a step is traced.
_SKIPPED = re.compile(
    r"(?!class_).*name|.*(seed|initializer|input_shape|_config)|(query|key|value)_shape|"
    r"module|keras_history|layers|vocabulary|dtype|jit_compile|self|mesh"
)
_DEPTH = 4  # How deep objects within objects are described.


def compare_settings(job: Job, call: str, model: Model, arguments: dict[str, Any]) -> None:
    """Refuses tasks that differ in the model's settings, or in the `arguments` of `call`."""
    given = {**arguments, **versions_of(model), "run_eagerly": model.run_eagerly}
    settings = {name: str(value) for name, value in given.items()} | settings_of(model, call)
    job.communicator.require_same(call, settings)


def versions_of(model: Model) -> dict[str, str]:
    """Returns the versions of the packages that decide how the model's step is traced."""
    keras = keras_compat.keras_of(model).__name__
    packages = {"strategy_utils": __version__, "tensorflow": tf.__version__}
    packages[keras] = versions.in_use()[keras]
    return {f"the version of {name}": str(version) for name, version in packages.items()}


def settings_of(model: Model, call: str, is_traced: bool = True) -> dict[str, str]:
    """Returns the settings that decide the result of "fit", "evaluate" or "predict"."""
    layers = described_layers(model)
    settings = {"the model's layers": " ".join(type(layer).__name__ for layer in layers)}
    for number, layer in enumerate(layers, 1):
        settings.update(_from_layer(f"layer {number} ({type(layer).__name__})", layer, model))
    if call != "predict":
        settings.update(_from_losses(model, is_traced))
    if call == "fit":
        settings.update([*_from_optimizers(model), *_from_constraints(model)])
    return settings


def described_layers(model: Model) -> list[Layer]:
    """Returns the layers within a model. Keras 2 counts its metrics among them, and we do not."""
    keras = keras_compat.keras_of(model)
    others = (keras.layers.InputLayer, keras.metrics.Metric)
    return [layer for layer in keras_compat.layers(model)[1:] if not isinstance(layer, others)]


def optimizers_of(model: Model) -> list[Optimizer]:
    """Returns the optimizers that the model holds, and those that its `train_step` names."""
    optimizers = [*optimizer_compat.held_by(model), *adoption.named_optimizers(model)]
    return list({id(optimizer): optimizer for optimizer in optimizers}.values())


def learning_rates(model: Model) -> dict[str, str]:
    """Returns the settings that are plain learning rates, which a callback may change."""
    rates = {k: v for k, v in _from_optimizers(model) if k.endswith(" learning_rate")}
    return {name: value for name, value in rates.items() if value[:1].isdigit()}


def _from_layer(name: str, layer: Layer, model: Model) -> Settings:
    yield f"{name} trainable", str(layer.trainable)
    yield f"{name} dtype", layer.dtype_policy.name
    is_model = isinstance(layer, keras_compat.keras_of(model).Model)
    if keras_package(layer) and not (is_model or type(layer).__name__.startswith(_WITH_USERS_CODE)):
        yield from _flat(name, _config_of(layer))
    if layer.activity_regularizer is None or keras_package(layer.activity_regularizer):
        yield from _flat(f"{name} activity_regularizer", layer.activity_regularizer)


def _from_losses(model: Model, is_traced: bool) -> Settings:
    """Yields the losses' settings, equal for the name, function and class of one Keras loss."""
    keras, losses = keras_compat.keras_of(model), tf.nest.flatten(getattr(model, "loss", None))
    yield "the number of losses", str(len(losses))
    yield "loss_weights", _text(tf.nest.flatten(keras_settings.loss_weights(model)))
    for number, loss in enumerate(losses):
        name = f"loss {number}"
        with contextlib.suppress(ValueError):  # Such as "crossentropy", which depends on the data.
            loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        function, arguments = keras_settings.function_in(loss) or (loss, {})
        if loss is not None:
            yield f"{name} reduction", _reduction_of(loss)
            yield f"{name} dtype", str(getattr(loss, "dtype", None) or keras.backend.floatx())
        if keras_package(function) or not is_traced or not callable(function):
            yield from _flat(name, function)
            yield from _flat(name, dict(arguments))
        else:
            yield name, type(loss).__name__ if hasattr(loss, "reduction") else "a loss of your own"


def _reduction_of(loss: Any) -> str:
    reduction = str(getattr(loss, "reduction", "auto")).lower()
    return "sum_over_batch_size" if reduction in ("auto", "mean") else reduction


def _from_optimizers(model: Model) -> Settings:
    weights = model.trainable_weights if model.built else []
    for number, optimizer in enumerate(optimizers_of(model)):
        for place, part in enumerate(optimizer_compat.parts(optimizer)):
            name = f"optimizer {number}" if number else "the optimizer"
            name += f" part {place}" if place else ""
            options = dict(_flat(name, part))
            if part not in optimizer_compat.cores(part):  # A wrapper's own rate is not used.
                options.pop(f"{name} learning_rate", None)
            yield from options.items()
            if optimizer_compat.is_built(part):
                undecayed = keras_settings.without_decay(part, weights)
                yield f"{name} exclude_from_weight_decay", _text(undecayed)


def _from_constraints(model: Model) -> Settings:
    weights = model.trainable_weights if model.built else []
    constraints = {i: v.constraint for i, v in enumerate(weights) if v.constraint is not None}
    yield "the weights that have a constraint", _text(list(constraints))
    yield from _flat("the constraint of weight", constraints)


def _flat(path: str, value: Any, depth: int = 0) -> Settings:
    """Yields the plain values in a configuration, a function or an object, each under its path."""
    if isinstance(value, dict):
        if "lambda" in str(value.get("class_name")):
            yield path, "a function of your own"
            return
        for key, item in value.items():
            if not _SKIPPED.fullmatch(str(key)):
                is_wrapping = key == "class_name" or (key == "config" and "class_name" in value)
                yield from _flat(path if is_wrapping else f"{path} {key}", item, depth)
    elif isinstance(value, str) and "/" in value:  # A path may differ between machines.
        return
    elif _is_plain(value):
        yield path, _text(value)
    elif isinstance(value, (list, tuple)):
        yield from _flat(path, dict(enumerate(value)), depth)
    elif depth < _DEPTH and not _is_variable(value):
        yield path, getattr(value, "__name__", type(value).__name__)
        yield from _flat(path, _parts_of(value), depth + 1)


def _parts_of(thing: Any) -> dict[str, Any]:
    """Returns what an object was made with, or the numbers that a user's function computes with."""
    if isinstance(thing, functools.partial):
        return {"function": thing.func, "arguments": thing.args, **thing.keywords}
    if inspect.isfunction(thing):
        if keras_package(thing):
            return {}
        named = inspect.getclosurevars(thing)
        values = {**named.globals, **named.nonlocals, "defaults": thing.__defaults__}
        values["constants"] = [c for c in thing.__code__.co_consts if isinstance(c, (int, float))]
        return {k: v for k, v in values.items() if _is_plain(v)}
    # A configuration may be missing, or leave an argument out.
    kept = {name: keras_settings.attribute(thing, name) for name in _arguments_of(type(thing))}
    parts = {name: value for name, value in kept.items() if value is not ...}
    objects = {k: v for k, v in parts.items() if callable(v) and not _is_variable(v)}
    parts |= _config_of(thing) | objects
    return {k: v for k, v in parts.items() if k not in ("inner_optimizer", "optimizer_map")}


def _arguments_of(kind: type) -> list[str]:
    makers = (vars(base).get("__init__") for base in kind.__mro__)
    codes = [inspect.unwrap(maker).__code__ for maker in makers if inspect.isfunction(maker)]
    return [name for code in codes for name in inspect.getargs(code).args]


def _config_of(thing: Any) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras warns that a lambda is not saved.
            return dict(thing.get_config())
    except (AttributeError, NotImplementedError, TypeError, ValueError):  # A config may be missing.
        return {}


def _is_variable(value: Any) -> bool:
    return hasattr(value, "assign") and hasattr(value, "shape")


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    kinds = (str, int, float, np.generic, np.ndarray, type(None))
    return isinstance(value, kinds) or (isinstance(value, tf.Tensor) and hasattr(value, "numpy"))


def _text(value: Any) -> str:
    """Returns equal text for equal values: 1 and 1.0, a list and a tuple, float32 and float64."""

    def word(part: Any) -> str:
        return f"{part:.6g}" if isinstance(part, float) else str(part)

    parts = (part if _is_plain(part) else "a variable" for part in tf.nest.flatten(value))
    text = " ".join(word(item) for part in parts for item in np.ravel(part).tolist()) or "none"
    if len(text) <= 100:
        return text
    return f"{text[:40]}... (checksum {zlib.crc32(text.encode()):08x})"
