"""Makes BatchNormalization on several replicas use the whole batch, unless it is `per_replica`."""

import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils import partition
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Layer, Model
from strategy_utils._patches import batch_norm
from strategy_utils._patches.attributes import patched
from strategy_utils.training import declarations
from strategy_utils.training.replica_statistics import call_on_local_rows


def _layers(model: Model) -> tuple[list[Layer], list[Layer]]:
    """Returns the layers that train on the whole batch's statistics, and those on a replica's."""
    kind = keras_compat.keras_of(model).layers.BatchNormalization
    declared = set(map(id, declarations.per_replica_layers(model)))
    shared: list[Layer] = []
    local: list[Layer] = []
    for layer in keras_compat.layers(model):
        if isinstance(layer, kind) and layer.trainable:
            is_local = id(layer) in declared and not layer.synchronized
            (local if is_local else shared).append(layer)
    return shared, local


def are_shared(model: Model) -> bool:
    """Tells whether a layer shares its statistics that `per_replica` would make local."""
    return any(not layer.synchronized for layer in _layers(model)[0])


@contextlib.contextmanager
def marked(model: Model) -> Iterator[None]:
    """Marks the layers' moments in a step that is traced in the block, so they divide cheaply."""
    shared, local = _layers(model)
    with contextlib.ExitStack() as stack:
        for layer in (*shared, *local):
            stack.enter_context(batch_norm.with_moments(model, layer, partition.moments))
        for layer in filter(functools.partial(batch_norm.is_plain, model), local):
            call = functools.partial(call_on_local_rows, layer, layer.call)
            call = do_not_convert(functools.update_wrapper(call, layer.call))
            stack.enter_context(patched(layer, call=call))
        yield


@contextlib.contextmanager
def synchronised(model: Model) -> Iterator[None]:
    """Makes the layers sum their moments over replicas, in a declared step traced in the block."""
    with contextlib.ExitStack() as stack:
        for layer in _layers(model)[0]:
            stack.enter_context(batch_norm.with_moments(model, layer, _synced_moments, masks=True))
        yield


def _synced_moments(
    x: tf.Tensor, axes: list[int], mask: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    context, kept = tf.distribute.get_replica_context(), tf.ones_like(x)
    if mask is not None:
        kept *= tf.cast(mask, x.dtype)[..., None]

    def total(values: tf.Tensor) -> tf.Tensor:
        local = tf.reduce_sum(tf.math.multiply_no_nan(values, kept), axes, keepdims=True)
        return context.all_reduce("SUM", local)

    count = total(kept)
    mean = tf.math.divide_no_nan(total(x), count)
    variance = tf.math.divide_no_nan(total(tf.square(x - mean)), count)
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes)
