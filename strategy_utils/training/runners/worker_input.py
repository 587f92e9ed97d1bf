"""Under parameter server: each worker's share of the data, read on that worker where possible."""

import functools
from typing import Any

import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.datasets import Stage, seeds_of
from strategy_utils._compat.types import DataIterator
from strategy_utils.data import batches, pipelines
from strategy_utils.data.batches import Batch
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.datasets import DatasetSource
from strategy_utils.data.own_shares import OwnShares
from strategy_utils.data.places import Mark
from strategy_utils.logs import log


class WorkerInput:
    """One input pipeline.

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
        """Its first batch, if any. Reading it shows whether the worker can."""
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
            self.device = None if self.obstacle else self._worker
            with tf.device(self.device):
                if self.device and self._remote is None:
                    self._remote, self._starts["worker"] = self._on_worker(self._graph), 0
                self._open()
        return self._iterator

    def _copy(self) -> tf.data.Dataset:
        """Returns one whose shuffles have never been started."""
        assert isinstance(self._source, DatasetSource)
        self._stage: Stage = self._shares.copy_of(self._source)
        return self._source.finished(self._stage.dataset)

    @functools.cached_property
    def _local(self) -> tf.data.Dataset:
        return self._copy()

    def _open(self) -> None:
        if not isinstance(self._source, DatasetSource):
            self._dataset = self._source.open(self._passes, self.position)
            self._iterator = iter(self._dataset)
            return
        copy, dataset = ("worker", self._remote) if self.device else ("chief", self._local)
        assert dataset is not None
        for _ in range(self._passes - self._starts[copy]):  # A shuffle's order follows from these.
            iter(dataset)
        self._starts[copy] = self._passes + 1
        self._iterator = iter(dataset.skip(self.position) if self.position else dataset)

    def seek(self, passes: int, position: int) -> None:
        """Endless data begins again: going on would read every earlier epoch."""
        self._passes, self.position = passes, 0 if self._source.endless else position

    def advance(self, steps: int, has_ended: bool) -> None:
        self.position, self.has_ended = self.position + steps, has_ended

    def move_to_chief(self) -> None:
        """For the rest of the pass, from the last step that the worker has reported."""
        self.device = self._remote = None
        self.seek(self._passes, self.position)
        self._open()

    def end_pass(self) -> None:
        self.position, self.has_ended, self._iterator = 0, False, None
        self._passes += 1

    def _on_worker(self, graph: tf.Tensor) -> tf.data.Dataset:
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        return tf.data.experimental.from_variant(variant, self.spec)


class WorkerCursor(Cursor):
    """A position in each share. `position` counts the steps of all."""

    def __init__(self, source: OwnShares) -> None:
        super().__init__(source)
        source.is_sent, self._source = True, source
        self.shares: list[WorkerInput] = []

    def seek(self, order: dict[str, Any]) -> None:
        count, positions = len(self._source.shares), order.get("positions") or ()
        self.shares = [WorkerInput(self._source, number) for number in range(count)]
        firsts = [share.show() for share in self.shares]
        self.samples = [batch for first in firsts for batch in first][:1]
        self._firsts = [] if self.source.is_steady else [Mark.of([], first) for first in firsts]
        stored = [Mark(*mark) for mark in order.get("firsts", ())]
        self.spec = functools.reduce(batches.common_spec, (share.spec for share in self.shares))
        if len(positions) != count or not all(map(Mark.shows_order_of, stored, self._firsts)):
            self.position = 0
        for share, source in zip(self.shares, self._source.shares, strict=True):
            share.seek(len(self.passes), positions[share.number] if self.position else 0)
            if not isinstance(source, DatasetSource):
                source.replay([steps // count for steps in self.passes])
        if blocked := [share for share in self.shares if share.obstacle]:
            log.info(
                "The input of %d of %d workers goes through the chief, because they cannot read "
                "it: %s.",
                len(blocked),
                count,
                blocked[0].obstacle,
            )

    def _order(self) -> dict[str, Any]:
        positions = [share.position for share in self.shares]
        return {**super()._order(), "positions": positions, "firsts": self._firsts}

    def bounded(self, steps: int) -> int:
        self.source.check(is_new_pass=False)
        return steps

    def end_pass(self) -> None:
        super().end_pass()
        for share in self.shares:
            share.end_pass()
