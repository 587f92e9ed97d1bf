"""Reads the private names of strategies, replica contexts and distributed variables."""

import tensorflow as tf

from strategy_utils._compat.types import Variable
from strategy_utils._compat.versions import private, private_import

_group_keys: dict[tuple[str, ...], int] = {}

# Strategies.


def replica_count(strategy: tf.distribute.Strategy | None) -> int:
    """Returns the true number of replicas, even inside a step, where the strategy reports 1."""
    return private(strategy.extended, "_num_replicas_in_sync") if strategy else 1


def local_replicas(strategy: tf.distribute.Strategy | None) -> range:
    """Returns the job-wide numbers of this task's replicas."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return range(replica_count(strategy))
    count = len(strategy.extended.worker_devices)
    first = private(strategy.extended, "_id_in_cluster") * count
    return range(first, first + count)


def worker_count(strategy: tf.distribute.ParameterServerStrategy) -> int:
    return private(strategy.extended, "_num_workers")


def reduction_of(strategy: tf.distribute.Strategy) -> tf.distribute.CrossDeviceOps:
    return private(strategy.extended, "_cross_device_ops")


def has_own_reduction(strategy: tf.distribute.Strategy) -> bool:
    """Tells whether the strategy sums with something other than collective ops."""
    collective = private_import(
        "tensorflow.python.distribute.cross_device_ops", "CollectiveAllReduce"
    )
    return not isinstance(reduction_of(strategy), collective)


def collective_group(strategy: tf.distribute.Strategy, place: int) -> tuple[int, tf.Tensor, str]:
    """Returns the group key, ordering token and communication hint of the local replica `place`."""
    extended, is_custom = strategy.extended, has_own_reduction(strategy)
    reduction = private(extended, "_collective_ops" if is_custom else "_cross_device_ops")
    launcher = private(reduction, "_launchers")[place]
    key = private(launcher, "_group_key")
    if isinstance(strategy, tf.distribute.MirroredStrategy):  # Each would call its group 1.
        key = _group_keys.setdefault(extended.worker_devices, 1_800_000_000 + len(_group_keys))
    hint = "ring" if is_custom else private(launcher, "_options").implementation.value.lower()
    return key, private(launcher, "_ordering_token").handle, hint


# Replica contexts.


def place_of(context: tf.distribute.ReplicaContext) -> int:
    """Returns the replica's index within this task. It cannot be used in a TPU's shared trace."""
    return private(context, "_replica_id")


# Variables.


def strategy_of_variable(variable: Variable) -> tf.distribute.Strategy | None:
    return private(variable, "_distribute_strategy")


def is_distributed(variable: Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def partitions_of(variable: Variable) -> list[Variable]:
    """Returns the shards of a variable that Keras 2's partitioner has divided, or the variable.

    Asking a distributed variable for an attribute that it lacks would be a collective.
    """
    kind = private_import("tensorflow.python.distribute.sharded_variable", "ShardedVariable")
    return variable.variables if isinstance(variable, kind) else [variable]


def copies_of(variable: Variable) -> tuple[Variable, ...]:
    """Returns this task's copies of a variable, one for each local replica if it is distributed."""
    return private(variable, "_values") if is_distributed(variable) else (variable,)


def local_copy(variable: Variable) -> Variable:
    """Returns the current replica's copy, or in a TPU's computation the variable itself."""
    on_tpu = private_import("tensorflow.python.distribute.tpu_util", "enclosing_tpu_context")()
    if on_tpu is not None or not is_distributed(variable):
        return variable
    return copies_of(variable)[place_of(tf.distribute.get_replica_context())]


def container_of(copy: Variable) -> Variable:
    """Returns the distributed variable that `copy` belongs to, or else `copy` itself."""
    return private_import("tensorflow.python.distribute.distribute_utils", "value_container")(copy)


def handles_of(variable: Variable) -> list[tf.Tensor]:
    """Returns every resource handle through which a graph may reach the variable."""
    packed = private(variable, "_packed_var") if is_distributed(variable) else None
    return [copy.handle for copy in copies_of(variable)] + (
        [packed.packed_handle] if packed is not None else []
    )


def aggregation(variable: Variable) -> tf.VariableAggregation:
    return private(private(variable, "_policy") or variable, "_aggregation")


def declared_aggregation(variable: Variable) -> tf.VariableAggregation:
    """Returns the aggregation that the variable was created with, whatever has been set since."""
    return copies_of(variable)[0].aggregation


def read_without_copy(copy: Variable) -> tf.Tensor:
    """Reads a variable in place. After one sparse update, TensorFlow's own read would copy it."""
    return private(copy, "_read_variable_op")(no_copy=True)


def is_summed_on_read(variable: Variable) -> bool:
    on_read = tf.VariableSynchronization.ON_READ
    return is_distributed(variable) and variable.synchronization == on_read
