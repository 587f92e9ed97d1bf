"""Running a partitioned function on replicas that are threads of this process.

Their collectives are TensorFlow's queues, so no device and no Keras takes part.
"""

import concurrent.futures
import functools

import numpy as np
import tensorflow as tf

from strategy_utils import partition
from strategy_utils.partition import Partitioned, RowRange
from strategy_utils.partition.marks import mark_of
from strategy_utils.partition.placements import Shard


class QueueGroup:
    """One replica's `Collectives`."""

    is_tpu, bucket_values = False, 1 << 10

    def __init__(self, index, size, queues):
        self.index, self.size, self._queues, self.calls = index, size, queues, []

    def carrier(self, dtype):
        return tf.float64 if dtype.is_floating else tf.int64

    def gather(self, vector):
        rows = tf.stack(self._of_each_replica(vector))
        return tf.ensure_shape(rows, [self.size, vector.shape[0]])

    def sum(self, vector):
        return tf.ensure_shape(tf.add_n(self._of_each_replica(vector)), vector.shape[:1])

    def in_background(self):
        return self

    def _of_each_replica(self, vector):
        self.calls.append((vector.dtype, vector.shape[0]))
        others = [other for other in range(self.size) if other != self.index]
        for other in others:
            self._queues(self.index, other, vector.dtype).enqueue(vector)
        vectors = [self._queues(other, self.index, vector.dtype).dequeue() for other in others]
        vectors.insert(self.index, vector)
        return vectors


class Simulation:
    """A function, traced and planned once. The first `sharded` of its inputs are the batch."""

    def __init__(self, function, example, sharded, static, micro_batch_size=None):
        self._micro_batch_size = micro_batch_size
        specs = [
            tf.TensorSpec(x.shape if static or i >= sharded else [None, *x.shape[1:]], x.dtype)
            for i, x in enumerate(map(tf.constant, example))
        ]
        self.whole = tf.function(function, autograph=False).get_concrete_function(*specs)
        self._specs, self._sharded, self._built, self._queues = specs, sharded, {}, {}

    @functools.cached_property
    def partitioned(self):
        graph, count = self.whole.graph, len(self._specs)
        are_sharded = [index < self._sharded for index in range(count)]
        return Partitioned(
            graph,
            graph.inputs[:count],
            graph.outputs,
            are_sharded,
            micro_batch_size=self._micro_batch_size,
        )

    @property
    def plan(self):
        return self.partitioned.plan

    def gathers(self):
        """Returns the names of the ops that need a shard whole, but for the function's outputs."""
        outputs = set(map(id, self.plan.program.outputs))
        shards = (x for x in self.plan.exchanges() if isinstance(x.placement, Shard))
        return [x.user.name for x in shards if id(x.tensor) not in outputs and not mark_of(x.user)]

    def run(self, inputs, replicas, tolerance=None):
        """Returns each replica's outputs. With `tolerance`, each op is compared as well.

        `replicas` is their number, or a list of each one's rows. One build serves all such lists.
        """
        rows, counts = len(inputs[0]), [] if isinstance(replicas, int) else replicas
        size = len(counts) or replicas
        is_even = rows and rows % size == 0 and not counts
        key = rows if self._specs[0].shape[0] or is_even else None, size, len(counts), tolerance
        if key not in self._built:
            self._built[key] = self._build(*key)
        arguments = [tf.constant(counts, tf.int32), *map(tf.constant, inputs)]
        with concurrent.futures.ThreadPoolExecutor(size) as pool:
            futures = [pool.submit(each, *arguments) for each in self._built[key]]
            done, pending = concurrent.futures.wait(futures, 60, "FIRST_EXCEPTION")
            for queue in self._queues.values() if pending else ():
                queue.close(cancel_pending_enqueues=True)
        results = [future.result() for future in futures if future in done]
        assert not pending, "The replicas hang."
        return results

    def assert_agrees(self, inputs, replicas, tolerance=None, limit=1e-4):
        expected = tf.nest.flatten(self.whole(*map(tf.constant, inputs)))
        for outputs in self.run(inputs, replicas, tolerance):
            for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
                where = f"output {index}, {len(inputs[0])} rows on {replicas}"
                assert actual.shape == wanted.shape, where
                assert difference(actual, wanted) <= limit, (where, actual, wanted)

    def _queue(self, *key):
        if key not in self._queues:
            with tf.init_scope():
                self._queues[key] = tf.queue.FIFOQueue(10_000, [key[-1]])
        return self._queues[key]

    def _build(self, known, replicas, given_counts, tolerance):
        def replica(group, counts, *inputs):
            total, index = known or tf.shape(inputs[0])[0], group.index
            if given_counts:
                rows = RowRange(tf.reduce_sum(counts[:index]), counts[index], total, index == 0)
            else:
                rows = RowRange.of(total, index, replicas)
            local = [rows.cut(x) for x in inputs[: self._sharded]]
            return self.partitioned.build(
                group,
                rows,
                [*local, *inputs[self._sharded :]],
                self.partitioned.captures,
                leads_process=group.index == 0,
                counts=counts if given_counts else None,
                tolerance=tolerance,
            )

        assert self.partitioned  # It is planned outside any graph.
        groups = [QueueGroup(index, replicas, self._queue) for index in range(replicas)]
        functions = [
            tf.function(functools.partial(replica, group), autograph=False).get_concrete_function(
                tf.TensorSpec([given_counts], tf.int32), *self._specs
            )
            for group in groups
        ]
        assert all(group.calls == groups[0].calls for group in groups), "Collectives differ."
        self.collectives = groups[0].calls
        return functions


def with_gradients(function, inputs):
    """Returns a function's outputs, and the gradients of a number that they all go into."""
    floats = [x for x in inputs if x.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = tf.nest.flatten(function(*inputs))
        terms = [tf.reduce_sum(tf.sin(x)) for x in outputs if x.dtype == tf.float32]
        loss = sum(terms, tf.constant(0.0))
    gradients = tape.gradient(loss, floats) if terms and floats else []
    return outputs, [tf.convert_to_tensor(g) for g in gradients if g is not None]


def difference(actual, expected):
    """Returns `partition.difference` at a scale of 1, without its ops where no entry is off."""
    ours, theirs = np.asarray(actual), np.asarray(expected)
    if ours.shape == theirs.shape and np.array_equal(ours, theirs):
        return 0.0
    if ours.shape == theirs.shape and ours.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            gaps = np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)
        if gaps.max() < 1e-5:
            return float(gaps.max())
    return float(partition.difference(actual, expected, 1.0))


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")
