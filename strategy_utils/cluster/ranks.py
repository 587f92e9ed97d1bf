"""Reads this process's rank, and the number of tasks, from a launcher's variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from strategy_utils.cluster import slurm
from strategy_utils.cluster.spec import whole_number
from strategy_utils.errors import UsageError

INDEXED_JOB = "Kubernetes indexed Job"
OPEN_MPI = "Open MPI"
SLURM = "Slurm"
TORCHRUN = "torchrun"

_OPEN_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")
_JOB_IDS = {
    TORCHRUN: "TORCHELASTIC_RUN_ID",
    "Kubeflow": "PET_RDZV_ID",
    "SkyPilot": "SKYPILOT_TASK_ID",
    "AWS Batch": "AWS_BATCH_JOB_ID",
}


@dataclass(frozen=True)
class Rank:
    """Says that this process is task `index` of `size`, which is None if the launcher omits it.

    Attributes:
        first_hosts: Names or addresses of task 0's machine, as far as they are known.
        job: Text that is the same in all of the job's tasks. Ports are derived from it.
    """

    source: str
    index: int
    size: int | None
    own_gpus: bool = False
    first_hosts: tuple[str, ...] = ()
    job: str = ""


def find_rank(environ: Mapping[str, str]) -> Rank | None:
    """Returns the rank that the innermost launcher gives, or None if it has started one task."""
    if "TORCHELASTIC_RUN_ID" in environ and "WORLD_SIZE" in environ:
        rank = _torchrun(environ)
    elif rank := _mpi_or_slurm(environ):
        # A batch script may export these for PyTorch, with one RANK for all of its tasks.
        is_inner = "LOCAL_RANK" in environ and "RANK" in environ and "WORLD_SIZE" in environ
        if is_inner and _number(environ, "WORLD_SIZE", TORCHRUN) > (rank.size or 1):
            rank = _torchrun(environ)
    else:
        rank = _platform(environ)
    return None if rank is None or rank.size in (0, 1) else rank


def job_id(rank: Rank, environ: Mapping[str, str]) -> str:
    """Returns text that tells the task's job from another one which meets at the same port."""
    launcher_id = environ.get(_JOB_IDS.get(rank.source, ""), "")
    launcher_id = launcher_id.partition("#")[0]  # AWS Batch adds the node's number.
    return "/".join([rank.job, launcher_id, environ.get("STRATEGY_UTILS_JOB_ID", "")])


def meets_on_loopback(rank: Rank, environ: Mapping[str, str]) -> bool:
    """Returns whether every task will reach task 0 at a loopback address.

    "localhost" alone does not say so: some launchers give that to task 0, and its name to the rest.
    """
    tasks_here = environ.get("LOCAL_WORLD_SIZE", "").strip()
    pattern = r"127(\.\d+){3}|::1" + ("|localhost" if tasks_here else "")
    is_loopback = all(re.fullmatch(pattern, host) for host in rank.first_hosts)
    return is_loopback and tasks_here in ("", str(rank.size))


def _platform(environ: Mapping[str, str]) -> Rank | None:
    # Before WORLD_SIZE, in which Kubeflow counts the processes that torchrun would start.
    if "PET_NNODES" in environ and "PET_NODE_RANK" in environ:
        return _from_variables(environ, "Kubeflow", "PET_NODE_RANK", "PET_NNODES", "PET_")
    if environ.get("PET_NNODES", "").strip() == "1":
        return None
    if environ.get("WORLD_SIZE", "").strip() not in ("", "1"):
        return _torchrun(environ)
    if hosts := environ.get("SKYPILOT_NODE_IPS", "").split():
        index = _number(environ, "SKYPILOT_NODE_RANK", "SkyPilot") if len(hosts) > 1 else 0
        return Rank("SkyPilot", index, len(hosts), first_hosts=(hosts[0],), job=hosts[0])
    if "AWS_BATCH_JOB_NUM_NODES" in environ:
        return _aws_batch(environ)
    if "PET_NNODES" in environ:
        return _from_variables(environ, "Kubeflow", "JOB_COMPLETION_INDEX", "PET_NNODES", "PET_")
    if "JOB_COMPLETION_INDEX" in environ and "WORLD_SIZE" not in environ:
        return Rank(INDEXED_JOB, _number(environ, "JOB_COMPLETION_INDEX", INDEXED_JOB), None)
    return None


