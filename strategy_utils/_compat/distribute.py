"""The private names of `tf.distribute`: strategies, replica contexts and distributed variables."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat.patching import overridden, patched, replace
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.versions import private, private_import

_group_keys: dict[tuple[str, ...], int] = {}
_thread = threading.local()

# Strategies.


def replica_count(strategy: tf.distribute.Strategy | None) -> int:
    """The true count, also while a step is made to see 1."""
    return private(strategy.extended, "_num_replicas_in_sync") if strategy else 1


def local_replicas(strategy: tf.distribute.Strategy | None) -> range:
    """The numbers of this task's replicas."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return range(replica_count(strategy))
    count = len(strategy.extended.worker_devices)
    first = private(strategy.extended, "_id_in_cluster") * count
    return range(first, first + count)


def worker_count(strategy: tf.distribute.ParameterServerStrategy) -> int:
    return private(strategy.extended, "_num_workers")


def unpartitioned(strategy: Any) -> Any:
    """A context in which a new variable stays in one piece."""
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return contextlib.nullcontext()
    return patched(strategy.extended, _variable_partitioner=None)


def create_without_broadcast(strategy: Any, then: Callable[[Any], None]) -> None:
    """From now on a multi-worker variable that is made eagerly starts from this task's own value,
    and is given to `then`. TensorFlow would send the chief's in one message of at most 2 GB."""
    extended = strategy.extended
    original = private(extended, "_create_variable")

    def create(next_creator: Any, **arguments: Any) -> Any:
        if not tf.executing_eagerly():
            return original(next_creator, **arguments)
        with patched(extended, _num_workers=1):
            variable = original(next_creator, **arguments)
        then(variable)
        return variable

    def validate(variable: Any) -> None:
        """A sharded table's slots may be made beside it, as when a model is loaded."""
        check(variable if is_distributed(variable) else getattr(variable, "stand_in", variable))

    check = private(extended, "_validate_colocate_with_variable")
    replace(
        extended, _create_variable=do_not_convert(create), _validate_colocate_with_variable=validate
    )


def reduction_of(strategy: tf.distribute.Strategy) -> tf.distribute.CrossDeviceOps:
    return private(strategy.extended, "_cross_device_ops")


def has_own_reduction(strategy: tf.distribute.Strategy) -> bool:
    """Whether the strategy sums with something other than collective ops."""
    collective = private_import(
        "tensorflow.python.distribute.cross_device_ops", "CollectiveAllReduce"
    )
    return not isinstance(reduction_of(strategy), collective)


def collective_group(strategy: tf.distribute.Strategy, place: int) -> tuple[int, Any, str]:
    """For this task's replica at `place`: the group's key, its ordering token, and the hint."""
    extended, own = strategy.extended, has_own_reduction(strategy)
    reduction = private(extended, "_collective_ops" if own else "_cross_device_ops")
    launcher = private(reduction, "_launchers")[place]
    key = private(launcher, "_group_key")
    if isinstance(strategy, tf.distribute.MirroredStrategy):  # Each would call its group 1.
        key = _group_keys.setdefault(extended.worker_devices, 1_800_000_000 + len(_group_keys))
    hint = "ring" if own else private(launcher, "_options").implementation.value
    return key, private(launcher, "_ordering_token").handle, hint


# Replica contexts.


def place_of(context: Any) -> int:
    """The replica's place among this task's. Not on a TPU, where all share one trace."""
    return private(context, "_replica_id")


