"""From a model and its data to a runner that is ready, reusing the traces of earlier calls."""

import tensorflow as tf

from strategy_utils._compat import distribute, keras_trainer
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model
from strategy_utils._patches import adoption
from strategy_utils.data.cursor import Cursor
from strategy_utils.runtime.collectives import InstanceKeys
from strategy_utils.runtime.devices import local_device
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import declarations
from strategy_utils.training.runners.base import Runner
from strategy_utils.training.runners.coordinator import CoordinatorRunner
from strategy_utils.training.runners.single_device import SingleDeviceRunner
from strategy_utils.training.runners.synchronous import SynchronousRunner
from strategy_utils.training.step import Step


def runner_for(model: Model, method: str, device: str | None = None) -> Runner:
    """With `device`, and outside training under parameter server, whole batches run on one."""
    step = Step(model, method)
    strategy = step.strategy
    if device is not None:
        return SingleDeviceRunner(step, local_device(device))
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        if method == "train_step":
            return CoordinatorRunner(step)
        return SingleDeviceRunner(step, local_device("CPU"))
    if distribute.replica_count(strategy) > 1 or is_tpu(strategy):
        return SynchronousRunner(step)
    return SingleDeviceRunner(step, strategy and strategy.extended.worker_devices[0])


def built(runner: Runner, cursor: Cursor) -> Runner:
    """`runner`, built for the cursor's data, or an equal one that is already."""
    runners = _runners_of(runner.step.model, runner.step.method)
    mine = [_key(runner, cursor) not in runners, InstanceKeys.unused]
    is_new, keys = zip(*runner.job.communicator.all_gather_object("tracing", mine), strict=True)
    InstanceKeys.unused = max(keys)
    if any(is_new):
        try:
            runner.build(cursor)
        finally:  # This is the cause of whatever else has then gone wrong.
            adoption.require_current_variables(runner.step.graph)
        runners[_key(runner, cursor)] = runner  # Building may have added weights.
    return runners[_key(runner, cursor)]


def _key(runner: Runner, cursor: Cursor) -> str:
    model, source = runner.step.model, cursor.source
    method = keras_compat.function_of(model, runner.step.method)
    settings = (runner.step.method, id(method), getattr(runner, "device", None), cursor.spec)
    modes = (model.run_eagerly, tf.config.functions_run_eagerly(), keras_compat.wants_xla(model))
    kind = (source.per_replica, source.length is None, source.endless, cursor.rows_differ)
    held = keras_compat.trainable_variables(model) + keras_compat.model_variables(model)
    held += optimizer_compat.held_by(model) + declarations.per_replica_layers(model)
    return repr((settings, modes, kind, list(map(id, held))))


class _Cache:
    """Not a dict, which Keras would try to save with the model."""

    def __init__(self, compilation: object) -> None:
        self.compilation = compilation
        self.stock_functions: dict[str, object] = {}
        self.runners: dict[str, Runner] = {}


def _runners_of(model: Model, method: str) -> dict[str, Runner]:
    """Kept on the model for as long as Keras would keep its own traces."""
    cache = vars(model).get("strategy_utils_cache")
    if cache is None or cache.compilation is not keras_compat.compilation(model):
        cache = _Cache(keras_compat.compilation(model))
        object.__setattr__(model, "strategy_utils_cache", cache)
    function = keras_trainer.stock_function(model, method.partition("_")[0])
    if cache.stock_functions.get(method) is not function:
        cache.stock_functions[method] = function
        cache.runners = {key: x for key, x in cache.runners.items() if x.step.method != method}
    return cache.runners
