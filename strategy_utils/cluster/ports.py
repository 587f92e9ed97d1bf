"""Derives ports for schedulers that give none. Every task of a job works out the same ones."""

import zlib

# Below Kubernetes's node ports (30000 up) and the ephemeral ports (32768 up on Linux).
PORTS = range(10_000, 30_000)


def job_ports(job: str, count: int) -> list[int]:
    """Returns `count` ports that depend only on `job`, so that concurrent jobs rarely clash."""
    first = zlib.crc32(job.encode(errors="replace"))
    return [PORTS[(first + offset) % len(PORTS)] for offset in range(count)]
