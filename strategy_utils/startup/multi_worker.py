"""Joins a cluster as one of several synchronous workers."""

import functools
import re
import secrets

import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import Variable
from strategy_utils._patches import (
    collective_messages,
    dataset_seeds,
    eager_context,
    variable_creation,
)
from strategy_utils.cluster import loopback, peers
from strategy_utils.cluster.spec import Cluster
from strategy_utils.errors import UsageError
from strategy_utils.runtime import devices, early_sigterm, replicated
from strategy_utils.runtime.global_generators import generators_of
from strategy_utils.runtime.jobs import Job
from strategy_utils.startup import allocator
from strategy_utils.startup.joining import (
    Resolver,
    await_peers,
    joined,
    register,
    resolver_for,
    take_devices,
)


def join(
    cluster: Cluster | None,
    resolver: Resolver | None,
    num_gpus: int | None,
    all_reduce_alg: str | None,
    startup_timeout: float,
) -> tf.distribute.Strategy:
    """Returns the multi-worker strategy, once every worker has started."""
    if cluster in joined:
        return joined[cluster]
    if cluster and cluster.with_role("ps"):
        raise UsageError(
            f"{cluster.source} lists ps tasks, which the multi-worker strategy would leave idle. "
            "Use --strategy=parameter_server, or remove them."
        )
    if cluster is not None and cluster.peers:
        _require_fresh_tensorflow()
        allocator.limit_arenas(devices.allowed_cores())
        allocator.keep_freed_memory()
    take_devices(cluster, cluster.trainers if cluster else (), num_gpus)
    options = devices.worker_reduction(all_reduce_alg, on_gpus=devices.count_gpus() > 0)
    if cluster is None or not cluster.peers:
        alone = resolver if resolver and not cluster else resolver_for(None)
        return tf.distribute.MultiWorkerMirroredStrategy(alone, options)

    # A lone thread would start no all-reduce until it had finished the backward pass.
    devices.require_op_threads(2)
    collective_messages.send_in_one_piece()
    job = await_peers(cluster, startup_timeout, in_step=True)
    heartbeat = job.health.start()
    with job.health.guard("start-up"):
        with loopback.confining_server(cluster):
            strategy = tf.distribute.MultiWorkerMirroredStrategy(
                resolver_for(cluster, resolver), options
            )
        job.health.notices.open()
        settings = {"the number of devices": len(strategy.extended.worker_devices)}
        settings |= {"--all_reduce_alg": options.implementation.name, "TensorFlow": tf.__version__}
        job.communicator.require_same("get_strategy", {k: str(v) for k, v in settings.items()})
        generators_of(job).start()
        job_seed = job.communicator.all_gather_object("seeding", secrets.randbits(64))[0]
    dataset_seeds.draw_from(job_seed)
    variable_creation.create_without_broadcast(strategy, functools.partial(_take_chiefs_value, job))
    heartbeat.mark_all_serving()
    peers.outlast_partitions(cluster.me)
    early_sigterm.restore_handler(cluster.is_chief)
    return register(cluster, strategy, job)


def _take_chiefs_value(job: Job, variable: Variable) -> None:
    """Compares a new variable across the tasks, and takes the chief's value if they differ."""
    communicator, topic = job.communicator, "making a variable"
    with job.health.guard(topic), eager_context.outside_scope():
        layout = f"{variable.dtype.name}{variable.shape.as_list()}"
        by_rank = communicator.all_gather_object(topic, [layout, replicated.checksum(variable)])
        layouts, checksums = zip(*by_rank, strict=True)
        if len(set(layouts)) > 1:
            name = re.sub(r":\d+$", "", variable.name)
            communicator.require_same(topic, {"the shape of a new variable": f"{layout} ({name})"})
        if len(set(checksums)) > 1:
            replicated.take_chiefs_value(communicator, topic, variable)


def _require_fresh_tensorflow() -> None:
    if tf_compat.has_started():
        raise UsageError(
            "The multi-worker strategy comes too late: TensorFlow has already started, and can "
            "join a cluster only before its first op. Call get_strategy first, before making "
            "any tensor, dataset, model or optimizer (at import time too)."
        )
