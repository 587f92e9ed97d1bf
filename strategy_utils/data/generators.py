"""Batches that Python code makes, as sources."""

import collections
import itertools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import keras_data
from strategy_utils.data import batches, hashes
from strategy_utils.data.sources import Randomness, Source
from strategy_utils.errors import UsageError


class _PythonSource(Source):
    """Reads batches that Python code makes. Their types are read off the first two."""

    decodes = True
    is_steady = False

    def __init__(
        self, samples: list[Any], prepare: Callable[[Any], Any], has_loose_shapes: bool
    ) -> None:
        if not samples:
            raise UsageError("The data is empty: it gave no batch.")
        self._prepare, self._sample = prepare, samples[0]
        first, last = (batches.spec_of(prepare(sample)) for sample in (samples[0], samples[-1]))
        common = batches.map_parts(lambda a, b: a.most_specific_common_supertype([b]), first, last)
        self._spec = batches.any_size(common, lambda axis: axis > 0 and not has_loose_shapes)

    def show(self) -> tuple[Any, list[batches.Batch]]:
        return self._spec, [self._prepare(self._sample)]

    def _dataset(self, items: Callable[[], Iterator[Any]]) -> tf.data.Dataset:
        return tf.data.Dataset.from_generator(
            lambda: map(self._prepare, items()), output_signature=self._spec
        )


class PyDatasetSource(_PythonSource):
    """Reads a `keras.utils.PyDataset` or `Sequence`."""

    is_indexed = True

    def __init__(
        self, data: Any, shuffle: bool, prepare: Callable[[Any], Any], has_loose_shapes: bool
    ) -> None:
        self._data, self._shuffle = data, shuffle
        self._begun: int | None = None
        self.length = keras_data.py_dataset_length(data)
        self.endless = self.length is None
        count = 2 if self.length is None else min(2, self.length)
        super().__init__([data[index] for index in range(count)], prepare, has_loose_shapes)
        if getattr(data, "use_multiprocessing", False):
            warnings.warn("The PyDataset's workers are threads here, not processes.", stacklevel=2)

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        if index != self._begun:
            getattr(self._data, "on_epoch_begin", lambda: None)()
        self._begun = index
        if not self.endless:
            self.length = keras_data.py_dataset_length(self._data)
        order = list(range(self.length or 0))
        if self._shuffle:
            np.random.default_rng([self.seed, index]).shuffle(order)
        return self._dataset(
            lambda: self._read(itertools.count(skip) if self.endless else iter(order[skip:]))
        ).prefetch(1)

    def _read(self, indices: Iterator[int]) -> Iterator[Any]:
        workers = getattr(self._data, "workers", 1)
        if workers <= 1:
            yield from (self._data[index] for index in indices)
            return
        waiting: collections.deque[Future[Any]] = collections.deque()
        with ThreadPoolExecutor(workers) as pool:
            for index in indices:
                waiting.append(pool.submit(self._data.__getitem__, index))
                if len(waiting) > max(workers, self._data.max_queue_size):
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def close(self) -> None:
        self._data.on_epoch_end()

    def pause(self) -> None:
        self._data.on_epoch_end()
        getattr(self._data, "on_epoch_begin", lambda: None)()

    def replay(self, lengths: list[int]) -> None:
        for _ in lengths:
            getattr(self._data, "on_epoch_begin", lambda: None)()
            self.close()

    def order(self) -> Any:
        return ["PyDataset", self.length, self._shuffle]

    def randomness(self) -> Randomness:
        return Randomness(is_random=True, is_opaque=True)

    def examples_hash(self) -> int | None:
        if self.length is None:
            return None
        return hashes.of_examples(map(self._prepare, self._read(iter(range(self.length)))))


class GeneratorSource(_PythonSource):
    """Reads a Python iterator once. Each pass goes on where the last one stopped."""

    def __init__(
        self, items: Iterator[Any], prepare: Callable[[Any], Any], has_loose_shapes: bool
    ) -> None:
        samples = list(itertools.islice(items, 2))
        super().__init__(samples, prepare, has_loose_shapes)
        self._items = itertools.chain(samples, items)

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return self._dataset(lambda: itertools.islice(self._items, skip, None)).with_options(
            options
        )

    def replay(self, lengths: list[int]) -> None:
        collections.deque(itertools.islice(self._items, sum(lengths)), maxlen=0)

    def may_repeat(self) -> bool:
        return True

    def randomness(self) -> Randomness:
        return Randomness(is_random=True, is_opaque=True, reads_ahead=False)
