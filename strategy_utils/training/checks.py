"""Refuses mistakes in a model, a step or an argument, by name, before any step runs."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Model, Strategy, Variable
from strategy_utils.data.cursor import Cursor
from strategy_utils.embedding import row_updates
from strategy_utils.errors import UsageError, unsupported
from strategy_utils.logs import log, unlogged_messages
from strategy_utils.runtime import jobs
from strategy_utils.runtime.devices import require_even_hierarchy
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training.function_step import FunctionStep
from strategy_utils.training.step import Step
from strategy_utils.training.tpu_rules import check_tpu_input, check_tpu_step

_IN_SCOPE = "inside `with strategy_scope(strategy):`"
_OTHER_STRATEGY = (
    "{} runs under the strategy that get_strategy last returned, and uses {} that was made under "
    "another. Each call of get_strategy may make a new one: call it once, and build in its scope."
)
_MANY_VALUES = 1 << 16


def check_model(model: Model, call: str) -> None:
    """Refuses a model that cannot run `call`, which is "fit", "evaluate" or "predict"."""
    if (backend := keras_compat.backend_of(model)) != "tensorflow":
        raise UsageError(
            f"The Keras backend is {backend!r}, and tf.distribute needs 'tensorflow'. "
            "Set KERAS_BACKEND=tensorflow."
        )
    if call != "predict" and keras_compat.compilation(model) is None:
        raise UsageError(
            f"The model is not compiled. Call model.compile(...) before {call}, {_IN_SCOPE}."
        )
    strategy = keras_compat.strategy_of(model)
    called_in = tf.distribute.get_strategy() if tf.distribute.has_strategy() else strategy
    if called_in is not strategy or (call == "fit" and strategy is None and jobs.cluster_job()):
        if strategy is not None:
            raise UsageError(_mixed_message("This call is made", called_in, strategy))
        raise UsageError(
            "The model was built outside the strategy's scope, so it would not be distributed. "
            f"Build and compile it {_IN_SCOPE}."
        )
    groups = {"A weight of the model": keras_compat.model_variables(model)}
    if call != "predict":
        groups["A metric"] = keras_compat.metric_variables(model)
    if call == "fit":
        has_own_step = keras_compat.overridden_methods(model, "train_step")
        if not has_own_step and not optimizer_compat.held_by(model, nested=False):
            raise UsageError("The model has no optimizer. Pass one to model.compile.")
        slots = [
            v
            for optimizer in optimizer_compat.held_by(model, nested=False)
            for v in optimizer_compat.variables_of(optimizer)
        ]
        groups = {"The optimizer": slots, **groups}
    for what, variables in groups.items():
        for variable in variables:
            _check_variable(model, what, variable, strategy)
    if call == "fit" and strategy is None and (unused := jobs.last_strategy()):
        warnings.warn(
            f"The model was built outside the scope of the {type(unused).__name__}, so it trains "
            f"on one device. To distribute it, build and compile it {_IN_SCOPE}.",
            stacklevel=3,
        )


def _check_variable(model: Model, what: str, variable: Variable, strategy: Strategy) -> None:
    shards = distribute.partitions_of(variable)
    if len(shards) > 1 and keras_compat.is_keras_3(model):
        raise UsageError(
            f"Keras 3 cannot use the partitioned variable {variable.name!r}. Leave "
            "variable_partitioner out, or use strategy_utils.ShardedEmbedding."
        )
    made_in = distribute.strategy_of_variable(shards[0])
    if None not in (made_in, strategy) and made_in is not strategy:
        raise UsageError(_mixed_message(f"{what} ({variable.name}) was made", made_in, strategy))
    if made_in is not strategy:
        raise unsupported(
            f"{what} ({variable.name}) and the model were not made in the same strategy's scope: "
            f"one was built outside it. Create the model, its optimizer and its metrics, and "
            f"compile, {_IN_SCOPE}."
        )


def _mixed_message(what: str, other: Any, strategy: Strategy) -> str:
    return (
        f"{what} under one strategy object ({type(other).__name__}), and the model was built under "
        f"another ({type(strategy).__name__}). Each call of get_strategy may make a new one: call "
        "it once, and build and compile in the scope of that one."
    )


def check_asynchronous(step: Step) -> None:
    """Refuses a step, before it is built, that parameter-server workers cannot run."""
    if step.model.run_eagerly or keras_compat.wants_xla(step.model):
        raise unsupported(
            "run_eagerly and jit_compile cannot be honoured under parameter server: its workers "
            "run graphs whose variables are on other tasks. Compile without them."
        )
    if distribute.replica_count(step.strategy) > 1:
        raise UsageError("A parameter-server worker uses one GPU. Start one worker for each GPU.")


def check_synchronous_input(step: Step, cursor: Cursor) -> None:
    """Refuses input that the replicas cannot take, before the step is built."""
    if is_tpu(step.strategy):
        check_tpu_input(step, cursor)


def require_traceable(step: Step) -> None:
    """Refuses `run_eagerly` for a step whose dry run for several replicas has failed."""
    if step.model.run_eagerly:
        raise unsupported(
            f"Under {type(step.strategy).__name__} the step must be traceable even with "
            "run_eagerly. To debug it eagerly, use --strategy=off."
        )


def check_step(step: Step) -> None:
    """Refuses a built step whose optimizers the strategy cannot run, and logs advice on them."""
    model, strategy = step.model, step.strategy
    for optimizer in [] if isinstance(step, FunctionStep) else step.optimizers:
        for variable in optimizer_compat.variables_of(optimizer):
            _check_variable(model, "The optimizer", variable, strategy)
    for line in unlogged_messages(model, row_updates.cost_advice(model, step.optimizers)):
        log.info("%s", line)
    is_async = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if (is_async or is_tpu(strategy)) and any(map(optimizer_compat.accumulates, step.optimizers)):
        raise unsupported(
            f"gradient_accumulation_steps cannot be honoured under {type(strategy).__name__}. Use "
            "a larger batch, or the mirrored or multi-worker strategy."
        )


def check_shared_step(step: Step) -> None:
    """Refuses a step that is built, and that several replicas cannot share."""
    if step.uses_replica_count:
        raise UsageError(
            f"{step.method} computes with a num_replicas_in_sync that was read before it began. "
            "Here a step gets the whole batch, as on one device, so that would scale its result. "
            "Remove the scaling, or read tf.distribute.get_strategy().num_replicas_in_sync inside "
            "the step, where it is 1."
        )
    if is_tpu(step.strategy):
        check_tpu_step(step)
    elif (size := distribute.replica_count(step.strategy)) > 1:
        require_even_hierarchy(distribute.reduction_of(step.strategy), size)


def check_function_call(name: str, strategy: Strategy) -> None:
    """Refuses a call of a step of the user's own under a strategy that cannot run it."""
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise UsageError(
            f"{name} cannot run under parameter server, whose workers take their steps apart from "
            "your loop. Use the multi-worker strategy, or make it a train_step and call fit."
        )


