"""Gives BatchNormalization another way to compute its moments, for one trace.

Keras's own way with `synchronized=True` takes three exchanges, loses precision where the mean is
large, and on Keras 3 is ignored under a mask. In training, Keras 2's fused op cannot be divided.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import is_keras_3, keras_of
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Layer, Model, Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched

Moments = Callable[..., tuple[tf.Tensor, tf.Tensor]]


def is_plain(model: Model, layer: Layer) -> bool:
    """Tells whether the layer runs Keras's own code, on a single axis that is not the batch's."""
    options = (
        getattr(layer, name, None) for name in ("renorm", "virtual_batch_size", "adjustment")
    )
    axes = tf.nest.flatten(layer.axis)
    is_stock = type(layer).call is keras_of(model).layers.BatchNormalization.call
    return is_stock and not any(options) and len(axes) == 1 and axes != [0]


@contextlib.contextmanager
def with_moments(
    model: Model, layer: Layer, moments: Moments, masks: bool = False
) -> Iterator[None]:
    """Makes the layer use `moments(x, axes)` in the block, or with `masks`, `(x, axes, mask)`."""
    if (
        not layer.built
        or type(layer)._moments is not keras_of(model).layers.BatchNormalization._moments
    ):
        yield
        return
    stock = private(layer, "_moments")
    if is_keras_3(model):

        def of_keras_3(x: tf.Tensor, mask: Any) -> Any:
            axes = list(private(layer, "_reduction_axes"))
            if mask is None:
                return moments(x, axes)
            return moments(x, axes, mask) if masks else stock(x, mask)

        with patched(layer, _moments=do_not_convert(of_keras_3)):
            yield
        return

    was_fused, correction = layer.fused, [1.0]
    move, fused = private(layer, "_assign_moving_average"), private(layer, "_fused_batch_norm")

    def of_keras_2(x: tf.Tensor, axes: Any, keep_dims: bool, mask: Any = None) -> Any:
        mask = None if was_fused else mask  # The fused op ignores it.
        if keep_dims or (mask is not None and not masks):
            return stock(x, axes, keep_dims, mask)
        mean, variance = moments(x, list(axes)) if mask is None else moments(x, list(axes), mask)
        if was_fused:  # It also stores the variance with Bessel's correction.
            local_count = tf.cast(tf.size(x) // tf.size(mean), variance.dtype)
            count = tf.distribute.get_replica_context().all_reduce("SUM", local_count)
            correction[0] = count / tf.maximum(count - 1, 1)
        return mean, variance

    def move_average(variable: Variable, value: tf.Tensor, *rest: Any) -> Any:
        return move(
            variable, value * correction[0] if variable is layer.moving_variance else value, *rest
        )

    def unfused_in_training(x: tf.Tensor, mask: Any, training: Any) -> tf.Tensor:
        if training is False:
            return fused(x, mask=mask, training=training)
        with patched(layer, fused=False):
            return keras_of(model).layers.BatchNormalization.call(layer, x, training, mask)

    methods = {
        "_moments": of_keras_2,
        "_assign_moving_average": move_average,
        "_fused_batch_norm": unfused_in_training,
    }
    with patched(layer, **{name: do_not_convert(f) for name, f in methods.items()}):
        yield
