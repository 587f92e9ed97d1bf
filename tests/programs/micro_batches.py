"""Cases for a strategy that has a `micro_batch_size`. Some are other modules' cases."""

import contextlib
import os
from unittest import mock

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime import micro_batch_size
from tests.programs import agreement, steps, tables, user_steps
from tests.programs.accelerators import traced
from tests.programs.common import (
    BATCH,
    KERAS_3,
    TOKENS,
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
)
from tests.programs.sharing import same_as_stock


def __getattr__(name):
    modules = [x for x in (agreement, user_steps, steps, tables) if name in vars(x)]
    return getattr(modules[0] if modules else agreement, name)


@contextlib.contextmanager
def with_size(c, size):
    before = micro_batch_size.of(c.strategy)
    micro_batch_size.set_for(c.strategy, size)
    yield
    micro_batch_size.set_for(c.strategy, before)


class Adversarial(keras.Model):
    """The generator learns from the discriminator that has just been updated."""

    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((1,)), layers.Dense(4, "tanh")])
        self.discriminator, self.second = dense(), keras.optimizers.Adam(0.05, epsilon=1e-2)
        self.trackers = [keras.metrics.Mean(name) for name in ("d_loss", "g_loss")]
        self.built = True

    def train_step(self, data):
        real, code = data
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(code)
            scores = self.discriminator(tf.concat([real, fake], 0))
            of_real, of_fake = tf.split(scores, 2)
            d_loss = tf.reduce_mean(tf.nn.softplus(-of_real) + tf.nn.softplus(of_fake))
        weights = self.discriminator.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))
        with tape:
            g_loss = tf.reduce_mean(tf.nn.softplus(-self.discriminator(fake)))
        weights = self.generator.trainable_weights
        self.second.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))
        for tracker, loss in zip(self.trackers, (d_loss, g_loss), strict=True):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


class LookingBack(keras.Sequential):
    """Its second update needs what the table and the recurrence gave before the first."""

    def train_step(self, data):
        (x, y), weights = data, self.trainable_weights
        with tf.GradientTape() as tape:
            before = self(x)
            loss = tf.reduce_mean((before - y) ** 2)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) + before) ** 2)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {}


def looking_back():
    rest = [layers.Embedding(6, 3), layers.SimpleRNN(3), layers.Dense(1)]
    return same_start(LookingBack([keras.Input((5,), dtype="int32"), *rest]))


def steps_that_update_and_go_on(c):
    with Messages() as lines:
        results = [
            trained(c, compiled(c, lambda: same_start(Adversarial()), loss=None), X, Y),
            trained(c, compiled(c, looking_back), TOKENS, Y),
        ]
    return {"result": results, "cuts": [line for line in lines if "is cut into" in line]}


def root_mean_square(y, y_pred):
    """Its gradient needs the whole batch's value, and so a second pass."""
    return tf.sqrt(tf.reduce_mean((y - y_pred) ** 2))


@same_as_stock()
def dropout_and_xla(c):
    """XLA draws other numbers than TensorFlow does, so the reference does without it."""

    def make():
        keras.utils.set_random_seed(0)
        return dense(layers.Dropout(0.3 * KERAS_3), layers.LayerNormalization())

    model = compiled(c, make, loss=root_mean_square, jit_compile=not c.stock)
    return [trained(c, model, X, Y), c.predict(model, X, batch_size=BATCH)]


def stateful_masks(c):
    """Returns a weight's gradient, and the same worked out from the forward pass's own mask."""

    class Masked(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                kept = tf.nn.dropout(tf.tile(data[0], [1, 100]), 0.5)
                total = tf.reduce_sum(kept * self.weights[0][0, 0])
                loss = total**2
            gradient = tape.gradient(loss, self.weights[0])[0, 0]
            return {"found": gradient, "expected": 2 * total**2 / self.weights[0][0, 0]}

    model = compiled(c, lambda: same_start(Masked([keras.Input((4,)), layers.Dense(1)])))
    return trained(c, model, X[:16], Y[:16], batch_size=16, epochs=4)["history"]


def input_function(c):
    """The workers' shares are unequal, and the second one's ends first."""

    def share(context):
        first = context.input_pipeline_id == 0
        rows = slice(0, 14) if first else slice(14, 17)
        return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).batch(7 if first else 3)

    model = compiled(c, loss=root_mean_square)
    if not c.stock:
        return trained(c, model, share)
    order = [*range(7), *range(14, 17), *range(7, 14)]
    return trained(c, model, X[order], Y[order], batch_size=10)


