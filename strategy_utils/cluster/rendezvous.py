"""Lets tasks that know only where task 0 is tell it their addresses, and learn each other's.

Each sends one line of JSON, and gets one back when all have come. Anyone may connect to task 0, so
it waits for no single client, and keeps only so many connections that have not named its job.
"""

import contextlib
import hashlib
import ipaddress
import json
import selectors
import socket
import time
from typing import Any, NamedTuple, get_type_hints

from strategy_utils.cluster import peers
from strategy_utils.cluster.ports import PORTS
from strategy_utils.cluster.spec import Cluster, MeetingPoint, Task
from strategy_utils.errors import ClusterError
from strategy_utils.logs import log

_GREETING_BYTES, _ANSWER_BYTES = 1 << 10, 1 << 20
_MOST_UNKNOWN = 128
_REPORT_SECONDS = 5
_ADVICE = (
    "Every task must be running, and reach the others on ports from 10000 to 29999; "
    "--startup_timeout allows more time."
)
_LOCAL_ADVICE = (
    "Every task must be running on this machine. For several machines, set MASTER_ADDR to an "
    "address of this one that is not loopback. --startup_timeout allows more time."
)
_address_cache: dict[Cluster, list[str]] = {}  # The tasks meet only once.


class _Greeting(NamedTuple):
    """Introduces a task to task 0. `job` is a hash of its job's id."""

    job: str
    size: int
    rank: int
    host: str
    port: int


class _Arrival(NamedTuple):
    connection: socket.socket
    host: str
    port: int


def with_addresses(cluster: Cluster, timeout: float) -> Cluster:
    """Returns the cluster with its addresses. If it has none, every task calls this and waits."""
    if cluster.meeting_point is None:
        return cluster
    if cluster not in _address_cache:
        with _own_port(cluster, cluster.meeting_point) as held:
            meet = _gather_on_chief if cluster.is_chief else _report_to_chief
            _address_cache[cluster] = meet(
                cluster, cluster.meeting_point, held.getsockname()[1], timeout
            )
    jobs = {"worker": _address_cache[cluster]}
    return Cluster.from_dict(
        jobs, "worker", cluster.me.index, cluster.source, cluster.gpus_assigned
    )


def _own_port(cluster: Cluster, point: MeetingPoint) -> socket.socket:
    """Listens on a free port, from a sequence that no other task of the job tries."""
    first = point.port - PORTS.start + 1 + cluster.me.index
    for offset in range(0, len(PORTS) - len(cluster.tasks), len(cluster.tasks)):
        port = PORTS[(first + offset) % len(PORTS)]
        with contextlib.suppress(ClusterError):
            return peers.listen(Task("worker", cluster.me.index, f"localhost:{port}"), True)
    raise ClusterError(f"{cluster.me} found no free port from {PORTS.start} to {PORTS.stop - 1}.")


def _gather_on_chief(cluster: Cluster, point: MeetingPoint, port: int, timeout: float) -> list[str]:
    start = reported = time.monotonic()
    with (
        peers.listen(Task("worker", 0, f"localhost:{point.port}"), point.is_local) as server,
        contextlib.closing(_Lobby(server, _hash(point.job), len(cluster.tasks))) as lobby,
    ):
        while len(lobby.arrived) < len(cluster.peers):
            now = time.monotonic()
            if now - start >= timeout or now - reported >= _REPORT_SECONDS:
                missing = [task.name for task in cluster.peers if task.index not in lobby.arrived]
                names = ", ".join(missing[:8]) + (" and more" if missing[8:] else "")
                if now - start >= timeout:
                    raise ClusterError(
                        f"{names} did not come to port {point.port} of worker 0 within "
                        f"{timeout:g} s. {_LOCAL_ADVICE if point.is_local else _ADVICE}"
                    )
                reported = now
                log.info("Waiting for %s to start.", names)
            lobby.serve(0.2)
        arrivals = [lobby.arrived[task.index] for task in cluster.peers]
        addresses = _addresses(port, arrivals)
        for arrival in arrivals:
            with contextlib.suppress(OSError):  # It is then named as one that never started.
                arrival.connection.settimeout(2)
                _send(arrival.connection, {"addresses": addresses})
    return addresses


