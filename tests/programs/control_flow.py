"""Layers with functions, branches and loops. The reference is stock Keras on one device."""

import numpy as np
import tensorflow as tf

import strategy_utils as su
from tests.programs.common import ROWS, X, Y, compiled, keras, layers, same_start, trained
from tests.programs.sharing import same_as_stock

STEPS = np.random.default_rng(3).normal(size=(ROWS, 3, 3, 4)).astype("float32")


class Applying(layers.Layer):
    """`function(x, weights)`, which keeps the shape of `x`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, shape):
        self.kernel = self.add_weight(name="kernel", shape=(4, 4))

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.function(x, tf.convert_to_tensor(self.kernel))


def through(c, middle, x=X):
    def make():
        first, last = layers.Dense(4, "tanh"), [layers.Flatten(), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input(x.shape[1:]), first, *middle(), *last]))

    return trained(c, compiled(c, make), x[:9], Y[:9], epochs=1)


def never(weights):
    return tf.reduce_sum(weights) > 100


@same_as_stock()
def function_that_needs_xla(c):
    return through(c, lambda: [layers.Conv2D(4, 2, groups=2)], STEPS)


@same_as_stock(gathers="for roll")
def recurrence_before_a_layer_that_mixes(c):
    mixing = lambda x, w: tf.roll(x, 1, 0) @ w  # noqa: E731
    return through(c, lambda: [layers.GRU(4), Applying(mixing)], STEPS[:, 0])


class Normalising(layers.Layer):
    """BatchNorm in a branch, and in a loop."""

    def build(self, shape):
        self.first, self.second = (layers.BatchNormalization(epsilon=0.1) for _ in range(2))
        self.first.build(shape)
        self.second.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        y = tf.cond(never(self.first.gamma), lambda: x, lambda: self.first(x, training=True))
        step = lambda i, z: (i + 1, tf.tanh(self.second(z, training=True)))  # noqa: E731
        return tf.while_loop(lambda i, z: i < 2, step, (0, y))[1]


@same_as_stock(gathers="for a loop that needs every row")
def batch_norm_in_a_branch_and_a_loop(c):
    return through(c, lambda: [Normalising(), layers.Dense(4)])


@same_as_stock()
def layer_norm(c):
    return through(c, lambda: [layers.LayerNormalization()], STEPS[:, 0])


@same_as_stock()
def python_that_differs_between_replicas(c):
    """Only the first task's numbers are those of stock."""

    def function(x, w):
        noise = tf.numpy_function(lambda: np.full([4, 4], c.rank + 1, "float32"), [], "float32")
        return x @ (w * tf.ensure_shape(noise, [4, 4]))

    return through(c, lambda: [Applying(function)])


def per_replica_on_images(c):
    """Keras 2 takes its fused kernel here. The penalty needs the gradient's gradient."""

    class InHalves(layers.BatchNormalization):
        def call(self, x, training=False):
            halves = tf.reshape(x, [2, -1, x.shape[-1]])
            mean, variance = tf.nn.moments(halves, 1, keepdims=True)
            result = tf.nn.batch_normalization(halves, mean, variance, self.beta, self.gamma, 1e-3)
            return tf.reshape(result, tf.shape(x))

    class Penalised(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            with tf.GradientTape() as tape:
                tape.watch(x)
                again = self(x, training=True) ** 2
            return tf.reduce_mean((y - y_pred) ** 2) + tf.reduce_mean(tape.gradient(again, x) ** 2)

    def make():
        middle = [layers.Dense(4, "tanh"), (InHalves if c.stock else layers.BatchNormalization)()]
        model = Penalised(
            [keras.Input(STEPS.shape[1:]), *middle, layers.Flatten(), layers.Dense(1)]
        )
        return same_start(model if c.stock else su.per_replica(model))

    model = compiled(c, make, lambda: keras.optimizers.SGD(0.01))
    trained(c, model, STEPS[:16], Y[:16], epochs=1)
    return [weight.numpy() for weight in model.trainable_weights]
