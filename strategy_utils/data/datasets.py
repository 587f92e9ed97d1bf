"""A `tf.data.Dataset` as a source, and finding a place in it again."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.datasets import inputs_of, kind_of
from strategy_utils._compat.types import DataIterator
from strategy_utils.data.pipelines import Pipeline
from strategy_utils.data.sources import Examples, Randomness, Source


class DatasetSource(Source):
    """A `tf.data.Dataset`."""

    decodes = True

    def __init__(
        self,
        dataset: tf.data.Dataset,
        shares: Sequence[tf.data.Dataset] = (),
        is_read_to_its_end: bool = False,
    ) -> None:
        """`shares`: those that an input function gave, if `dataset` takes from them in turns."""
        self._dataset, self.shares, self.per_replica = dataset, shares, bool(shares)
        self._is_read_to_its_end = is_read_to_its_end
        count = int(dataset.cardinality())
        self.endless = never_ends(dataset)
        self.length = count if count >= 0 and not shares else None

    @functools.cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self._dataset)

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
        joins = (stage for stage in self._pipeline.stages if kind_of(stage) == "Concatenate")
        if not any(Pipeline(join).shuffle_seeds for join in joins):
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
        names = " ".join(map(kind_of, self._pipeline.stages))
        whole = any(word in names for word in ("Repeat", "Concatenate", "Cache", "FlatMap"))
        for length in lengths:
            iterator = iter(self._dataset.skip(length if whole else 0))
            iterator.get_next_as_optional()

    def runs_python(self) -> bool:
        return self._pipeline.runs_python

    def examples(self) -> Examples | None:
        return Pipeline(self.shares[0] if self.shares else self._dataset).examples()

    def order(self) -> Any:
        return ["dataset", self.length, self._pipeline.shuffle_seeds]

    def is_unseeded(self) -> bool:
        return [0, 0] in self._pipeline.shuffle_seeds

    def randomness(self) -> Randomness:
        pipeline = self._pipeline
        return Randomness(pipeline.is_random, pipeline.shuffles, pipeline.is_opaque)

    def describe(self) -> dict[str, str]:
        return self._pipeline.describe()

    def examples_hash(self) -> int | None:
        if self.endless or (self.length is None and not self._is_read_to_its_end):
            return None
        return self._pipeline.opaque_examples_hash()


def never_ends(dataset: tf.data.Dataset) -> bool:
    """TensorFlow's own cardinality loses sight of a `repeat` behind a `filter`, say."""
    count, inputs = dataset.cardinality(), inputs_of(dataset)
    if count != tf.data.UNKNOWN_CARDINALITY:
        return bool(count == tf.data.INFINITE_CARDINALITY)
    return len(inputs) == 1 and "Take" not in type(dataset).__name__ and never_ends(inputs[0])
