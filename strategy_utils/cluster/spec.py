"""Describes a cluster as a frozen value: its tasks, and which of them this process is."""

from __future__ import annotations

import ipaddress
import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from strategy_utils.errors import UsageError, unknown_choice

ROLES = ("chief", "worker", "ps", "evaluator")
MAX_TASKS = 10_000

_ADDRESS = re.compile(r"(?:[\w.-]{1,253}|\[(?P<ipv6>[\w:.%]{2,64})\]):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Task:
    """Names one process of a cluster.

    The address is empty before a rendezvous, and may be for an evaluator.
    """

    role: str
    index: int
    address: str

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        """Returns the port, or 0 if the task has no address."""
        return int(self.address.rpartition(":")[2] or 0)

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.address else self.name


@dataclass(frozen=True)
class MeetingPoint:
    """Says where task 0 collects the other tasks' addresses.

    Attributes:
        hosts: Names or addresses of task 0's machine.
        job: Text that is the same in all of the job's tasks. A task with another is refused.
        is_local: Whether all tasks are on that machine, so that no other needs to reach it.
    """

    hosts: tuple[str, ...]
    port: int
    job: str = ""
    is_local: bool = False


@dataclass(frozen=True)
class Cluster:
    """Lists the tasks of a job, and says which of them this process is.

    Attributes:
        tasks: The chief, the workers, then the ps tasks. Never an evaluator: nobody waits for it.
        me: This process: one of `tasks`, or an evaluator.
        source: Where the description came from, such as "TF_CONFIG".
        gpus_assigned: Whether the visible GPUs are this task's own already, rather than shared
            with its neighbours.
        meeting_point: Where `rendezvous` finds the tasks' addresses, if they have none yet.
    """

    tasks: tuple[Task, ...]
    me: Task
    source: str
    gpus_assigned: bool = False
    meeting_point: MeetingPoint | None = None

    @classmethod
    def from_dict(
        cls,
        jobs: Mapping[str, Sequence[str] | Mapping[int, str]],
        role: str,
        index: int,
        source: str,
        gpus_assigned: bool = False,
    ) -> Cluster:
        """Builds a cluster from the form of TF_CONFIG's "cluster", or raises `UsageError`."""
        by_role = _tasks_by_role(jobs, source)
        listed = [task for name in ROLES for task in by_role.get(name, ())]
        _check_distinct(listed, source)
        if not by_role.get("chief") and not by_role.get("worker"):
            raise UsageError(f"{source} lists no chief and no worker. Add the tasks that train.")
        me = _find_me(by_role, _role(role, source), index, source)
        tasks = tuple(task for task in listed if task.role != "evaluator")
        return cls(tasks, me, source, gpus_assigned)

    @classmethod
    def for_rendezvous(
        cls, size: int, index: int, source: str, gpus_assigned: bool, point: MeetingPoint
    ) -> Cluster:
        """Builds a cluster of workers without addresses, which will meet at `point`."""
        check_size(size, source)
        tasks = [Task("worker", number, "") for number in range(size)]
        me = _find_me({"worker": tasks}, "worker", index, source)
        return cls(tuple(tasks), me, source, gpus_assigned, point)

    def with_role(self, role: str) -> tuple[Task, ...]:
        return tuple(task for task in self.tasks if task.role == role)

    @property
    def trainers(self) -> tuple[Task, ...]:
        """Returns the chief, if there is one, then the workers."""
        return self.with_role("chief") + self.with_role("worker")

    @property
    def chief(self) -> Task:
        """Returns the chief task, or else worker 0."""
        return self.trainers[0]

    @property
    def is_chief(self) -> bool:
        return self.me == self.chief

    @property
    def peers(self) -> tuple[Task, ...]:
        return tuple(task for task in self.tasks if task != self.me)

    @property
    def is_local(self) -> bool:
        """Returns whether every task's address is a loopback one."""
        return all(_machine(task) == "localhost" for task in self.tasks)

    @property
    def neighbours(self) -> tuple[Task, ...]:
        """Returns this machine's tasks, with `me`, in the order of `tasks`, an evaluator last."""
        here = _machine(self.me)
        local = tuple(task for task in self.tasks if _machine(task) == here)
        return local if self.me in local else (*local, self.me)

    def as_dict(self) -> dict[str, list[str]]:
        """Returns the argument for `tf.train.ClusterSpec`."""
        jobs: dict[str, list[str]] = {}
        for task in self.tasks:
            jobs.setdefault(task.role, []).append(task.address)
        return jobs

    def describe(self) -> str:
        """Returns one line that names the cluster's source, its size and this task's role."""
        counts = Counter(task.role for task in self.tasks)
        sizes = ", ".join(
            f"{count} {'workers' if role == 'worker' and count > 1 else role}"
            for role, count in counts.items()
        )
        leads = ", acting as chief" if self.is_chief and self.me.role != "chief" else ""
        return f"Cluster from {self.source}: {sizes}. This task is {self.me}{leads}."


def whole_number(value: object, what: str) -> int:
    """Returns `value`, which may be text, as an integer from 0 up, or raises `UsageError`."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
        return int(value)
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    raise UsageError(f"{what} must be a whole number from 0 up, not {reprlib.repr(value)}.")


def check_size(count: int, what: str) -> None:
    """Refuses a size that can only be a mistake, before anything that large is built."""
    if count > MAX_TASKS:
        raise UsageError(f"{what} describes more than {MAX_TASKS} tasks. Check it for a mistake.")


def _role(name: object, source: str) -> str:
    role = "chief" if name == "master" else name
    if not isinstance(role, str) or role not in ROLES:
        raise UsageError(f"{source}: {unknown_choice('role', str(name)[:40], ROLES)}")
    return role


def _tasks_by_role(jobs: Mapping[str, object], source: str) -> dict[str, list[Task]]:
    by_role: dict[str, list[Task]] = {}
    for name, job in jobs.items():
        role = _role(name, source)
        addresses = _in_order(job, role, source)
        check_size(len(addresses) + sum(map(len, by_role.values())), source)
        by_role.setdefault(role, []).extend(
            _task(role, index, address, source) for index, address in enumerate(addresses)
        )
    if len(chiefs := by_role.get("chief", ())) > 1:
        raise UsageError(
            f"{source} lists {len(chiefs)} chiefs (a master is a chief too), and a job has at"
            " most one. Make the others workers."
        )
    return by_role


def _in_order(job: object, role: str, source: str) -> Sequence[object]:
    """Returns a role's addresses, from a list or from a mapping of index to address."""
    if isinstance(job, Mapping):
        check_size(len(job), source)
        by_index = {whole_number(key, f"{source}: a {role} index"): job[key] for key in job}
        if missing := set(range(len(job))) - by_index.keys():
            raise UsageError(
                f"{source} has no address for {role} {min(missing)}. List every task, from 0 up."
            )
        return [by_index[index] for index in range(len(job))]
    if isinstance(job, str) or not isinstance(job, Sequence):
        raise UsageError(f'{source}: "{role}" must be a list of addresses, as in ["host:2222"].')
    return job


def _task(role: str, index: int, address: object, source: str) -> Task:
    match = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if match is None or (
        match["ipv6"] and not isinstance(_ip(match["ipv6"]), ipaddress.IPv6Address)
    ):
        raise UsageError(
            f"{source}: {role} {index} has the address {reprlib.repr(address)}."
            " Write it as host:port, such as node1:2222 or [::1]:2222."
        )
    if not 0 < int(match["port"]) < 65536:
        raise UsageError(
            f"{source}: {role} {index} has the port {match['port']}. Choose one from 1 to 65535."
        )
    return Task(role, index, match[0])


def _check_distinct(tasks: Sequence[Task], source: str) -> None:
    owners: dict[tuple[str, int], Task] = {}
    for task in tasks:
        owner = owners.setdefault((_machine(task), task.port), task)
        if owner is not task:
            raise UsageError(
                f"{source} has a duplicate address: {owner} and {task}."
                " Give each task on a machine its own port."
            )


def _find_me(by_role: Mapping[str, list[Task]], role: str, index: object, source: str) -> Task:
    number = whole_number(index, f"{source}: the task index")
    tasks = by_role.get(role, [])
    if number < len(tasks):
        return tasks[number]
    if tasks:
        raise UsageError(
            f"{source}: task index {number} is out of range for {len(tasks)} {role} task(s)."
            f" Use an index from 0 to {len(tasks) - 1}, or add this task's address."
        )
    if role == "evaluator":
        return Task(role, number, "")
    raise UsageError(
        f"{source} says this task is {role} {number}, but lists no {role}."
        " Add its address, or correct the task's type."
    )


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _machine(task: Task) -> str:
    """Returns a key that tasks on one machine share, as far as their addresses' text tells."""
    host = task.host.lower().rstrip(".")
    if ip := _ip(host):
        ip = getattr(ip, "ipv4_mapped", None) or ip
        return "localhost" if ip.is_loopback or ip.is_unspecified else str(ip)
    return "localhost" if host in ("localhost.localdomain", "ip6-localhost") else host
