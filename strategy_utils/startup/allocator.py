"""Keeps the memory that a worker has freed within reach of all its threads.

glibc spreads threads over up to eight arenas for each core, and an arena keeps what is freed in it.
Gradients pass through many of gRPC's threads, so together the arenas hold copies of the weights.
"""

import ctypes
import os
import platform

_M_ARENA_MAX = -8  # From malloc.h.


def limit_arenas(count: int) -> None:
    """Limits glibc's arenas, unless the environment does. It must precede TensorFlow's threads."""
    is_given = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.getenv("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_given:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, count)
