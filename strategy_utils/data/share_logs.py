"""Comparing what an input function's workers read, where their pipelines do not show it."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.datasets import Stage
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils.data import batches, hashes, share_checks
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job

_MOST_BYTES = 8 << 20  # The hashes of a million rows.


class OrderLog:
    """The hashes of the elements that have entered a `shard`, and have not been compared yet."""

    def __init__(self) -> None:
        self._hashes: list[int] = []

    def tap(self, stage: Stage) -> Stage:
        """Returns the stage, whose elements are logged from now on."""

        def record(value: np.ndarray) -> np.bool_:
            self._hashes.append(int(value))
            return np.True_

        def logged(*element: Any) -> tf.Tensor:
            is_kept = tf.numpy_function(record, [batches.fingerprint(element)], tf.bool)
            return tf.ensure_shape(is_kept, [])

        return stage.then(lambda data: data.filter(do_not_convert(logged)))

    def clear(self) -> None:
        self._hashes.clear()

    @staticmethod
    def compare(shares: list[dict[str, "OrderLog"]], gather: Callable[[list], list]) -> None:
        """Refuses workers whose logs of the same data differ, as far as all have read it."""
        lengths = gather([{data: len(x._hashes) for data, x in logs.items()} for logs in shares])
        read = {
            data: min(x[data] for x in lengths if data in x) for each in lengths for data in each
        }
        digests = gather(
            [{data: x._take(read[data]) for data, x in logs.items()} for logs in shares]
        )
        if any(len({each[data] for each in digests if data in each}) > 1 for data in read):
            raise share_checks.other_orders("the workers have read different elements")

    def _take(self, count: int) -> int:
        digest = hash(tuple(self._hashes[:count]))
        del self._hashes[:count]
        return digest


class RowLog:
    """The hashes of the rows in the first epoch of a share that no `shard` has cut out.

    Of very many rows it keeps those with the lowest hashes, which are the same rows in any share.
    Every task compares.
    """

    def __init__(self, job: Job, batches_per_epoch: int | None) -> None:
        self._job, self._limit = job, batches_per_epoch or tf.int64.max
        self._rows, self._first = bytearray(), b""
        self._highest = np.iinfo(np.uint64).max
        self._has_compared = False

    def tap(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the dataset, whose batches are logged in place of any earlier ones."""
        self._rows = rows = bytearray()

        def record(*parts: Any) -> bool:
            if len({part.shape[:1] for part in parts}) == 1:
                rows.extend(_up_to(self._highest, hashes.of_rows(parts).tobytes()))
                self._first = self._first or bytes(rows)
            if len(rows) > _MOST_BYTES:
                self._highest //= 2
                rows[:] = _up_to(self._highest, bytes(rows))
            return True

        def logged(number: tf.Tensor, batch: batches.Batch) -> tf.Tensor:
            def log() -> tf.Tensor:
                return tf.ensure_shape(tf.py_function(record, batches.leaves(batch), tf.bool), [])

            return tf.cond(number < self._limit, log, lambda: tf.constant(True))

        numbered = dataset.enumerate().filter(do_not_convert(logged))
        self._tapped = numbered.map(do_not_convert(lambda _, batch: batch))
        return self._tapped

    def compare_first(self) -> None:
        """Refuses workers that begin with the same rows, as soon as any has read some."""
        if not self._has_compared:
            self._has_compared = self._compare(self._first, or_warn=False)

    def compare_all(self) -> bool:
        """Refuses workers that have read the same rows. Tells whether any has read some."""
        return self._compare(bytes(self._rows), or_warn=True)

    def _compare(self, read: bytes, or_warn: bool) -> bool:
        """Data may hold equal examples. Those are about as often in one share as in two."""
        communicator = self._job.communicator
        highest = min(communicator.all_gather_object("comparing shares", self._highest))
        with tf.device("/device:CPU:0"):
            mine = tf.constant(np.frombuffer(_up_to(highest, read), np.int64))
        gathered = communicator.all_gather_tensors("comparing shares", [mine])
        shares = [rows.numpy() for (rows,) in gathered]
        distinct, workers = [np.unique(rows) for rows in shares], len(shares)
        count, distinct_count = sum(map(len, shares)), sum(map(len, distinct))
        within = count - distinct_count
        across = distinct_count - len(np.unique(np.concatenate(distinct)))
        are_alike = len(distinct[0]) > 1 and all(np.array_equal(x, shares[0]) for x in shares)
        message = (
            f"The input function's shares overlap: of {count} examples, {across} were "
            f"given to more than one worker. Give each its own share: {share_checks.SHARD}."
        )
        by_chance = 2 * workers * within + np.clip(count // 16, 2 * workers, 16 * workers)
        if across > by_chance or (are_alike and (or_warn or not within)):
            raise UsageError(message)
        if across and not within and or_warn:
            warnings.warn(message, stacklevel=2)
        return bool(count)


def _up_to(highest: int, read: bytes) -> bytes:
    """Returns those of the 64-bit hashes that are no higher."""
    rows = np.frombuffer(read, np.uint64)
    return rows[rows <= np.uint64(highest)].tobytes()
