"""Finds the cluster that this process belongs to. Host names are parsed, never resolved."""

import json
import os
import re
from collections.abc import Mapping, Sequence

from strategy_utils.cluster import ranks, slurm, tf_config
from strategy_utils.cluster.ports import job_ports
from strategy_utils.cluster.spec import Cluster, MeetingPoint, check_size, whole_number
from strategy_utils.errors import UsageError, unknown_choice

_SAGEMAKER_PORT = 2222
_IF_INDEPENDENT = "If the tasks are independent, set STRATEGY_UTILS_CLUSTER=off."


def find_cluster(
    worker_hosts: str | Sequence[str] | None = None,
    task_index: int | None = None,
    environ: Mapping[str, str] | None = None,
) -> Cluster | None:
    """Returns the cluster of this process, or None if it runs alone.

    The first of these wins: `worker_hosts`, TF_CONFIG, SageMaker, and the innermost launcher.
    STRATEGY_UTILS_CLUSTER=off ignores them all. A cluster with a `meeting_point` has no addresses
    until `rendezvous.with_addresses` finds them.

    Args:
        worker_hosts: One host:port for each worker, as a list or separated by commas.
        task_index: This task's place in `worker_hosts`. None or -1: the scheduler's rank.
        environ: The variables to read; by default `os.environ` as it is now.

    Raises:
        UsageError: The description is wrong, or there are several tasks and no way to join them.
    """
    environ = os.environ if environ is None else environ
    if _switched_off(environ):
        return None
    index = None if task_index in (None, -1) else whole_number(task_index, "--task_index")
    if hosts := _split(worker_hosts):
        return _from_flags(hosts, index, environ)
    cluster = _from_tf_config(environ) or _from_sagemaker(environ) or _from_scheduler(environ)
    # Index 0 passes, because programs that define the flag themselves often default to it.
    if index and (cluster is None or cluster.me.index != index):
        place = f"{cluster.source} makes this task {cluster.me.name}" if cluster else "no cluster"
        raise UsageError(
            f"--task_index={index} needs --worker_hosts (found otherwise: {place})."
            " Pass both flags or neither."
        )
    return cluster


def _switched_off(environ: Mapping[str, str]) -> bool:
    setting = environ.get("STRATEGY_UTILS_CLUSTER", "").strip().lower() or "auto"
    if setting not in ("auto", "off"):
        raise unknown_choice("STRATEGY_UTILS_CLUSTER", setting, ("auto", "off"))
    return setting == "off"


def _split(worker_hosts: str | Sequence[str] | None) -> list[str]:
    if isinstance(worker_hosts, str):
        return worker_hosts.split(",") if worker_hosts.strip() else []
    return list(worker_hosts or ())


def _from_flags(hosts: list[str], index: int | None, environ: Mapping[str, str]) -> Cluster:
    if index is None and (rank := ranks.find_rank(environ)):
        if rank.size not in (None, len(hosts)):
            raise UsageError(
                f"{rank.source} started {rank.size} tasks, but --worker_hosts lists {len(hosts)}."
                " List one host:port for each task, in rank order."
            )
        return _workers(hosts, rank.index, rank.source, rank.own_gpus)
    cluster = _workers(hosts, index or 0, "--worker_hosts", "CUDA_VISIBLE_DEVICES" in environ)
    if index is None and len(hosts) > 1:
        raise UsageError(
            f"--worker_hosts lists {len(hosts)} tasks, but nothing says which one this is."
            f" Pass --task_index, from 0 to {len(hosts) - 1}."
        )
    return cluster


def _from_tf_config(environ: Mapping[str, str]) -> Cluster | None:
    cluster = tf_config.read(environ)
    alone = cluster is not None and cluster.source != tf_config.LAUNCH and not cluster.peers
    if alone and (rank := ranks.find_rank(environ)) and (rank.size or rank.index):
        raise UsageError(
            f"{rank.source} started several tasks, but TF_CONFIG lists one, so each would train"
            f" alone. Unset TF_CONFIG, or list every task in it. {_IF_INDEPENDENT}"
        )
    return cluster


def _from_sagemaker(environ: Mapping[str, str]) -> Cluster | None:
    try:
        hosts = json.loads(environ.get("SM_HOSTS") or "[]")
    except (ValueError, RecursionError):
        hosts = None
    if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
        raise UsageError('SM_HOSTS must be a JSON list of names, such as ["algo-1", "algo-2"].')
    if len(hosts) < 2:
        return None
    rank = ranks.find_rank(environ)
    if rank and (rank.source == ranks.TORCHRUN or rank.size not in (None, len(hosts))):
        return None  # A host does not name a task: it has several, or its rank is another.
    check_size(len(hosts), "SM_HOSTS")
    if rank and rank.size:
        # mpirun gets the hosts in this order, and hands the first one's SM_CURRENT_HOST to all.
        return _workers([f"{host}:{_SAGEMAKER_PORT}" for host in hosts], rank.index, "SageMaker")
    # By number, so that algo-2 comes before algo-10.
    hosts.sort(key=lambda host: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), host))
    if (here := environ.get("SM_CURRENT_HOST")) not in hosts:
        raise UsageError(
            f"SM_HOSTS lists {len(hosts)} hosts, but SM_CURRENT_HOST is"
            f" {'not one of them' if here else 'not set'}. Set it to this host's name in the list."
        )
    return _workers([f"{host}:{_SAGEMAKER_PORT}" for host in hosts], hosts.index(here), "SageMaker")


def _from_scheduler(environ: Mapping[str, str]) -> Cluster | None:
    rank = ranks.find_rank(environ)
    if rank is None:
        return None
    if rank.source == ranks.SLURM:
        return slurm.read(environ)
    if rank.size is None:
        raise UsageError(
            f"This is task {rank.index} of a {rank.source} (JOB_COMPLETION_INDEX), which gives no"
            " size or addresses. Set WORLD_SIZE, and MASTER_ADDR to JOB-0.SERVICE, where SERVICE"
            f" is a headless Service; or pass --worker_hosts. {_IF_INDEPENDENT}"
        )
    is_open_mpi = rank.source == ranks.OPEN_MPI
    if is_open_mpi and environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(rank.size):
        check_size(rank.size, "OMPI_COMM_WORLD_SIZE")
        addresses = [f"127.0.0.1:{port}" for port in job_ports(rank.job, rank.size)]
        return _workers(addresses, rank.index, rank.source, rank.own_gpus)
    if not rank.first_hosts:
        how = ", as with mpirun -x MASTER_ADDR=HOST," if is_open_mpi else ""
        raise UsageError(
            f"{rank.source} started {rank.size} tasks and gives no addresses for them. Set"
            f" MASTER_ADDR to the host of task 0{how} or pass --worker_hosts with one host:port"
            f" for each task, in rank order. {_IF_INDEPENDENT}"
        )
    # Not MASTER_PORT itself, which torchrun's agent may hold.
    port, job = job_ports(rank.job, 1)[0], ranks.job_id(rank, environ)
    point = MeetingPoint(rank.first_hosts, port, job, ranks.meets_on_loopback(rank, environ))
    return Cluster.for_rendezvous(rank.size, rank.index, rank.source, rank.own_gpus, point)


def _workers(addresses: list[str], index: int, source: str, own_gpus: bool = False) -> Cluster:
    return Cluster.from_dict({"worker": addresses}, "worker", index, source, own_gpus)
