"""Arrays in memory, as a source."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils.data import batches, hashes
from strategy_utils.data.fingerprints import Fingerprint
from strategy_utils.data.sources import Source, untuned
from strategy_utils.errors import UsageError


class ArraySource(Source):
    """Batches arrays in memory. They are never copied into a graph, so they may exceed 2 GB."""

    batch_size: int

    def __init__(self, data: Any, batch_size: int, shuffle: bool | str) -> None:
        sizes = {int(batches.rows(part)) for part in batches.leaves(data)}
        if len(sizes) != 1:
            raise UsageError(
                f"x, y and sample_weight differ in their number of rows: {sorted(sizes)}."
            )
        self._rows, self.batch_size, self._shuffle = sizes.pop(), batch_size, shuffle
        self.length = -(-self._rows // batch_size)
        values = sum(part.shape.num_elements() for part in batches.components(data))
        is_large = values * batch_size > self._rows * 2**15  # Else a second thread costs more.
        self._spec, self._parts = batches.any_size(batches.spec_of(data)), batches.components(data)
        self._settings = (batch_size, self._rows % batch_size == 0, is_large)

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        order, random = np.arange(self._rows), np.random.default_rng([self.seed, index])
        if self._shuffle == "batch":
            for start in range(0, self._rows, self.batch_size):
                random.shuffle(order[start : start + self.batch_size])
        elif self._shuffle:
            random.shuffle(order)
        return self._batches(order[skip * self.batch_size :])

    def _batches(self, order: np.ndarray) -> tf.data.Dataset:
        with tf.device("/device:CPU:0"):
            read = _array_reader(_SpecKey(self._spec), *self._settings)
            return untuned(read(tf.constant(order), *self._parts))

    def show(self) -> tuple[Any, list[batches.Batch]]:
        dataset = self._batches(np.arange(min(self._rows, self.batch_size)))
        return dataset.element_spec, list(dataset)

    def runs_python(self) -> bool:
        return False

    @functools.cached_property
    def _hashes(self) -> np.ndarray:
        return hashes.of_rows(batches.leaves(batches.from_components(self._spec, self._parts)))

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of("arrays", self._hashes)

    def state(self) -> int:
        return self._order_of_rows

    @functools.cached_property
    def _order_of_rows(self) -> int:
        return hashes.in_order(self._hashes)

    def order(self) -> Any:
        return ["arrays", self._rows, self.batch_size, self._shuffle]


class _SpecKey:
    """Makes a nest of specs a cache's key."""

    def __init__(self, nest: Nest) -> None:
        self.nest, self._text = nest, repr(nest)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SpecKey) and self._text == other._text


@functools.lru_cache(64)
def _array_reader(spec: _SpecKey, batch_size: int, is_even: bool, prefetches: bool) -> Any:
    """Returns a function from an order of rows and the arrays to a dataset of their batches.

    Tracing it takes longer than a small `predict`, so it is kept.
    """

    def read(order: tf.Tensor, *parts: tf.Tensor) -> tf.data.Dataset:
        data = batches.from_components(spec.nest, list(parts))
        if is_even:
            indices = tf.data.Dataset.from_tensor_slices(tf.reshape(order, [-1, batch_size]))
        else:
            starts = tf.data.Dataset.range(0, tf.size(order, tf.int64), batch_size)
            indices = starts.map(do_not_convert(lambda at: order[at : at + batch_size]))
        dataset = indices.map(
            do_not_convert(lambda rows: batches.map_parts(lambda part: _gather(part, rows), data))
        )
        return dataset.prefetch(2) if prefetches else dataset

    signature = [tf.TensorSpec([None], tf.int64), *batches.components(spec.nest)]
    return tf.function(read, autograph=False).get_concrete_function(*signature)


def _gather(part: AnyTensor, indices: tf.Tensor) -> Any:
    if not isinstance(part, tf.SparseTensor):
        return tf.gather(part, indices)
    starts, stops = (
        tf.searchsorted(part.indices[:, 0], indices, side) for side in ("left", "right")
    )
    entries = tf.ragged.range(starts, stops)
    rest = tf.gather(part.indices[:, 1:], entries.values)
    taken = tf.SparseTensor(
        tf.concat([entries.value_rowids()[:, None], rest], 1),
        tf.gather(part.values, entries.values),
        tf.concat([tf.shape(indices, tf.int64), part.dense_shape[1:]], 0),
    )
    taken.set_shape([None, *part.shape[1:]])
    return taken
