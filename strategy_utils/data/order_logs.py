"""Comparing the order in which elements enter `shard`, where the pipelines do not show it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.datasets import Stage
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils.data import batches, share_checks


class OrderLog:
    """Keeps hashes of the elements that have entered a `shard`, until they are compared."""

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
