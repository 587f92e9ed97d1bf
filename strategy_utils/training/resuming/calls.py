"""Describing a `fit` call, so that `ownership` can tell it from another."""

import dataclasses
import re
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model, Optimizer
from strategy_utils.checkpoint.ownership import Call, Fingerprint
from strategy_utils.training.resuming.model_state import describe
from strategy_utils.training.step import Step

_LAYER_SETTINGS = ("units", "filters", "rate")
_NOT_A_SETTING = re.compile(r"(?!class_name).*name|module|jit_compile")

# For each optimizer, the last call that it served in this process.
_served: "weakref.WeakKeyDictionary[Optimizer, Call]" = weakref.WeakKeyDictionary()


def call_of(step: Step, initial_epoch: int, data: Fingerprint | None) -> Call:
    """With the model as it is now."""
    model, described = step.model, describe(step)
    return Call(
        initial_epoch=initial_epoch,
        layouts=[_hash(described["layers"], described["weights"])],
        compilations=[_hash(described["trainable weights"], described["optimizer"][:1])],
        settings={name: [value] for name, value in _settings(model)},
        optimizer={name: [value] for name, value in _optimizer_settings(model.optimizer)},
        replicas=distribute.replica_count(step.strategy),
        data=data,
    )


def as_first_made(call: Call, optimizer: Optimizer) -> Call:
    """A call that is made again, as by a notebook's cell, finds what callbacks have changed."""
    if optimizer is None:
        return call
    earlier = _served.get(optimizer)
    if earlier and earlier.initial_epoch == call.initial_epoch:
        call = call.including(earlier)
    _served[optimizer] = dataclasses.replace(call, data=None)
    return call


def with_present_rate(call: Call, optimizer: Optimizer) -> Call:
    """A model that was saved during the call, and is loaded to resume it, has that rate."""
    rate, rates = optimizer_compat.learning_rate(optimizer), call.optimizer.get("learning_rate")
    if rate is None or not rates:
        return call
    changed = {"learning_rate": [*rates, f"{rate:.6g}"]}
    return dataclasses.replace(call, optimizer=call.optimizer | changed)


def _hash(*values: Any) -> str:
    return f"{zlib.crc32(repr(values).encode()):08x}"


def _settings(model: Model) -> Iterator[tuple[str, str]]:
    layers = keras_compat.layers(model)
    for number, layer in enumerate(layers):
        for name in _LAYER_SETTINGS:
            if isinstance(value := vars(layer).get(name), (int, float)):
                yield f"{name} in layer {number} of {len(layers) - 1}", f"{value:g}"
    losses = tf.nest.flatten(getattr(model, "loss", None))
    if all(isinstance(loss, str) for loss in losses):
        yield "name of the loss", " ".join(losses)
    elif all(hasattr(loss, "reduction") for loss in losses):
        yield "class of the loss", " ".join(type(loss).__name__ for loss in losses)


def _optimizer_settings(optimizer: Optimizer) -> Iterator[tuple[str, str]]:
    def flat(path: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict):
            for key, item in value.items():
                if not _NOT_A_SETTING.fullmatch(str(key)):
                    yield from flat(path if key == "config" else f"{path} {key}".strip(), item)
        elif isinstance(value, str) or value is None:
            yield path, str(value)
        elif hasattr(value, "__float__") and not getattr(value, "shape", ()):
            yield path, f"{float(value):.6g}"

    if optimizer is None:
        return
    try:
        config = optimizer_compat.inner(optimizer).get_config()
    except (NotImplementedError, TypeError):  # As for a schedule that has no configuration.
        return
    yield from flat("", config)
