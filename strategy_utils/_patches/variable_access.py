"""Changes how a replica reads and writes a distributed variable.

TensorFlow combines every write over the replicas, and reads a table whole to take some rows. Our
steps combine what must be combined themselves.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.distribute import is_summed_on_read, local_copy
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched, replace


@contextlib.contextmanager
def aggregating(variable: Variable, aggregation: tf.VariableAggregation) -> Iterator[None]:
    """Gives a distributed variable another aggregation during the block."""
    with (
        patched(variable, _aggregation=aggregation),
        patched(private(variable, "_policy") or variable, _aggregation=aggregation),
    ):
        yield


def set_aggregation(variable: Variable, aggregation: tf.VariableAggregation) -> None:
    """Gives a distributed variable another aggregation permanently."""
    replace(private(variable, "_policy") or variable, _aggregation=aggregation)


def gathering_locally(variable: Variable) -> AbstractContextManager[Any]:
    """Returns a context in which `tf.gather` reads only the wanted rows of the replica's copy."""

    def sparse_read(indices: Any, name: str | None = None) -> tf.Tensor:
        if (copy := local_copy(variable)) is variable:
            return type(variable).sparse_read(variable, indices, name)
        return copy.sparse_read(indices, name)

    return patched(variable, sparse_read=do_not_convert(sparse_read))


def redirected(variable: tf.Variable, other: tf.Variable) -> AbstractContextManager[Any]:
    """Returns a context in which reads and writes of `variable` go to `other`."""
    return patched(variable, _handle=other.handle)


@contextlib.contextmanager
def written_locally(variables: Iterable[Variable]) -> Iterator[None]:
    """Makes each write that is traced in the block change only its own replica's copy."""
    with contextlib.ExitStack() as stack:
        for variable in keras_compat.distinct(variables):
            if distribute.is_distributed(variable) and not is_summed_on_read(variable):
                stack.enter_context(aggregating(variable, tf.VariableAggregation.NONE))
        yield
