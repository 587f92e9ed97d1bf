"""Reads the tasks of a Slurm step from the variables that `srun` sets."""

import itertools
import re
import reprlib
from collections.abc import Iterator, Mapping

from strategy_utils.cluster import slurm_gpus
from strategy_utils.cluster.ports import job_ports
from strategy_utils.cluster.spec import MAX_TASKS, Cluster, check_size, whole_number
from strategy_utils.errors import UsageError

# Slurm numbers its batch, extern and interactive steps from here up. Each is one process.
_SPECIAL_STEPS = 0xFFFFFFF0
_MAX_HOST_LENGTH = 253
_HOST = re.compile(r"(?:[\w.-]|\[[0-9,-]+\])+", re.ASCII)


def step_size(environ: Mapping[str, str]) -> int:
    """Returns how many tasks `srun` started. A batch script is one, whatever it was allocated."""
    step = environ.get("SLURM_STEP_ID", "")
    if step.isdecimal() and _number(environ, "SLURM_STEP_ID") >= _SPECIAL_STEPS:
        return 1
    first = environ.get("SLURM_PROCID", "0") == "0"
    in_step = step.isdecimal() or "SLURM_STEP_NODELIST" in environ
    alone = first and (not in_step or environ.get("SLURM_NTASKS", "1") == "1")
    if alone and "SLURM_STEP_NUM_TASKS" not in environ:
        return 1
    return _number(environ, "SLURM_STEP_NUM_TASKS")


def rank(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_PROCID")


def binds_gpus(environ: Mapping[str, str]) -> bool:
    """Returns whether each task has GPUs of its own already."""
    counts = environ.get("SLURM_STEP_TASKS_PER_NODE")
    return slurm_gpus.are_exclusive(
        environ, max(expand_counts(counts)) if counts else step_size(environ)
    )


def read(environ: Mapping[str, str]) -> Cluster:
    """Returns the step's tasks as a cluster of workers, numbered node by node."""
    size = step_size(environ)
    check_size(size, "SLURM_STEP_NUM_TASKS")
    nodes = expand_hosts(_required(environ, "SLURM_STEP_NODELIST"))
    counts = expand_counts(_required(environ, "SLURM_STEP_TASKS_PER_NODE"))
    if len(counts) != len(nodes) or sum(counts) != size:
        raise UsageError(
            f"Slurm's variables disagree: SLURM_STEP_TASKS_PER_NODE has {sum(counts)} tasks on"
            f" {len(counts)} nodes, SLURM_STEP_NUM_TASKS is {size} and SLURM_STEP_NODELIST has"
            f" {len(nodes)} nodes. Pass --worker_hosts with one host:port for each task."
        )
    job = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    ports = job_ports(job, max(counts))
    # A node's name in Slurm need not resolve, and a step on one node can do without it.
    hosts = nodes if len(nodes) > 1 else ["127.0.0.1"]
    workers = [
        f"{host}:{port}"
        for host, count in zip(hosts, counts, strict=True)
        for port in ports[:count]
    ]
    index = _worker_index(environ, nodes, counts)
    return Cluster.from_dict({"worker": workers}, "worker", index, "Slurm", binds_gpus(environ))


def expand_hosts(text: str) -> list[str]:
    """Expands a host list, keeping its order and padding.

    >>> expand_hosts("n[09-10,2],gpu[1-2]-ib")
    ['n09', 'n10', 'n2', 'gpu1-ib', 'gpu2-ib']
    """
    patterns = _HOST.findall(text)
    if not patterns or ",".join(patterns) != text:
        raise _malformed("SLURM_STEP_NODELIST", text, "n[01-04],gpu1")
    hosts = list(itertools.islice(itertools.chain(*map(_expand, patterns)), MAX_TASKS + 1))
    check_size(len(hosts), "SLURM_STEP_NODELIST")
    return hosts


def expand_counts(text: str) -> list[int]:
    """Expands tasks per node.

    >>> expand_counts("2(x3),1")
    [2, 2, 2, 1]
    """
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:\(x([0-9]{1,18})\))?", item)
        if match is None:
            raise _malformed("SLURM_STEP_TASKS_PER_NODE", text, "2(x3),1")
        repeats = int(match[2] or 1)
        check_size(len(counts) + repeats, "SLURM_STEP_TASKS_PER_NODE")
        counts += [int(match[1])] * repeats
    return counts


def _expand(pattern: str) -> Iterator[str]:
    """Yields the hosts of one pattern, such as rack[1-2]n[01-04]."""
    pieces = re.split(r"[\[\]]", pattern)  # Literal text and ranges, in turn.
    if len(pieces) > _MAX_HOST_LENGTH:
        raise _malformed("SLURM_STEP_NODELIST", pattern, "n[01-04],gpu1")
    choices, total = [], 1
    for position, piece in enumerate(pieces):
        choices.append(_numbers(piece) if position % 2 else [piece])
        total *= len(choices[-1])
        check_size(total, "SLURM_STEP_NODELIST")
    yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not match or not span:
            raise _malformed("SLURM_STEP_NODELIST", f"[{ranges}]", "n[01-04],gpu1")
        check_size(len(numbers) + len(span), "SLURM_STEP_NODELIST")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _worker_index(environ: Mapping[str, str], nodes: list[str], counts: list[int]) -> int:
    """Returns this task's index from its node and local id, which suits every --distribution."""
    starts = [0, *itertools.accumulate(counts)]
    if (name := environ.get("SLURMD_NODENAME", "")) in nodes:
        node = nodes.index(name)
    elif "SLURM_NODEID" in environ:
        node = _number(environ, "SLURM_NODEID")
    else:
        return _block_rank(environ, starts)
    local = _number(environ, "SLURM_LOCALID")
    if node >= len(nodes) or local >= counts[node]:
        raise UsageError(
            f"Slurm's variables disagree: SLURM_STEP_TASKS_PER_NODE has no task {local} on node"
            f" {node}. Pass --worker_hosts with one host:port for each task."
        )
    return starts[node] + local


def _block_rank(environ: Mapping[str, str], starts: list[int]) -> int:
    """Returns the rank as the task's index, which holds only if Slurm filled the nodes in turn."""
    index = rank(environ)
    local = str(index - max(start for start in starts if start <= index))
    in_blocks = environ.get("SLURM_DISTRIBUTION", "block").startswith(("block", "*"))
    if not in_blocks or environ.get("SLURM_LOCALID", local) != local:
        raise _missing("SLURM_NODEID")
    return index


def _number(environ: Mapping[str, str], name: str) -> int:
    return whole_number(_required(environ, name), name)


def _required(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise _missing(name)
    return environ[name]


def _missing(name: str) -> UsageError:
    return UsageError(
        f"Slurm started several tasks, but {name} is not set. Start them with srun and pass its"
        " variables on, or pass --worker_hosts and --task_index. If the tasks are independent,"
        " set STRATEGY_UTILS_CLUSTER=off."
    )


def _malformed(name: str, text: str, example: str) -> UsageError:
    return UsageError(f"Cannot read {name}: {reprlib.repr(text)} is not of the form {example}.")
