"""A `tf.data.Dataset` as a source, and finding a place in it again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import DataIterator
from strategy_utils.training.data.sources import Source


class DatasetSource(Source):
    """A `tf.data.Dataset`."""

    decodes = True

    def __init__(self, dataset: tf.data.Dataset, shares: Sequence[tf.data.Dataset] = ()) -> None:
        """`shares`: those that an input function gave, if `dataset` takes from them in turns."""
        self._dataset, self.shares, self.per_replica = dataset, shares, bool(shares)
        count = int(dataset.cardinality())
        self.endless = never_ends(dataset)
        self.length = count if count >= 0 and not shares else None

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        self._skip, dataset = skip, self._dataset.skip(skip) if skip else self._dataset
        if not self.is_saved:
            return dataset
        options = tf.data.Options()
        options.experimental_symbolic_checkpoint = True  # It stores positions, never examples.
        options.experimental_warm_start = False  # Saving opens an epoch before its callbacks run.
        return dataset.with_options(options)

    def can_save(self) -> bool:
        return self.is_saved

    def save(self, iterator: DataIterator) -> list[tf.Tensor]:
        # Such a shuffle starts late, so the iterator does not know its next order.
        joins = (stage for stage in _stages(self._dataset) if "Concatenate" in type(stage).__name__)
        if not any(tf_compat.shuffle_seeds(s) for join in joins for s in _stages(join)):
            with contextlib.suppress(tf.errors.OpError), tf.device("/device:CPU:0"):
                handle, ignore = tf_compat.resource_of(iterator), 1
                state = tf.raw_ops.SerializeIterator(
                    resource_handle=handle, external_state_policy=ignore
                )
                return [tf.strings.join([f"{self._skip} ", tf.io.serialize_tensor(state)])]
        self.is_saved = False
        return []

    def restore(self, state: np.ndarray) -> tuple[tf.data.Dataset, Any] | None:
        skip, _, serialized = state.tobytes().partition(b" ")
        dataset = self.open(0, int(skip))
        with contextlib.suppress(tf.errors.OpError), tf.device("/device:CPU:0"):
            iterator = iter(dataset)
            tf.raw_ops.DeserializeIterator(
                resource_handle=tf_compat.resource_of(iterator),
                serialized=tf.io.parse_tensor(serialized, tf.variant),
            )
            return dataset, iterator
        return None

    def replay(self, lengths: list[int]) -> None:
        # A shuffle's order depends on how often it has been started. Most start once a pass,
        # with the first batch; under the transformations below, the pass must be read again.
        names = " ".join(type(stage).__name__ for stage in _stages(self._dataset))
        whole = any(word in names for word in ("Repeat", "Concatenate", "Cache", "FlatMap"))
        for length in lengths:
            iterator = iter(self._dataset.skip(length if whole else 0))
            iterator.get_next_as_optional()

    def runs_python(self) -> bool:
        return any("PyFunc" in kind for kind in tf_compat.op_types_in(self._dataset))

    def order(self) -> Any:
        seeds = list(filter(None, map(tf_compat.shuffle_seeds, _stages(self._dataset))))
        return None if [0, 0] in seeds else ["dataset", self.length, seeds]


def never_ends(dataset: tf.data.Dataset) -> bool:
    """TensorFlow's own cardinality loses sight of a `repeat` behind a `filter`, say."""
    count, inputs = dataset.cardinality(), tf_compat.inputs_of(dataset)
    if count != tf.data.UNKNOWN_CARDINALITY:
        return bool(count == tf.data.INFINITE_CARDINALITY)
    return len(inputs) == 1 and "Take" not in type(dataset).__name__ and never_ends(inputs[0])


def _stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in tf_compat.inputs_of(dataset):
        yield from _stages(source)
