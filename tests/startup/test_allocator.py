import os
import platform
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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has arenas.")
@pytest.mark.parametrize(("given", "arenas"), [({}, 2), ({"MALLOC_ARENA_MAX": "4"}, 4)])
def test_threads_share_few_arenas_unless_the_user_has_chosen(given, arenas):
    environment = {k: v for k, v in os.environ.items() if k != "MALLOC_ARENA_MAX"} | given
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=environment,
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    assert done.stderr.count("Arena ") == arenas
