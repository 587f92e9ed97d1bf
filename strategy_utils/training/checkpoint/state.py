"""What a checkpoint holds, and putting it back. Only the chief touches the files.

To store one more thing, add a field with a default to `Progress`, or a key in `capture`.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Logs, Model, Variable
from strategy_utils.errors import CheckpointError
from strategy_utils.logs import log
from strategy_utils.runtime import variable_io
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.checkpoint import files
from strategy_utils.training.step import Step


@dataclasses.dataclass
class Progress:
    """Where a `fit` is. Format 1 has the fields up to `pauses`.

    Attributes:
        step: Steps since the start of `epoch`.
        total: Steps since the start of training.
        begun: The callbacks have been told of the epoch.
        trained: The epoch's steps are done, and its validation is not.
        logs: The epoch's training logs so far.
        stopped_at: The `epochs` of a run that a callback stopped.
        seed, order, passes, position: The data's seed and `order()`, and the place in it.
        pauses: How many epochs have ended within a pass.
        phase, epochs: The `initial_epoch` with which this phase began, and its `epochs`.
        earlier_phases: The names of their last checkpoints, which are kept.
        compiled_rate: The learning rate with which the phase began.
        sizes: The batch size and `steps_per_epoch`.
        labels: For arrays, `labels_digest`.
    """

    epoch: int = 0
    step: int = 0
    total: int = 0
    begun: bool = False
    trained: bool = False
    logs: Logs = dataclasses.field(default_factory=dict)
    stopped_at: int | None = None
    seed: int = 0
    order: Any = None
    passes: list[int] = dataclasses.field(default_factory=list)
    position: int = 0
    pauses: int = 0
    phase: int = 0
    epochs: int | None = None
    earlier_phases: list[str] = dataclasses.field(default_factory=list)
    compiled_rate: float | None = None
    sizes: dict[str, int | None] | None = None
    labels: list[int] | None = None

    def why_finished(self, epochs: int) -> str | None:
        """Why a `fit` to `epochs` has nothing left to do, if so."""
        if self.stopped_at is not None and epochs <= self.stopped_at:
            return f"a callback stopped it after epoch {self.epoch}"
        if self.epoch >= epochs:
            return f"it has {self.epoch} epochs, and {epochs} were asked for"
        return None


def capture(step: Step, job: Job) -> dict[str, Any]:
    """The model's part of a checkpoint, and each task's random state. Every task calls it."""
    numpy_state: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    own = [tf.constant(words, tf.uint32), tf.constant(numpy_state[1], tf.uint32)]
    arrays = job.communicator.all_gather_tensors("saving", own)
    rests = job.communicator.all_gather_object("saving", [version, gauss, *numpy_state[2:]])
    states = [
        [
            [rest[0], python.numpy().tolist(), rest[1]],
            ["MT19937", numpy.numpy().tolist(), *rest[2:]],
        ]
        for (python, numpy), rest in zip(arrays, rests, strict=True)
    ]
    return {"model": describe(step), "random": states, **variable_groups(step)}


def variable_groups(step: Step, version: int = 2) -> dict[str, list[Any]]:
    """ "others" are those that the step writes and the model does not hold."""
    model = step.model
    slots = (v for each in _optimizers(model, version) for v in optimizer_compat.variables_of(each))
    groups = {
        "weights": keras_compat.model_variables(model),
        "optimizer": list(slots),
        "metrics": keras_compat.metric_variables(model),
    }
    held = {id(variable) for variables in groups.values() for variable in variables}
    return {**groups, "others": [v for v in step.written if id(v) not in held]}


def _optimizers(model: Model, version: int) -> list[Any]:
    return optimizer_compat.in_use(model) if version > 1 else optimizer_compat.held_by(model, False)


def describe(step: Step, version: int = 2) -> dict[str, Any]:
    """What must be the same to resume. Not names, which Keras numbers as it goes."""
    model, groups = step.model, variable_groups(step, version)
    trainable = set(map(id, keras_compat.trainable_variables(model)))
    layers = [
        f"{type(layer).__name__}({getattr(vars(layer).get('activation'), '__name__', '')})"
        for layer in keras_compat.layers(model)[1:]
        if type(layer).__name__ != "InputLayer"
    ]
    optimizers = map(optimizer_compat.inner, _optimizers(model, version))
    return {
        "layers": layers,
        "weights": list(map(_layout, groups["weights"])),
        "trainable weights": [i for i, v in enumerate(groups["weights"]) if id(v) in trainable],
        "optimizer": [type(optimizer).__name__ for optimizer in optimizers],
        "optimizer variables": list(map(_layout, groups["optimizer"])),
        "metrics": list(map(_layout, groups["metrics"])),
        "others": list(map(_layout, groups["others"])),
    }


def _layout(variable: Variable) -> str:
    return f"{tf.as_dtype(variable.dtype).name}{list(variable.shape)}"


class Saved:
    """The checkpoint at `path`, which only the chief needs to see. Every task makes each call."""

    def __init__(self, path: str, job: Job) -> None:
        self.path, self._job, self._communicator = path, job, job.communicator
        self.state = job.communicator.on_chief("resuming", lambda: self._stored.state)
        self._version = self.state["format_version"]

    @functools.cached_property
    def _stored(self) -> files.Stored:
        return files.open_checkpoint(self.path)

    def difference(self, step: Step, *aspects: str) -> str | None:
        """How the model differs from the saved one in `aspects`, if it does."""
        then, now = self.state["model"], describe(step, self._version)
        for aspect in (aspect for aspect in aspects if then.get(aspect, []) != now[aspect]):
            there, here = then.get(aspect, []), now[aspect]
            pairs = [(len(there), len(here)), *zip(there, here, strict=False)]
            return next(f"its {aspect} differ ({a} there, {b} here)" for a, b in pairs if a != b)
        return None

    def check(self, step: Step, *aspects: str, hint: str = "") -> None:
        """Refuses a model that differs in one of `aspects`."""
        if difference := self.difference(step, *aspects):
            raise CheckpointError(
                f"{self.path} is of a different model: {difference}. It is left as it is. Use "
                f"another model_dir, or the model that wrote it.{hint}"
            )

    def restore(self, step: Step, *groups: str, scalars_only: bool = False) -> None:
        """Sets the variables of some of `variable_groups`."""
        for group in (group for group in groups if group in self.state):
            if group in ("metrics", "others") and self.difference(step, group):
                what = "metrics" if group == "metrics" else "step's own variables"
                log.warning("The %s have changed, so they start from here.", what)
                continue
            variables = variable_groups(step, self._version)[group]
            for variable, stored in zip(variables, self.state[group], strict=True):
                start = 0
                for piece in () if scalars_only and variable.shape.rank else self._pieces(stored):
                    variable_io.write_piece(variable, start, piece)
                    start += len(piece) if piece.shape.rank else 0

    def get(self, key: str) -> Any:
        """A part of the state, with its arrays."""

        def filled(value: Any) -> Any:
            if isinstance(value, dict) and "__array__" in value:
                return self._array(value["__array__"])
            if isinstance(value, dict):
                return {name: filled(item) for name, item in value.items()}
            return list(map(filled, value)) if isinstance(value, list) else value

        return filled(self.state.get(key))

    def restore_random_state(self) -> None:
        states = self.state["random"]
        if len(states) == self._job.context.size:
            (version, words, gauss), numpy_state = states[self._job.context.rank]
            random.setstate((version, tuple(words), gauss))
            np.random.set_state(tuple(numpy_state))

    def _pieces(self, stored: dict[str, int]) -> Iterator[tf.Tensor]:
        own = iter(()) if self._job.context.rank else self._stored.pieces(stored["__array__"])
        while piece := self._communicator.all_gather_tensors(
            "resuming", [*itertools.islice(own, 1)]
        )[0]:
            self._job.health.progress()
            yield piece[0]

    def _array(self, number: int) -> np.ndarray:
        array = None if self._job.context.rank else self._stored.array(number)
        return self._communicator.broadcast("resuming", array)