@contextlib.contextmanager
def naming_other_strategies(name: str) -> Iterator[None]:
    """Opens a context that explains TensorFlow's error for a variable of another strategy."""
    try:
        yield
    except RuntimeError as error:
        if "Mixing different tf.distribute.Strategy" not in str(error):
            raise
        raise UsageError(_OTHER_STRATEGY.format(name, "a variable or an optimizer")) from error


def check_function_step(step: FunctionStep) -> None:
    """Refuses a step of the user's own that is built, or says what will slow it down."""
    outside = []
    for variable in step.variables:
        if (made_in := distribute.strategy_of_variable(variable)) is None:
            outside.append(variable)
        elif made_in is not step.strategy:
            raise UsageError(_OTHER_STRATEGY.format(step.method, f"a variable ({variable.name})"))
    size = sum(v.shape.num_elements() or 0 for v in outside)
    if size > _MANY_VALUES and len(distribute.local_replicas(step.strategy)) > 1:
        log.info(
            "%s uses %s values in variables that were made outside the strategy's scope, which "
            "are copied to each device in every call. It is faster to make them %s.",
            step.method,
            f"{size:,}",
            _IN_SCOPE,
        )


def check_counts(**counts: Any) -> None:
    """Refuses any of the named arguments that is neither None nor a whole number from 1 up."""
    for name, count in counts.items():
        if count is not None and (not hasattr(count, "__index__") or count < 1):
            raise UsageError(f"{name} must be a whole number, 1 or more, not {count!r}.")
        if count is not None and count > sys.maxsize:
            raise UsageError(f"{name}={count} is more than the limit of {sys.maxsize}.")
