"""Implements `per_replica` BatchNormalization, in which each row gets its replica's moments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils import partition
from strategy_utils._compat.types import Layer


def call_on_local_rows(
    layer: Layer, call: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None
) -> tf.Tensor:
    """Replaces a BatchNormalization layer's `call`, and uses each replica's moments in training."""
    if training is not True or mask is not None:
        return call(inputs, training=training, mask=mask)
    rank, dtype = inputs.shape.rank, tf.float32 if inputs.dtype.size < 4 else inputs.dtype
    channel = tf.nest.flatten(layer.axis)[0] % rank
    shape = [inputs.shape[channel] if axis == channel else 1 for axis in range(rank)]
    gain, offset = (
        tf.reshape(tf.cast(getattr(layer, name), dtype), shape)
        if is_used
        else tf.fill(shape, tf.cast(unused, dtype))
        for name, is_used, unused in (("gamma", layer.scale, 1), ("beta", layer.center, 0))
    )
    is_fused = getattr(layer, "fused", False) and rank == 4 and dtype == tf.float32
    normalise = _fused if is_fused and inputs.dtype != tf.bfloat16 else _unfused
    normalised, *moments = normalise(inputs, gain, offset, channel, layer.epsilon)
    for moving, value in zip((layer.moving_mean, layer.moving_variance), moments, strict=True):
        of_batch = tf.reduce_mean(value, [axis for axis in range(rank) if axis != channel])
        moving.assign(moving * layer.momentum + of_batch * (1 - layer.momentum))
    return normalised


def _unfused(
    inputs: tf.Tensor, gain: tf.Tensor, offset: tf.Tensor, channel: int, epsilon: float
) -> list[tf.Tensor]:
    """Returns the normalised rows, and for each row the mean and the variance that it got."""
    x = tf.cast(inputs, gain.dtype)
    within_row = [axis for axis in range(1, x.shape.rank) if axis != channel]
    mean = _replica_mean(tf.reduce_mean(x, within_row, keepdims=True))
    squares = tf.math.squared_difference(x, mean)
    variance = _replica_mean(tf.reduce_mean(squares, within_row, keepdims=True))
    normalised = tf.nn.batch_normalization(x, mean, variance, offset, gain, epsilon)
    return [tf.cast(normalised, inputs.dtype), mean, variance]


@tf.custom_gradient
def _replica_mean(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Returns in each row the mean of the rows on the same replica. It is its own gradient."""
    means = partition.on_each_replica(_mean_in_each_row, x)
    return tf.ensure_shape(means, x.shape), lambda upstream: _replica_mean(upstream)


@tf.function(autograph=False)
def _mean_in_each_row(x: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tf.reduce_mean(x, 0), tf.shape(x))


def _fused(
    inputs: tf.Tensor, gain: tf.Tensor, offset: tf.Tensor, channel: int, epsilon: float
) -> list[tf.Tensor]:
    """Normalises with Keras 2's fused kernel, which gives the variance that Keras 2 stores.

    Each vector is repeated for every row, so that all of the kernel's tensors have rows.
    """
    options = {"epsilon": epsilon, "data_format": "NCHW" if channel == 1 else "NHWC"}
    shape = gain.shape.as_list()

    def in_rows(vector: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.broadcast_to(tf.reshape(vector, shape), [tf.shape(x)[0], *shape[1:]])

    def run(kernel: Callable[..., Sequence[tf.Tensor]], *tensors: tf.Tensor) -> list[tf.Tensor]:
        results = partition.on_each_replica(tf.function(kernel, autograph=False), *tensors)
        rows = [inputs.shape[0], *shape[1:]]
        return [tf.ensure_shape(x, rows if i else inputs.shape) for i, x in enumerate(results)]

    def forward(x: tf.Tensor, gain: tf.Tensor, offset: tf.Tensor) -> list[tf.Tensor]:
        y, *vectors = tf.raw_ops.FusedBatchNormV2(
            x=x, scale=_first_row(gain), offset=_first_row(offset), mean=[], variance=[], **options
        )
        return [y, *(in_rows(vector, x) for vector in vectors)]

    def backward(upstream: tf.Tensor, x: tf.Tensor, *in_each_row: tf.Tensor) -> list[tf.Tensor]:
        names = ("scale", "reserve_space_1", "reserve_space_2")
        vectors = dict(zip(names, map(_first_row, in_each_row), strict=True))
        of_x, *sums = tf.raw_ops.FusedBatchNormGradV2(
            y_backprop=upstream, x=x, **vectors, **options
        )
        return [
            of_x,
            *(in_rows(x_sum / tf.cast(tf.shape(x)[0], x_sum.dtype), x) for x_sum in sums[:2]),
        ]

    def plain_backward(upstream: tf.Tensor, x: tf.Tensor, gain: tf.Tensor) -> list[tf.Tensor]:
        at = [x, gain, tf.zeros_like(gain)]
        return _gradients(
            lambda x, gain, offset: _unfused(x, gain, offset, channel, epsilon)[:1], at, [upstream]
        )

    @tf.custom_gradient
    def normalise(x: tf.Tensor, gain: tf.Tensor, offset: tf.Tensor) -> tuple[Any, Any]:
        y, mean, variance, *saved = run(forward, x, gain, offset)

        @tf.custom_gradient
        def gradient(*given: tf.Tensor) -> tuple[Any, Any]:
            of_plain = functools.partial(_gradients, plain_backward, list(given))
            return run(backward, *given, *saved), lambda *upstream: of_plain(list(upstream))

        return [y, mean, variance], lambda upstream, *_: gradient(upstream, x, gain)

    return normalise(inputs, in_rows(gain, inputs), in_rows(offset, inputs))


def _first_row(rows: tf.Tensor) -> tf.Tensor:
    return tf.reshape(rows[0], [-1])


def _gradients(
    function: Callable[..., Any], inputs: list[tf.Tensor], upstream: list[tf.Tensor]
) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function(*inputs)
    return tape.gradient(outputs, inputs, upstream)
