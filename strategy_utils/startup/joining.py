"""The steps that all ways of joining a cluster share, and joining as the evaluator."""

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from strategy_utils._patches import coordination
from strategy_utils.cluster import peers
from strategy_utils.cluster.heartbeat import peer_timeout
from strategy_utils.cluster.spec import Cluster, Task
from strategy_utils.errors import StrategyUtilsError
from strategy_utils.logs import log
from strategy_utils.runtime import devices, jobs
from strategy_utils.runtime.context import TaskContext

Resolver: TypeAlias = tf.distribute.cluster_resolver.ClusterResolver

joined: dict[Cluster, tf.distribute.Strategy] = {}  # A process can join one cluster, once.
_listeners = contextlib.ExitStack()


def as_evaluator(cluster: Cluster, startup_timeout: float) -> tf.distribute.Strategy:
    """Returns a one-device strategy for the evaluator, which follows the job's checkpoints."""
    if cluster not in joined:
        if len(cluster.neighbours) > 1 and not cluster.gpus_assigned and devices.count_gpus():
            log.info("The evaluator uses the CPU: this machine's GPUs are the trainers'.")
            devices.keep_gpus([], "Hiding GPUs from the evaluator")
        job = jobs.Job(TaskContext(cluster, startup_timeout=startup_timeout))
        device = "/device:GPU:0" if devices.count_gpus() else "/device:CPU:0"
        register(cluster, tf.distribute.OneDeviceStrategy(device), job)
    return joined[cluster]


def answer_probes(cluster: Cluster) -> None:
    """Listens on the port of a lone trainer, so that its evaluator can tell it is alive."""
    with contextlib.suppress(StrategyUtilsError):  # The port is taken, as by an earlier call.
        _listeners.enter_context(peers.placeholder(cluster.me, cluster.is_local))


def take_devices(cluster: Cluster | None, trainers: Sequence[Task], num_gpus: int | None) -> None:
    if num_gpus == 0:
        devices.keep_gpus([], "--num_gpus=0")
    if cluster:
        devices.share_machine(cluster, list(trainers))
    if num_gpus:
        devices.require_gpus(num_gpus)
        devices.keep_gpus(devices.visible_gpus()[:num_gpus], f"--num_gpus={num_gpus}")
    devices.grow_gpu_memory()


def await_peers(cluster: Cluster, startup_timeout: float, in_step: bool) -> jobs.Job:
    """Waits until every peer has started, and returns this task's job."""
    peers.bypass_proxies(cluster)
    if in_step:  # Long enough for our own heartbeat to be the one that gives up.
        coordination.allow_silence(2 * peer_timeout() + 60)
    with peers.placeholder(cluster.me, cluster.is_local):
        peers.wait_for(cluster.peers, startup_timeout)
    return jobs.Job(TaskContext(cluster, in_step, startup_timeout))


def resolver_for(cluster: Cluster | None, given: Resolver | None = None) -> Resolver:
    """Returns a resolver for `cluster`, which is `given` if that describes the same."""
    spec = tf.train.ClusterSpec(cluster.as_dict() if cluster else {})
    role, index = (cluster.me.role, cluster.me.index) if cluster else (None, None)
    if given and given.cluster_spec() == spec and given.task_type == role:
        return given
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec,
        task_type=role,
        task_id=index,
        num_accelerators={"GPU": devices.count_gpus()},
        rpc_layer=(given and given.rpc_layer) or "grpc",
    )


def register(
    cluster: Cluster, strategy: tf.distribute.Strategy, job: jobs.Job
) -> tf.distribute.Strategy:
    jobs.register(strategy, job)
    joined[cluster] = strategy
    return strategy
