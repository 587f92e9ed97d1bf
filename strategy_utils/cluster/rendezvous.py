"""Tasks that know only where task 0 is tell it their addresses, and learn each other's.

Each sends one line of JSON, and gets one back when all have come.
"""

import contextlib
import ipaddress
import json
import socket
import time
from typing import Any, NamedTuple

from strategy_utils.cluster import peers
from strategy_utils.cluster.ports import PORTS
from strategy_utils.cluster.spec import Cluster, MeetingPoint, Task
from strategy_utils.errors import ClusterError
from strategy_utils.logs import log

_LINE_BYTES = 1 << 20
_REPORT_SECONDS = 5
_ADVICE = (
    "Every task must be running, and reach the others on ports from 10000 to 29999; "
    "--startup_timeout allows more time."
)
_learnt: dict[Cluster, list[str]] = {}  # The other tasks will not come a second time.


class _Arrival(NamedTuple):
    connection: socket.socket
    host: str
    port: int


def with_addresses(cluster: Cluster, timeout: float) -> Cluster:
    """The cluster itself if it has them. Otherwise every task calls this, and waits for all."""
    if cluster.meeting_point is None:
        return cluster
    if cluster not in _learnt:
        with _own_port(cluster, cluster.meeting_point) as held:
            meet = _gather if cluster.is_chief else _report
            _learnt[cluster] = meet(cluster, cluster.meeting_point, held.getsockname()[1], timeout)
    jobs = {"worker": _learnt[cluster]}
    return Cluster.from_dict(
        jobs, "worker", cluster.me.index, cluster.source, cluster.gpus_assigned
    )


def _own_port(cluster: Cluster, point: MeetingPoint) -> socket.socket:
    """A free one, in a sequence that no other task of the job tries."""
    first = point.port - PORTS.start + 1 + cluster.me.index
    for offset in range(0, len(PORTS) - len(cluster.tasks), len(cluster.tasks)):
        port = PORTS[(first + offset) % len(PORTS)]
        with contextlib.suppress(ClusterError):
            return peers.listen(Task("worker", cluster.me.index, f"localhost:{port}"))
    raise ClusterError(f"{cluster.me} found no free port from {PORTS.start} to {PORTS.stop - 1}.")


def _gather(cluster: Cluster, point: MeetingPoint, port: int, timeout: float) -> list[str]:
    size, arrived = len(cluster.tasks), dict[int, _Arrival]()
    start = reported = time.monotonic()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(peers.listen(Task("worker", 0, f"localhost:{point.port}")))
        server.settimeout(0.2)
        while len(arrived) < size - 1:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Not one of ours.
                connection = stack.enter_context(server.accept()[0])
                index, arrival = _admit(connection, size)
                arrived[index] = arrival
            arrived = {i: each for i, each in arrived.items() if _is_open(each.connection)}
            now = time.monotonic()
            missing = [task.name for task in cluster.peers if task.index not in arrived]
            names = ", ".join(missing[:8]) + (" and more" if missing[8:] else "")
            if missing and now - start >= timeout:
                raise ClusterError(
                    f"{names} did not come to port {point.port} of worker 0 within {timeout:g} s. "
                    + _ADVICE
                )
            if missing and now - reported >= _REPORT_SECONDS:
                reported = now
                log.info("Waiting for %s to start.", names)
        addresses = _addresses(port, [arrived[index] for index in range(1, size)])
        for arrival in arrived.values():
            with contextlib.suppress(OSError):  # It is then named as one that never started.
                _send(arrival.connection, {"addresses": addresses})
    return addresses


def _admit(connection: socket.socket, size: int) -> tuple[int, _Arrival]:
    connection.settimeout(2)
    said = _receive(connection)
    if said["size"] != size or said["index"] not in range(1, size):
        _send(connection, {"refusal": f"its job has {size} tasks, not {said['size']}"})
        raise ValueError(said["size"])
    return said["index"], _Arrival(connection, _ip(said["host"]), int(said["port"]))


def _addresses(port: int, others: list[_Arrival]) -> list[str]:
    """Tasks beside task 0 get the address at which a task on another machine has reached it."""
    reached_at = [_ip(other.connection.getsockname()[0]) for other in others]
    are_beside = [
        other.host == ours or ipaddress.ip_address(other.host).is_loopback
        for other, ours in zip(others, reached_at, strict=True)
    ]
    here = "127.0.0.1" if all(are_beside) else reached_at[are_beside.index(False)]
    places = [(here, port)]
    for other, is_beside in zip(others, are_beside, strict=True):
        places.append((here if is_beside else other.host, other.port))
    return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in places]


def _report(cluster: Cluster, point: MeetingPoint, port: int, timeout: float) -> list[str]:
    start = reported = time.monotonic()
    where = f"worker 0 ({' or '.join(point.hosts)}, port {point.port})"
    while True:
        for host in point.hosts:
            try:
                with socket.create_connection((host, point.port), 2) as connection:
                    own = {"host": connection.getsockname()[0], "port": port}
                    _send(
                        connection, {"index": cluster.me.index, "size": len(cluster.tasks), **own}
                    )
                    connection.settimeout(max(start + timeout - time.monotonic(), 1))
                    cause = "it is still waiting for other tasks, which its log names"
                    with contextlib.suppress(TimeoutError):
                        answer = _receive(connection)
                        if "addresses" in answer:
                            return answer["addresses"]
                        cause = answer["refusal"]  # An elastic job's last round may linger.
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


def _receive(connection: socket.socket) -> dict[str, Any]:
    with connection.makefile("rb") as file:
        return json.loads(file.readline(_LINE_BYTES))


def _is_open(connection: socket.socket) -> bool:
    """A task that has come says no more, so anything to read is its end."""
    connection.settimeout(0)
    try:
        connection.recv(1)
    except BlockingIOError:
        return True
    except OSError:
        return False
    finally:
        connection.settimeout(2)
    return False


def _ip(text: str) -> str:
    address = ipaddress.ip_address(text)
    return str(getattr(address, "ipv4_mapped", None) or address)
