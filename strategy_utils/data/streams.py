"""The open iterator of a pass, with the batches that have been taken from it early."""

import collections
import itertools
import threading
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat.datasets import dataset_of
from strategy_utils._compat.types import DataIterator, Spec
from strategy_utils.data import batches
from strategy_utils.data.sources import Source, untuned


class BatchStream:
    """Holds a source's iterator, so that batches can be looked at before their steps.

    Attributes:
        width: How many batches a step takes.
        iterator: The pass's iterator, or None while no pass is open.
        ready: Batches that have left the iterator, and that the next steps must use.
        ahead: Batches that follow those, and that the tasks have yet to compare.
        spec: The spec of a global batch, or with an input function that of a replica's.
        samples: The batches of the last step that was looked at, as far as this task has them.
        is_unread: Whether nothing has been read of the pass.
    """

    def __init__(self, source: Source, width: int) -> None:
        self._source, self.width = source, width
        self.iterator: DataIterator = None
        self.ready: list[batches.Batch] = []
        self.ahead: list[batches.Batch] = []
        self.spec: Spec = source.spec
        self.samples: list[batches.Batch] = []
        self.is_unread = True
        self._global_rows: int | None = None

    def open(self, index: int, position: int) -> None:
        """Opens pass number `index`, after `position` steps."""
        self._dataset = self._source.open(index, position * self.width)
        self.iterator = iter(self._dataset)
        self.spec = self.spec or self._dataset.element_spec

    def take_samples(self) -> list[batches.Batch]:
        """Takes one step's batches from the iterator, and keeps them as the samples."""
        read = list(itertools.islice(self.iterator, self.width))
        if self._source.is_split:
            self.samples = [rows for _, rows in read]
            self._global_rows = int(read[0][0].size_and_hash[0, 0]) if read else None
        else:
            self.samples = list(read) or self.samples
        self.is_unread = False
        return read

    def peek(self) -> list[batches.Batch]:
        """Returns the next batch in a list that is empty at the end, and keeps it for its step."""
        if not self.ready and not self.ahead:
            self.ready = self.take_samples()
        return (self.ready or self.ahead)[:1]

    def drop(self, steps: int) -> None:
        """Reads past so many steps, of which the first has been peeked at."""
        if steps:
            collections.deque(itertools.islice(self.iterator, (steps - 1) * self.width), 0)
            self.ready = []

    def hold_for_comparing(self) -> None:
        """Keeps the ready batches from the steps until the tasks have compared them."""
        self.ready, self.ahead = [], self.ready + self.ahead

    def upcoming(self) -> Iterator[batches.Batch]:
        """Yields the batches that have not been compared yet, and keeps them in `ahead`."""
        yield from list(self.ahead)
        for batch in self.iterator:
            self.ahead.append(batch)
            yield batch

    def ready_iterator(self) -> DataIterator:
        """Returns an iterator over the ready batches alone."""
        with tf.device("/device:CPU:0"):
            if not self.ready:
                return iter(self._dataset.take(0))
            return iter(untuned(dataset_of(self.ready, self.iterator.element_spec)))

    def sample_shapes(self) -> list[list[int | None]]:
        """Returns the shapes of the first sample's parts, with the rows of the whole batch."""
        shapes = [list(part.shape) for part in batches.leaves(self.samples[:1])]
        if self._source.is_split:
            return [[self._global_rows, *shape[1:]] for shape in shapes]
        return shapes

    def close(self, is_at_end: bool = False) -> None:
        """Drops the iterator.

        Args:
            is_at_end: Whether it should have no batch left. It is then asked for one, since a cache
                is kept only once it has seen its end.
        """
        is_open = self.iterator is not None
        if is_open and is_at_end and not self.iterator.get_next_as_optional().has_value():
            # Deleting an iterator waits for its tuner's thread. On a busy core that often misses
            # the call to stop, and sleeps on for up to as long as the pass has taken, or a minute.
            held, self.iterator = [self.iterator], None
            threading.Thread(
                target=held.clear, name="strategy_utils iterator", daemon=False
            ).start()
        self.iterator, self.ready, self.ahead = None, [], []
