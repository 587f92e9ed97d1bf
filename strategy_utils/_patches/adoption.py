"""Moves Keras 3 variables that were made outside a model's strategy scope into that strategy.

Scripts compile, adapt, quantise and load wherever it suits them, and TensorFlow distributes only
what is made in the scope. A Keras 3 variable wraps a TensorFlow one, so it can be given another.
"""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.distribute import strategy_of_variable
from strategy_utils._compat.types import Model, Optimizer, Strategy, Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched, replace
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.errors import UsageError


def adopt(model: Model) -> None:
    """Makes all of the model's weights, metrics and optimizers belong to its strategy.

    On a cluster every task calls it, as it would to make a variable.
    """
    strategy = keras_compat.strategy_of(model)
    if strategy is None or not keras_compat.is_keras_3(model):
        return
    outermost = [*optimizer_compat.held_by(model), *named_optimizers(model)]
    optimizers = [part for outer in outermost for part in optimizer_compat.parts(outer)]
    with outside_scope():
        for optimizer in optimizers:
            if private(optimizer, "_distribution_strategy") is tf.distribute.get_strategy():
                replace(optimizer, _distribution_strategy=strategy)
        for variable in _variables(model, optimizers):
            old = keras_compat.raw(variable)
            if old is not None and strategy_of_variable(old) is None:
                replace(variable, _value=_distribute_variable(old, strategy))
                old.handle.replaced_weight = variable.path


@contextlib.contextmanager
def lent_to(strategy: Strategy, optimizers: list[Optimizer]) -> Iterator[None]:
    """Opens a context in which optimizers and weights from outside the scope work within it."""
    with outside_scope():
        default = tf.distribute.get_strategy()
    colocate = strategy.extended.colocate_vars_with

    def colocate_vars_with(variable: Variable) -> contextlib.AbstractContextManager[Any]:
        is_own = strategy_of_variable(variable) is strategy
        return colocate(variable) if is_own else contextlib.nullcontext()

    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(strategy.extended, colocate_vars_with=colocate_vars_with))
        for part in (part for outer in optimizers for part in optimizer_compat.parts(outer)):
            if vars(part).get("_distribution_strategy") is default:
                stack.enter_context(patched(part, _distribution_strategy=strategy))
        yield


def strategy_of_weights(model: Model) -> Strategy:
    """Returns the strategy of the model's first weight that has one, or None."""
    values = (v for v in map(keras_compat.raw, model.weights) if v is not None)
    return next(filter(None, map(strategy_of_variable, values)), None)


def is_replaced(variable: tf.Variable) -> bool:
    """Tells whether `adopt` has replaced this TensorFlow variable with a distributed one."""
    return "replaced_weight" in vars(variable.handle)


def require_current_variables(graph: tf.Graph) -> None:
    """Refuses a step that still reads a variable which `adopt` has replaced."""
    for outer, _ in graph.captures:
        if name := getattr(outer, "replaced_weight", None):
            raise UsageError(
                f"The weight {name!r} was made outside the strategy's scope, and the step reads it "
                "through a function that was traced there, as a TFSMLayer or a concrete function "
                "does. Such a function cannot use each replica's copy. Make or load that layer "
                "inside `with strategy_scope(strategy):`."
            )


@contextlib.contextmanager
def naming_stray_optimizers() -> Iterator[None]:
    """Turns TensorFlow's error for an optimizer that `adopt` missed into one that has the fix."""
    try:
        yield
    except RuntimeError as error:
        if "Mixing different tf.distribute.Strategy" not in str(error):
            raise
        raise UsageError(
            "The step uses an optimizer that was made outside the model's strategy, and that the "
            "model does not hold. Make it an attribute of the model."
        ) from error


def named_optimizers(model: Model) -> list[Optimizer]:
    """Returns the optimizers that a custom `train_step` takes from its globals or its closure."""
    if not keras_compat.overridden_methods(model, "train_step"):
        return []
    step = inspect.unwrap(graphs.undecorated(model, "train_step"))
    if not inspect.isfunction(step := getattr(step, "__func__", step)):
        return []
    values = [step.__globals__.get(name) for name in _global_names(step.__code__)]
    values += inspect.getclosurevars(step).nonlocals.values()
    kind = keras_compat.keras_of(model).optimizers.Optimizer
    return [value for value in values if isinstance(value, kind)]


@functools.cache
def _global_names(code: types.CodeType) -> list[str]:
    """Returns the globals that the code loads. `inspect` would count `self.optimizer` as one."""
    return [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]


def _variables(model: Model, optimizers: list[Optimizer]) -> list[Variable]:
    """Returns the Keras variables of the model, metrics and optimizers, in a fixed order."""
    metrics = list(model.metrics)
    if compiled := private(model, "_compile_metrics"):  # It lists these only once it is built.
        given = [private(compiled, "_user_metrics"), private(compiled, "_user_weighted_metrics")]
        metrics += [metric for metric in tf.nest.flatten(given) if hasattr(metric, "variables")]
    return [variable for owner in (model, *metrics, *optimizers) for variable in owner.variables]


def _distribute_variable(old: tf.Variable, strategy: Strategy) -> Variable:
    """Returns a variable of the strategy, with `old`'s value and its key in optimizers.

    Its first copy shares `old`'s memory if they are on one device. Whatever was traced earlier,
    such as a backbone's own `predict`, then goes on seeing the current value.
    """
    copies: list[tf.Variable] = []

    def create_copy(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        copy = create(**arguments)
        if not copies:
            replace(copy, _unique_id=private(old, "_unique_id"))
            if copy.device == old.device:
                old.assign(copy)  # It may have the chief's value.
                replace(copy, _handle=tf.identity(old.handle))
        copies.append(copy)
        return copy

    value = old.read_value()
    with tf.variable_creator_scope(create_copy), strategy.scope():
        return tf.Variable(
            value,
            trainable=old.trainable,
            name=old.name.rpartition(":")[0],
            synchronization=old.synchronization,
            aggregation=old.aggregation,
            shape=old.shape,
        )