def resumed_with_another_size(c):
    if c.stock:
        return trained(c, compiled(c, optimizer=keras.optimizers.Adam), X, Y, epochs=3)
    for epochs, size in ((1, 3), (2, None), (3, 1)):
        with with_size(c, size):
            model = compiled(c, optimizer=keras.optimizers.Adam)
            result = trained(c, model, X, Y, epochs=epochs, model_dir=c.folder)
    return result


def with_batch_norm(declare=lambda layer: layer, **options):
    return dense(declare(layers.BatchNormalization(**options)))


def batch_norm_per_replica(c):
    """Each four rows are normalised by themselves. The reference does that by hand."""
    if c.stock:
        fours = layers.Lambda(lambda x: tf.reshape(x, [-1, 4, 3]))
        normalised = layers.Lambda(
            lambda x: (
                (x - tf.reduce_mean(x, 1, True))
                / tf.sqrt(tf.math.reduce_variance(x, 1, True) + 1e-3)
            )
        )
        rows = layers.Lambda(lambda x: tf.reshape(x, [-1, 3]))
        model = compiled(c, lambda: dense(fours, normalised, rows))
        return trained(c, model, X[:16], Y[:16], batch_size=16)["history"]
    with with_size(c, 4):
        model = compiled(c, lambda: with_batch_norm(su.per_replica, center=False, scale=False))
        return trained(c, model, X[:16], Y[:16], batch_size=16)["history"]


def refusals(c):
    """Each error, by words that it must have, and whether its model was left as it was."""

    def refusal(make=dense, x=X, **options):
        model = compiled(c, make, **options)
        before = model.get_weights()
        error = error_of(lambda: c.fit(model, x, *[Y] * (x is X)))
        return error, all(map(np.array_equal, before, model.get_weights()))

    def centring():
        return dense(
            *(layers.Lambda(lambda x: tf.tanh(x - tf.reduce_mean(x, 0))) for _ in range(9))
        )

    def pooling():
        rest = [layers.Embedding(6, 3), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return keras.Sequential([keras.Input((None,), dtype="int32"), *rest])

    found = {
        "BatchNormalization trains on the whole batch": refusal(with_batch_norm),
        "it runs eagerly": refusal(run_eagerly=True),
        "it would take 19 passes": refusal(centring),
    }
    with mock.patch.dict(os.environ, STRATEGY_UTILS_CHECK="1"):
        found["cannot compare train_step"] = refusal()
    with with_size(c, "auto"), mock.patch("strategy_utils.runtime.memory.free_bytes", lambda _: 99):
        found["auto must not choose it"] = refusal(lambda: with_batch_norm(su.per_replica))
        rows = tf.data.Dataset.from_tensor_slices((TOKENS, Y))
        ragged = rows.map(lambda x, y: (x[x > 0], y)).padded_batch(BATCH)
        found["the size of an example varies"] = refusal(pooling, ragged)
    return found


def sizes_that_differ(c):
    with with_size(c, 1 + c.rank):
        return error_of(lambda: trained(c, compiled(c), X, Y))


def lines_and_graphs(c):
    def said(make=dense, x=X, y=Y, batch_size=BATCH, **options):
        with Messages() as lines:
            ops = traced(lambda: c.fit(compiled(c, make, **options), x, y, batch_size=batch_size))
        return lines, ops

    def sorting():
        return dense(layers.Dense(1 << 15), layers.Lambda(lambda x: tf.sort(x, 0)))

    def accumulating():
        return keras.optimizers.SGD(gradient_accumulation_steps=2)

    many = [np.tile(x[:16], (4, 1)) for x in (X, Y)]
    with with_size(c, 2):
        graphs = [said(dense, *many, batch_size)[1] for batch_size in (16, 64)]
    return {
        "ops": list(map(len, graphs)),
        "collectives": [op.graph.name for op in graphs[1] if op.type.startswith("Collective")],
        "frozen": said(lambda: with_batch_norm(trainable=False))[0],
        "large": said(sorting, *many, 16)[0],
        "accumulating": said(optimizer=accumulating)[0] if KERAS_3 else [],
    }
