"""Changes how a strategy creates variables.

A strategy would partition a table that is already a shard, or broadcast it in one message, and
Keras would put off making it. A strategy's variables also refuse some of what plain ones allow.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat.distribute import is_distributed, strategy_of_variable
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Strategy, Variable
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import patched, replace

_plainly_usable: "weakref.WeakSet[Strategy]" = weakref.WeakSet()


def unpartitioned(strategy: Strategy) -> AbstractContextManager[Any]:
    """Returns a context in which a parameter-server strategy does not partition new variables."""
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return contextlib.nullcontext()
    return patched(strategy.extended, _variable_partitioner=None)


def create_without_broadcast(strategy: Strategy, on_create: Callable[[Variable], None]) -> None:
    """Makes each eagerly created variable start from this task's value, and go to `on_create`.

    TensorFlow would broadcast the chief's value in one message, which holds at most 2 GB.
    """
    extended = strategy.extended
    original = private(extended, "_create_variable")

    def create(next_creator: Callable[..., Variable], **arguments: Any) -> Variable:
        if not tf.executing_eagerly():
            return original(next_creator, **arguments)
        with patched(extended, _num_workers=1):
            variable = original(next_creator, **arguments)
        on_create(variable)
        return variable

    def validate(variable: Variable) -> None:
        """Accepts a sharded table too, whose slots are made beside it when a model is loaded."""
        check(variable if is_distributed(variable) else getattr(variable, "stand_in", variable))

    check = private(extended, "_validate_colocate_with_variable")
    replace(
        extended, _create_variable=do_not_convert(create), _validate_colocate_with_variable=validate
    )


def allow_plain_use(strategy: tf.distribute.Strategy) -> None:
    """Makes `float(optimizer.learning_rate)` work, and building an optimizer outside the scope."""
    if strategy in _plainly_usable:
        return
    _plainly_usable.add(strategy)
    extended = strategy.extended
    create, colocate = private(extended, "_create_variable"), extended.colocate_vars_with

    def create_variable(next_creator: Callable[..., Variable], **arguments: Any) -> Variable:
        variable = create(next_creator, **arguments)
        kind: type = type(variable)
        if variable.shape.rank == 0 and not hasattr(kind, "__float__"):
            object.__setattr__(variable, "__class__", _as_number(kind))
        return variable

    @contextlib.contextmanager
    def colocate_vars_with(variable: Variable) -> Iterator[None]:
        if tf.distribute.has_strategy():
            with colocate(variable):
                yield
        elif strategy_of_variable(variable) == strategy:
            with strategy.scope(), colocate(variable):
                yield
        else:  # It has yet to be adopted, and its slots will be too.
            yield

    replace(
        extended,
        _create_variable=do_not_convert(create_variable),
        colocate_vars_with=do_not_convert(colocate_vars_with),
    )


@functools.cache
def _as_number(kind: type) -> type:
    members = {"__float__": lambda v: float(v.numpy()), "__int__": lambda v: int(v.numpy())}
    return type(kind.__name__, (kind,), members)


@contextlib.contextmanager
def creating_at_once() -> Iterator[None]:
    """Makes Keras 3 create weights at once in the block, even while it is inferring shapes."""
    if not hasattr(tf.keras, "ops"):
        yield
        return
    state = private_import("keras.src.backend.common.global_state")
    before = state.get_global_attribute("stateless_scope")
    state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        state.set_global_attribute("stateless_scope", before)