class _Lobby:
    """Holds the connections to task 0 until every task has come.

    Attributes:
        arrived: The job's tasks that have come and are still connected, by rank.
    """

    def __init__(self, server: socket.socket, job: str, size: int) -> None:
        self._server, self._job, self._size = server, job, size
        self.arrived: dict[int, _Arrival] = {}
        self._unknown: dict[socket.socket, bytes] = {}  # Bytes received, the oldest first.
        self._selector = selectors.DefaultSelector()
        server.setblocking(False)
        self._selector.register(server, selectors.EVENT_READ)

    def serve(self, seconds: float) -> None:
        """Handles new connections and messages, waiting for up to `seconds` if there are none."""
        ready = [key.fileobj for key, _ in self._selector.select(seconds)]
        for connection in ready:
            if isinstance(connection, socket.socket) and connection is not self._server:
                self._read(connection)
        if self._server in ready:
            self._accept()

    def close(self) -> None:
        for connection in [*self._unknown, *(task.connection for task in self.arrived.values())]:
            connection.close()
        self._selector.close()

    def _accept(self) -> None:
        if len(self._unknown) >= _MOST_UNKNOWN:  # A task speaks at once, and would come again.
            self._drop(next(iter(self._unknown)))
        with contextlib.suppress(OSError):
            connection = self._server.accept()[0]
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            self._unknown[connection] = b""

    def _read(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError):
            received = connection.recv(_GREETING_BYTES)
            if received and connection in self._unknown:  # A task that has come says no more.
                line = self._unknown[connection] = self._unknown[connection] + received
                if b"\n" not in line and len(line) < _GREETING_BYTES:
                    return
                greeting = _parse_greeting(line)
                if not (refusal := self._refusal(greeting)):
                    _enable_keepalive(connection)
                    del self._unknown[connection]
                    self.arrived[greeting.rank] = _Arrival(connection, greeting.host, greeting.port)
                    return
                _send(connection, {"refusal": refusal})
        self._drop(connection)

    def _refusal(self, greeting: _Greeting) -> str | None:
        if greeting.job != self._job:
            return "it belongs to another job, so give each job a MASTER_PORT of its own"
        if greeting.size != self._size:
            return f"its job has {self._size} tasks, not {greeting.size}"
        if greeting.rank in self.arrived:
            return f"another task has come as worker {greeting.rank}"
        return None

    def _drop(self, connection: socket.socket) -> None:
        if self._unknown.pop(connection, None) is None:
            self.arrived = {i: x for i, x in self.arrived.items() if x.connection is not connection}
        self._selector.unregister(connection)
        connection.close()


def _enable_keepalive(connection: socket.socket) -> None:
    """Turns on keep-alive, so that a task on a vanished machine frees its rank for a new one."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 3)


def _parse_greeting(line: bytes) -> _Greeting:
    """Parses a task's greeting, and raises `ValueError` for anything else."""
    fields = _parse(line)
    if {name: type(value) for name, value in fields.items()} != get_type_hints(_Greeting):
        raise ValueError("other fields")
    greeting = _Greeting(**fields)
    if not 0 < greeting.rank < greeting.size or greeting.port not in PORTS:
        raise ValueError("out of range")
    return greeting._replace(host=_ip(greeting.host))


def _parse(line: bytes) -> dict[str, Any]:
    try:
        message = json.loads(line)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(message, dict):
        raise ValueError("not an object")
    return message


def _addresses(port: int, others: list[_Arrival]) -> list[str]:
    """Returns every task's address.

    Tasks on task 0's machine get the address at which a task on another machine has reached it.
    """
    reached_at = [_ip(other.connection.getsockname()[0]) for other in others]
    are_beside = [
        other.host == local_host or ipaddress.ip_address(other.host).is_loopback
        for other, local_host in zip(others, reached_at, strict=True)
    ]
    here = "127.0.0.1" if all(are_beside) else reached_at[are_beside.index(False)]
    places = [(here, port)]
    for other, is_beside in zip(others, are_beside, strict=True):
        places.append((here if is_beside else other.host, other.port))
    return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in places]


def _report_to_chief(cluster: Cluster, point: MeetingPoint, port: int, timeout: float) -> list[str]:
    start = reported = time.monotonic()
    where = f"worker 0 ({' or '.join(point.hosts)}, port {point.port})"
    while True:
        for host in point.hosts:
            try:
                with socket.create_connection((host, point.port), 2) as connection:
                    here, size = connection.getsockname()[0], len(cluster.tasks)
                    greeting = _Greeting(_hash(point.job), size, cluster.me.index, here, port)
                    _send(connection, greeting._asdict())
                    cause = "it is still waiting for other tasks, which its log names"
                    with contextlib.suppress(TimeoutError):
                        answer = _receive(connection, max(start + timeout, time.monotonic() + 1))
                        if "addresses" in answer:
                            return _check_addresses(answer["addresses"], greeting)
                        cause = str(answer["refusal"])[:200]  # An elastic job's round may linger.
            except (OSError, UnicodeError) as error:
                cause = peers.cause_of(error)
            except (ValueError, KeyError, TypeError):
                cause = "it has gone, or another program answers on its port"
        now = time.monotonic()
        if now - start >= timeout:
            raise ClusterError(f"{where} did not answer within {timeout:g} s: {cause}. {_ADVICE}")
        if now - reported >= _REPORT_SECONDS:
            reported = now
            log.info("Waiting for %s: %s.", where, cause)
        time.sleep(0.2)


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket, deadline: float) -> dict[str, Any]:
    line = b""
    while b"\n" not in line and len(line) < _ANSWER_BYTES:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        connection.settimeout(seconds)
        if not (received := connection.recv(_ANSWER_BYTES)):
            break
        line += received
    return _parse(line)


def _check_addresses(addresses: Any, greeting: _Greeting) -> list[str]:
    """Returns the addresses if they are a cluster with this task in it, or raises `ValueError`."""
    cluster = Cluster.from_dict({"worker": addresses}, "worker", greeting.rank, "worker 0")
    if (len(cluster.tasks), cluster.me.port) != (greeting.size, greeting.port):
        raise ValueError("another cluster")
    return [task.address for task in cluster.tasks]


def _hash(job: str) -> str:
    return hashlib.sha256(job.encode(errors="replace")).hexdigest()


def _ip(text: str) -> str:
    address = ipaddress.ip_address(text.partition("%")[0])  # A zone means nothing elsewhere.
    return str(getattr(address, "ipv4_mapped", None) or address)
