"""A position in a `Source`."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import DataIterator, Spec
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.data import batches
from strategy_utils.training.data.digests import different_data
from strategy_utils.training.data.sources import Source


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
    """

    def __init__(self, source: Source, width: int = 1) -> None:
        self.source, self.width = source, width if source.per_replica else 1
        self.passes: list[int] = []
        self.position = self.pauses = 0
        self.samples: list[batches.Batch] = []
        self.spec: Spec = None
        self.shapes: list[list[int | None]] = []
        self._iterator: DataIterator = None
        self._first_step: Any = None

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
        everyones = job.communicator.all_gather_object("reading data", [self.source.length, shapes])
        lengths, held = zip(*everyones, strict=True)
        if not any(held) and not place.passes and not place.position:
            raise UsageError(
                "The data is empty: it gave no batch. Check its files, filters and drop_remainder."
            )
        if len(set(lengths)) > 1:
            raise different_data(f"their data has {', '.join(map(str, lengths))} batches")
        self.shapes = max(held, key=len) or [list(x.shape) for x in batches.leaves(self.spec)]

    def seek(self, passes: Sequence[int], position: int, state: Any = None) -> None:
        """Goes there on this task, and looks at a batch.

        Unless the source can show one, the look uses the pass's own iterator: opening another
        would reshuffle the data.
        """
        self.passes, self.position = list(passes), position
        if isinstance(state, np.ndarray) and (restored := self.source.restore(state)):
            dataset, self._iterator = restored
        else:
            self.source.replay([steps * self.width for steps in passes])
            if shown := self.source.show():
                self.spec, self.samples = shown
                return
            self.position = max(position - 1, 0)
            dataset = self._open()
        self.spec, self.samples = (
            dataset.element_spec,
            [*itertools.islice(self._iterator, self.width)],
        )
        if self.position == position:
            # Starting from `take(0)` gives the same element type, and so the same trace.
            singles = map(tf.data.Dataset.from_tensors, self.samples)
            self._first_step = iter(
                functools.reduce(tf.data.Dataset.concatenate, singles, dataset.take(0))
            )
        self.position = position

    def get_state(self, job: Job) -> Place:
        """Every task calls it."""
        iterators = self._iterator_states(job)
        return Place(self.source.seed, list(self.passes), self.position, self.pauses, iterators)

    def _iterator_states(self, job: Job) -> list[Any]:
        """Each task's iterator, if the source can go on from that without reading again."""
        own = []
        if self.source.can_save() and self._first_step is None:
            self.bounded(1)
            own = self.source.save(self._iterator)
        everyones = job.communicator.all_gather_tensors("saving the data's place", own)
        return [np.frombuffer(each[0].numpy(), np.uint8) if each else None for each in everyones]

    def batch_size(self) -> int | None:
        """If the data has one: a short last batch does not count."""
        is_last = self.source.length is not None and self.position + 1 >= self.source.length
        is_sure = self.source.endless or not self.position or (self.source.length and not is_last)
        return self.source.batch_size or (self.shapes[0][0] if is_sure and self.shapes[0] else None)

    def bounded(self, steps: int) -> int:
        """How many of `steps` the next call may take."""
        if self._first_step is not None:
            return 1
        if self._iterator is None:
            self._open()
        return steps if self.left is None else min(steps, self.left)

    def next_iterator(self) -> Any:
        """The iterator for that call."""
        iterator, self._first_step = self._first_step, None
        return self._iterator if iterator is None else iterator

    @property
    def left(self) -> int | None:
        """Steps to the end of the pass, if known."""
        return None if self.source.length is None else self.source.length - self.position

    def advance(self, steps: int) -> None:
        """Counts steps that have been taken from the iterator."""
        self.position += steps

    def pause(self) -> None:
        """An epoch has ended within the pass."""
        self.source.pause()
        self.pauses += 1

    def end_pass(self) -> None:
        if self._iterator is not None and self.left == 0:
            self._iterator.get_next_as_optional()  # A cache is kept only once it has seen its end.
        self._iterator = self._first_step = None
        self.source.close()
        self.passes.append(self.position)
        self.position = 0

    def _open(self) -> tf.data.Dataset:
        dataset = self.source.open(len(self.passes), self.position * self.width)
        self._iterator = iter(dataset)
        return dataset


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
