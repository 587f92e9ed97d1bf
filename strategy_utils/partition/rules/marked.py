"""Functions for traced code to call, each of which marks one op with the rule beside it."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils.partition.collectives import in_own_slot
from strategy_utils.partition.marks import Mark
from strategy_utils.partition.placements import GATHERED, REPLICATE, Partial, Shard
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.rules.registry import Node


def whole(x: tf.Tensor, name: str = "whole") -> tf.Tensor:
    """Returns `x`, without a gradient. Every replica gathers it here, whatever is done with it."""
    result = tf.raw_ops.PreventGradient(
        input=x, message="strategy_utils takes no gradient here", name=name
    )
    if not tf.executing_eagerly():
        _WHOLE.attach(result.op)
    return result


def whole_slices(x: tf.IndexedSlices) -> tf.IndexedSlices:
    """Returns a sparse gradient that is gathered here, and not in each form that it is given."""
    return tf.IndexedSlices(
        whole(x.values, "sparse_gradient"), whole(x.indices, "its_ids"), x.dense_shape
    )


def gathered_here(node: Node) -> OpPlan:
    """The op that `whole` marks returns its input, gathered."""
    return OpPlan([REPLICATE], [GATHERED], lambda local: [tf.identity(local.inputs[0])])


def on_local_rows(
    plain: Callable[..., list[tf.Tensor]],
    divided: Callable[..., list[tf.Tensor]],
    inputs: list[tf.Tensor],
    gives_rows: bool,
) -> list[tf.Tensor]:
    """Returns `plain(*inputs)`, or where they are sharded `divided(row_range, *local_inputs)`.

    Args:
        plain, divided: Neither has a gradient. Both may use collectives.
        inputs: Tensors that have the same rows on their first axis.
        gives_rows: Whether the outputs have those rows. If not, nothing is exchanged for them.
    """

    def callers_code(node: Node) -> OpPlan | None:
        """The caller vouches that `divided` does for each replica what `plain` does for all."""
        shard, count = node.shard(0), len(inputs)
        if shard.axis or shard.blocks > 1 or not node.scope.divides:
            return None
        return OpPlan(
            [shard if index < count else REPLICATE for index in range(len(node.infos))],
            [shard if gives_rows else REPLICATE] * len(node.op.outputs),
            lambda local: divided(local.rows(shard), *local.inputs[:count]),
            communicates=True,
            equals_whole=gives_rows,
        )

    return Mark(callers_code, is_needed=True).call(tf.function(plain, autograph=False), *inputs)


def moments(x: tf.Tensor, axes: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `tf.nn.moments`, with one exchange between the replicas, and one for its gradient."""
    x = tf.identity(x)  # In a branch, a gradient that captures a tensor from outside it fails.
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]

    @tf.custom_gradient
    def stacked(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            count = tf.cast(tf.size(x, tf.int64) // tf.size(both[0], tf.int64), x.dtype)
            of_mean, of_variance = tf.unstack(upstream / count)
            # `x - mean` would be computed in the forward pass, and be kept until this one.
            slope = 2 * of_variance
            return x * slope + (of_mean - both[0] * slope)

        result = _MOMENTS.call(_stacked_moments, tf.stop_gradient(x), tf.constant(axes))
        return tf.ensure_shape(result, [2, *kept]), gradient

    both = stacked(x)  # Its gradient reads this, so that it has a gradient in turn.
    mean, variance = tf.unstack(both)
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes)


@tf.function(autograph=False)
def _stacked_moments(x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    return tf.stack(tf.nn.moments(x, axes, keepdims=True))


def moments_of_shards(node: Node) -> OpPlan | None:
    """Chan's formula joins the replicas' moments. Plain sums of squares would cancel."""
    shard, axes = node.shard(0), node.numbers(1)
    if shard.axis not in axes:
        return None

    def lower(local: LocalOp) -> list[tf.Tensor]:
        x, rows = local.inputs[0], local.rows(shard)
        mean = tf.reduce_mean(x, axes, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(x, mean), axes, keepdims=True)
        count = tf.fill(tf.shape(mean), tf.cast(rows.count, x.dtype))
        return [in_own_slot(local.mesh.group, rows.if_any(tf.stack([count, mean, variance])))]

    def combine(slots: tf.Tensor) -> tf.Tensor:
        counts, means, variances = tf.unstack(slots, 3, axis=1)
        shares = counts / tf.reduce_sum(counts, 0)
        mean = tf.reduce_sum(shares * means, 0)
        return tf.stack([mean, tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)])

    return OpPlan([shard, REPLICATE], [Partial(shard.division, combine)], lower)


def on_each_replica(function: Any, *inputs: tf.Tensor) -> Any:
    """Returns a `tf.function`'s result for each replica's rows by themselves, without a gradient.

    All its inputs and outputs must have the same rows on their first axis.
    """
    return _ON_EACH_REPLICA.call(function, *map(tf.stop_gradient, inputs))


def as_if_alone(node: Node) -> OpPlan | None:
    """Runs the function of `on_each_replica` on the replica's rows, as its caller asks."""
    shard = next((x.placement for x in node.infos if isinstance(x.placement, Shard)), None)
    if shard is None or shard.axis:
        return None
    return OpPlan([shard] * len(node.infos), [shard] * len(node.op.outputs), equals_whole=False)


_WHOLE = Mark(gathered_here, is_needed=True)
_MOMENTS, _ON_EACH_REPLICA = Mark(moments_of_shards), Mark(as_if_alone)
