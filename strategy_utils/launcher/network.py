"""Makes a network namespace for a local cluster, which no process outside it can reach.

This file also runs as the process that holds the namespace, until its input ends. Tasks enter
it one by one, so the launcher stays where it is, even if it is a notebook's kernel.
"""

import contextlib
import os
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator

from strategy_utils.errors import UsageError

_NEEDS = "--private_network needs Linux's `unshare` and `nsenter`, and user namespaces"


@contextlib.contextmanager
def private_network() -> Iterator[list[str]]:
    """Yields what to put before a command to run it in a new network with only a loopback."""
    if missing := [tool for tool in ("unshare", "nsenter") if not shutil.which(tool)]:
        raise UsageError(f"{_NEEDS}: {missing[0]} is not on the PATH. Install util-linux.")
    unshare, nsenter = ["unshare", "--net"], ["nsenter", "--net"]
    if os.geteuid() != 0:
        unshare += ["--map-root-user"]
        nsenter += ["--user", "--preserve-credentials"]
    with subprocess.Popen(
        [*unshare, sys.executable, "-P", "-m", __name__],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as holder:
        assert holder.stdout and holder.stderr
        if not holder.stdout.readline():
            raise UsageError(f"{_NEEDS}: {holder.stderr.read().strip()}")
        yield [*nsenter, f"--target={holder.pid}", "--"]


def _bring_up_loopback() -> None:
    import fcntl  # Windows has none.

    set_flags, up = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP, so that `ip` need not be installed.
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


if __name__ == "__main__":
    _bring_up_loopback()
    print("ready", flush=True)
    sys.stdin.read()
