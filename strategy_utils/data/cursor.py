"""A position in a `Source`."""

import collections
import itertools
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat.datasets import dataset_of
from strategy_utils._compat.types import DataIterator, Spec
from strategy_utils.data import batches
from strategy_utils.data.agreement import BatchAgreement
from strategy_utils.data.comparing import different_data
from strategy_utils.data.places import Mark, Place
from strategy_utils.data.sources import Beginning, Division, Source, untuned
from strategy_utils.errors import UsageError
from strategy_utils.runtime import global_generators
from strategy_utils.runtime.jobs import Job


class Cursor:
    """Reads a source pass by pass, `width` batches a step. Every task makes each call.

    Attributes:
        passes, position, pauses: As in `Place`.
        division: This task's part of each global batch, if a step needs no more.
        spec: That of a global batch, or with an input function that of a replica's.
        samples: The batches of one step, as far as this task has them.
        shapes: Those of the parts of some task's first such batch.
        has_lost_order: Whether the place was within a pass whose order could not be brought back.
            The cursor is then at the place's fallback.
        seconds_reading: How long `next_iterator` last took to read, compare and send batches.
    """

    def __init__(self, source: Source, width: int = 1, division: Division | None = None) -> None:
        self.source, self.width = source, width if source.per_replica else 1
        self.division = division
        self.passes: list[int] = []
        self.position = self.pauses = 0
        self.samples: list[batches.Batch] = []
        self.spec: Spec = None
        self.shapes: list[list[int | None]] = []
        self.has_lost_order = False
        self.seconds_reading = 0.0
        self._iterator: DataIterator = None
        self._agreement: BatchAgreement | None = None
        # Batches that have been taken from the iterator: the next steps', and those after them.
        self._ready: list[batches.Batch] = []
        self._ahead: list[batches.Batch] = []
        self._wanted = 0
        self._allowed, self._fell_short = 0, False  # The last call's steps.
        self._is_unread = True
        self._is_first_step = False
        self._is_marked = False
        self._mark: Mark | None = None
        # Where the last epoch that began within the pass did so, and its first batch.
        self._epoch_start = 0
        self._epoch_mark: Mark | None = None
        self._before_look: Any = None

    def start(self, job: Job) -> None:
        """Goes to the beginning."""
        self.set_state(job, Place())

    def look(self, job: Job, is_saved: bool = True) -> None:
        """Finds the spec, samples and shapes. `set_state` follows, and acts as if it came first."""
        before = global_generators.get_state()
        self.set_state(job, Place(), is_saved)
        self._before_look = before

    def set_state(self, job: Job, place: Place, is_saved: bool = False) -> None:
        """Takes a new cursor to a place. Refuses data that is empty, or not the same on every task.

        `is_saved`: whether `get_state` will be called.
        """
        before_look, self._before_look = self._before_look, None
        self._job, self._place, self._is_saved = job, place, is_saved
        if before_look and place.is_beginning:
            self.source.reseed(place.seed)
            return
        self._iterator, self._ready, self._ahead, self._agreement = None, [], [], None
        if before_look:
            global_generators.set_state(before_look)
        self._go_to(place)
        mine = [self.source.length, self._shapes_of_sample(), bool(self._ready)]
        lengths, held, are_ready = zip(*self._gather(mine), strict=True)
        self._is_first_step = any(are_ready)  # It is a call of its own, on every task.
        if not any(held) and not place.passes and not place.position:
            raise UsageError(
                "The data is empty: it gave no batch. Check its files, filters and drop_remainder."
            )
        if len(set(lengths)) > 1:
            raise different_data(f"their data has {', '.join(map(str, lengths))} batches")
        self.shapes = max(held, key=len) or [list(x.shape) for x in batches.leaves(self.spec)]
        is_read_by_all = not self.source.per_replica and not self.source.is_split
        if job.context.size > 1 and is_read_by_all and self.source.decodes:
            self._agreement = BatchAgreement(self.source, job, self.spec)
            self._ready, self._ahead = [], self._ready

    def read_whole_batches(self) -> None:
        """Begins again without a split, before any step has been taken."""
        self.division = None
        self.set_state(self._job, self._place, self._is_saved)

    def get_state(self, job: Job) -> Place:
        order = self._order()
        orders = self._gather(order) if self.source.per_replica else [order]
        return Place(self.source.seed, list(self.passes), self.position, self.pauses, orders)

    def _order(self) -> dict[str, Any]:
        epoch = [self._epoch_start, self._epoch_mark]
        return {"source": self.source.state(), "mark": self._mark, "epoch": epoch}

    # Finding a place.

    def _go_to(self, place: Place) -> None:
        context, source = self._job.context, self.source
        number = context.rank if source.per_replica else 0
        order = place.orders[number] if number < len(place.orders) else {}
        steps = sum(place.passes) + place.position
        beginning = Beginning(place.seed, self._is_saved, steps, order.get("source"), self.division)
        is_in_order = source.prepare(self._job, beginning)
        if source.per_replica and len(place.orders) not in (0, context.size):
            is_in_order = False
        are_in_order, are_steady = zip(*self._gather([is_in_order, source.is_steady]), strict=True)
        self._is_marked = self._is_saved and not all(are_steady)
        for _ in range(place.pauses - self.pauses):
            self.pause()
        self.passes = list(place.passes)
        self.position, self.has_lost_order = place.position, False
        self._epoch_start, epoch_mark = order.get("epoch", [0, None])
        self._epoch_mark = epoch_mark and Mark(*epoch_mark)
        if place.is_reordered or not self._all(are_in_order):
            self._fall_back()
            order = {}
        self.seek(order)
        self.has_lost_order |= self.position != place.position

    def _fall_back(self) -> None:
        self.has_lost_order = self.position > 0
        self.position = min(self._place.fallback, self.source.length or self._place.fallback)
        self._epoch_start, self._epoch_mark = self.position, None

    def seek(self, order: dict[str, Any]) -> None:
        """Opens the data at the position, and looks at a batch.

        Unless the source can show one, the look uses the pass's own iterator: opening another
        would reshuffle the data.
        """
        source, position = self.source, self.position
        source.replay([steps * self.width for steps in self.passes])
        self.spec, self.samples = (shown := source.show()) or (source.spec, [])
        if position and self.has_lost_order and self._is_marked:
            self._seek_by_reading(None)
        elif position and not self.has_lost_order and source.restored() is not None:
            self._iterator = source.restored()
            self._ready = self._look()
        elif position and self._is_marked and any(self._gather(bool(order.get("mark")))):
            self._seek_by_reading(Mark(*order["mark"]) if order.get("mark") else None)
        elif position and not shown:
            self._open(position - 1)
            self._look()
        elif not shown:
            self._begin_pass()
            self._ready = self._ready if self._is_marked else self._look()

    def _seek_by_reading(self, mark: Mark | None) -> None:
        """Goes on from the position only if the pass and the epoch begin as they began.

        Draws between two epochs, as by a callback, may have changed the order of the later one.
        """
        if mark:
            global_generators.set_state(mark.generators)
        self._begin_pass()
        if not self._are_alike(mark, self._mark):
            self._fall_back()
        if self.position and self.source.is_indexed:
            self._iterator, self._ready = None, []
            return
        reached, epoch_mark = 0, self._epoch_mark
        if epoch_mark:
            self._drop(reached := self._epoch_start)
            self._mark_epoch()
        if not self._are_alike(epoch_mark, self._epoch_mark):
            self.position, self.has_lost_order = reached, True
        self._drop(self.position - reached)

    def _are_alike(self, then: Mark | None, now: Mark | None) -> bool:
        return self._all(self._gather(then is None or now is None or then.shows_order_of(now)))

    def _drop(self, steps: int) -> None:
        """Reads past so many steps, of which the first has been looked at."""
        if steps:
            collections.deque(itertools.islice(self._iterator, (steps - 1) * self.width), 0)
            self._ready = []

    def _mark_epoch(self) -> None:
        if not self._ready and not self._ahead:
            self._ready = self._look()
        self._epoch_mark = Mark.of([], (self._ready or self._ahead)[:1])

    def _begin_pass(self) -> None:
        generators = global_generators.get_state() if self._is_marked else None
        self._open(0)
        if generators:
            self._ready = self._look()
            self._mark = Mark.of(generators, self._ready[:1])

    def _look(self) -> list[batches.Batch]:
        """Takes one step's batches from the iterator."""
        read = list(itertools.islice(self._iterator, self.width))
        self.samples = [rows for _, rows in read] if self.source.is_split else read or self.samples
        self._total = int(read[0][0].facts[0, 0]) if self.source.is_split and read else None
        self._is_unread = False
        return list(read)

    def _open(self, position: int) -> None:
        self._dataset = self.source.open(len(self.passes), position * self.width)
        self._iterator = iter(self._dataset)
        self.spec = self.spec or self._dataset.element_spec

    def _shapes_of_sample(self) -> list[list[int | None]]:
        shapes = [list(part.shape) for part in batches.leaves(self.samples[:1])]
        return [[self._total, *shape[1:]] for shape in shapes] if self.source.is_split else shapes

    def _gather(self, value: Any) -> list[Any]:
        return self._job.communicator.all_gather_object("reading data", value)

    def _all(self, everyones: Sequence[bool]) -> bool:
        """Where the tasks read the same data, the chief's order is the job's."""
        return all(everyones) if self.source.per_replica else everyones[0]

    # Reading.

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
        """How many of `steps` the next call may take."""
        self.source.check(self._is_unread)
        if self._agreement:
            self._agreement.before_reading(self._is_unread)
        self._is_unread = False
        if self._iterator is None and self.position:
            self._open(self.position)
        elif self._iterator is None:
            self._begin_pass()
            self._begin_with_marked()
        elif self._needs_epoch_mark():
            self._mark_epoch()
            self._begin_with_marked()
        steps = steps if self.left is None else min(steps, self.left)
        if not self._agreement:
            steps = 1 if self._is_first_step else steps
        elif self._ready:
            steps = min(steps, len(self._ready))
        elif self._agreement.is_comparing:
            self._wanted = steps = min(steps, self._agreement.limit)
        self._allowed = steps
        return steps

    def _needs_epoch_mark(self) -> bool:
        is_due = 0 < self._epoch_start == self.position and not self._epoch_mark
        return is_due and self._is_marked and not self.source.is_indexed

    def _begin_with_marked(self) -> None:
        """Has the next call begin with the batches that were taken for a mark, if any."""
        self._is_first_step = self._is_marked
        if self._agreement and self._is_marked:
            self._ready, self._ahead = [], self._ready + self._ahead
            self._agreement.is_comparing = True

    def next_iterator(self) -> DataIterator:
        """The iterator for that call."""
        wanted, self._wanted, self.seconds_reading = self._wanted, 0, 0.0
        if self._agreement and wanted:
            start = time.monotonic()
            own = list(itertools.islice(self._upcoming(), wanted))
            del self._ahead[: len(own)]
            self._ready = self._agreement.agree(own, self._upcoming)
            self.seconds_reading = time.monotonic() - start
        with tf.device("/device:CPU:0"):
            if self._ready:
                return iter(untuned(dataset_of(self._ready, self._iterator.element_spec)))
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
        self._fell_short = steps < self._allowed
        del self._ready[: steps * self.width]
        self._is_first_step = False

    def pause(self) -> None:
        """An epoch has ended within the pass."""
        self.source.pause()
        self.pauses += 1
        self._epoch_start, self._epoch_mark = self.position, None
        if self.source.is_indexed:  # It may have shuffled itself.
            self._mark = None

    def end_pass(self) -> None:
        if self.source.decodes and self._has_ended():
            self._release_in_background()
        self._iterator, self._ready, self._ahead, self._mark = None, [], [], None
        self._is_unread, self._is_first_step = True, False
        if self._agreement:
            self._agreement.end_pass()
        self.source.close()
        self.passes.append(self.position)
        self.position = self._epoch_start = 0
        self._epoch_mark = None

    def _has_ended(self) -> bool:
        """Asks an iterator that should be at its end. A cache is kept only once it has seen it."""
        is_due = self.left == 0 or (self._fell_short and self.source.pipeline is not None)
        if self._iterator is None or not is_due:
            return False
        return not self._iterator.get_next_as_optional().has_value()

    def _release_in_background(self) -> None:
        """Deleting an iterator waits for its tuner's thread. On a busy core that often misses the
        call to stop, and sleeps on for up to as long as the pass has taken, or a minute."""
        held, self._iterator = [self._iterator], None
        threading.Thread(target=held.clear, name="strategy_utils iterator", daemon=False).start()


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
