"""Copies of the variables from outside the strategy's scope that a step writes.

Such a variable has one copy, which only the first of a task's replicas may write.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._patches import variable_access
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training.step import Step


class Doubles:
    """Holds a double of each such variable, for every replica of this task but the first."""

    def __init__(self, step: Step) -> None:
        single = [v for v in step.written if not distribute.is_distributed(v)]
        others = 0 if is_tpu(step.strategy) else len(distribute.local_replicas(step.strategy)) - 1
        with tf.init_scope():
            self._pairs = [[], *([(v, tf.Variable(v)) for v in single] for _ in range(others))]

    def refresh(self) -> None:
        """Gives each double its variable's value."""
        for pairs in self._pairs:
            for variable, double in pairs:
                double.assign(variable)

    def handles(self, place: int) -> dict[int, tf.Tensor]:
        """Returns the handles of one replica's doubles, by the ids of their variables' handles."""
        return {id(variable.handle): double.handle for variable, double in self._pairs[place]}

    @contextlib.contextmanager
    def used(self, place: int) -> Iterator[None]:
        """Opens a context in which the variables stand for one replica's doubles."""
        with contextlib.ExitStack() as stack:
            for variable, double in self._pairs[place]:
                stack.enter_context(variable_access.redirected(variable, double))
            yield