def _torchrun(environ: Mapping[str, str]) -> Rank | None:
    if "RANK" not in environ and "JOB_COMPLETION_INDEX" in environ:
        return _from_variables(environ, INDEXED_JOB, "JOB_COMPLETION_INDEX", "WORLD_SIZE")
    return _from_variables(
        environ, TORCHRUN, "RANK", "WORLD_SIZE", own_gpus=_has_own_gpu(environ, "LOCAL_RANK")
    )


def _aws_batch(environ: Mapping[str, str]) -> Rank:
    size = _number(environ, "AWS_BATCH_JOB_NUM_NODES", "AWS Batch")
    index = _number(environ, "AWS_BATCH_JOB_NODE_INDEX", "AWS Batch")
    main = _number(environ, "AWS_BATCH_JOB_MAIN_NODE_INDEX", "AWS Batch")
    host = environ.get("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS", "")
    hosts = ("localhost",) if index == main else tuple(host.split())  # The main node is not told.
    return Rank("AWS Batch", {main: 0, 0: main}.get(index, index), size, first_hosts=hosts)


def _mpi_or_slurm(environ: Mapping[str, str]) -> Rank | None:
    if "OMPI_COMM_WORLD_SIZE" in environ or "OMPI_COMM_WORLD_RANK" in environ:
        # Any Slurm variables describe mpirun's daemons, so they are ignored even for one task.
        return _open_mpi(environ)
    if (size := slurm.step_size(environ)) > 1 and environ.get("PMI_SIZE") in (None, str(size)):
        return Rank(SLURM, slurm.rank(environ), size, slurm.binds_gpus(environ))
    if "PMI_SIZE" in environ:  # MPICH and Intel MPI.
        return _from_variables(environ, "MPI", "PMI_RANK", "PMI_SIZE")
    return None


def _open_mpi(environ: Mapping[str, str]) -> Rank | None:
    own_gpus = _has_own_gpu(environ, "OMPI_COMM_WORLD_LOCAL_RANK")
    rank = _from_variables(environ, OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    if rank is None:
        return None
    job = "/".join(environ.get(name, "") for name in _OPEN_MPI_JOB)
    hosts = rank.first_hosts or _hosts_of_mpirun(environ, rank.index)
    return Rank(OPEN_MPI, rank.index, rank.size, own_gpus, hosts, job)


def _hosts_of_mpirun(environ: Mapping[str, str], index: int) -> tuple[str, ...]:
    """Returns mpirun's addresses, which Open MPI 4 gives. They serve if task 0 is there too."""
    uri = environ.get("OMPI_MCA_orte_hnp_uri", "")
    if index == 0 and environ.get("OMPI_MCA_orte_local_daemon_uri", uri) != uri:
        return ()
    match = re.search(r"tcp://([0-9.,]+):", uri)
    return tuple(filter(None, match[1].split(","))) if match else ()


def _from_variables(
    environ: Mapping[str, str],
    source: str,
    index_name: str,
    size_name: str,
    prefix: str = "",
    own_gpus: bool = False,
) -> Rank | None:
    """Reads a rank from two variables, and from MASTER_ADDR and MASTER_PORT after `prefix`."""
    size = _number(environ, size_name, source)
    if size < 2:
        return None
    host, port = (environ.get(f"{prefix}MASTER_{name}", "").strip() for name in ("ADDR", "PORT"))
    hosts = (host.strip("[]"),) if host else ()
    return Rank(source, _number(environ, index_name, source), size, own_gpus, hosts, port)


def _has_own_gpu(environ: Mapping[str, str], local_rank: str) -> bool:
    """Returns whether the task sees only the GPU of its local rank, as wrapper scripts arrange."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and visible == environ.get(local_rank)


def _number(environ: Mapping[str, str], name: str, source: str) -> int:
    if name not in environ:
        raise UsageError(
            f"{source} started this task, but {name} is not set. Pass the variable on, or pass"
            " --worker_hosts and --task_index. To run alone, set STRATEGY_UTILS_CLUSTER=off."
        )
    return whole_number(environ[name], name)
