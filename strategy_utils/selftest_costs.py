"""Checks a step's graph, for the selftest, for what would be correct but slow."""

from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.graphs import leading_to
from strategy_utils._compat.types import Model, Strategy
from strategy_utils.data import batches
from strategy_utils.strategies import strategy_scope
from strategy_utils.training.runners.lone_step import LoneStep
from strategy_utils.training.runners.selection import device_of, is_shared
from strategy_utils.training.runners.shared_step import SharedStep
from strategy_utils.training.step import Step

keras, layers = tf.keras, tf.keras.layers
_WIDTHS = (1024, 1024, 1024, 4400)  # 26 MB of weights, of which the last layer has 18.
_SMALLEST_WEIGHT = 8 * _WIDTHS[0]
_NCCL_BUCKET = 6_000_000  # Values, which are more than any one weight has.
_SUMS = ("CollectiveReduceV2", "CollectiveGatherV2", "CrossReplicaSum")


def findings(strategy: Strategy) -> Iterator[tuple[str, bool]]:
    """Yields each property that a step should have under this strategy, and whether it has it."""
    with strategy_scope(strategy):
        table = [keras.Input((3,), dtype="int32"), layers.Embedding(64, 4), layers.Flatten()]
        normalised = [layers.Dense(8), layers.BatchNormalization(), layers.LayerNormalization()]
        model = keras.Sequential([*table, *normalised, *map(layers.Dense, _WIDTHS)])
        model.compile(keras.optimizers.Adagrad(), "mse", jit_compile=False)
    graph = _graph_of_a_step(model, strategy)
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    types = {node.op for node in (*definition.node, *inner)}
    if keras_compat.is_keras_3(model):
        yield "Nothing that XLA makes a loop over ids", "Unique" not in types
    else:
        yield "Fused kernels are kept", "FusedBatchNormV3" in types

    ops = graph.get_operations()
    sums = [op for op in ops if op.type in _SUMS]
    sums = [op for op in sums if op.device == sums[0].device]
    if not sums:
        return
    awaited = leading_to([op for op in ops if op.type == "MatMul"])
    largest = max(_values_sent(op) for op in sums if op in awaited)
    yield "BatchNorm waits for no weight's gradient", largest < _SMALLEST_WEIGHT
    if any(
        op.type != "CrossReplicaSum" and op.get_attr("communication_hint") == b"nccl" for op in sums
    ):
        yield "Buckets are sized for NCCL", max(map(_values_sent, sums)) >= _NCCL_BUCKET


def _graph_of_a_step(model: Model, strategy: Strategy) -> tf.Graph:
    """Traces a training step without running it. Every task must call this."""
    rows, step = 2 * distribute.replica_count(strategy), Step(model, "train_step")
    batch = tf.zeros([rows, 3], tf.int32), tf.zeros([rows, _WIDTHS[-1]])
    spec = batches.spec_of(batch)
    if is_shared(strategy):
        shared = SharedStep(step, spec, rows, per_replica=False, rows_differ=False)
        run = tf.function(lambda batch: shared(shared.cut(batch)), autograph=False)
    else:
        lone = LoneStep(step, device_of(step.strategy), spec, lambda: batch)
        run = tf.function(lambda batch: lone(batch), autograph=False)
    return run.get_concrete_function(batch).graph


def _values_sent(collective: tf.Operation) -> int:
    """Returns how many values a collective sends, or 0 where that varies, as for a table's rows."""
    return collective.inputs[0].shape.num_elements() or 0
