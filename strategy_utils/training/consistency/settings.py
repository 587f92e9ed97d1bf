"""Refusing tasks whose calls, layers, losses or optimizers are configured differently."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat import versions
from strategy_utils._compat.types import Model
from strategy_utils.runtime.jobs import Job
from strategy_utils.version import __version__

# A vocabulary may be large, so it is compared only once, when a step is traced.
_WITH_USERS_CODE = ("Lambda", "TFOpLambda", "Slicing", "Instance", "ClassMethod")
_SKIPPED = re.compile(r".*(name|seed|initializer|module|keras_history|layers|vocabulary)$")


def compare_settings(job: Job, call: str, model: Model, arguments: dict[str, Any]) -> None:
    """`call` is "fit", "evaluate" or "predict", and `arguments` those that must be the same."""
    settings = {**arguments, **dict(_settings_of(model, call))}
    job.communicator.require_same(call, {name: str(value) for name, value in settings.items()})


def _settings_of(model: Model, call: str) -> Iterator[tuple[str, Any]]:
    packages = {"strategy_utils": __version__, "tensorflow": tf.__version__}
    keras = keras_compat.keras_of(model).__name__
    for name, version in {**packages, keras: versions.in_use()[keras]}.items():
        yield f"the version of {name}", version
    layers = keras_compat.layers(model)
    yield "the model's layers", " ".join(type(layer).__name__ for layer in layers)
    for number, layer in enumerate(layers[1:], 1):
        name = f"layer {number} ({type(layer).__name__})"
        yield f"{name} trainable", layer.trainable
        if not isinstance(layer, keras_compat.keras_of(model).Model):
            yield from _options_of(name, layer)
    yield "run_eagerly", model.run_eagerly
    if call != "predict":
        for number, loss in enumerate(tf.nest.flatten(model.loss)):
            yield (
                f"loss {number}",
                getattr(loss, "__name__", loss if isinstance(loss, str) else type(loss).__name__),
            )
            yield from _options_of(f"loss {number}", loss)
    for number, optimizer in enumerate(optimizer_compat.held_by(model) if call == "fit" else ()):
        name = f"the optimizer {number}" if number else "the optimizer"
        yield name, type(optimizer_compat.inner(optimizer)).__name__
        yield from _options_of(f"{name}'s", optimizer_compat.inner(optimizer))


def _options_of(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """The plain values in the configuration of one of Keras's own objects."""

    def flat(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict) and "lambda" not in str(value.get("class_name")):
            for key, item in value.items():
                if key == "class_name" or not _SKIPPED.match(str(key)):
                    yield from flat(path if key == "config" else f"{path} {key}", item)
        elif _is_plain(value):
            yield path, _in_short(value)

    is_keras_own = type(thing).__module__.partition(".")[0] in ("keras", "tf_keras")
    if is_keras_own and not type(thing).__name__.startswith(_WITH_USERS_CODE):
        try:
            yield from flat(name, thing.get_config())
        except (NotImplementedError, TypeError):  # It holds something that has no configuration.
            return


def _is_plain(value: Any) -> bool:
    """Numbers and words, but not a path, which may differ between machines."""
    if isinstance(value, str):
        return "/" not in value
    kinds = (str, int, float, np.number, type(None))
    return all(isinstance(part, kinds) for part in tf.nest.flatten(value))


def _in_short(value: Any) -> str:
    text = str(value)
    if len(text) <= 100:
        return text
    return f"{text[:40]}... (checksum {zlib.crc32(text.encode()):08x})"
