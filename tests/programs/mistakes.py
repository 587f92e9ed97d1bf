"""Cases for what is refused or warned of, and for devices."""

from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

import strategy_utils as su
from tests.programs.common import (
    BATCH,
    X,
    Y,
    compiled,
    dense,
    error_of,
    keras,
    layers,
    same_start,
    trained,
    warnings_of,
)


def pairs():
    return tf.data.Dataset.from_tensor_slices((X, Y))


class ByHand(keras.Sequential):
    @su.per_example
    def train_step(self, data):
        self.trainable_weights[0].assign_sub(tf.sort(data[0], 0)[0, :, None])
        return {}


def refusals(c):
    model, outside = compiled(c), dense()
    outside.compile("sgd", "mse")
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        foreign = keras.optimizers.SGD()
    with c.scope():
        never_compiled, mixed = dense(), dense()
        mixed.compile(foreign, "mse")
        in_scope = error_of(lambda: su.fit(outside, X, Y))
    with (
        mock.patch.object(keras.backend, "backend", lambda: "jax"),
        mock.patch("strategy_utils._compat.keras.keras_of", lambda _: keras),
    ):
        backend = error_of(lambda: su.fit(model, X, Y))
    by_hand = compiled(c, lambda: ByHand([keras.Input((4,)), layers.Dense(1)]))
    backup = keras.callbacks.BackupAndRestore(str(c.folder))
    return {
        "outside the strategy's scope": in_scope,
        "The optimizer": error_of(lambda: su.fit(mixed, X, Y)),
        "not compiled": error_of(lambda: su.fit(never_compiled, X, Y)),
        "KERAS_BACKEND=tensorflow": backend,
        "data is empty": error_of(lambda: su.fit(model, pairs().take(0).batch(2))),
        "gave no batch": error_of(lambda: su.fit(model, X[:0], Y[:0])),
        "so steps_per_epoch is needed": error_of(
            lambda: su.fit(model, pairs().repeat().batch(2).unbatch().batch(2))
        ),
        "so validation_steps": error_of(
            lambda: su.fit(model, X, Y, validation_data=pairs().repeat().batch(2))
        ),
        "not batched": error_of(lambda: su.fit(model, tf.data.Dataset.range(5))),
        "batch_size applies to arrays": error_of(
            lambda: su.fit(model, pairs().batch(2), batch_size=2)
        ),
        "validation_split needs arrays": error_of(
            lambda: su.fit(model, pairs().batch(2), validation_split=0.5)
        ),
        "differ in their number of rows": error_of(lambda: su.fit(model, X, Y[1:])),
        "needs a model_dir": error_of(lambda: su.fit(model, X, Y, checkpoint_steps=5)),
        "Pass fit(..., model_dir": error_of(
            lambda: su.fit(model, X, Y, callbacks=[backup], model_dir=c.folder)
        ),
        "drift apart": error_of(lambda: su.fit(by_hand, X, Y)),
        "no device 'GPU:3'": error_of(lambda: su.evaluate(model, X, Y, device="GPU:3")),
    }


def warned(c):
    outside = dense()
    outside.compile("sgd", "mse")
    with c.scope():  # As users of TF-Ranking's pipeline call it.
        short = warnings_of(lambda: c.fit(compiled(c), pairs().batch(8), steps_per_epoch=5))
    return {
        "ran out of data after 3 steps": short,
        "trains on one device": warnings_of(lambda: c.fit(outside, X, Y)),
    }


def unknown_rank(c):
    """As after a `py_function`. Stock Keras needs the shapes, which the step then sets itself."""

    def forget(*batch):
        if c.stock:
            return batch
        return tuple(tf.py_function(lambda *parts: parts, batch, [tf.float32] * 2))

    def make():
        return same_start(Shaping([keras.Input((4,)), layers.Dense(1)]))

    return trained(c, compiled(c, make), pairs().batch(BATCH).map(forget))


class Shaping(keras.Sequential):
    def train_step(self, data):
        x, y = data
        return super().train_step((tf.reshape(x, [-1, 4]), tf.reshape(y, [-1, 1])))


def eager(c):
    model = compiled(
        c,
        optimizer=lambda: keras.optimizers.Nadam(0.05, epsilon=1e-2),
        run_eagerly=True,
        metrics=["mae"],
    )
    return trained(c, model, X, Y)


def multiplying_devices(action):
    """The result of `action`, and the devices on which TensorFlow ran a matrix product."""
    context.enable_run_metadata()
    result = action()
    functions = context.export_run_metadata().function_graphs
    context.disable_run_metadata()
    nodes = [node for f in functions for graph in f.partition_graphs for node in graph.node]
    return result, {node.device.split("device:")[1] for node in nodes if "MatMul" in node.op}


def validation_device(c):
    model = compiled(c, optimizer=lambda: keras.optimizers.SGD(0.0))
    expected, training = multiplying_devices(lambda: c.fit(model, X, Y).history["loss"])
    # The training step is placed already, so only validation is recorded this time.
    history, validation = multiplying_devices(
        lambda: c.fit(model, X, Y, validation_data=(X, Y), validation_device="CPU:2").history
    )
    _, predicting = multiplying_devices(lambda: c.predict(model, X, device="CPU:1"))
    return training, validation, predicting, np.subtract(history["val_loss"], expected)


def out_of_memory(c):
    def allocate(x):
        raise MemoryError

    def loss(y_true, y_pred):
        return tf.ensure_shape(tf.numpy_function(allocate, [y_pred], "float32"), [None])

    return error_of(lambda: c.evaluate(compiled(c, loss=loss), X, Y))
