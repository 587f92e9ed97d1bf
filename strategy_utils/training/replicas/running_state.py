"""Variables that each replica writes for itself: metrics' state and a layer's running state."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils import partition
from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.distribute import is_summed_on_read
from strategy_utils._compat.keras import all_variables
from strategy_utils._compat.types import Model, Variable
from strategy_utils._patches import variable_access
from strategy_utils.partition import RowRange
from strategy_utils.runtime.collectives import Group
from strategy_utils.runtime.context import TaskContext

_AGGREGATION = tf.VariableAggregation


def _adds_up(variable: Variable) -> bool:
    return distribute.declared_aggregation(variable) == _AGGREGATION.SUM


@contextlib.contextmanager
def session(model: Model, context: TaskContext) -> Iterator[None]:
    """Opens a context in which every replica holds the job's totals between calls.

    TensorFlow's own reads would add those up again, over every task. Keras 3's loops do not run
    on several tasks, so there it stays so afterwards, which lets the chief save the model alone.
    """
    first = _AGGREGATION.ONLY_FIRST_REPLICA
    fresh = [
        v
        for v in filter(is_summed_on_read, all_variables(model))
        if distribute.aggregation(v) != first
    ]
    for variable in fresh:
        variable_access.set_aggregation(variable, first)
    try:
        yield
    finally:
        if context.size == 1 or not keras_compat.is_keras_3(model):
            for variable in fresh:
                _summed_on_read_again(variable, keeps_total=context.rank == 0)


def _summed_on_read_again(variable: Variable, keeps_total: bool) -> None:
    variable_access.set_aggregation(variable, distribute.declared_aggregation(variable))
    if _adds_up(variable):
        copies = distribute.copies_of(variable)
        for copy in copies[1:] if keeps_total else copies:
            copy.assign(tf.zeros_like(copy))


def hold_totals(variables: Iterable[Variable]) -> None:
    """Has each replica hold the job's value of these variables from now on, as in a session.

    A loop of the user's own has no end, after which TensorFlow could combine them again.
    """
    first = _AGGREGATION.ONLY_FIRST_REPLICA
    for variable in variables:
        if (aggregation := distribute.aggregation(variable)) != first:
            is_combined = aggregation != _AGGREGATION.NONE
            value = (variable if is_combined else distribute.copies_of(variable)[0]).read_value()
            variable_access.set_aggregation(variable, first)
            for copy in distribute.copies_of(variable):
                copy.assign(value)


def spread(group: Group, sums: Sequence[Variable]) -> None:
    """Prepares a call's sums: the first replica keeps the totals, and the others start at zero."""
    for variable in sums:
        variable.assign(tf.where(group.index == 0, variable, tf.zeros_like(variable)))


def collect(group: Group, sums: Sequence[Variable]) -> None:
    """Gives every replica the totals of the sums, after the steps of a call."""
    totals = partition.all_reduce(group, [variable.read_value() for variable in sums])
    for variable, total in zip(sums, totals, strict=True):
        variable.assign(total)


@contextlib.contextmanager
def kept_unless(counts: Any, variables: Sequence[Variable]) -> Iterator[None]:
    """Undoes the block's writes on a replica where `counts` is false."""
    before = [] if counts is True else [(v, v.read_value()) for v in variables]
    yield
    for variable, value in before:
        variable.assign(tf.where(counts, variable, value))


def is_running_state(variable: Variable) -> bool:
    """Tells whether replicas that write it from their own rows must combine what they wrote."""
    is_state = distribute.is_distributed(variable) and not variable.trainable
    return is_state and (variable.dtype.is_floating or _adds_up(variable))


@contextlib.contextmanager
def changes_combined(group: Group, rows: RowRange, state: Sequence[Variable]) -> Iterator[None]:
    """Changes each variable by the mean of the replicas' changes, or their sum if it says so."""
    before = [_finite(variable.read_value()) for variable in state]
    yield
    changes = [
        (rows.if_any if _adds_up(variable) else rows.weighted)(variable.read_value() - value)
        for variable, value in zip(state, before, strict=True)
    ]
    totals = partition.all_reduce(group, changes)
    for variable, value, change in zip(state, before, totals, strict=True):
        variable.assign(value + change)


def _finite(value: tf.Tensor) -> tf.Tensor:
    """Returns a base to measure changes from, as the distance from an infinity would be NaN."""
    return tf.where(tf.math.is_finite(value), value, 0) if value.dtype.is_floating else value
