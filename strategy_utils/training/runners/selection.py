"""Chooses and builds the runner for a model and its data, reusing earlier calls' traces."""

from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute, keras_trainer
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model, Strategy
from strategy_utils._patches import adoption
from strategy_utils.data.cursor import Cursor
from strategy_utils.runtime import micro_batch_size, stalls
from strategy_utils.runtime.collectives import InstanceKeys
from strategy_utils.runtime.devices import local_device
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import declarations
from strategy_utils.training.runners.base import Runner
from strategy_utils.training.runners.coordinator import CoordinatorRunner
from strategy_utils.training.runners.single_device import SingleDeviceRunner
from strategy_utils.training.runners.synchronous import SynchronousRunner
from strategy_utils.training.step import Step


def is_shared(strategy: Strategy) -> bool:
    """Tells whether steps go through `SharedStep`. Any others are run whole, on one device."""
    is_asynchronous = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if distribute.replica_count(strategy) > 1:
        return not is_asynchronous
    return is_tpu(strategy) or micro_batch_size.of(strategy) is not None


def device_of(strategy: Strategy) -> str | None:
    """Returns the device on which this task runs a step that is not shared."""
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return local_device("CPU")
    return strategy and strategy.extended.worker_devices[0]


def runner_for(model: Model, method: str, device: str | None = None) -> Runner:
    """Chooses the runner for a method of the model. With `device`, whole batches run there."""
    step = Step(model, method)
    strategy = step.strategy
    if device is not None:
        return SingleDeviceRunner(step, local_device(device))
    if isinstance(strategy, tf.distribute.ParameterServerStrategy) and method == "train_step":
        return CoordinatorRunner(step)
    if is_shared(strategy):
        return SynchronousRunner(step)
    return SingleDeviceRunner(step, device_of(strategy))


def built(runner: Runner, cursor: Cursor) -> Runner:
    """Returns `runner`, built for the cursor's data, or an equal one that is built already."""
    runners = traces_of(runner.step.model, runner.step.method).runners
    mine = [_key(runner, cursor) not in runners, InstanceKeys.unused]
    is_new, keys = zip(*runner.job.communicator.all_gather_object("tracing", mine), strict=True)
    InstanceKeys.unused = max(keys)
    if any(is_new):
        try:
            with stalls.explained_by(stalls.TRACING):
                runner.build(cursor)
        finally:  # This is the cause of whatever else has then gone wrong.
            adoption.require_current_variables(runner.step.graph)
        runners[_key(runner, cursor)] = runner  # Building may have added weights.
    return runners[_key(runner, cursor)]


def _key(runner: Runner, cursor: Cursor) -> str:
    model, source = runner.step.model, cursor.source
    method = keras_compat.function_of(model, runner.step.method)
    settings = (runner.step.method, id(method), getattr(runner, "device", None), cursor.spec)
    modes: tuple[object, ...] = (
        model.run_eagerly,
        tf.config.functions_run_eagerly(),
        keras_compat.wants_xla(model),
    )
    at_once = micro_batch_size.of(runner.step.strategy)
    modes += (at_once, at_once == micro_batch_size.AUTO and cursor.shapes)
    kind = (source.per_replica, source.length is None, source.endless, cursor.rows_differ)
    held = keras_compat.trainable_variables(model) + keras_compat.model_variables(model)
    held += optimizer_compat.held_by(model) + declarations.per_replica_layers(model)
    return repr((settings, modes, kind, list(map(id, held))))


class Traces:
    """Holds what has been built for a model. It is not a dict, which Keras would try to save.

    Attributes:
        single_steps: What its `*_on_batch` methods have built, by the name of the step.
    """

    def __init__(self, compilation: object) -> None:
        self.compilation = compilation
        self.stock_functions: dict[str, object] = {}
        self.runners: dict[str, Runner] = {}
        self.single_steps: dict[str, Any] = {}


def traces_of(model: Model, method: str) -> Traces:
    """Returns the model's traces, without those of this step if Keras would now trace it again."""
    cache = vars(model).get("strategy_utils_cache")
    if cache is None or cache.compilation is not keras_compat.compilation(model):
        cache = Traces(keras_compat.compilation(model))
        object.__setattr__(model, "strategy_utils_cache", cache)
    function = keras_trainer.stock_function(model, method.partition("_")[0])
    if cache.stock_functions.get(method) is not function:
        cache.stock_functions[method] = function
        cache.runners = {key: x for key, x in cache.runners.items() if x.step.method != method}
        cache.single_steps.pop(method, None)
    return cache
