"""A position in a `Source`."""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.datasets import dataset_of
from strategy_utils._compat.types import DataIterator, Spec
from strategy_utils.data import batches
from strategy_utils.data.agreement import BatchAgreement, different_data
from strategy_utils.data.sources import Source, untuned
from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import Job


@dataclasses.dataclass(frozen=True)
class Place:
    """A cursor's state. The default is the beginning.

    Attributes:
        seed: That of a source that shuffles itself.
        passes: The steps that each finished pass had.
        position: The steps taken in the current pass.
        pauses: How many epochs have ended within a pass.
        iterators: For each task, what lets it go on from there without reading again, if anything.
    """

    seed: int = 0
    passes: Sequence[int] = ()
    position: int = 0
    pauses: int = 0
    iterators: Sequence[Any] | None = None


class Cursor:
    """Reads a source pass by pass, `width` batches a step.

    Attributes:
        passes, position, pauses: As in `Place`.
        samples: The batches of one step, as far as this task has them.
        shapes: Those of the parts of some task's first sample.
        seconds_reading: How long `next_iterator` last took to read, compare and send batches.
    """

    def __init__(self, source: Source, width: int = 1) -> None:
        self.source, self.width = source, width if source.per_replica else 1
        self.passes: list[int] = []
        self.position = self.pauses = 0
        self.samples: list[batches.Batch] = []
        self.spec: Spec = None
        self.shapes: list[list[int | None]] = []
        self.seconds_reading = 0.0
        self._dataset: tf.data.Dataset | None = None
        self._iterator: DataIterator = None
        self._agreement: BatchAgreement | None = None
        # Batches that have been taken from the iterator: the next steps', and those after them.
        self._ready: list[batches.Batch] = []
        self._ahead: list[batches.Batch] = []
        self._wanted = 0
        self._is_unread = True
        self._is_first_step = False

    def start(self, job: Job) -> None:
        """Goes to the beginning."""
        self.set_state(job, Place())

    def set_state(self, job: Job, place: Place, is_saved: bool = False) -> None:
        """Takes a new cursor to a place. Refuses data that is empty, or not the same on every task.

        `is_saved`: whether `get_state` will be called.
        """
        self.source.prepare(place.seed, is_saved)
        for _ in range(place.pauses):
            self.pause()
        iterator = place.iterators[job.context.rank] if place.iterators else None
        self.seek(place.passes, place.position, iterator)
        shapes = [list(part.shape) for part in batches.leaves(self.samples[:1])]
        mine = [self.source.length, shapes, bool(self._ready)]
        everyones = job.communicator.all_gather_object("reading data", mine)
        lengths, held, are_ready = zip(*everyones, strict=True)
        self._is_first_step = any(are_ready)  # It is a call of its own, on every task.
        if not any(held) and not place.passes and not place.position:
            raise UsageError(
                "The data is empty: it gave no batch. Check its files, filters and drop_remainder."
            )
        if len(set(lengths)) > 1:
            raise different_data(f"their data has {', '.join(map(str, lengths))} batches")
        self.shapes = max(held, key=len) or [list(x.shape) for x in batches.leaves(self.spec)]
        if job.context.size > 1 and not self.source.per_replica and self.source.decodes:
            self._agreement = BatchAgreement(self.source, job, self.spec)
            self._ready, self._ahead = [], self._ready

    def seek(self, passes: Sequence[int], position: int, state: Any = None) -> None:
        """Goes there on this task, and looks at a batch.

        Unless the source can show one, the look uses the pass's own iterator: opening another
        would reshuffle the data.
        """
        self.passes, self.position = list(passes), position
        if isinstance(state, np.ndarray) and (restored := self.source.restore(state)):
            self._dataset, self._iterator = restored
        else:
            self.source.replay([steps * self.width for steps in passes])
            if shown := self.source.show():
                self.spec, self.samples = shown
                return
            if position and self.source.is_unseeded():
                log.warning(
                    "The order of an unseeded shuffle could not be restored, so the rest of this "
                    "pass is drawn anew. Give shuffle a seed to resume exactly."
                )
            self.position = max(position - 1, 0)
            self._open()
        assert self._dataset is not None
        self.spec = self._dataset.element_spec
        self.samples = list(itertools.islice(self._iterator, self.width))
        if self.position == position:
            self._ready = list(self.samples)
        self.position, self._is_unread = position, False

    def get_state(self, job: Job) -> Place:
        """Every task calls it."""
        iterators = self._iterator_states(job)
        return Place(self.source.seed, list(self.passes), self.position, self.pauses, iterators)

    def _iterator_states(self, job: Job) -> list[Any]:
        """Each task's iterator, if the source can go on from that without reading again."""
        own = []
        if self.source.can_save() and not self._ready and not self._ahead:
            if self._iterator is None:
                self._open()
            own = self.source.save(self._iterator)
        everyones = job.communicator.all_gather_tensors("saving the data's place", own)
        return [np.frombuffer(each[0].numpy(), np.uint8) if each else None for each in everyones]

    def batch_size(self) -> int | None:
        """If the data has one: a short last batch does not count."""
        is_last = self.source.length is not None and self.position + 1 >= self.source.length
        is_sure = self.source.endless or not self.position or (self.source.length and not is_last)
        return self.source.batch_size or (self.shapes[0][0] if is_sure and self.shapes[0] else None)

    @property
    def rows_differ(self) -> bool:
        """Between the parts of a batch, as a graph's nodes and edges do."""
        return len({tuple(shape[:1]) for shape in self.shapes}) > 1

    def bounded(self, steps: int) -> int:
        """How many of `steps` the next call may take. Every task calls it."""
        if self._agreement:
            self._agreement.before_reading(self._is_unread)
        self._is_unread = False
        if self._iterator is None:
            self._open()
        steps = steps if self.left is None else min(steps, self.left)
        if not self._agreement:
            return 1 if self._is_first_step else steps
        if self._ready:
            return min(steps, len(self._ready))
        if self._agreement.is_comparing:
            self._wanted = steps = min(steps, self._agreement.limit)
        return steps

    def next_iterator(self) -> DataIterator:
        """The iterator for that call."""
        wanted, self._wanted, self.seconds_reading = self._wanted, 0, 0.0
        if self._agreement and wanted:
            start = time.monotonic()
            own = list(itertools.islice(self._upcoming(), wanted))
            del self._ahead[: len(own)]
            self._ready = self._agreement.agree(own, self._upcoming())
            self.seconds_reading = time.monotonic() - start
        if self._ready:
            with tf.device("/device:CPU:0"):
                return iter(untuned(dataset_of(self._ready, self.spec)))
        assert self._dataset is not None
        return iter(self._dataset.take(0)) if wanted else self._iterator

    def _upcoming(self) -> Iterator[batches.Batch]:
        """This task's next batches. They stay in `_ahead`."""
        yield from list(self._ahead)
        for batch in self._iterator:
            self._ahead.append(batch)
            yield batch

    @property
    def left(self) -> int | None:
        """Steps to the end of the pass, if known."""
        return None if self.source.length is None else self.source.length - self.position

    def advance(self, steps: int) -> None:
        """Counts steps that have been taken from the iterator."""
        self.position += steps
        del self._ready[: steps * self.width]
        self._is_first_step = False

    def pause(self) -> None:
        """An epoch has ended within the pass."""
        self.source.pause()
        self.pauses += 1

    def end_pass(self) -> None:
        if self._iterator is not None and self.left == 0:
            self._iterator.get_next_as_optional()  # A cache is kept only once it has seen its end.
        self._iterator, self._ready, self._ahead = None, [], []
        self._is_unread, self._is_first_step = True, False
        if self._agreement:
            self._agreement.end_pass()
        self.source.close()
        self.passes.append(self.position)
        self.position = 0

    def _open(self) -> None:
        self._dataset = self.source.open(len(self.passes), self.position * self.width)
        self._iterator = iter(self._dataset)


def require_end(source: Source, job: Job, steps: int | None, name: str, or_warn: bool) -> None:
    """Refuses endless data unless `steps`, the argument called `name`, is given."""
    endless = job.communicator.all_gather_object("checking data", source.endless)
    source.endless = all(endless)  # Every task must trace the same loop.
    if any(endless) and steps is None:
        if not or_warn:
            raise UsageError(f"The data is endless (it repeats), so {name} is needed.")
        warnings.warn(
            f"The data is endless and {name} is not given, so only a callback can end this.",
            stacklevel=2,
        )
