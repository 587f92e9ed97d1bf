import os
import platform
import re
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, threading
from strategy_utils.startup import allocator

allocator.limit_arenas(2)
everyone = threading.Barrier(6)
threads = [
    threading.Thread(target=lambda: (bytearray(10_000), everyone.wait(30))) for _ in range(6)
]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""
FREEING = """
import ctypes
from strategy_utils.startup import allocator

allocator.keep_freed_memory()
bytearray(20_000_000)
ctypes.CDLL(None).malloc_stats()
"""
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc's.")


def output_of(program, given):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")} | given
    command = [sys.executable, "-c", program]
    return subprocess.check_output(
        command, env=environment, stderr=subprocess.STDOUT, text=True, timeout=60
    )


@pytest.mark.parametrize(("given", "arenas"), [({}, 2), ({"MALLOC_ARENA_MAX": "4"}, 4)])
def test_threads_share_few_arenas_unless_the_user_has_chosen(given, arenas):
    assert output_of(PROGRAM, given).count("Arena ") == arenas


@pytest.mark.parametrize(
    ("given", "is_kept"),
    [
        ({}, True),
        ({"GLIBC_TUNABLES": "glibc.cpu.x86_non_temporal_threshold=0x100000"}, True),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=1000"}, False),
        ({"MALLOC_TRIM_THRESHOLD_": "1000"}, False),
    ],
)
def test_freed_memory_is_kept_unless_the_user_has_chosen(given, is_kept):
    held = re.search(r"system bytes += +(\d+)", output_of(FREEING, given))[1]
    assert (int(held) > 20_000_000) == is_kept
