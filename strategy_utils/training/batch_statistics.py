"""BatchNormalization on several replicas: over the whole batch, unless it is `per_replica`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Layer, Model
from strategy_utils._patches import batch_norm
from strategy_utils._patches.attributes import patched
from strategy_utils.training import declarations, marks


def _layers(model: Model) -> tuple[list[Layer], list[Layer]]:
    """The layers that train on the whole batch's statistics, and those on a replica's."""
    kind = keras_compat.keras_of(model).layers.BatchNormalization
    declared = set(map(id, declarations.per_replica_layers(model)))
    shared: list[Layer] = []
    own: list[Layer] = []
    for layer in keras_compat.layers(model):
        if isinstance(layer, kind) and layer.trainable:
            is_own = id(layer) in declared and not layer.synchronized
            (own if is_own else shared).append(layer)
    return shared, own


def are_shared(model: Model) -> bool:
    """Whether `per_replica` would change anything."""
    return any(not layer.synchronized for layer in _layers(model)[0])


@contextlib.contextmanager
def marked(model: Model) -> Iterator[None]:
    """Around the trace of a step that will be divided. Without it, it would only be slower."""
    shared, own = _layers(model)
    with contextlib.ExitStack() as stack:
        stack.enter_context(batch_norm.layer_norms_unfused(model))
        for layer in (*shared, *own):
            stack.enter_context(batch_norm.with_moments(model, layer, marks.moments))
        for layer in filter(functools.partial(batch_norm.is_plain, model), own):
            call = functools.partial(_on_own_rows, layer, layer.call)
            call = do_not_convert(functools.update_wrapper(call, layer.call))
            stack.enter_context(patched(layer, call=call))
        yield


@contextlib.contextmanager
def synchronised(model: Model) -> Iterator[None]:
    """Around the trace of a step that each replica runs on its own rows."""
    with contextlib.ExitStack() as stack:
        for layer in _layers(model)[0]:
            stack.enter_context(batch_norm.with_moments(model, layer, _over_replicas, masks=True))
        yield


def _over_replicas(
    x: tf.Tensor, axes: list[int], mask: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    context, kept = tf.distribute.get_replica_context(), tf.ones_like(x)
    if mask is not None:
        kept *= tf.cast(mask, x.dtype)[..., None]

    def total(values: tf.Tensor) -> tf.Tensor:
        own = tf.reduce_sum(tf.math.multiply_no_nan(values, kept), axes, keepdims=True)
        return context.all_reduce("SUM", own)

    count = total(kept)
    mean = tf.math.divide_no_nan(total(x), count)
    variance = tf.math.divide_no_nan(total(tf.square(x - mean)), count)
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes)


def _on_own_rows(
    layer: Layer, call: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None
) -> tf.Tensor:
    """The layer's call, in which each row has the moments of its replica's rows."""
    if training is not True or mask is not None:
        return call(inputs, training=training, mask=mask)
    x = tf.cast(inputs, tf.float32 if inputs.dtype.size < 4 else inputs.dtype)
    channel = tf.nest.flatten(layer.axis)[0] % x.shape.rank
    within_row = [axis for axis in range(1, x.shape.rank) if axis != channel]
    mean = marks.replica_mean(tf.reduce_mean(x, within_row, keepdims=True))
    squares = tf.math.squared_difference(x, tf.stop_gradient(mean))
    variance = marks.replica_mean(tf.reduce_mean(squares, within_row, keepdims=True))
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        of_batch = tf.reduce_mean(value, [0, *within_row])
        moving.assign(moving * layer.momentum + of_batch * (1 - layer.momentum))
    shape = [-1 if axis == channel else 1 for axis in range(x.shape.rank)]
    gain, offset = (
        tf.reshape(tf.cast(getattr(layer, name), x.dtype), shape) if is_used else None
        for name, is_used in (("gamma", layer.scale), ("beta", layer.center))
    )
    normalised = tf.nn.batch_normalization(x, mean, variance, offset, gain, layer.epsilon)
    return tf.cast(normalised, inputs.dtype)
