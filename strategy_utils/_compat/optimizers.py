"""The optimizers of Keras 2 and Keras 3 behind one set of functions."""

from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import distinct, layers, own_attributes, strategy_of
from strategy_utils._compat.types import Model, Optimizer, Variable
from strategy_utils._compat.versions import private
from strategy_utils.errors import UsageError


def held_by(model: Model, nested: bool = True) -> list[Any]:
    """The compiled optimizer and any others that the model holds, as a GAN does.

    `nested`: also those of its layers and of the models in it.
    """
    holders = layers(model) if nested else [model]
    held = [getattr(model, "optimizer", None), *(v for x in holders for v in own_attributes(x))]
    found = {id(item): item for item in held if hasattr(type(item), "apply_gradients")}
    inner = {id(getattr(item, "inner_optimizer", None)) for item in found.values()}
    return [item for key, item in found.items() if key not in inner]


def in_use(model: Model) -> list[Any]:
    """The model's own optimizers, then those within it that have been built."""
    own = held_by(model, nested=False)
    others = [each for each in held_by(model) if all(each is not other for other in own)]
    return own + [each for each in others if is_built(each)]


def is_built(optimizer: Optimizer) -> bool:
    core = inner(optimizer)
    if hasattr(core, "apply"):
        return core.built
    return bool(core.weights) if hasattr(core, "_hyper") else getattr(core, "_built", False)


def inner(optimizer: Optimizer) -> Any:
    """The optimizer inside a loss-scaling one."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def variables_of(optimizer: Optimizer) -> list[Variable]:
    """Slots, counters, the learning rate and the loss scale."""
    core = inner(optimizer)
    listed = core.weights if hasattr(core, "_hyper") else optimizer.variables  # Legacy Keras 2.
    others = [*getattr(core, "_hyper", {}).values(), _rate_of(core)]
    others += getattr(vars(optimizer).get("_loss_scale"), "_weights", {}).values()
    return distinct(v for v in (*listed, *others) if hasattr(v, "assign"))


def learning_rate(optimizer: Optimizer) -> float | None:
    """None for a schedule."""
    rate = _rate_of(inner(optimizer)) if optimizer else None
    return float(rate.numpy()) if rate is not None and hasattr(rate, "assign") else None


def loss_scaling_method(optimizer: Optimizer) -> str | None:
    """The name of the method that scales the loss, on a loss-scaling optimizer."""
    if inner(optimizer) is optimizer:
        return None
    return "scale_loss" if hasattr(optimizer, "scale_loss") else "get_scaled_loss"


def accumulates(optimizer: Optimizer) -> bool:
    return bool(getattr(inner(optimizer), "gradient_accumulation_steps", None))


def finalize_optimizer(model: Model) -> None:
    """Moves an optimizer's moving average into the weights, as the end of `Model.fit` does."""
    if getattr(inner(model.optimizer), "use_ema", False):
        with (strategy_of(model) or tf.distribute.get_strategy()).scope():
            model.optimizer.finalize_variable_values(model.trainable_weights)


def _rate_of(core: Optimizer) -> Any:
    return (
        None if hasattr(core, "_hyper") else private(core, "_learning_rate")
    )  # Legacy Keras 2 has none.


_REGISTERS = ("_variables", "_trainable_variables", "_self_tracked_trackables")


def is_from_keras_3(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "apply")


def slots_of(optimizer: Optimizer, table: Variable) -> dict[str, Any]:
    """The optimizer's variables with a row for each of the table's, by their list's name."""
    indices = private(
        optimizer, "_trainable_variables_indices" if is_from_keras_3(optimizer) else "_index_dict"
    )
    index = indices[private(optimizer, "_var_key")(table)]
    lists = {
        n: v for n, v in vars(optimizer).items() if isinstance(v, list) and n not in _REGISTERS
    }
    found = {name: values[index] for name, values in lists.items() if len(values) > index}
    return {
        n: v for n, v in found.items() if hasattr(v, "assign") and v.shape[:1] == table.shape[:1]
    }


def require_row_updates(optimizer: Optimizer) -> None:
    """Refuses an optimizer that cannot leave the other rows alone."""
    options = ("use_ema", "gradient_accumulation_steps")
    causes = [name for name in options if getattr(optimizer, name, None)]
    if causes := causes + ["A legacy optimizer"] * (not hasattr(optimizer, "update_step")):
        raise UsageError(
            f"{causes[0]} would touch every row of a ShardedEmbedding in every step. Do without "
            "it, or use keras.layers.Embedding."
        )
