"""Implements the methods of a Keras 3 model made in `strategy_scope`, with Keras's conventions."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils import logs
from strategy_utils._compat import distribute, keras_trainer
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import History, Logs, Model, Nest
from strategy_utils._patches import adoption
from strategy_utils._patches.model_dispatch import MODES
from strategy_utils.api import on_batch
from strategy_utils.api.functions import Data, fit_or_time, on_every_task
from strategy_utils.data import batches
from strategy_utils.data.arguments import DataArguments
from strategy_utils.embedding import row_updates
from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import job_of, task_context
from strategy_utils.training.evaluate import run_evaluation, validation_under_way
from strategy_utils.training.options import FitOptions
from strategy_utils.training.predict import run_prediction

Method = Callable[..., Any]


def call(name: str, stock: Method, model: Model, *args: Any, **kwargs: Any) -> Any:
    """Runs this package's version of the model's method `name`.

    Keras's own runs instead if the user distributes the work by hand, or if on one device the call
    would have to be refused.
    """
    bound = inspect.signature(stock).bind(model, *args, **kwargs)
    bound.apply_defaults()
    given = dict(list(bound.arguments.items())[1:])
    keywords = given.pop("kwargs", {})
    is_in_fit = keywords.pop(keras_trainer.IN_FIT, False)
    if keywords:
        raise UsageError(f"Arguments not recognized: {keywords}")
    cause, is_one_step = _manual_distribution(model, name, given), name.endswith("on_batch")
    if cause or not is_one_step:  # Our single steps adopt the model only when they trace.
        adoption.adopt(model)
    if cause:
        if _is_on_cluster(model):
            raise UsageError(
                f"{cause}, which only Keras's own {name} can use, and that runs on no cluster. "
                "Give the dataset or input function itself, and leave the loop to strategy_utils."
            )
        return _run_stock(name, stock, model, given, f"{cause}.")
    if is_in_fit:
        if validation := validation_under_way(model):
            return validation.evaluate(given["verbose"], given["callbacks"], given["return_dict"])
        return stock(model, **given, **{keras_trainer.IN_FIT: True})  # The fit is stock's too.

    our_arguments = dict(given)
    is_alone = not _is_on_cluster(model) and _replica_count(model) == 1
    for key, value in given.items():
        if is_alone and isinstance(value, Generator):  # Whichever runs gets the first batches.
            head = list(itertools.islice(value, 2))
            our_arguments[key], given[key] = _chained(head, value), _chained(head, value)
    # A single step has no time for one more exchange. The next call learns of a failure.
    communicator = job_of(keras_compat.strategy_of(model)).communicator
    try:
        with communicator.failing_together() if is_one_step else on_every_task(model, name):
            return _run_ours(name, stock, model, our_arguments)
    except UsageError as error:
        if not (error.stock_may_run and is_alone):
            raise
        refusal = str(error)
    return _run_stock(name, stock, model, given, refusal)


def _run_ours(name: str, stock: Method, model: Model, given: dict[str, Any]) -> Any:
    if name == "fit":
        return _fit(model, **given)
    if name == "evaluate":
        return _evaluate(model, **given)
    if name == "predict":
        return _predict(model, **given)
    if keras_compat.strategy_of(model) is None and not row_updates.row_wise_tables(model):
        return stock(model, **given)  # For one step on one device, we have nothing to add.
    if name == "predict_on_batch":
        return on_batch.predict(model, **given)
    return on_batch.run_step(model, MODES[name], keras_trainer.resets_metrics(stock), **given)


def _run_stock(name: str, stock: Method, model: Model, given: dict[str, Any], cause: str) -> Any:
    for _ in logs.unlogged_messages(model, [cause]):
        message = f"{cause} So model.{name} is stock Keras's here"
        if _replica_count(model) == 1:
            log.info("%s, and SIGTERM saves nothing.", message)
        else:
            lost = "several replicas may not give one device's result, and SIGTERM saves nothing"
            warnings.warn(f"{message}: {lost}.", stacklevel=4)
    return stock(model, **given)


def _manual_distribution(model: Model, name: str, given: dict[str, Any]) -> str | None:
    """Returns the sign that the user distributes the work by hand, or None."""
    if builder := keras_trainer.own_builder(model, MODES[name]):
        return f"The model has its own {builder}"
    data = [given["x"], given.get("validation_data")]
    if name.endswith("on_batch"):
        data = batches.leaves(given["x"])
    kinds = (tf.distribute.DistributedDataset, tf.distribute.DistributedValues)
    if any(isinstance(part, kinds) for part in data):
        return "The data is distributed already"
    return None


def _is_on_cluster(model: Model) -> bool:
    cluster = task_context(keras_compat.strategy_of(model)).cluster
    return bool(cluster and cluster.peers)


def _replica_count(model: Model) -> int:
    return distribute.replica_count(keras_compat.strategy_of(model))


def _chained(head: list[Nest], rest: Iterator[Nest]) -> Iterator[Nest]:
    yield from itertools.chain(head, rest)


def _fit(model: Model, **given: Any) -> History:
    if (limit := keras_compat.configured_limit(model, "max_epochs")) and limit < given["epochs"]:
        warnings.warn(f"Limiting epochs to {limit}", stacklevel=5)
        given["epochs"] = limit
    given["steps_per_epoch"] = _steps(model, given["steps_per_epoch"])
    given["validation_steps"] = _steps(model, given["validation_steps"])
    held_out = given["validation_data"]
    held_out = held_out[0] if isinstance(held_out, (tuple, list)) else held_out
    size = given["validation_batch_size"] or given["batch_size"]
    given["validation_batch_size"] = _batch_size(given["x"] if held_out is None else held_out, size)
    given["batch_size"] = _batch_size(given["x"], given["batch_size"])
    return fit_or_time(model, FitOptions(**given, like_keras=True))


def _evaluate(
    model: Model,
    x: Data,
    y: Nest,
    sample_weight: Nest,
    batch_size: int | None,
    steps: int | None,
    **rest: Any,
) -> float | list[float] | Logs:
    data = DataArguments(x, y, sample_weight, _batch_size(x, batch_size), like_keras=True)
    return run_evaluation(model, data, _steps(model, steps), device=None, **rest)


def _predict(model: Model, x: Data, batch_size: int | None, steps: int | None, **rest: Any) -> Nest:
    data = DataArguments(x, batch_size=_batch_size(x, batch_size), like_keras=True)
    return run_prediction(model, data, _steps(model, steps), device=None, **rest)


def _batch_size(x: Data, size: int | None) -> int | None:
    """Returns `size` for arrays, and None for batched data, where Keras ignores it."""
    return size if size and DataArguments(x).is_arrays else None


def _steps(model: Model, steps: int | None) -> int | None:
    steps = steps if steps and steps > 0 else None
    limit = keras_compat.configured_limit(model, "max_steps_per_epoch")
    if limit and (steps is None or limit < steps):
        warnings.warn(f"Limiting steps_per_epoch to {limit}", stacklevel=6)
        return limit
    return steps
