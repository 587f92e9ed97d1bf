"""Puts the optimizers of Keras 2 and Keras 3 behind one set of functions."""

from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import distinct, layers, own_attributes, strategy_of
from strategy_utils._compat.types import Model, Optimizer, Variable
from strategy_utils._compat.versions import private
from strategy_utils.errors import UsageError


def held_by(model: Model, nested: bool = True) -> list[Optimizer]:
    """Returns the compiled optimizer and any others that the model holds, as a GAN does.

    With `nested`, the optimizers of its layers and submodels are included.
    """
    holders = layers(model) if nested else [model]
    held = [getattr(model, "optimizer", None), *(v for x in holders for v in own_attributes(x))]
    by_id = {id(item): item for item in held if hasattr(type(item), "apply_gradients")}
    wrapped = {id(part) for item in by_id.values() for part in parts(item)[1:]}
    return [item for key, item in by_id.items() if key not in wrapped]


def in_use(model: Model) -> list[Optimizer]:
    """Returns the model's own optimizers, then the built ones of its layers and submodels."""
    direct = held_by(model, nested=False)
    others = [x for x in held_by(model) if all(x is not other for other in direct)]
    return direct + [x for x in others if is_built(x)]


def is_built(optimizer: Optimizer) -> bool:
    core = inner(optimizer)
    if hasattr(core, "apply"):
        return core.built
    return bool(core.weights) if hasattr(core, "_hyper") else getattr(core, "_built", False)


def inner(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer inside a loss-scaling one, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizer, then the optimizers that it wraps, at any depth."""
    return [optimizer, *(part for wrapped in _wrapped_by(optimizer) for part in parts(wrapped))]


def cores(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the innermost optimizers, which are those that update variables."""
    return [part for part in parts(optimizer) if not _wrapped_by(part)]


def _wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    if inner(optimizer) is not optimizer:
        return [inner(optimizer)]
    return list(vars(optimizer).get("_inner_optimizers", ()))  # A `MultiOptimizer` has these.


def variables_of(optimizer: Optimizer) -> list[Variable]:
    """Returns the optimizer's slots, counters, learning rate and loss scale."""
    core = inner(optimizer)
    listed = core.weights if hasattr(core, "_hyper") else optimizer.variables  # Legacy Keras 2.
    others = [*getattr(core, "_hyper", {}).values(), _rate_of(core)]
    others += getattr(vars(optimizer).get("_loss_scale"), "_weights", {}).values()
    return distinct(v for v in (*listed, *others) if hasattr(v, "assign"))


def learning_rate(optimizer: Optimizer) -> float | None:
    """Returns the learning rate as a float, or None for a schedule."""
    rate = _rate_of(inner(optimizer)) if optimizer else None
    return float(rate.numpy()) if rate is not None and hasattr(rate, "assign") else None


def loss_scaling_method(optimizer: Optimizer) -> str | None:
    """Returns the name of the method that scales the loss, or None if the optimizer does not."""
    if inner(optimizer) is optimizer:
        return None
    return "scale_loss" if hasattr(optimizer, "scale_loss") else "get_scaled_loss"


def accumulates(optimizer: Optimizer) -> bool:
    return any(getattr(core, "gradient_accumulation_steps", None) for core in cores(optimizer))


def finalize_optimizer(model: Model) -> None:
    """Moves an optimizer's moving average into the weights, as the end of `Model.fit` does."""
    optimizer = model.optimizer
    if hasattr(optimizer, "finalize_variable_values") and is_built(optimizer):
        with (strategy_of(model) or tf.distribute.get_strategy()).scope():
            optimizer.finalize_variable_values(model.trainable_weights)


def _rate_of(core: Optimizer) -> Any:
    is_legacy = hasattr(core, "_hyper")
    return None if is_legacy else private(core, "_learning_rate")


_REGISTERS = ("_variables", "_trainable_variables", "_self_tracked_trackables")


def is_from_keras_3(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "apply")


def index_of(optimizer: Optimizer, variable: Variable) -> int | None:
    """Returns the variable's index in the optimizer's lists of slots, or None if it has none."""
    name = "_trainable_variables_indices" if is_from_keras_3(optimizer) else "_index_dict"
    return vars(optimizer).get(name, {}).get(private(optimizer, "_var_key")(variable))


def _slot_lists(optimizer: Optimizer) -> dict[str, list[Variable]]:
    items = vars(optimizer).items()
    return {name: v for name, v in items if isinstance(v, list) and name not in _REGISTERS}


def slots_of(optimizer: Optimizer, table: Variable) -> dict[str, Variable]:
    """Returns the table's slots that have a row for each of its rows, by their list's name."""
    index = index_of(optimizer, table)
    if index is None:
        return {}
    slots = {name: v[index] for name, v in _slot_lists(optimizer).items() if len(v) > index}
    if any(kind.__name__ == "Adafactor" for kind in type(optimizer).__mro__):
        del slots["_c"]  # It has a value for each column, and the table may be square.
    return {
        n: v for n, v in slots.items() if hasattr(v, "assign") and v.shape[:1] == table.shape[:1]
    }


def unlisted_variables(optimizer: Optimizer) -> list[Variable]:
    """Returns the optimizer's variables that `slots_of` cannot find, as those in a dictionary."""
    listed = {id(v) for values in _slot_lists(optimizer).values() for v in values}
    return [v for v in optimizer.variables if id(v) not in listed]


def require_row_updates(optimizer: Optimizer) -> None:
    """Refuses an optimizer that cannot update some rows of a table without touching the rest."""
    options = ("use_ema", "gradient_accumulation_steps")
    causes = [name for name in options if getattr(optimizer, name, None)]
    if not hasattr(optimizer, "update_step"):
        causes.append("A legacy optimizer")
    if causes:
        raise UsageError(
            f"{causes[0]} would touch every row of a ShardedEmbedding in every step. Do without "
            "it, or use keras.layers.Embedding."
        )
