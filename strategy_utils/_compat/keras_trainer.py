"""Follows the private conventions among the methods of Keras 3's trainer."""

from collections.abc import Callable, Mapping
from typing import Any

from strategy_utils._compat.keras import is_keras_3, overridden_methods
from strategy_utils._compat.types import Model, Nest
from strategy_utils._compat.versions import private_import

# `fit` passes this to `evaluate`, which then ignores its data and takes what `fit` was given.
IN_FIT = "_use_cached_eval_dataset"


def own_builder(model: Model, mode: str) -> str | None:
    """Returns the name `make_<mode>_function` if the model overrides that method, or None."""
    return next(iter(overridden_methods(model, f"make_{mode}_function")), None)


def stock_function(model: Model, mode: str) -> object:
    """Returns Keras 3's step function, without tracing it, to tell when Keras would retrace.

    `quantize`, `make_train_function(force=True)` and `model.train_function = None` each replace it.
    """
    if not is_keras_3(model) or own_builder(model, mode):
        return None
    getattr(model, f"make_{mode}_function")()
    return getattr(model, f"{mode}_function")


def resets_metrics(stock_method: Callable[..., Any]) -> bool:
    """Tells whether this release's `train_on_batch` or `test_on_batch` resets the metrics first."""
    return "reset_metrics" in stock_method.__code__.co_names


def weights_of_classes(y: Nest, class_weight: Mapping[int, float]) -> Nest:
    """Returns the sample weights that `train_on_batch` makes of `class_weight`."""
    module = "keras.src.trainers.data_adapters.data_adapter_utils"
    return private_import(module, "class_weight_to_sample_weights")(y, class_weight)
