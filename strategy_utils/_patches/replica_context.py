"""Makes a replica look like the only one.

Keras divides losses by the replica count and lets optimizers sum gradients through `merge_call`,
which cannot run in a branch or a loop. We do both ourselves, so a step must see one device.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat.distribute import copies_of, local_copy, place_of, replica_count
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Nest, Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import overridden, patched

_thread = threading.local()


@contextlib.contextmanager
def replicas_kept_apart(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Makes each replica that is traced in the block see a count of 1, and update only its copies.

    Optimizers then sum nothing, so they may branch, as accumulation and loss scaling do.
    """
    extended, count = strategy.extended, replica_count(strategy)

    def in_replica() -> bool:
        return (
            getattr(_thread, "in_replica", False) and not tf.distribute.in_cross_replica_context()
        )

    def update(variable: Variable, function: Any, args: Any, kwargs: Any, group: bool) -> Any:
        # On its ps task, so that the gradient travels and the optimizer's slots do not.
        is_remote = isinstance(strategy, tf.distribute.ParameterServerStrategy)
        with tf.device(variable.device) if is_remote else contextlib.nullcontext():
            return function(local_copy(variable), *args, **kwargs)

    with (
        overridden(strategy, num_replicas_in_sync=property(lambda _: 1 if in_replica() else count)),
        patched(
            extended,
            _use_merge_call=lambda: not in_replica(),
            _replica_ctx_update=do_not_convert(update),
            _replica_ctx_all_reduce=do_not_convert(lambda operation, value, options=None: value),
        ),
    ):
        yield


@contextlib.contextmanager
def presented_alone(context: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """Marks this thread as a lone replica in the block, and gives its context these methods."""
    before, _thread.in_replica = getattr(_thread, "in_replica", False), True
    try:
        with patched(context, **{name: do_not_convert(f) for name, f in methods.items()}):
            yield
    finally:
        _thread.in_replica = before


def with_replica_id(context: Any, number: Callable[[], Any]) -> AbstractContextManager[Any]:
    """Returns a context in which the replica's public id is `number()`. It keeps its variables."""
    shown = property(lambda _: tf.convert_to_tensor(number(), tf.int32))
    return overridden(context, replica_id_in_sync_group=shown)


def merging_alone() -> AbstractContextManager[Any]:
    """Returns a context in which `merge_call` acts on this replica's variables alone.

    It is for code that holds the whole batch, such as `tf.train.ExponentialMovingAverage`'s.
    """
    if not tf.distribute.has_strategy():
        return contextlib.nullcontext()
    context = tf.distribute.get_replica_context()
    strategy = context.strategy

    def merge_call(merge: Callable[..., Nest], args: Any = (), kwargs: Any = None) -> Nest:
        place = place_of(context)

        def update(
            variable: Variable,
            function: Any,
            args: Any = (),
            kwargs: Any = None,
            group: bool = True,
        ) -> Nest:
            copies = copies_of(variable)
            result = function(copies[place if len(copies) > 1 else 0], *args, **(kwargs or {}))
            return result if group else [result]

        with (
            patched(strategy, reduce=_reduce_locally),
            patched(
                strategy.extended,
                update=update,
                reduce_to=lambda reduce_op, value, destinations, options=None: value,
                batch_reduce_to=lambda operation, pairs, options=None: [x for x, _ in pairs],
            ),
        ):
            return private(tf.distribute.ReplicaContext, "_merge_call")(
                context, merge, args, kwargs or {}
            )

    return patched(context, merge_call=do_not_convert(merge_call))


def _reduce_locally(reduce_op: Any, value: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    if axis is None:
        return value
    is_mean = str(getattr(reduce_op, "name", reduce_op)).upper() == "MEAN"
    return (tf.reduce_mean if is_mean else tf.reduce_sum)(value, axis)
