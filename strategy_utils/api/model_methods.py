"""`model.fit`, `evaluate` and `predict` in `strategy_scope`: ours, with Keras 3's conventions."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from strategy_utils import logs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Model
from strategy_utils.api.functions import fit_or_time
from strategy_utils.errors import UsageError, unsupported
from strategy_utils.runtime.jobs import task_context
from strategy_utils.training.data.arguments import DataArguments
from strategy_utils.training.evaluate import run_evaluation
from strategy_utils.training.options import FitOptions
from strategy_utils.training.predict import run_prediction

_BUILDERS = {"fit": "make_train_function", "evaluate": "make_test_function"}


def call(name: str, stock: Callable[..., Any], model: Model, *args: Any, **kwargs: Any) -> Any:
    """The method `name`. What we must refuse and Keras may run, Keras runs."""
    bound = inspect.signature(stock).bind(model, *args, **kwargs)
    bound.apply_defaults()
    given = dict(list(bound.arguments.items())[1:])
    if unknown := keras_compat.unknown_keywords(given.pop("kwargs", {})):
        raise UsageError(f"Arguments not recognized: {unknown}")
    ours = dict(given)
    for key, value in given.items():
        if isinstance(value, Iterator):  # Whichever of the two runs, it gets the first batches.
            head = list(itertools.islice(value, 2))
            ours[key], given[key] = (_chained(head, value) for _ in range(2))
    try:
        builder = _BUILDERS.get(name, "make_predict_function")
        if keras_compat.overridden_methods(model, builder):
            raise unsupported(f"The model has its own {builder}, which we would not call.")
        methods: dict[str, Any] = {"fit": _fit, "evaluate": _evaluate, "predict": _predict}
        return methods[name](model, **ours)
    except UsageError as error:
        cluster = task_context(keras_compat.strategy_of(model)).cluster
        if not error.stock_may_run or (cluster and cluster.peers):  # Keras 3 runs on no cluster.
            raise
        refusal = str(error)
    for message in logs.not_yet_said(model, [refusal]):
        warnings.warn(
            f"{message} So model.{name} is stock Keras's here: several replicas may not give one "
            "device's result, and SIGTERM saves nothing.",
            stacklevel=3,
        )
    return stock(model, **given)


def _chained(head: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    yield from itertools.chain(head, rest)


def _fit(model: Model, **given: Any) -> Any:
    if (most := keras_compat.configured_limit(model, "max_epochs")) and most < given["epochs"]:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=4)
        given["epochs"] = most
    given["steps_per_epoch"] = _steps(model, given["steps_per_epoch"])
    given["validation_steps"] = _steps(model, given["validation_steps"])
    held_out = given["validation_data"]
    held_out = held_out[0] if isinstance(held_out, (tuple, list)) else held_out
    size = given["validation_batch_size"] or given["batch_size"]
    given["validation_batch_size"] = _batch_size(given["x"] if held_out is None else held_out, size)
    given["batch_size"] = _batch_size(given["x"], given["batch_size"])
    return fit_or_time(model, FitOptions(**given, like_keras=True))


def _evaluate(
    model: Model, x: Any, y: Any, sample_weight: Any, batch_size: Any, steps: Any, **rest: Any
) -> Any:
    data = DataArguments(x, y, sample_weight, _batch_size(x, batch_size), like_keras=True)
    return run_evaluation(model, data, _steps(model, steps), device=None, **rest)


def _predict(model: Model, x: Any, batch_size: Any, steps: Any, **rest: Any) -> Any:
    data = DataArguments(x, batch_size=_batch_size(x, batch_size), like_keras=True)
    return run_prediction(model, data, _steps(model, steps), device=None, **rest)


def _batch_size(x: Any, size: int | None) -> int | None:
    """Keras ignores it for data that comes in batches."""
    return size if size and DataArguments(x).is_arrays else None


def _steps(model: Model, steps: int | None) -> int | None:
    steps = steps if steps and steps > 0 else None
    most = keras_compat.configured_limit(model, "max_steps_per_epoch")
    if most and (steps is None or most < steps):
        warnings.warn(f"Limiting steps_per_epoch to {most}", stacklevel=5)
        return most
    return steps
