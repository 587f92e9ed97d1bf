"""Reading a `Source` step by step, and counting the position in it."""

import itertools
import time
import warnings
from typing import Any

from strategy_utils._compat.types import DataIterator, Spec
from strategy_utils.data import batches
from strategy_utils.data.agreement import BatchAgreement
from strategy_utils.data.comparing import different_data
from strategy_utils.data.places import Place
from strategy_utils.data.seeking import Seeker
from strategy_utils.data.sources import LocalReplicas, Source
from strategy_utils.data.streams import BatchStream
from strategy_utils.errors import UsageError
from strategy_utils.runtime import global_generators
from strategy_utils.runtime.jobs import Job


class Cursor:
    """Reads a source pass by pass, `width` batches a step. Every task makes each call.

    Attributes:
        passes, position, pauses: See `Place`.
        shapes: The shapes of the parts of some task's first sample.
        seconds_reading: How long `next_iterator` last took to read, compare and send batches.
    """

    def __init__(
        self, source: Source, width: int = 1, replicas: LocalReplicas | None = None
    ) -> None:
        """Reads nothing yet. With `replicas`, a step needs only their rows of a global batch."""
        self.source, self.width = source, width if source.per_replica else 1
        self.passes: list[int] = []
        self.position = self.pauses = 0
        self.shapes: list[list[int | None]] = []
        self.seconds_reading = 0.0
        self._replicas = replicas
        self._stream = BatchStream(source, self.width)
        self._agreement: BatchAgreement | None = None
        self._to_compare = 0  # The batches of the next call.
        self._allowed, self._fell_short = 0, False  # The last call's steps.
        self._is_first_step = False  # It is a call of its own, on every task.
        self._generators_before_look: Any = None

    @property
    def spec(self) -> Spec:
        """Returns the spec of a global batch, or with an input function that of a replica's."""
        return self._stream.spec

    @property
    def samples(self) -> list[batches.Batch]:
        """Returns the batches of one step, as far as this task has them."""
        return self._stream.samples

    @property
    def has_lost_order(self) -> bool:
        """Tells whether `set_state` fell back to another place, as the data's order has changed."""
        return self._seeker.has_lost_order

    @property
    def left(self) -> int | None:
        """Returns the number of steps to the end of the pass, if that is known."""
        return None if self.source.length is None else self.source.length - self.position

    @property
    def rows_differ(self) -> bool:
        """Tells whether a batch's parts differ in their number of rows, as nodes and edges do."""
        return len({tuple(shape[:1]) for shape in self.shapes}) > 1

    def batch_size(self) -> int | None:
        """Returns the data's batch size, if it is known. A short last batch does not count."""
        is_last = self.source.length is not None and self.position + 1 >= self.source.length
        is_sure = self.source.endless or not self.position or (self.source.length and not is_last)
        return self.source.batch_size or (self.shapes[0][0] if is_sure and self.shapes[0] else None)

    def start(self, job: Job) -> None:
        """Goes to the beginning."""
        self.set_state(job, Place())

    def look(self, job: Job, is_saved: bool = True) -> None:
        """Finds the spec, samples and shapes. `set_state` follows, and acts as if it came first."""
        generators = global_generators.get_state()
        self.set_state(job, Place(), is_saved)
        self._generators_before_look = generators

    def set_state(self, job: Job, place: Place, is_saved: bool = False) -> None:
        """Takes a new cursor to a place. Refuses data that is empty, or not the same on every task.

        Args:
            is_saved: Whether `get_state` will be called.
        """
        generators, self._generators_before_look = self._generators_before_look, None
        self._job, self._place, self._is_saved = job, place, is_saved
        if generators and place.is_beginning:
            self.source.reseed(place.seed)
            return
        self._stream.close()
        self._stream, self._agreement = BatchStream(self.source, self.width), None
        if generators:
            global_generators.set_state(generators)
        self._seeker = self._seeker_for(job, place)
        self.passes, self.pauses = list(place.passes), place.pauses
        self.position = self._seeker.seek(is_saved, self._replicas)
        self._compare_samples()
        is_read_by_all = not self.source.per_replica and not self.source.is_split
        if job.context.size > 1 and is_read_by_all and self.source.decodes:
            self._agreement = BatchAgreement(self.source, job, self.spec)
            self._stream.hold_for_comparing()

    def _seeker_for(self, job: Job, place: Place) -> Seeker:
        return Seeker(self.source, self._stream, job, place)

    def _compare_samples(self) -> None:
        local = [self.source.length, self._stream.sample_shapes(), bool(self._stream.ready)]
        lengths, shapes, are_ready = zip(*self._gather(local), strict=True)
        self._is_first_step = any(are_ready)
        if not any(shapes) and not self._place.passes and not self._place.position:
            raise UsageError(
                "The data is empty: it gave no batch. Check its files, filters and drop_remainder."
            )
        if len(set(lengths)) > 1:
            raise different_data(f"their data has {', '.join(map(str, lengths))} batches")
        self.shapes = max(shapes, key=len) or [list(x.shape) for x in batches.leaves(self.spec)]

    def read_whole_batches(self) -> None:
        """Begins again without a split, before any step has been taken."""
        self._replicas = None
        self.set_state(self._job, self._place, self._is_saved)

    def get_state(self, job: Job) -> Place:
        order = self._seeker.order()
        orders = self._gather(order) if self.source.per_replica else [order]
        return Place(self.source.seed, list(self.passes), self.position, self.pauses, orders)

    def _gather(self, value: Any) -> list[Any]:
        return self._job.communicator.all_gather_object("reading data", value)

    def bounded(self, steps: int) -> int:
        """Readies the next call, and returns how many of `steps` it may take."""
        stream = self._stream
        self.source.check(stream.is_unread)
        if self._agreement:
            self._agreement.before_reading(stream.is_unread)
        stream.is_unread = False
        if stream.iterator is None and self.position:
            stream.open(len(self.passes), self.position)
        elif stream.iterator is None:
            self._seeker.begin_pass(len(self.passes))
            self._begin_with_marked_batches()
        elif self._seeker.needs_epoch_mark(self.position):
            self._seeker.mark_epoch()
            self._begin_with_marked_batches()
        steps = steps if self.left is None else min(steps, self.left)
        if not self._agreement:
            steps = 1 if self._is_first_step else steps
        elif stream.ready:
            steps = min(steps, len(stream.ready))
        elif self._agreement.is_comparing:
            self._to_compare = steps = min(steps, self._agreement.limit)
        self._allowed = steps
        return steps

    def _begin_with_marked_batches(self) -> None:
        self._is_first_step = self._seeker.takes_marks
        if self._agreement and self._seeker.takes_marks:
            self._stream.hold_for_comparing()
            self._agreement.is_comparing = True

    def next_iterator(self) -> DataIterator:
        """Returns the iterator for the call that `bounded` has readied."""
        stream = self._stream
        count, self._to_compare, self.seconds_reading = self._to_compare, 0, 0.0
        if self._agreement and count:
            start = time.monotonic()
            local = list(itertools.islice(stream.upcoming(), count))
            del stream.ahead[: len(local)]
            stream.ready = self._agreement.agree(local, stream.upcoming)
            self.seconds_reading = time.monotonic() - start
        return stream.ready_iterator() if stream.ready or count else stream.iterator

    def advance(self, steps: int) -> None:
        """Counts steps that have been taken from the iterator."""
        self.position += steps
        self._fell_short = steps < self._allowed
        del self._stream.ready[: steps * self.width]
        self._is_first_step = False

    def pause(self) -> None:
        """Notes that an epoch has ended within the pass."""
        self.source.pause()
        self.pauses += 1
        self._seeker.end_epoch(self.position)

    def end_pass(self) -> None:
        is_at_end = self.left == 0 or (self._fell_short and self.source.pipeline is not None)
        self._stream.close(self.source.decodes and is_at_end)
        self._stream.is_unread, self._is_first_step = True, False
        if self._agreement:
            self._agreement.end_pass()
        self.source.close()
        self._seeker.end_pass()
        self.passes.append(self.position)
        self.position = 0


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
