"""Creates a `tf.distribute.Strategy` from its name, and enters its scope."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import tensorflow as tf

from strategy_utils._patches import model_dispatch, replica_count, variable_creation
from strategy_utils.api import model_methods, own_loops
from strategy_utils.cluster import rendezvous
from strategy_utils.cluster.discovery import find_cluster
from strategy_utils.cluster.spec import Cluster
from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.runtime import devices
from strategy_utils.runtime import micro_batch_size as micro_batch_sizes
from strategy_utils.runtime.context import cluster_of
from strategy_utils.runtime.jobs import job_of, note_choice
from strategy_utils.runtime.tpu import connect as connect_tpu
from strategy_utils.startup import joining, multi_worker, one_machine, parameter_server
from strategy_utils.startup.names import ONE_MACHINE, alone_in_cluster, short_name
from strategy_utils.startup.one_machine import DeviceOptions

Partitioner = Any  # One of `tf.distribute.experimental.partitioners`, or None.


def get_strategy(
    strategy: str | None,
    cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
    variable_partitioner: Partitioner = parameter_server.DEFAULT_PARTITIONER,
    tpu: str | None = "",
    *,
    num_gpus: int | None = None,
    num_cpu_devices: int | None = None,
    all_reduce_alg: str | None = None,
    worker_hosts: str | Sequence[str] | None = None,
    task_index: int | None = None,
    startup_timeout: float = 600,
    stall_timeout: float | None = None,
    micro_batch_size: int | str | None = None,
) -> tf.distribute.Strategy | None:
    """Returns the named strategy, or None for `None` and "off". Call it before any TensorFlow op.

    On one device "auto" gives TensorFlow's default strategy, which distributes nothing, or with
    `micro_batch_size` a `OneDeviceStrategy`.
    Under parameter server, a worker or ps task serves inside this call and exits with the job.

    Args:
      strategy: One of the four `*_STRATEGY` constants or, in any case, "off", "none",
        "one_device", "mirrored", "multi_worker_mirrored", "parameter_server", "tpu" or "auto".
      cluster_resolver: The cluster. Left out, it is read from the environment.
      variable_partitioner: For parameter server. Left out: `MinSizePartitioner` over the ps
        tasks. Where `tf.keras` is Keras 3 it divides only `ShardedEmbedding`, by default evenly.
      tpu: "local", a TPU's name or a `grpc://` address.
      num_gpus: GPUs for this task. Left out, all of them; 0 chooses the CPU.
      num_cpu_devices: For mirrored: the CPU, split into this many devices.
      all_reduce_alg: For mirrored: "nccl", "hierarchical_copy" or "reduction_to_one_device".
        For multi-worker: "auto", "ring" or "nccl".
      worker_hosts: Every worker's `host:port`.
      task_index: This task's place in `worker_hosts`.
      startup_timeout: Seconds to wait for the other tasks.
      stall_timeout: Seconds without progress after which the task fails. Left out, it waits.
      micro_batch_size: The most rows that a device computes on at once, or "auto" for as many as
        fit. The batch, and so the model, stay the same.

    Raises:
      UsageError: A `ValueError`, for an unknown name or settings that cannot be honoured.
      ClusterError: A peer did not start in time, or this task's port is taken.

    >>> get_strategy("one_device").num_replicas_in_sync
    1
    >>> get_strategy("off") is None
    True
    """
    name = short_name(strategy)
    micro_batch_rows = micro_batch_sizes.parse(micro_batch_size)
    options = DeviceOptions(num_gpus, num_cpu_devices, all_reduce_alg or None, micro_batch_rows)
    if name == "off":
        options.refuse_micro_batches(
            "off, which leaves Keras as it is", "--strategy=auto or one_device"
        )
    if not startup_timeout > 0:
        raise UsageError(f"--startup_timeout={startup_timeout}: give a positive number of seconds.")
    if stall_timeout is not None and not stall_timeout >= 0:
        raise UsageError(f"--stall_timeout={stall_timeout}: give seconds, or 0 to wait for ever.")
    chosen = _create(
        strategy,
        name,
        options,
        cluster_resolver,
        variable_partitioner,
        tpu,
        worker_hosts,
        task_index,
        startup_timeout,
    )
    if chosen:
        micro_batch_sizes.set_for(chosen, micro_batch_rows)
    replica_count.track_uses(chosen)
    own_loops.run_under(chosen)
    job_of(chosen).health.stalls.timeout = stall_timeout or None
    return chosen


class NullContextManager:
    """Does nothing. Exceptions pass through.

    >>> with NullContextManager() as entered:
    ...     entered is None
    True
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


