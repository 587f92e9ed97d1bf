"""Runs string operations on the CPU, on several chunks at once, as each uses one core."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

HOST = "/device:CPU:0"  # No accelerator has string operations.
_THREADS = min(os.cpu_count() or 1, 4)  # Each holds a chunk in memory.

T = TypeVar("T")


def on_host(function: Callable[[int, int], T], ranges: Iterable[tuple[int, int]]) -> Iterator[T]:
    """Yields `function(start, count)` for each chunk, in order, computed in threads on the CPU."""
    with tf.device(HOST):
        device = tf.identity(0).device  # With the task, which another thread would not know.

    def run_on_device(start: int, count: int) -> T:
        with tf.device(device):
            return function(start, count)

    pending: collections.deque[Future[T]] = collections.deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for start, count in ranges:
            pending.append(pool.submit(run_on_device, start, count))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
