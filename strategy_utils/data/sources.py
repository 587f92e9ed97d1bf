"""What every kind of `x` becomes: a source of passes over its batches."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.datasets import Stage
from strategy_utils._compat.types import Count, DataIterator, Spec
from strategy_utils.data import batches
from strategy_utils.data.fingerprints import Fingerprint
from strategy_utils.partition import first_row
from strategy_utils.runtime.jobs import Job


class Randomness(NamedTuple):
    """Says how two processes that read a source may come to have different batches.

    Attributes:
        is_random: Any batch may differ.
        is_opaque: Its examples come from Python code, so that they cannot be compared unread.
        reads_ahead: That code may run on another thread, between two steps.
    """

    is_random: bool = False
    is_opaque: bool = False
    reads_ahead: bool = True


@dataclasses.dataclass(frozen=True)
class LocalReplicas:
    """Names a task's replicas: those from `first` to before `stop`, of `count` in the job."""

    first: int = 0
    stop: int = 1
    count: int = 1

    def start_of(self, replica: int, total: Count) -> Count:
        """Returns the first of a replica's rows, in a batch of `total`."""
        return first_row(total, replica, self.count)


class Beginning(NamedTuple):
    """Holds what a source is told before its first pass.

    Attributes:
        seed: Decides the order of a source that shuffles itself. The same on every task.
        is_saved: Whether its `state` will be asked for.
        steps: The steps that earlier runs have taken.
        state: What `state` returned in the run that is resumed.
        replicas: This task's replicas, if it needs only their rows of each global batch.
    """

    seed: int = 0
    is_saved: bool = False
    steps: int = 0
    state: Any = None
    replicas: LocalReplicas | None = None


class Source:
    """Gives passes over batches of data, from any place in them.

    Attributes:
        length: Batches in a pass, if known.
        endless: Whether a pass never ends.
        per_replica: Whether each batch is one replica's, rather than a global batch.
        decodes: Whether a batch is made by a pipeline or by code of the user's.
        is_for_training: Whether `fit` takes its training steps on it.
        keeps_outputs: Whether each task keeps its predictions for it to itself.
        is_steady: Whether its `state` brings its order back. If not, a batch must show that.
        is_indexed: Whether a pass can be opened twice, and at any place without reading.
        is_split: Whether it gives `(BatchInfo, this task's rows)` in place of each global batch.
        obstacle: Why each of several tasks runs all or some of its pipeline's maps for every row.
        pipeline: The user's pipeline, if the source is a dataset.
        spec: The spec of its batches, if it is known without reading.
        batch_size: The rows of a batch, if they are known without reading.
        steps: How many steps the call takes in an epoch, if it was told.
        seed: As in `Beginning`.
    """

    length: int | None = None
    endless = False
    per_replica = False
    decodes = False
    is_for_training = False
    keeps_outputs = False
    is_steady = True
    is_indexed = False
    is_split = False
    obstacle: str | None = None
    pipeline: Stage | None = None
    spec: Spec = None
    batch_size: int | None = None
    steps: int | None = None
    seed = 0

    def prepare(self, job: Job, beginning: Beginning) -> bool:
        """Readies the first pass, and tells whether the data is in the order of the stored state.

        Every task calls it.
        """
        self.seed = beginning.seed
        return beginning.state is None or beginning.state == self.state()

    def state(self) -> Any:
        """Returns JSON that decides or shows the order of the passes. It holds no example."""
        return None

    def reseed(self, seed: int) -> None:
        """Changes the seed that `prepare` was given, before any step has been taken."""
        self.seed = seed

    def restored(self) -> DataIterator | None:
        """Returns the iterator that format 3 has stored, if only that knows the pass's order."""
        return None

    def check(self, is_new_pass: bool) -> None:
        """Compares what the tasks have read so far. Every task calls it between steps."""

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        """Returns pass number `index`, without its first `skip` batches."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends a pass."""

    def pause(self) -> None:
        """Ends an epoch within a pass."""

    def replay(self, lengths: list[int]) -> None:
        """Reaches the state that passes of these lengths would have left."""

    def show(self) -> tuple[Any, list[batches.Batch]] | None:
        """Returns the batches' spec and a first batch, if that is possible without any effect."""
        return None

    def may_repeat(self) -> bool:
        """Tells whether one pass may go through the examples more than once."""
        return self.endless

    def batches_span_laps(self) -> bool:
        """Tells whether it is an endless run of rows, whose order no batch size changes."""
        return False

    def skip_rows(self, count: int) -> None:
        """Moves the beginning of such a run by so many rows. It follows `prepare`."""

    def runs_python(self) -> bool:
        """Tells whether only this process can read the data."""
        return True

    def order(self) -> Any:
        """Returns JSON that is equal in two runs only if a position means the same in both."""
        return [type(self).__name__, self.length]

    def randomness(self) -> Randomness:
        return Randomness()

    def describe(self) -> dict[str, str]:
        """Returns named hashes that are equal on tasks with the same data, whatever their seeds."""
        return {}

    def fingerprint(self) -> Fingerprint | None:
        """Returns what tells it from other data, unless that cannot be known without reading it."""
        return None

    def require_same_loading(self, tasks: str) -> None:
        """Refuses the named tasks if their equal descriptions hide different data."""

    def examples_hash(self) -> int | None:
        """Returns a hash of a pass's examples in any order, if it ends and can be read again."""
        return None


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's tuner, whose start and stop slow every epoch of a simple pipeline."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)
