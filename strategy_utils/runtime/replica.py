"""Tracks the replica that a thread is tracing, and shows it to the model's own code.

That code always runs as if on one device: the replica count reads 1. In a declared step it holds
only some of the batch's rows, and its calls of `all_reduce` and `all_gather` reach the others.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Model, Nest
from strategy_utils._patches import replica_context
from strategy_utils._patches.attributes import patched
from strategy_utils.partition import RowRange
from strategy_utils.runtime.collectives import Group

_thread = threading.local()  # Each replica is traced on a thread of its own.


@dataclasses.dataclass
class Replica:
    """One replica during one trace. This base class has no peers, unlike `DeclaredReplica`.

    Attributes:
        rows: The rows that the running code holds, or None while it holds the whole batch.
        leads_process: Whether it is its task's first. In a trace that serves all, it is a tensor.
    """

    group: Group
    rows: RowRange | None = None
    leads_process: Any = True

    def holding(self, rows: RowRange | None) -> AbstractContextManager[Any]:
        """Returns a context in which the running code holds these rows."""
        return patched(self, rows=rows)

    def all_reduce(self, operation: Any, value: Nest, options: Any = None) -> Nest:
        return value

    def all_gather(self, value: Nest, axis: int = 0, options: Any = None) -> Nest:
        return value

    def own_rows(self, value: Nest) -> Nest:
        return value


def current() -> Replica | None:
    """Returns the replica that this thread is tracing, or None outside this package's steps."""
    return getattr(_thread, "replica", None)


def required() -> Replica:
    """Returns the replica that this thread is tracing, which must be in one of our steps."""
    return _thread.replica


@do_not_convert
def all_gather(x: Nest) -> Nest:
    """Returns every replica's rows, with gradients, in a step declared with `per_example`.

    Any other step sees the whole batch already, so there it returns `x` itself.

    Args:
        x: A tensor that has the replica's rows, or a nest of them.

    >>> all_gather(tf.constant([1, 2])).numpy().tolist()
    [1, 2]
    """
    return required().all_gather(x) if current() else x


@do_not_convert
def own_rows(x: Nest) -> Nest:
    """Returns this replica's rows of a gathered tensor, which is the inverse of `all_gather`.

    Args:
        x: A tensor that has the gathered rows, or a nest of them.

    >>> own_rows(all_gather(tf.constant([1, 2]))).numpy().tolist()
    [1, 2]
    """
    return required().own_rows(x) if current() else x


@contextlib.contextmanager
def acting_as(replica: Replica, model: Model) -> Iterator[None]:
    """Makes `replica` the current one in the block, in a replica context or with no strategy."""
    context = tf.distribute.get_replica_context()
    number = context.replica_id_in_sync_group

    def merge_call(*args: Any, **kwargs: Any) -> Any:
        """Keeps this replica's added losses, which the others clear as they are traced."""
        added = [(losses, list(losses)) for losses in keras_compat.added_losses(model)]
        result = type(context).merge_call(context, *args, **kwargs)
        for losses, saved in added:
            losses[:] = saved
        return result

    with contextlib.ExitStack() as stack:
        if tf.distribute.has_strategy():
            methods = {
                "all_reduce": lambda *args, **kwargs: replica.all_reduce(*args, **kwargs),
                "all_gather": lambda *args, **kwargs: replica.all_gather(*args, **kwargs),
                "merge_call": merge_call,
            }
            stack.enter_context(replica_context.presented_alone(context, **methods))
            stack.enter_context(
                replica_context.with_replica_id(context, lambda: number if replica.rows else 0)
            )
        stack.callback(setattr, _thread, "replica", current())
        _thread.replica = replica
        yield


@contextlib.contextmanager
def alone(model: Model, tasks: Group | None = None) -> Iterator[Replica]:
    """Runs the block as this task's only replica, on this thread, with each variable's first copy.

    `tasks` is the group of the tasks that run the same block on the same batch.
    """
    strategy, replica = keras_compat.strategy_of(model), Replica(tasks or Group(0, 1))
    with contextlib.ExitStack() as stack:
        if strategy:
            stack.enter_context(strategy.scope())
            stack.enter_context(replica_context.replicas_kept_apart(strategy))
            stack.enter_context(
                tf.distribute.ReplicaContext(strategy, distribute.local_replicas(strategy)[0])
            )
        stack.enter_context(acting_as(replica, model))
        yield replica
