"""Measures how much memory a device has left."""

import os
import socket
from pathlib import Path

import psutil
import tensorflow as tf

from strategy_utils._compat.allocators import memory_limit
from strategy_utils.runtime.jobs import job_of

_CGROUPS = Path("/sys/fs/cgroup")


def free_bytes(strategy: tf.distribute.Strategy) -> int:
    """Returns what each of this task's devices can still allocate. Every task calls it."""
    devices = strategy.extended.worker_devices
    hosts = job_of(strategy).communicator.all_gather_object(
        "measuring memory", socket.gethostname()
    )
    if "GPU" in devices[0]:
        return min(memory_limit(device) - _in_use(device) for device in devices)
    limit = os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB")
    if limit and os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("1", "true"):
        return ((int(limit) << 20) - _in_use("CPU:0")) // len(devices)
    tasks, used = hosts.count(socket.gethostname()), psutil.Process().memory_info().rss
    free = [psutil.virtual_memory().available, *(x - tasks * used for x in _cgroup_limits())]
    return min(free) // tasks // len(devices)


def _in_use(device: str) -> int:
    spec = tf.DeviceSpec.from_string(device)
    info = tf.config.experimental.get_memory_info(f"{spec.device_type}:{spec.device_index}")
    return info["current"]


def _cgroup_limits() -> list[int]:
    """Returns the limits that a container or a scheduler has put on this process's memory."""
    membership, files = Path("/proc/self/cgroup"), []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for folder in (path := Path(group.lstrip("/")), *path.parents):
            if not controllers:
                files.append(_CGROUPS / folder / "memory.max")
            elif controllers == "memory":
                files.append(_CGROUPS / "memory" / folder / "memory.limit_in_bytes")
    texts = (file.read_text().strip() for file in files if file.exists())
    return [int(text) for text in texts if text != "max"]
