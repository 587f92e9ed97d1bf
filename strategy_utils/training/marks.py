"""Functions that mean something to the plan of a step. Each is right as plain code too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat

MOMENTS, REPLICA_MEAN = "marked_moments", "marked_replica_mean"
_WHOLE = "strategy_utils takes no gradient here"


class OwnRows(NamedTuple):
    """What `on_own_rows` leaves on its op."""

    divided: Callable[..., list[tf.Tensor]]
    inputs: int
    gives_rows: bool


def mark_of(op: tf.Operation) -> str | None:
    """The mark, if the op is a call of one of these functions."""
    if op.type != "PartitionedCall":
        return None
    return next((mark for mark in (MOMENTS, REPLICA_MEAN) if mark in op.get_attr("f").name), None)


def whole(x: tf.Tensor) -> tf.Tensor:
    """`x`, which is gathered here on every replica, whatever each then does with it."""
    return tf.raw_ops.PreventGradient(input=x, message=_WHOLE)


def whole_slices(x: tf.IndexedSlices) -> tf.IndexedSlices:
    return tf.IndexedSlices(whole(x.values), whole(x.indices), x.dense_shape)


def on_own_rows(
    plain: Callable[..., list[tf.Tensor]],
    divided: Callable[..., list[tf.Tensor]],
    inputs: list[tf.Tensor],
    gives_rows: bool,
) -> list[tf.Tensor]:
    """`plain(*inputs)`. Where the inputs are divided, `divided(shard, *own_inputs)` runs instead.

    Args:
        plain, divided: Neither has a gradient. Both may use collectives.
        inputs: They have the same rows on their first axis.
        gives_rows: Whether the outputs have those rows. If not, nothing is exchanged for them.
    """
    if tf.executing_eagerly():
        return plain(*inputs)
    function = tf.function(plain, autograph=False).get_concrete_function(*inputs)
    with tf_compat.untaped():
        outputs = function(*inputs)
    outputs[0].op.own_rows = OwnRows(divided, len(inputs), gives_rows)
    return outputs


def own_rows_of(op: tf.Operation) -> OwnRows | None:
    return getattr(op, "own_rows", None)


def is_needed(op: tf.Operation) -> bool:
    """Whether every replica must run it, even one that has no use for its outputs."""
    return is_whole(op) or own_rows_of(op) is not None


def is_whole(op: tf.Operation) -> bool:
    return op.type == "PreventGradient" and op.get_attr("message") == _WHOLE.encode()


def _marked(mark: str, function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    function.__name__ = mark
    return tf.function(function, autograph=False, reduce_retracing=True).get_concrete_function


_moments = _marked(MOMENTS, lambda x, axes: tf.stack(tf.nn.moments(x, axes, keepdims=True)))
_replica_mean = _marked(REPLICA_MEAN, lambda x: tf.broadcast_to(tf.reduce_mean(x, 0), tf.shape(x)))


def _any_size(x: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec([None] * x.shape.rank, x.dtype)


def moments(x: tf.Tensor, axes: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor]:
    """`tf.nn.moments`, with one exchange between the replicas, and one for its gradient."""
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

        call = _moments(_any_size(x), tf.TensorSpec([len(axes)], tf.int32))
        return tf.ensure_shape(call(tf.stop_gradient(x), tf.constant(axes)), [2, *kept]), gradient

    both = stacked(x)  # Its gradient reads this, so that it has a gradient in turn.
    mean, variance = tf.unstack(both)
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes)


@tf.custom_gradient
def replica_mean(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """In each row, the mean of the rows that are on the same replica. It is its own gradient."""
    means = _replica_mean(_any_size(x))(tf.stop_gradient(x))
    return tf.ensure_shape(means, x.shape), lambda upstream: replica_mean(upstream)
