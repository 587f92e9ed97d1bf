"""Workers that each read the whole dataset take their steps on the same global batches.

Mostly they read equal batches, and hashes that travel with each call of steps confirm it. Where
they may not, each batch is compared before its step. Batches that differ are either the same data
with other randomness, and then all workers use the chief's, or other data, which is refused.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from strategy_utils._compat.types import Spec
from strategy_utils.data import batches, hashes
from strategy_utils.data.batches import Batch
from strategy_utils.data.comparing import different_data, different_python
from strategy_utils.data.sources import Randomness, Source
from strategy_utils.logs import log
from strategy_utils.runtime.global_generators import generators_of
from strategy_utils.runtime.jobs import Job

_MAX_BATCHES, _MAX_BYTES = 32, 4 << 20  # The most that are compared at once.
_LABELLED_ROWS, _LONGEST_CYCLE = 256, 16  # For judging whether labels show an order.
_MAX_BYTES_AHEAD = 256 << 20  # The most that is held to show that an epoch has the same examples.

_Upcoming = Callable[[], Iterator[Batch]]


class BatchAgreement:
    """Compares the tasks' batches before their steps, for one cursor. Every task makes each call.

    Attributes:
        is_comparing: Whether the next batches must go through `agree`.
        limit: How many batches `agree` should be given at once.
    """

    def __init__(self, source: Source, job: Job, spec: Spec) -> None:
        self._source, self._job, self._spec = source, job, spec
        kinds = job.communicator.all_gather_object("reading data", source.randomness())
        self._kind = Randomness(*map(any, zip(*kinds, strict=True)))
        self.is_comparing, self.limit = True, 1
        self._has_differed = False
        self._relies_on_labels = False

    def before_reading(self, is_new_pass: bool) -> None:
        """Aligns the global generators before a call, since a callback may have drawn alone."""
        if is_new_pass or not self._kind.reads_ahead:
            self._align_generators()

    def end_pass(self) -> None:
        """Aligns the global generators before the source ends a pass, at which it may shuffle."""
        self._align_generators()

    def _align_generators(self) -> None:
        # During validation, the training data may have been read further ahead on one task.
        if self._kind.is_opaque and self._source.is_for_training:
            generators_of(self._job).take_chiefs()

    def agree(self, local: list[Batch], upcoming: _Upcoming) -> list[Batch]:
        """Returns the batches that all tasks use in place of `local`. `upcoming` shows the next."""
        labels = [batches.unpack(batch)[1] for batch in local]
        size = batches.size_in_bytes(local[:1])
        summary = [hashes.of_values(local), hashes.of_values(labels), size]
        everyones = self._job.communicator.all_gather_object("comparing batches", summary)
        values, label_hashes, sizes = zip(*everyones, strict=True)
        self.limit = int(np.clip(_MAX_BYTES // max(1, *sizes), 1, _MAX_BATCHES))
        if len(set(values)) == 1:
            self.is_comparing = self._kind.is_random or self._has_differed
            return local
        has_same_labels = len(set(label_hashes)) == 1
        if not self._has_differed or (self._relies_on_labels and not has_same_labels):
            self._require_same_data(
                _differing_tasks(self._job, values), has_same_labels, local, upcoming
            )
        if not self._has_differed and self._job.context.is_chief:
            log.info("The workers' input is random in different ways, so the chief sends its own.")
        self._has_differed = True
        sent = list(map(batches.components, local)) if self._job.context.is_chief else []
        chiefs = self._job.communicator.all_gather_tensors("sending batches", sent)[0]
        return [batches.from_components(self._spec, parts) for parts in chiefs]

    def _require_same_data(
        self, tasks: str, has_same_labels: bool, local: list[Batch], upcoming: _Upcoming
    ) -> None:
        gather = self._job.communicator.all_gather_object
        descriptions = gather("comparing data", self._source.describe())
        for name in dict.fromkeys(itertools.chain(*descriptions)):
            if len({each.get(name) for each in descriptions}) > 1:
                raise different_data(f"the datasets of {tasks} differ in {name}")
        if not self._kind.is_opaque:
            self._source.require_same_loading(tasks)
            return
        shows_order = has_same_labels and _shows_order(itertools.chain(local, upcoming()))
        self._relies_on_labels = all(gather("comparing data", shows_order))
        if self._relies_on_labels:
            return
        examples = gather("comparing data", self._source.examples_hash())
        if None in examples:
            examples = gather("comparing data", self._hash_of_epoch(local, upcoming()))
        if None in examples or len(set(examples)) > 1:
            raise different_python(tasks)

    def _hash_of_epoch(self, local: list[Batch], upcoming: Iterator[Batch]) -> int | None:
        """Hashes an epoch's examples in any order. Returns None if they are too large to hold."""
        read, size = [], 0
        for batch in itertools.islice(itertools.chain(local, upcoming), self._source.steps):
            read.append(batch)
            if (size := size + batches.size_in_bytes(batch)) > _MAX_BYTES_AHEAD:
                return None
        return hashes.of_examples(read)


def _shows_order(read: Iterator[Batch]) -> bool:
    """Tells whether equal labels mean equal examples.

    Two shards of the same data have equal labels too, if those are constant, sorted by class, or
    go round in a cycle. Such labels are too like themselves a few rows further on.
    """
    label_hashes: list[np.ndarray] = []
    for batch in read:
        if not (labels := batches.leaves(batches.unpack(batch)[1])):
            return False
        label_hashes.append(hashes.of_rows(labels))
        if sum(map(len, label_hashes)) >= _LABELLED_ROWS:
            break
    rows = np.concatenate(label_hashes)
    shares = np.unique(rows, return_counts=True)[1] / len(rows)
    by_chance = 1 - np.sum(shares**2)  # The chance that two rows have different labels.
    for shift in range(1, min(_LONGEST_CYCLE, len(rows) // 2) + 1):
        differs = rows[shift:] != rows[:-shift]
        if differs.sum() < 4 or differs.mean() < 0.6 * by_chance:
            return False
    return len(rows) >= 8


def compare_digests(job: Job, digests: Sequence[int]) -> None:
    """Refuses tasks whose hashes of the batches in a call of steps differ."""
    if len(set(digests)) > 1:
        raise different_data(f"{_differing_tasks(job, digests)} read different batches")


def _differing_tasks(job: Job, values: Sequence[int]) -> str:
    other = next(rank for rank, value in enumerate(values) if value != values[0])
    return f"{job.context.name(0)} and {job.context.name(other)}"
