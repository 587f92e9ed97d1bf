"""Refusing tasks that differ in what decides their sequence of collectives, or the result."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute, graphs, versions
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model
from strategy_utils.errors import ClusterError
from strategy_utils.runtime import variable_io
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.planning import known
from strategy_utils.training.step import Step
from strategy_utils.version import __version__

_HARMLESS = re.compile(r".*(name|seed|initializer|module|keras_history|layers)$")


def compare_calls(job: Job, call: str, model: Model, arguments: dict[str, Any]) -> None:
    """At the start of `fit`, `evaluate` or `predict`. It is also a barrier."""
    if job.context.size > 1:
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
        name = "the optimizer" + f" {number}" * bool(number)
        yield name, type(optimizer_compat.inner(optimizer)).__name__
        yield from _options_of(f"{name}'s", optimizer_compat.inner(optimizer))


def _options_of(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """The plain values in the configuration of one of Keras's own objects."""

    def flat(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict) and "lambda" not in str(value.get("class_name")):
            for key in (
                key for key in value if not _HARMLESS.match(str(key)) or key == "class_name"
            ):
                yield from flat(path if key == "config" else f"{path} {key}", value[key])
        elif _is_plain(value):
            yield path, value

    if known.is_keras_own(type(thing)) and not known.runs_users_code(thing):
        try:
            yield from flat(name, thing.get_config())
        except (NotImplementedError, TypeError):  # It holds something that has no configuration.
            return


def _is_plain(value: Any) -> bool:
    """Not data, such as a vocabulary, and not a path, which may differ between machines."""
    parts, kinds = tf.nest.flatten(value), (str, int, float, np.number, type(None))
    return len(parts) <= 8 and all(isinstance(x, kinds) for x in parts) and "/" not in str(value)


def compare_steps(job: Job, step: Step) -> None:
    """Once a step is traced. Its ops show what the configuration of a user's own code cannot."""
    if job.context.size == 1:
        return
    ops = _leading_to_writes(step)
    numbers = (tf.get_static_value(op.outputs[0]) for op in ops if _is_number(op))
    settings = {
        f"the number of {kind} ops in {step.method}": str(count)
        for kind, count in Counter(op.type for op in ops if op.type != "Const").items()
    }
    settings[f"the constants in {step.method}"] = " ".join(
        sorted({f"{n:.5g}" for n in map(float, numbers)})
    )
    settings["the metrics"] = " ".join(type(m).__name__ for m in keras_compat.metrics(step.model))
    job.communicator.require_same("tracing", settings)


def _leading_to_writes(step: Step) -> set[tf.Operation]:
    """Not what only prints or logs, which one task may do alone."""
    writes = (op for op in step.graph.get_operations() if graphs.written_by([op], step.written))
    waiting, found = [*writes, *(x.op for x in step.results)], set()
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [each.op for each in op.inputs]
    return found


def _is_number(op: tf.Operation) -> bool:
    return op.type == "Const" and op.outputs[0].dtype.is_floating and op.outputs[0].shape == []


def compare_weights(job: Job, model: Model) -> None:
    """A callback that changes the model on some tasks only would split the job silently."""
    if distribute.replica_count(keras_compat.strategy_of(model)) == 1 or job.context.size == 1:
        return
    slots = optimizer_compat.variables_of(model.optimizer) if model.optimizer else []
    watched = [v for v in slots if not v.shape.rank] + keras_compat.trainable_variables(model)
    sizes = [variable_io.magnitude(v) for v in watched if distribute.is_distributed(v)]
    everyones, name = (
        job.communicator.all_gather_object("comparing weights", sizes),
        job.context.name,
    )
    for rank, other in enumerate(everyones):
        if len(other) != len(everyones[0]) or not np.allclose(other, everyones[0], 1e-3, 0, True):
            raise ClusterError(
                f"The weights or the learning rate of {name(rank)} differ from those of {name(0)}. "
                "Callbacks and load_weights must change the model in the same way on every task, "
                "not only on the chief."
            )
