"""Keeps the memory that a worker has freed within reach of all its threads.

glibc spreads threads over up to eight arenas for each core, and an arena keeps what is freed in it.
Gradients pass through many of gRPC's threads, so together the arenas hold copies of the weights.
"""

import ctypes
import os
import platform

# The numbers of `mallopt`'s parameters, from malloc.h.
_PARAMETERS = {"trim_threshold": -1, "mmap_threshold": -3, "arena_max": -8}


def limit_arenas(count: int) -> None:
    """Limits glibc's arenas, unless the environment does. It must precede TensorFlow's threads."""
    _set_unless_given(arena_max=count)


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's buffers to the system, unless the environment sets that.

    The next step would fault each page in again, which costs more than sending it. 32 MB is the
    largest block that glibc will keep.
    """
    _set_unless_given(trim_threshold=1 << 30, mmap_threshold=32 << 20)


def _set_unless_given(**settings: int) -> None:
    variables = {name.removesuffix("_") for name in os.environ}
    tunables = os.getenv("GLIBC_TUNABLES", "")
    is_given = any(
        f"MALLOC_{name.upper()}" in variables or f"glibc.malloc.{name}" in tunables
        for name in settings
    )
    if platform.libc_ver()[0] == "glibc" and not is_given:
        for name, value in settings.items():
            ctypes.CDLL(None).mallopt(_PARAMETERS[name], value)