class _Scope:
    """Enters a strategy's scope, and records the models made in it. It may be entered again."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._entries: list[ExitStack] = []

    def __enter__(self) -> tf.distribute.Strategy:
        strategy = self._strategy
        is_keras_3 = model_dispatch.install(model_methods.call)
        with ExitStack() as stack:
            if strategy is not one_machine.default_strategy():
                if is_keras_3:
                    variable_creation.allow_plain_use(strategy)
                stack.enter_context(strategy.scope())
            stack.enter_context(model_dispatch.noting_models(strategy))
            self._entries.append(stack.pop_all())
        return strategy

    def __exit__(self, *exception: Any) -> None:
        self._entries.pop().__exit__(*exception)


def strategy_scope(strategy: tf.distribute.Strategy | None) -> AbstractContextManager[Any]:
    """Returns `strategy.scope()`, or a `NullContextManager` for None.

    A Keras 3 model that is made in it gets this package's `fit`, `evaluate`, `predict` and their
    `*_on_batch` forms. Only building the model needs the scope.

    Args:
      strategy: What `get_strategy` returned, or a strategy that you have made.

    >>> strategy = get_strategy("one_device")
    >>> with strategy_scope(strategy):
    ...     model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    >>> model.distribute_strategy is strategy
    True
    """
    return NullContextManager() if strategy is None else _Scope(strategy)


def _create(
    strategy: str | None,
    name: str,
    options: DeviceOptions,
    cluster_resolver: joining.Resolver | None,
    variable_partitioner: Partitioner,
    tpu: str | None,
    worker_hosts: str | Sequence[str] | None,
    task_index: int | None,
    startup_timeout: float,
) -> tf.distribute.Strategy | None:
    num_gpus = options.num_gpus
    if name == "tpu" or (name == "auto" and tpu):
        options.refuse_for("tpu", "num_gpus", "num_cpu_devices", "all_reduce_alg")
        options.refuse_micro_batches("a TPU, which takes only static shapes", "a smaller batch")
        return connect_tpu(tpu or "", cluster_resolver)

    cluster = None
    if name in ONE_MACHINE:
        cluster = _cluster_for_one_machine(name, worker_hosts, task_index)
    elif cluster_resolver is not None:
        cluster = cluster_of(cluster_resolver)
    else:
        cluster = find_cluster(worker_hosts, task_index)
    if cluster:
        cluster = rendezvous.with_addresses(cluster, startup_timeout)
        log.info("%s", cluster.describe())
        if not cluster.peers:
            joining.answer_probes(cluster)
    is_automatic = name == "auto"
    if is_automatic:
        name = _choose_strategy(cluster, options)

    options.check(name)
    if cluster and cluster.me.role == "evaluator" and strategy is not None:
        options.limit_gpus()
        return joining.as_evaluator(cluster, startup_timeout)
    if name == "parameter_server":
        options.refuse_micro_batches(
            "parameter server, whose workers run whole steps", "multi_worker_mirrored"
        )
        return parameter_server.join(
            cluster, cluster_resolver, variable_partitioner, num_gpus, startup_timeout
        )
    if name == "multi_worker_mirrored":
        return multi_worker.join(
            cluster, cluster_resolver, num_gpus, options.all_reduce_alg, startup_timeout
        )
    chosen = one_machine.create(name, options)
    note_choice(chosen)
    if chosen is None and is_automatic:
        return one_machine.default_strategy()
    return chosen


def _cluster_for_one_machine(
    name: str, worker_hosts: str | Sequence[str] | None, task_index: int | None
) -> Cluster | None:
    """Returns the cluster if this task is its only trainer or its evaluator, or else None.

    Several trainers get only a warning, because TF-Ranking allows them. The flags refuse them.
    """
    try:
        cluster = find_cluster(worker_hosts, task_index)
    except UsageError as error:
        if worker_hosts:
            raise
        log.warning("%s", error)
        return None
    if problem := alone_in_cluster(name, cluster):
        log.warning("%s", problem)
    return cluster if cluster and (not problem or cluster.me.role == "evaluator") else None


def _choose_strategy(cluster: Cluster | None, options: DeviceOptions) -> str:
    if not options.on_cpu and options.num_gpus is None:
        devices.warn_of_unused_gpu()
    if cluster and cluster.with_role("ps"):
        return "parameter_server"
    if cluster and len(cluster.trainers) > 1:
        return "multi_worker_mirrored"
    gpus = 0 if options.on_cpu else options.num_gpus or devices.count_gpus()
    count = gpus or options.num_cpu_devices or devices.count_cpus()
    if count > 1:
        return "mirrored"
    return "one_device" if options.micro_batch_size else "off"
