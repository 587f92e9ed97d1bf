"""BatchNormalization's moments over all replicas, which Keras 3 does not give for a mask."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import is_keras_3, keras_of, layers
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Layer, Model
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched


@contextlib.contextmanager
def masked_moments_synchronised(model: Model) -> Iterator[None]:
    """Keras 3's BatchNormalization ignores `synchronized=True` when it gets a mask."""
    with contextlib.ExitStack() as stack:
        for layer in layers(model):
            is_batch_norm = isinstance(layer, keras_of(model).layers.BatchNormalization)
            if is_batch_norm and layer.synchronized and is_keras_3(model):
                moments = functools.partial(_masked_moments, layer, private(layer, "_moments"))
                stack.enter_context(patched(layer, _moments=do_not_convert(moments)))
        yield


def _masked_moments(layer: Layer, unmasked: Any, x: tf.Tensor, mask: Any) -> Any:
    if mask is None:
        return unmasked(x, mask)
    axes, context = private(layer, "_reduction_axes"), tf.distribute.get_replica_context()
    kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(x))

    def total(values: tf.Tensor) -> tf.Tensor:
        own = tf.reduce_sum(tf.where(kept, values, tf.zeros_like(x)), axes, keepdims=True)
        return context.all_reduce("SUM", own)

    count = total(tf.ones_like(x)) + importlib.import_module("keras").config.epsilon()
    mean = total(x) / count
    return tf.squeeze(mean, axes), tf.squeeze(total(tf.square(x - mean)) / count, axes)
