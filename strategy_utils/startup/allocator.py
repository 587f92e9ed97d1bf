"""Keeps the memory that a worker has freed within reach of all its threads.

glibc spreads threads over up to eight arenas for each core, and an arena keeps what is freed in it.
Gradients pass through many of gRPC's threads, so together the arenas hold copies of the weights.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From malloc.h.


def limit_arenas(count: int) -> None:
    """Limits glibc's arenas, unless the environment does. It must precede TensorFlow's threads."""
    is_given = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.getenv("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_given:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, count)


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's buffers to the system, unless the environment sets that.

    The next step would fault each page in again, which costs more than sending it.
    """
    is_given = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & set(os.environ)
    if (
        platform.libc_ver()[0] != "glibc"
        or is_given
        or "threshold" in os.getenv("GLIBC_TUNABLES", "")
    ):
        return
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
