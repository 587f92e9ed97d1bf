"""Keeps a job whose addresses are all loopback out of other machines' reach.

TensorFlow's server listens on every interface whatever its address, and has no option for that.
Linux lets any user bind a socket to a device, from 5.7 on, also after it has begun to listen.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil

from strategy_utils.cluster import peers
from strategy_utils.cluster.spec import Cluster
from strategy_utils.logs import log

_SHARE_PORT = "TF_GRPC_REUSE_PORT"


@contextlib.contextmanager
def confining_server(cluster: Cluster) -> Iterator[None]:
    """Keeps the TensorFlow server that starts in the block to loopback, if the cluster is local.

    Starting may wait for the peers. Meanwhile a socket that answers nobody holds the port on
    each other address, and Linux prefers that to one which listens on all of them.
    """
    if not cluster.is_local:
        yield
        return
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not peers.can_bind_to_loopback():
        if cluster.is_chief:
            log.warning(
                "Other machines can reach this job's TensorFlow servers, which have no "
                "authentication: keeping them to loopback needs Linux 5.7. Use a firewall, or on "
                "Linux launch --private_network."
            )
        yield
        return
    with contextlib.ExitStack() as stack:
        for family, address in _outside_addresses():
            with contextlib.suppress(OSError):  # An address that is not in use cannot be bound.
                _block(stack, family, address, cluster.me.port)
        if _SHARE_PORT not in os.environ:
            os.environ[_SHARE_PORT] = "true"
            stack.callback(os.environ.pop, _SHARE_PORT)
        try:
            yield
        finally:
            for server in peers.sockets_on(cluster.me.port):
                if ipaddress.ip_address(server.getsockname()[0]).is_unspecified:
                    peers.bind_to_loopback(server)
                    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)


def _outside_addresses() -> Iterator[tuple[socket.AddressFamily, str]]:
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and not ipaddress.ip_address(entry.address).is_loopback:
                yield entry.family, entry.address


def _block(stack: contextlib.ExitStack, family: socket.AddressFamily, host: str, port: int) -> None:
    """Listens at one of this machine's addresses with a full queue, so that no client is heard."""
    address = socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)[0][4]
    blocker, filler = (stack.enter_context(socket.socket(family)) for _ in range(2))
    blocker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    blocker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    blocker.bind(address)
    blocker.listen(0)
    filler.settimeout(1)
    filler.connect(address)
