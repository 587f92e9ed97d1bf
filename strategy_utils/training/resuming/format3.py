"""Names a model's settings as format 3 did, so that such checkpoints can be compared with it."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model

_NOT_A_SETTING = re.compile(r"(?!class_name).*name|module|jit_compile")


def settings_of(model: Model) -> Iterator[tuple[str, str]]:
    layers = keras_compat.layers(model)
    for number, layer in enumerate(layers):
        for name in ("units", "filters", "rate"):
            if isinstance(value := vars(layer).get(name), (int, float)):
                yield f"{name} in layer {number} of {len(layers) - 1}", f"{value:g}"
    losses = tf.nest.flatten(getattr(model, "loss", None))
    if all(isinstance(loss, str) for loss in losses):
        yield "name of the loss", " ".join(losses)
    elif all(hasattr(loss, "reduction") for loss in losses):
        yield "class of the loss", " ".join(type(loss).__name__ for loss in losses)
    try:
        config = optimizer_compat.inner(model.optimizer).get_config()
    except (AttributeError, NotImplementedError, TypeError):  # A schedule may have no config.
        return
    yield from _flat("", config)


def _flat(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if not _NOT_A_SETTING.fullmatch(str(key)):
                yield from _flat(path if key == "config" else f"{path} {key}".strip(), item)
    elif isinstance(value, str) or value is None:
        yield path, str(value)
    elif hasattr(value, "__float__") and not getattr(value, "shape", ()):
        yield path, f"{float(value):.6g}"
