"""Joins a parameter-server job, as its chief or as a server."""

import sys
from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import is_keras_3
from strategy_utils.cluster import loopback, peers
from strategy_utils.cluster.spec import Cluster
from strategy_utils.errors import UsageError
from strategy_utils.runtime import devices, servers
from strategy_utils.startup.joining import (
    Resolver,
    await_peers,
    joined,
    register,
    resolver_for,
    take_devices,
)

DEFAULT_PARTITIONER: Any = object()


def join(
    described: Cluster | None,
    resolver: Resolver | None,
    partitioner: Any,
    num_gpus: int | None,
    startup_timeout: float,
) -> tf.distribute.Strategy:
    """Returns the strategy on the chief. Other tasks serve here until the job ends, and exit."""
    if described in joined:
        return joined[described]
    cluster = _with_coordinator(described)
    peers.bypass_proxies(cluster)
    workers = cluster.with_role("worker")
    if (num_gpus or 0) > 1:
        raise UsageError("A parameter-server worker uses one GPU. Start one worker for each GPU.")
    take_devices(cluster, workers, num_gpus if cluster.me in workers else 0)
    # When a worker is lost, calls that wait for it hold threads. Some must be left to end them.
    devices.require_op_threads(2 * len(workers) + 8)
    if not cluster.is_chief:
        servers.serve(cluster, startup_timeout)

    job = await_peers(cluster, startup_timeout, in_step=False)
    servers.coordinate(job)
    job.partitioner = None if partitioner is DEFAULT_PARTITIONER else partitioner
    partitioner = _variable_partitioner(partitioner, len(cluster.with_role("ps")))
    with job.health.guard("start-up"), loopback.confining_server(cluster):
        strategy = tf.distribute.ParameterServerStrategy(
            resolver_for(cluster, resolver), partitioner
        )
    peers.outlast_partitions(cluster.me)
    servers.watch_for_notice(job)
    assert described and job.health.heartbeat
    job.health.heartbeat.mark_all_serving()
    return register(described, strategy, job)


def _with_coordinator(cluster: Cluster | None) -> Cluster:
    """Returns the cluster with a chief, which is worker 0 if the cluster names none."""
    roles = cluster.as_dict() if cluster else {}
    if cluster and "chief" not in roles and roles.get("ps") and len(roles.get("worker", ())) > 1:
        role, index = cluster.me.role, cluster.me.index
        if role == "worker":
            role, index = ("worker", index - 1) if index else ("chief", 0)
        roles = {**roles, "chief": roles["worker"][:1], "worker": roles["worker"][1:]}
        return Cluster.from_dict(roles, role, index, cluster.source)
    if cluster is None or not all(roles.get(role) for role in ("chief", "worker", "ps")):
        problem = f"{cluster.source} has only {', '.join(roles)}" if cluster else "none was found"
        raise UsageError(
            "The parameter-server strategy needs a cluster with chief, worker and ps tasks, and "
            f"{problem}. To run one here: strategy-utils launch --workers 2 --ps 1 -- CMD"
        )
    return cluster


def _variable_partitioner(given: Any, servers: int) -> Any:
    """Returns the strategy's partitioner. Keras 3 gets none, as it cannot use sharded variables."""
    if given is not DEFAULT_PARTITIONER:
        return None if is_keras_3() and "tf_keras" not in sys.modules else given
    partitioners = tf.distribute.experimental.partitioners
    return None if is_keras_3() else partitioners.MinSizePartitioner(max_shards=servers)
