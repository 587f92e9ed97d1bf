"""Reads the settings of a compiled model that no `get_config` gives."""

from typing import Any

from strategy_utils._compat.keras import is_keras_3
from strategy_utils._compat.optimizers import index_of
from strategy_utils._compat.types import Loss, Model, Optimizer, Variable
from strategy_utils._compat.versions import private


def loss_weights(model: Model) -> Any:
    """Returns the `loss_weights` that `compile` was given."""
    losses = vars(model).get("_compile_loss") if is_keras_3(model) else model.compiled_loss
    return None if losses is None else private(losses, "_user_loss_weights")


def function_in(loss: Loss) -> tuple[Any, dict[str, Any]] | None:
    """Returns the function that one of Keras's loss classes calls, and its further arguments."""
    return (loss.fn, loss._fn_kwargs) if hasattr(loss, "_fn_kwargs") else None


def without_decay(optimizer: Optimizer, weights: list[Variable]) -> list[int]:
    """Returns the places of the weights that `exclude_from_weight_decay` has named."""
    if not getattr(optimizer, "weight_decay", None) or not hasattr(optimizer, "_use_weight_decay"):
        return []
    trained = ((i, v) for i, v in enumerate(weights) if index_of(optimizer, v) is not None)
    return [place for place, weight in trained if not optimizer._use_weight_decay(weight)]


def attribute(thing: Any, name: str) -> Any:
    """Returns what an object has kept of a constructor's argument, or `Ellipsis` if nothing."""
    attributes = getattr(thing, "__dict__", {})
    return attributes.get(name, attributes.get(f"_{name}", ...))


def forget_traces(model: Model) -> None:
    """Drops Keras's and this package's traces of the model's steps."""
    model.train_function = model.test_function = model.predict_function = None
    object.__setattr__(model, "strategy_utils_cache", None)
