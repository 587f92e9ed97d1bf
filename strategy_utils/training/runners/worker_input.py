"""Reads each parameter-server worker's share of the data, on that worker where possible."""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.datasets import Stage, seeds_of
from strategy_utils._compat.types import DataIterator
from strategy_utils.data import batches, pipelines, skipping
from strategy_utils.data.batches import Batch
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.datasets import DatasetSource, salt_of
from strategy_utils.data.own_shares import OwnShares
from strategy_utils.data.places import OrderMark, Place
from strategy_utils.data.seeking import Seeker
from strategy_utils.data.streams import BatchStream
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import Job


class WorkerInput:
    """Reads one worker's share of the data, and counts the position in it.

    Attributes:
        device: Its worker while it is read there, and None while the chief reads it.
        position: The batches taken in this pass.
    """

    def __init__(self, shares: OwnShares, number: int) -> None:
        self.number, self._shares, self._source = number, shares, shares.shares[number]
        self.spec = self._source.spec
        self.position, self.has_ended = 0, False
        self.device: str | None = None
        self.obstacle: str | None = None
        self._graph: tf.Tensor | None = None
        self._remote: tf.data.Dataset | None = None
        self._iterator: DataIterator = None
        self._passes = 0  # Those that have ended.
        self._starts = {"chief": 0, "worker": 0}  # How often each copy of the dataset was opened.
        self._worker = f"/job:worker/task:{number}/device:CPU:0"

    def show(self) -> list[Batch]:
        """Returns the first batch in a list, and finds out whether the worker can read it."""
        if not isinstance(self._source, DatasetSource):
            self.obstacle = "it is not a tf.data.Dataset"
            self.spec, samples = self._source.show() or (None, [])
            return samples
        pipeline = self._source.copy
        if pipelines.runs_python(pipeline):
            self.obstacle = "it runs Python code"
        elif pipelines.reads_variables(pipeline):
            self.obstacle = "it reads a variable"
        elif any(x.arguments is None and seeds_of(x.dataset) == [0, 0] for x in pipeline.walk()):
            self.obstacle = "only the chief knows the order of an unseeded shuffle in it"
        else:
            try:
                self._graph = tf_compat.graph_of(self._copy())
                with tf_compat.own_executor(self.number), tf.device(self._worker):
                    graph = tf.identity(self._graph)  # It may hold data, so it is sent once.
                    # Not `next`, whose error at the end TensorFlow prints as a traceback.
                    optional = iter(self._on_worker(graph).take(1)).get_next_as_optional()
                    first = [optional.get_value()] if optional.has_value() else []
                    self._remote = self._on_worker(graph)  # One that no look has shuffled.
                    return first
            except tf.errors.OpError as error:
                self.obstacle = error.message.split("\n")[0].rpartition("}} ")[2][:200]
        return list(self._copy().take(1))

    def iterator(self) -> DataIterator:
        if self._iterator is None:
            self._open(None if self.obstacle else self._worker)
        return self._iterator

    def _open(self, device: str | None) -> None:
        """Opens the share at its position, on its worker's device or else on the chief."""
        self.device, source = device, self._source
        if not isinstance(source, DatasetSource):
            dataset = source.open(self._passes, self.position)
        elif source.endless and self.position:
            dataset = self._rest_of_endless(source)
        else:
            dataset = self._rest_of_pass(source)
        self._dataset = dataset if device else self._shares.logged(self.number, dataset)
        with tf.device(device):
            self._iterator = iter(self._dataset)

    def _copy(self) -> tf.data.Dataset:
        """Returns a copy of the share whose shuffles have never been started."""
        assert isinstance(self._source, DatasetSource)
        self._stage: Stage = self._shares.copy_of(self._source)
        return self._source.finished(self._stage.dataset)

    @functools.cached_property
    def _local(self) -> tf.data.Dataset:
        return self._copy()

    def _rest_of_pass(self, source: DatasetSource) -> tf.data.Dataset:
        with tf.device(self.device):
            if self.device and self._remote is None:
                self._remote, self._starts["worker"] = self._on_worker(self._graph), 0
            reader, dataset = ("worker", self._remote) if self.device else ("chief", self._local)
            assert dataset is not None
            skipping.replay_sent(source.copy, dataset, self._passes - self._starts[reader])
            self._starts[reader] = self._passes + 1
            return dataset.skip(self.position) if self.position else dataset

    def _rest_of_endless(self, source: DatasetSource) -> tf.data.Dataset:
        """Returns the share from its position on, without reading the earlier laps if possible."""
        copy, count = self._shares.copy_of(source), self.position
        self._stage, laps = copy.then(lambda data: data.skip(count)), 0
        if source.is_steady:
            with contextlib.suppress(tf.errors.OpError):  # The chief may lack files to count a lap.
                self._stage, laps = skipping.skipped_for_sending(copy, count, salt_of(count))
        dataset = source.finished(self._stage.dataset)
        graph = tf_compat.graph_of(dataset) if self.device else None
        with tf.device(self.device):
            dataset = self._on_worker(graph) if self.device else dataset
            skipping.start(dataset, laps)
        return dataset

    def seek(self, passes: int, position: int) -> None:
        self._passes, self.position = passes, position

    def advance(self, steps: int, has_ended: bool) -> None:
        self.position, self.has_ended = self.position + steps, has_ended

    def move_to_chief(self) -> None:
        """Has the chief read the rest of the pass, from the last step that the worker reported."""
        self._remote = None
        self._open(None)

    def end_pass(self) -> None:
        self.position, self.has_ended, self._iterator = 0, False, None
        self._passes += 1

    def _on_worker(self, graph: tf.Tensor) -> tf.data.Dataset:
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        return tf.data.experimental.from_variant(variant, self.spec)


