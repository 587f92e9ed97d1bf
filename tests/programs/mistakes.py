"""Cases for what is refused or warned of, and for devices."""

from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

import strategy_utils as su
from strategy_utils.runtime import collectives
from tests.programs.common import (
    BATCH,
    Messages,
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
        self.trainable_weights[0].assign_sub(0.1 * tf.ones_like(self.trainable_weights[0]))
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


class Mixing(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.reduce_sum(x, 0) ** 2))
        return x


def warned(c):
    outside = dense()
    outside.compile("sgd", "mse")
    with c.scope():  # As users of TF-Ranking's pipeline call it.
        short = warnings_of(lambda: c.fit(compiled(c), pairs().batch(8), steps_per_epoch=5))
    return {
        "ran out of data after 3 steps": short,
        "trains on one device": warnings_of(lambda: c.fit(outside, X, Y)),
        "give it synchronized=True": warnings_of(
            lambda: c.fit(compiled(c, lambda: dense(layers.BatchNormalization())), X, Y)
        ),
        "neither a sum nor a mean": warnings_of(
            lambda: c.fit(compiled(c, lambda: dense(Mixing())), X, Y)
        ),
    }


class Centring(layers.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, 0)


class Peak(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_max(x))
        return x


class Clipping(keras.Sequential):
    @su.per_example
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
        gradients, _ = tf.clip_by_global_norm(
            tape.gradient(loss, self.trainable_weights), self.limit
        )
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"loss": loss}


class Captured(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return tf.reduce_mean((y - y_pred) ** 2) / self.n


def largest_error(y, y_pred):
    return tf.reduce_max(tf.abs(y - y_pred))


def inexact(c):
    """The warnings of each program. All have dropout."""

    def warnings_with(*middle, kind=None, attributes=(), **options):
        def make():
            stack = [layers.Dense(3), layers.Dropout(0.5), *middle, layers.Dense(1)]
            model = same_start((kind or keras.Sequential)([keras.Input((4,)), *stack]))
            vars(model).update(attributes)
            return model

        return warnings_of(lambda: c.fit(compiled(c, make, **options), X, Y))

    def too_large(**options):
        with mock.patch("strategy_utils.training.planning.plan.MAX_GATHERED_BYTES", 8):
            return warnings_with(**options)

    declared = su.per_example(lambda y, y_pred: largest_error(y, y_pred))
    return {
        "mixing layer": warnings_with(Centring(name="centring")),
        "mixing layer, gathered": warnings_with(Centring(name="centring"), loss=largest_error),
        "add_loss": warnings_with(Peak()),
        "declared loss": warnings_with(loss=declared),
        "declared step": warnings_with(kind=Clipping, attributes={"limit": 0.01}),
        "captured count": warnings_with(kind=Captured, attributes={"n": c.replicas}),
        "too large": too_large(
            loss=lambda y, y_pred: tf.sort((y - y_pred) ** 2, 0) * tf.sort(y, 0)
        ),
        "rightly declared": warnings_with(kind=Clipping, attributes={"limit": 1e9}),
        "ordinary": warnings_with(layers.Lambda(tf.tanh), loss=largest_error),
    }


def ways(c):
    """For each program: its log lines, its collectives, and the rows that its layer was given."""

    class Spy(layers.Layer):
        def call(self, x):
            rows = tf.numpy_function(lambda x: seen.append(len(x)) or x, [x], x.dtype)
            return x + 0 * tf.stop_gradient(tf.reshape(rows, tf.shape(x)))

    def count(group, vector, real=collectives.Group.sum):
        in_loop = "while" in tf.compat.v1.get_default_graph().name
        sums.append(in_loop)
        return real(group, vector)

    def mean_error(y, y_pred):
        return tf.reduce_mean(tf.abs(y - y_pred))

    found = {}
    losses = {"known": "mse", "unknown": mean_error}
    losses["declared"] = su.per_example(lambda *pair: mean_error(*pair))
    for name, loss in losses.items():
        seen, sums = [], []
        model = compiled(c, lambda: dense(Spy()), loss=loss, metrics=["mae"])
        with Messages() as lines, mock.patch.object(collectives.Group, "sum", count):
            c.fit(model, X[:12], Y[:12], batch_size=6, validation_data=(X[:6], Y[:6]))
        seen.clear()
        c.fit(model, X[:12], Y[:12], batch_size=6)
        found[name] = lines, sum(sums) // len(c.strategy.extended.worker_devices), set(seen)
    return found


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
    return trained(c, compiled(c, run_eagerly=True, metrics=["mae"]), X, Y)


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
