"""Converts the variables of a model and of its step to and from a checkpoint's state."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_settings
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model, Optimizer, Variable
from strategy_utils._patches import adoption
from strategy_utils.checkpoint.bundles import FORMAT_VERSION
from strategy_utils.checkpoint.saved import SavedCheckpoint
from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.runtime import replicated, variable_io
from strategy_utils.training.consistency import settings, state
from strategy_utils.training.resuming import vocabularies
from strategy_utils.training.step import Step


class ModelState:
    """The variables that a checkpoint holds. Every task must call each method.

    They are in four groups: "weights", "optimizer", "metrics", and "others", which the step uses
    and the model does not hold, such as a global optimizer's.
    """

    def __init__(self, step: Step) -> None:
        self._step = step

    def get_state(self) -> dict[str, Any]:
        return {"model": describe(self._step), **variable_groups(self._step)}

    def set_state(self, saved: SavedCheckpoint, groups: Iterable[str]) -> None:
        for group in groups:
            if group not in saved.state:
                continue
            if group in ("metrics", "others") and difference(
                saved.state["model"], describe(self._step, saved.version), group
            ):
                what = "metrics" if group == "metrics" else "step's own variables"
                log.warning("The %s have changed, so they start from here.", what)
                continue
            variables = variable_groups(self._step, saved.version)[group]
            for variable, stored in zip(variables, saved.state[group], strict=True):
                write(variable, saved.pieces(stored))

    @contextlib.contextmanager
    def counters_unchanged(self) -> Iterator[None]:
        """Undoes what the block does to the metrics, and to scalars such as a learning rate."""
        groups = variable_groups(self._step)
        metrics = groups.pop("metrics")
        scalars = [v for variables in groups.values() for v in variables if v.shape.rank == 0]
        before = [(v, list(variable_io.read_pieces(v))) for v in (*scalars, *metrics)]
        yield
        for variable, pieces in before:
            write(variable, pieces)


def take_adapted_weights(model: Model, saved: SavedCheckpoint) -> bool:
    """Restores the weights that a trace holds as constants, and tells whether to trace again."""
    layers, changed = state.adapted_layers(model), []
    adapted = {id(v) for layer in layers for v in keras_compat.distinct(layer.weights)}
    variables = keras_compat.model_variables(model)
    for variable, stored in zip(variables, saved.state["weights"], strict=True):
        if id(variable) in adapted:
            before = replicated.checksum(variable)
            write(variable, saved.pieces(stored))
            if replicated.checksum(variable) != before:
                changed.append(variable)
    if changed:
        state.refresh_constants(model, changed)
        keras_settings.forget_traces(model)
    return bool(changed)


def difference(old_layout: dict[str, Any], now: dict[str, Any], *aspects: str) -> str | None:
    """Returns how two results of `describe` differ in one of `aspects`, if they do."""
    for aspect in aspects:
        there, here = old_layout.get(aspect, []), now[aspect]
        if there != here:
            at = next(
                (i for i, x in enumerate(zip(there, here, strict=False)) if x[0] != x[1]), None
            )
            old, new = (len(there), len(here)) if at is None else (there[at], here[at])
            return f"its {aspect} differ ({old} there, {new} here)"
    return None


def model_difference(old_layout: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Returns why a checkpoint's weights do not fit a model, if they do not."""
    return difference(old_layout, now, "layers", "weights") or vocabularies.difference(
        old_layout.get("vocabularies", {}), now["vocabularies"]
    )


def write(variable: Variable, pieces: Iterable[tf.Tensor]) -> None:
    """Sets a variable from consecutive blocks of its rows."""
    start = 0
    for piece in pieces:
        variable_io.write_piece(variable, start, piece)
        start += len(piece) if piece.shape.rank else 0


def variable_groups(step: Step, version: int = FORMAT_VERSION) -> dict[str, list[Variable]]:
    model = step.model
    slots = (v for x in _optimizers(model, version) for v in optimizer_compat.variables_of(x))
    groups = {
        "weights": keras_compat.model_variables(model),
        "optimizer": list(slots),
        "metrics": keras_compat.metric_variables(model),
    }
    # What a step only reads, a callback may change between steps.
    used = step.variables if version > 2 else step.written
    return {**groups, "others": state.outside_variables(step, used)}


def require_known_optimizers(step: Step) -> None:
    """Refuses an eager step with an optimizer outside the model, which no graph would reveal."""
    held = set(map(id, optimizer_compat.held_by(step.model)))
    is_traced = bool(step.variables)
    if not is_traced and not held.issuperset(map(id, adoption.named_optimizers(step.model))):
        raise UsageError(
            "train_step runs only eagerly, and uses an optimizer that the model does not hold, so "
            "a checkpoint would lack its state. Compile the model with that optimizer, or train "
            "without model_dir and BackupAndRestore."
        )


def _optimizers(model: Model, version: int) -> list[Optimizer]:
    return optimizer_compat.in_use(model) if version > 1 else optimizer_compat.held_by(model, False)


def describe_model(model: Model, version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Returns what must match to load a checkpoint's weights. Keras's numbered names need not."""
    layers = settings.described_layers(model)
    if version < 4:
        layers = [x for x in keras_compat.layers(model)[1:] if type(x).__name__ != "InputLayer"]
    activations = (getattr(vars(layer).get("activation"), "__name__", "") for layer in layers)
    return {
        "layers": [
            f"{type(x).__name__}({name})" for x, name in zip(layers, activations, strict=True)
        ],
        "weights": list(map(layout_of, keras_compat.model_variables(model))),
        "vocabularies": vocabularies.summaries(model),
    }


def describe(step: Step, version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Returns what must match to load each group of a checkpoint's variables."""
    model, groups = step.model, variable_groups(step, version)
    trainable = set(map(id, keras_compat.trainable_variables(model)))
    optimizers = map(optimizer_compat.inner, _optimizers(model, version))
    return {
        **describe_model(model, version),
        "trainable weights": [i for i, v in enumerate(groups["weights"]) if id(v) in trainable],
        "optimizer": [type(optimizer).__name__ for optimizer in optimizers],
        "optimizer variables": list(map(layout_of, groups["optimizer"])),
        "metrics": list(map(layout_of, groups["metrics"])),
        "others": list(map(layout_of, groups["others"])),
    }


def layout_of(variable: Variable) -> str:
    """Returns a variable's type and shape, as in "float32[4, 3]"."""
    return f"{tf.as_dtype(variable.dtype).name}{list(variable.shape)}"
