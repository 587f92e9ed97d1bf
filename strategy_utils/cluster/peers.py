"""Probes whether peers answer, and waits for them at start-up.

A probe opens HTTP/2 on the peer's own TensorFlow port. gRPC replies from its own threads, so a
busy task answers and a frozen one does not, and no second port has to be open.
"""

import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from strategy_utils.cluster.spec import Cluster, Task
from strategy_utils.errors import ClusterError, UsageError
from strategy_utils.logs import log

REFUSED = "connection refused"
SILENT = "no answer"
STARTING = "still waiting for its own peers"

_SETTINGS = b"\x00\x00\x00\x04\x00\x00\x00\x00\x00"  # An empty HTTP/2 SETTINGS frame.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _SETTINGS
_PLACEHOLDER = b"starting\n"
_REPORT_SECONDS = 5
_USUAL_SECONDS = 30  # Tasks that start together import TensorFlow at different speeds.


def probe(task: Task, timeout: float = 2.0) -> str | None:
    """Returns None if a TensorFlow server answers at the task's address, or else why not."""
    try:
        with socket.create_connection((task.host, task.port), timeout) as connection:
            connection.sendall(_PREFACE)
            reply = connection.recv(len(_SETTINGS))
    except (OSError, UnicodeError) as error:
        return cause_of(error)
    if reply == _PLACEHOLDER:
        return STARTING
    if not reply:
        return REFUSED
    return None if reply[3:4] == _SETTINGS[3:4] else "another program answers on its port"


def cause_of(error: OSError | UnicodeError) -> str:
    """Returns why a connection failed."""
    if isinstance(error, (socket.gaierror, UnicodeError)):
        return "name does not resolve"
    return REFUSED if isinstance(error, ConnectionError) else SILENT


def probe_all(tasks: Sequence[Task]) -> dict[Task, str | None]:
    """Calls `probe` on each task that has an address, in parallel."""
    tasks = [task for task in tasks if task.address]
    with ThreadPoolExecutor(max_workers=64) as pool:
        return dict(zip(tasks, pool.map(probe, tasks), strict=True))


def listen(task: Task, is_local: bool = False) -> socket.socket:
    """Takes the task's port on every interface, or if `is_local` on the loopback interface."""
    dual = socket.has_dualstack_ipv6()
    server = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
    try:
        if os.name == "posix":  # On Windows it would take a port that is in use.
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if dual:
            server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if is_local and can_bind_to_loopback():
            bind_to_loopback(server)
        server.bind(("", task.port))
        server.listen(socket.SOMAXCONN)
        return server
    except OSError as error:
        server.close()
        if error.errno != errno.EADDRINUSE:
            raise UsageError(f"{task} cannot listen: {error}. Choose another port.") from None
        raise ClusterError(
            f"{task} cannot start: port {task.port} is already in use. Stop the program that "
            f"holds it (`ss -ltnp 'sport = :{task.port}'` names it), often a task of an earlier "
            "job or one given the same index, or choose another port."
        ) from None


def bind_to_loopback(server: socket.socket) -> None:
    """Makes the socket accept only traffic that comes from this machine."""
    server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def can_bind_to_loopback() -> bool:
    with socket.socket() as trial, contextlib.suppress(OSError, AttributeError):
        bind_to_loopback(trial)
        return True
    return False


def sockets_on(port: int) -> Iterator[socket.socket]:
    """Yields a duplicate of each TCP socket that this process has on a local port."""
    for entry in psutil.Process().net_connections("tcp"):
        if entry.laddr.port == port:
            with (
                contextlib.suppress(OSError),  # It has been closed meanwhile.
                socket.fromfd(entry.fd, entry.family, entry.type) as duplicate,
            ):
                yield duplicate


@contextlib.contextmanager
def placeholder(task: Task, is_local: bool = False) -> Iterator[None]:
    """Answers probes until TensorFlow, which cannot start without its peers, takes the port."""
    done = threading.Event()

    def answer() -> None:
        while not done.is_set():
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                connection.settimeout(0.5)
                if connection.recv(1024) == _PREFACE:
                    connection.sendall(_PLACEHOLDER)

    with listen(task, is_local) as server:
        server.settimeout(0.05)
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def wait_for(tasks: Sequence[Task], timeout: float) -> None:
    """Waits until each task has answered, and meanwhile logs which have not."""
    start = reported = time.monotonic()
    while missing := {t: c for t, c in probe_all(tasks).items() if c not in (None, STARTING)}:
        now = time.monotonic()
        if now - start >= timeout:
            lines = [f"{t} did not start within {timeout:g} s: {c}." for t, c in missing.items()]
            raise ClusterError(
                "\n".join(lines) + "\nEvery task of the cluster must be running and reachable; "
                "--startup_timeout allows more time. To run them all here: "
                "strategy-utils launch --workers 2 -- CMD"
            )
        if now - reported >= _REPORT_SECONDS or (reported == start and now - start >= 2):
            reported = now
            names = "; ".join(f"{task}: {cause}" for task, cause in missing.items())
            if now - start < min(_USUAL_SECONDS, timeout / 4):
                log.info("Waiting for %s to start.", ", ".join(map(str, missing)))
            else:
                log.warning("Waiting for %s (%.0f s of %g).", names, now - start, timeout)
        tasks = list(missing)
        time.sleep(0.2)


def outlast_partitions(task: Task) -> None:
    """Turns off the TCP timeout of a running server, so that the heartbeat judges a silent peer.

    gRPC has Linux reset a server's connection when a reply has not been acknowledged for 20 s.
    TensorFlow has no option for that, and a collective cannot be tried again.
    """
    if not hasattr(socket, "TCP_USER_TIMEOUT"):
        return
    for _ in range(2):  # What is accepted after the first round inherits the listener's setting.
        for connection in sockets_on(task.port):
            with contextlib.suppress(OSError):  # It has been closed meanwhile.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def bypass_proxies(cluster: Cluster) -> None:
    """Lists the cluster's hosts in `no_grpc_proxy`, or gRPC would reach them through a proxy."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        listed = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy") or ""  # noqa: SIM112
        hosts = [*listed.split(","), "localhost", *(task.host for task in cluster.tasks)]
        os.environ["no_grpc_proxy"] = ",".join(dict.fromkeys(filter(None, hosts)))  # noqa: SIM112
