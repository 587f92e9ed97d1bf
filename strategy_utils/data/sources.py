"""What every kind of `x` becomes: a source of passes over its batches."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import DataIterator
from strategy_utils.data import batches


class Randomness(NamedTuple):
    """How two processes that read a source may come to have different batches.

    Attributes:
        is_random: Any batch may differ.
        shuffles: The order of a pass depends on how often the source has been read.
        is_opaque: Its examples come from Python code, so that they cannot be compared unread.
        reads_ahead: That code may run on another thread, between two steps.
    """

    is_random: bool = False
    shuffles: bool = False
    is_opaque: bool = False
    reads_ahead: bool = True


class Examples(NamedTuple):
    """What tells a source's data from other data, whatever its order, batches and folder.

    Attributes:
        kind: "arrays" or "dataset".
        rows: A hash of each row that is held in memory, or of each file's name.
        files: A hash of what a sample of those files holds.
        stages: A hash of what a pipeline does with the rows.
    """

    kind: str
    rows: np.ndarray
    files: str = ""
    stages: str = ""


class Source:
    """Data that can be read again from any place.

    Attributes:
        length: Batches in a pass, if known.
        endless: Whether a pass never ends.
        per_replica: Whether each batch is one replica's, rather than a global batch.
        decodes: Whether a batch is made by a pipeline or by code of the user's.
        is_saved: Whether `save` will be called. It turns false if that cannot work.
        is_for_training: Whether `fit` takes its training steps on it.
        batch_size: If it is known without reading.
        seed: Decides the order of a source that shuffles itself. The same on every task.
    """

    length: int | None = None
    endless = False
    per_replica = False
    decodes = False
    is_saved = False
    is_for_training = False
    batch_size: int | None = None
    seed = 0

    def prepare(self, seed: int, is_saved: bool) -> None:
        """Called before the first pass."""
        self.seed, self.is_saved = seed, is_saved

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        """Pass number `index`, without its first `skip` batches."""
        raise NotImplementedError

    def close(self) -> None:
        """Called after each pass."""

    def pause(self) -> None:
        """Called when an epoch ends within a pass."""

    def replay(self, lengths: list[int]) -> None:
        """Reaches the state that passes of these lengths would have left."""

    def show(self) -> tuple[Any, list[batches.Batch]] | None:
        """The batches' spec and a first batch, if that is possible without any effect."""
        return None

    def can_save(self) -> bool:
        """Whether `save` is worth trying."""
        return False

    def save(self, iterator: DataIterator) -> list[tf.Tensor]:
        """A string from which `restore` goes on where an iterator of `open` is, or nothing."""
        return []

    def restore(self, state: np.ndarray) -> tuple[tf.data.Dataset, Any] | None:
        """The dataset and such an iterator, unless the state no longer fits."""
        return None

    def runs_python(self) -> bool:
        """Whether reading it needs this process."""
        return True

    def order(self) -> Any:
        """JSON that is equal only if a position means the same again."""
        return [type(self).__name__, self.length]

    def is_unseeded(self) -> bool:
        """Whether only `restore` can bring its order back in another run."""
        return False

    def randomness(self) -> Randomness:
        return Randomness()

    def describe(self) -> dict[str, str]:
        """Named values that are equal on tasks which have the same data, whatever their seeds."""
        return {}

    def examples(self) -> Examples | None:
        """None if that cannot be known without reading it."""
        return None

    def examples_hash(self) -> int | None:
        """Of a pass's examples in any order, if it ends and can be read once more."""
        return None


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """For a pipeline with nothing to tune: starting and stopping the tuner slows every epoch."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)