@contextlib.contextmanager
def replicas_kept_apart(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Around a trace. In a replica the count reads 1, and optimizers sum nothing and update that
    replica's variables only. They may then branch, as accumulation and loss scaling do."""
    extended, count = strategy.extended, replica_count(strategy)

    def in_replica() -> bool:
        return (
            getattr(_thread, "in_replica", False) and not tf.distribute.in_cross_replica_context()
        )

    def update(variable: Any, function: Any, args: Any, kwargs: Any, group: bool) -> Any:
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
    """On a replica's thread: it calls itself replica 0 of 1, and has these methods."""
    before, _thread.in_replica = getattr(_thread, "in_replica", False), True
    try:
        with patched(context, **{name: do_not_convert(f) for name, f in methods.items()}):
            yield
    finally:
        _thread.in_replica = before


def numbered(context: Any, number: Callable[[], Any]) -> Any:
    """A context in which the replica's public number is `number()`. Its variables stay its own."""
    shown = property(lambda _: tf.convert_to_tensor(number(), tf.int32))
    return overridden(context, replica_id_in_sync_group=shown)


# Variables.


def strategy_of_variable(variable: Any) -> tf.distribute.Strategy | None:
    return private(variable, "_distribute_strategy")


def is_distributed(variable: Any) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def partitions_of(variable: Any) -> list[Any]:
    """The parts of a variable that Keras 2's partitioner has divided, or else the variable.

    Asking a distributed variable for an attribute that it lacks would be a collective.
    """
    kind = private_import("tensorflow.python.distribute.sharded_variable", "ShardedVariable")
    return variable.variables if isinstance(variable, kind) else [variable]


def copies_of(variable: Any) -> tuple[Any, ...]:
    """This task's copies."""
    return private(variable, "_values") if is_distributed(variable) else (variable,)


def local_copy(variable: Any) -> Any:
    """The current replica's copy. In a TPU's computation, the variable itself stands for it."""
    on_tpu = private_import("tensorflow.python.distribute.tpu_util", "enclosing_tpu_context")()
    if on_tpu is not None or not is_distributed(variable):
        return variable
    return copies_of(variable)[place_of(tf.distribute.get_replica_context())]


def container_of(copy: Any) -> Any:
    """The distributed variable of which this is a copy, or else the variable itself."""
    return private_import("tensorflow.python.distribute.distribute_utils", "value_container")(copy)


def handles_of(variable: Any) -> list[Any]:
    """Every resource through which a graph may reach the variable."""
    packed = private(variable, "_packed_var") if is_distributed(variable) else None
    return [copy.handle for copy in copies_of(variable)] + (
        [packed.packed_handle] if packed is not None else []
    )


@contextlib.contextmanager
def aggregating(variable: Any, aggregation: tf.VariableAggregation) -> Iterator[None]:
    """A context in which a distributed variable combines its copies in another way."""
    with (
        patched(variable, _aggregation=aggregation),
        patched(private(variable, "_policy") or variable, _aggregation=aggregation),
    ):
        yield


def set_aggregation(variable: Any, aggregation: tf.VariableAggregation) -> None:
    """The same for good."""
    replace(private(variable, "_policy") or variable, _aggregation=aggregation)


def aggregation(variable: Any) -> tf.VariableAggregation:
    return private(private(variable, "_policy") or variable, "_aggregation")


def declared_aggregation(variable: Any) -> tf.VariableAggregation:
    """The one that the variable was made with, whatever has been set since."""
    return copies_of(variable)[0].aggregation


def read_without_copy(copy: Any) -> tf.Tensor:
    """After one sparse update, TensorFlow's own read copies the whole variable."""
    return private(copy, "_read_variable_op")(no_copy=True)


def gathering_locally(variable: Any) -> Any:
    """A context in which `tf.gather` takes rows of the replica's copy, without reading it whole."""

    def sparse_read(indices: Any, name: str | None = None) -> tf.Tensor:
        if (copy := local_copy(variable)) is variable:
            return type(variable).sparse_read(variable, indices, name)
        return copy.sparse_read(indices, name)

    return patched(variable, sparse_read=do_not_convert(sparse_read))


def reading_as(copy: Any, value: Callable[[Callable[[], tf.Tensor]], tf.Tensor]) -> Any:
    """A context in which every read of the variable is of `value(a real read)`."""
    real = private(copy, "_read_variable_op")
    return patched(
        copy,
        _read_variable_op=do_not_convert(lambda no_copy=False: value(real)),
        sparse_read=do_not_convert(lambda indices, name=None: tf.gather(value(real), indices)),
        gather_nd=do_not_convert(lambda indices, name=None: tf.gather_nd(value(real), indices)),
    )


def redirected(variable: tf.Variable, other: tf.Variable) -> Any:
    """A context in which reads and writes of `variable` go to `other`."""
    return patched(variable, _handle=other.handle)