class _ShareSeeker(Seeker):
    """Takes each share to its own position."""

    def __init__(self, source: OwnShares, stream: BatchStream, job: Job, place: Place) -> None:
        super().__init__(source, stream, job, place)
        self._sources = source.shares
        self.shares = [WorkerInput(source, number) for number in range(len(source.shares))]

    def order(self) -> dict[str, Any]:
        positions = [share.position for share in self.shares]
        return {**super().order(), "positions": positions, "firsts": self._marks}

    def _open_at_position(self, order: dict[str, Any]) -> None:
        shares, passes, positions = self.shares, self._place.passes, order.get("positions") or ()
        firsts = [share.show() for share in shares]
        self._stream.samples = [batch for first in firsts for batch in first][:1]
        self._stream.spec = functools.reduce(batches.common_spec, (share.spec for share in shares))
        self._marks = [] if self._source.is_steady else [OrderMark.of([], x) for x in firsts]
        stored = [OrderMark(*mark) for mark in order.get("firsts", ())]
        is_in_order = all(map(OrderMark.shows_order_of, stored, self._marks))
        if len(positions) != len(shares) or not is_in_order:
            self._position = 0
        for share, source in zip(shares, self._sources, strict=True):
            share.seek(len(passes), positions[share.number] if self._position else 0)
            if not isinstance(source, DatasetSource):
                source.replay([steps // len(shares) for steps in passes])
        if blocked := [share for share in shares if share.obstacle]:
            log.info(
                "The input of %d of %d workers goes through the chief, because they cannot read "
                "it: %s.",
                len(blocked),
                len(shares),
                blocked[0].obstacle,
            )


class WorkerCursor(Cursor):
    """Keeps a position in each share. `position` counts the steps of all."""

    def __init__(self, source: OwnShares) -> None:
        super().__init__(source)
        source.is_sent, self._source = True, source
        self.shares: list[WorkerInput] = []

    def _seeker_for(self, job: Job, place: Place) -> Seeker:
        seeker = _ShareSeeker(self._source, self._stream, job, place)
        self.shares = seeker.shares
        return seeker

    def bounded(self, steps: int) -> int:
        self.source.check(is_new_pass=False)
        return steps

    def end_pass(self) -> None:
        super().end_pass()
        for share in self.shares:
            share.end_pass()
