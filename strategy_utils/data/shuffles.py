"""The state of a `shuffle`: its seeds, and how often it has been started.

Each start takes the next order from the stage's generator. A generator can neither be read nor
set, but a tiny shuffle that shares it can use its orders up, and show which one is next.
"""

import itertools

import numpy as np
import tensorflow as tf

from strategy_utils._compat.datasets import Stage, flat_specs
from strategy_utils._compat.tensorflow import graph_of
from strategy_utils.data.sources import untuned

_PROBE = 20  # Two orders of so many elements are never equal by chance.
_MOST_STARTS = 1 << 20
_HOST = "/device:CPU:0"


class SeedGenerator:
    """Gives a reshuffling stage with these seeds its order for each start."""

    def __init__(self, seeds: list[int], handle: tf.Tensor | None = None) -> None:
        """Makes a new generator, unless `handle` names one."""
        self.seeds = seeds
        if handle is None:
            with tf.device(_HOST):
                handle = tf.raw_ops.AnonymousSeedGenerator(
                    seed=seeds[0], seed2=seeds[1], reshuffle=True
                )[0]
        self.handle = handle

    @classmethod
    def of(cls, stage: Stage, seeds: list[int]) -> "SeedGenerator | None":
        """Returns the generator of a user's stage, or None if the pipeline has no graph.

        Only the serialised graph names the generator.
        """
        try:
            graph = tf.compat.v1.GraphDef.FromString(graph_of(stage.dataset).numpy())
        except tf.errors.OpError:
            return None
        nodes = {node.name: node for node in graph.node}
        last = nodes[graph.node[-1].input[0].partition(":")[0]]
        handle = nodes[last.input[-1].partition(":")[0]].attr["value"].tensor
        with tf.device(_HOST):
            return cls(seeds, tf.io.parse_tensor(handle.SerializeToString(), tf.resource))

    def advance(self, starts: int) -> None:
        """Uses up so many orders."""
        if starts:
            self._orders(1, starts)

    def count_starts(self) -> int:
        """Returns how many orders have been used. It uses one more."""
        order, reference, earlier = self._orders(_PROBE, 1), SeedGenerator(self.seeds), 0
        for count in (16 << power for power in itertools.count()):
            matches = np.flatnonzero((reference._orders(_PROBE, count) == order).all(1))
            if len(matches) or earlier > _MOST_STARTS:
                break
            earlier += count
        return earlier + int(matches[0])

    def _orders(self, size: int, count: int) -> np.ndarray:
        with tf.device(_HOST):
            numbers = tf.data.Dataset.range(size)
            (spec,) = flat_specs(numbers.element_spec)
            variant = tf.raw_ops.ShuffleDatasetV3(
                input_dataset=tf.data.experimental.to_variant(numbers),
                buffer_size=size,
                seed=self.seeds[0],
                seed2=self.seeds[1],
                seed_generator=self.handle,
                output_types=[spec.dtype],
                output_shapes=[spec.shape],
            )
            laps = tf.data.experimental.from_variant(variant, spec).repeat()
            return next(iter(untuned(laps.batch(size * count)))).numpy().reshape(count, size)
