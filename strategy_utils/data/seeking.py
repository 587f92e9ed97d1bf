"""Finding a stored place in a source again, and noticing when its order has changed."""

from collections.abc import Sequence
from typing import Any

from strategy_utils.data.places import OrderMark, Place
from strategy_utils.data.sources import Beginning, LocalReplicas, Source
from strategy_utils.data.streams import BatchStream
from strategy_utils.runtime import global_generators
from strategy_utils.runtime.jobs import Job


class Seeker:
    """Takes a stream to a place, and keeps what a later run needs to do the same.

    Seeds decide the order of most sources. For any other, such as a generator, the first batch of
    each pass and epoch is marked, and a resumed run must read the same. Every task makes each call.

    Attributes:
        takes_marks: Whether those batches are marked.
        has_lost_order: Whether the place was within a pass whose order could not be brought back.
            The stream is then at the place's fallback.
    """

    def __init__(self, source: Source, stream: BatchStream, job: Job, place: Place) -> None:
        self._source, self._stream, self._job, self._place = source, stream, job, place
        self._position = place.position
        self.takes_marks = self.has_lost_order = False
        self._pass_mark: OrderMark | None = None
        # Where the last epoch that began within the pass did so, and its first batch.
        self._epoch_start = 0
        self._epoch_mark: OrderMark | None = None

    def order(self) -> dict[str, Any]:
        """Returns this task's entry of `Place.orders`."""
        epoch = [self._epoch_start, self._epoch_mark]
        return {"source": self._source.state(), "mark": self._pass_mark, "epoch": epoch}

    def seek(self, is_saved: bool, replicas: LocalReplicas | None) -> int:
        """Goes to the place, or else to its fallback, and returns the position in the pass."""
        context, source, place = self._job.context, self._source, self._place
        number = context.rank if source.per_replica else 0
        order = place.orders[number] if number < len(place.orders) else {}
        steps = sum(place.passes) + place.position
        beginning = Beginning(place.seed, is_saved, steps, order.get("source"), replicas)
        is_in_order = source.prepare(self._job, beginning)
        if source.per_replica and len(place.orders) not in (0, context.size):
            is_in_order = False
        are_in_order, are_steady = zip(*self._gather([is_in_order, source.is_steady]), strict=True)
        self.takes_marks = is_saved and not all(are_steady)
        for _ in range(place.pauses):
            source.pause()
        self._epoch_start, epoch_mark = order.get("epoch", [0, None])
        self._epoch_mark = epoch_mark and OrderMark(*epoch_mark)
        if place.is_reordered or not self._holds_for_job(are_in_order):
            self._fall_back()
            source.skip_rows(place.fallback_rows)
            order = {}
        self._open_at_position(order)
        self.has_lost_order |= self._position != place.position
        return self._position

    def _fall_back(self) -> None:
        self.has_lost_order, fallback = self._position > 0, self._place.fallback
        self._position = min(fallback, self._source.length or fallback)
        self._epoch_start, self._epoch_mark = self._position, None

    def _open_at_position(self, order: dict[str, Any]) -> None:
        """Opens the data at the position, and takes a sample.

        Unless the source can show one, the sample comes from the pass's own iterator: opening
        another would reshuffle the data.
        """
        source, stream, position = self._source, self._stream, self._position
        index = len(self._place.passes)
        source.replay([steps * stream.width for steps in self._place.passes])
        if shown := source.show():
            stream.spec, stream.samples = shown
        if position and self.has_lost_order and self.takes_marks:
            self._seek_by_reading(None)
        elif position and not self.has_lost_order and source.restored() is not None:
            stream.iterator = source.restored()
            stream.peek()
        elif position and self.takes_marks and any(self._gather(bool(order.get("mark")))):
            self._seek_by_reading(OrderMark(*order["mark"]) if order.get("mark") else None)
        elif position and not shown:
            stream.open(index, position - 1)
            stream.take_samples()
        elif not shown:
            self.begin_pass(index)
            if not self.takes_marks:
                stream.peek()

    def _seek_by_reading(self, pass_mark: OrderMark | None) -> None:
        """Goes on from the position only if the pass and the epoch begin as they began.

        Draws between two epochs, as by a callback, may have changed the order of the later one.
        """
        if pass_mark:
            global_generators.set_state(pass_mark.generators)
        self.begin_pass(len(self._place.passes))
        if not self._are_alike(pass_mark, self._pass_mark):
            self._fall_back()
        if self._position and self._source.is_indexed:
            self._stream.close()
            return
        reached, epoch_mark = 0, self._epoch_mark
        if epoch_mark:
            self._stream.drop(reached := self._epoch_start)
            self.mark_epoch()
        if not self._are_alike(epoch_mark, self._epoch_mark):
            self._position, self.has_lost_order = reached, True
        self._stream.drop(self._position - reached)

    def _are_alike(self, then: OrderMark | None, now: OrderMark | None) -> bool:
        are_alike = then is None or now is None or then.shows_order_of(now)
        return self._holds_for_job(self._gather(are_alike))

    def _gather(self, value: Any) -> list[Any]:
        return self._job.communicator.all_gather_object("reading data", value)

    def _holds_for_job(self, by_task: Sequence[bool]) -> bool:
        """Joins the tasks' verdicts. Where they read the same data, the chief's order counts."""
        return all(by_task) if self._source.per_replica else by_task[0]

    # Marking, as the data is read.

    def begin_pass(self, index: int) -> None:
        """Opens pass number `index` at its beginning."""
        generators = global_generators.get_state() if self.takes_marks else None
        self._stream.open(index, 0)
        if generators:
            self._pass_mark = OrderMark.of(generators, self._stream.peek())

    def needs_epoch_mark(self, position: int) -> bool:
        """Tells whether an epoch begins at this position, and its first batch must be marked."""
        is_due = 0 < self._epoch_start == position and not self._epoch_mark
        return is_due and self.takes_marks and not self._source.is_indexed

    def mark_epoch(self) -> None:
        self._epoch_mark = OrderMark.of([], self._stream.peek())

    def end_epoch(self, position: int) -> None:
        """Notes that an epoch has ended within the pass."""
        self._epoch_start, self._epoch_mark = position, None
        if self._source.is_indexed:  # It may have shuffled itself.
            self._pass_mark = None

    def end_pass(self) -> None:
        self._epoch_start, self._epoch_mark, self._pass_mark = 0, None, None
