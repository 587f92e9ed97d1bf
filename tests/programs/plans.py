"""Cases for what is said of a step, what it exchanges, and what is refused."""

import types
from unittest import mock

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils._compat.versions import private
from strategy_utils.runtime import collectives
from tests.programs.common import (
    Messages,
    X,
    Y,
    compiled,
    dense,
    error_of,
    keras,
    layers,
    trained,
    warnings_of,
)
from tests.programs.real_models import accuracy_without_padding, without_padding


def exchanged(c, model, *data, **options):
    """The log's lines, and the size of each sum that a replica joins in a training step."""
    sizes = []

    def noted(group, vector, real=collectives.Group.sum):
        if group.index == 0 and "while" in tf.compat.v1.get_default_graph().name:
            sizes.append(vector.shape[0])
        return real(group, vector)

    with Messages() as lines, mock.patch.object(collectives.Group, "sum", noted):
        c.fit(model, *data, **{"batch_size": 6, **options})
    return lines, sizes


class Hardest(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sort(self(data[0]), 0)[-2:])
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {}


def exchanges(c):
    def mean_error(y, y_pred):
        return tf.reduce_mean(tf.abs(y - y_pred))

    def normalising(declare=lambda model: model):
        return declare(dense(layers.BatchNormalization(), layers.BatchNormalization()))

    def language_model():
        steps = [layers.Embedding(2000, 2), layers.Dense(2000)]
        return keras.Sequential([keras.Input((5,), dtype="int32"), *steps])

    def picked(y, logits):
        ids = tf.cast(y, "int32")[..., None]
        return -tf.reduce_mean(tf.gather(tf.nn.log_softmax(logits), ids, batch_dims=2))

    data, tokens = (X[:12], Y[:12]), np.arange(60).reshape(12, 5)
    measured = {"metrics": [accuracy_without_padding]}
    wide = compiled(c, lambda: Hardest([keras.Input((4,)), layers.Dense(50_000)]))
    return {
        "keras's loss": exchanged(c, compiled(c, metrics=["mae"]), *data),
        "own loss": exchanged(c, compiled(c, loss=mean_error, metrics=["mae"]), *data),
        "batch norm": exchanged(c, compiled(c, normalising), *data),
        "per_replica": exchanged(c, compiled(c, lambda: normalising(su.per_replica)), *data),
        "masked mean": exchanged(
            c, compiled(c, language_model, loss=without_padding, **measured), tokens, tokens
        ),
        "picked logits": exchanged(c, compiled(c, language_model, loss=picked), tokens, tokens),
        "sort": exchanged(c, wide, *data),
    }


class Scaled(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return self.scale(tf.reduce_mean((y - y_pred) ** 2))


class Moved(keras.Model):
    """Its trace meets a private name that is gone."""

    def call(self, x):
        return private(self, "_gone")


def refusals(c):
    def scaled_by(scale):
        model = compiled(c, lambda: Scaled([keras.Input((4,)), layers.Dense(1)]))
        vars(model)["scale"] = scale
        return error_of(lambda: c.fit(model, X, Y))

    count = c.strategy.num_replicas_in_sync
    config, share, batch = types.SimpleNamespace(n=count), 1 / count, 4 * count
    examples = tf.data.Dataset.from_tensor_slices((X, Y))
    padded = examples.padded_batch(2, ([None], [1]), padding_values=-1.0)
    changed_after_padding = padded.map(lambda x, y: (2 * x, y))
    unlabelled = iter(tf.data.Dataset.from_tensors(X[:1, :3]).repeat())
    reading = layers.Lambda(lambda x: x + next(unlabelled), (3,))
    for_a_replica = layers.Lambda(lambda x: tf.reshape(x, [2, 3]), (3,))
    random = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), (3,))
    return {
        "attribute": scaled_by(lambda loss: loss / config.n),
        "reciprocal": scaled_by(lambda loss: loss * share),
        "in Python": scaled_by(lambda loss: loss * (1 / count)),
        "batch size": scaled_by(lambda loss: loss / batch),
        "read inside": scaled_by(
            lambda loss: loss / tf.distribute.get_strategy().num_replicas_in_sync
        ),
        "a replica's rows": error_of(
            lambda: c.fit(compiled(c, lambda: dense(for_a_replica)), X[:7], Y[:7], batch_size=6)
        ),
        "eager draw": error_of(
            lambda: trained(c, compiled(c, lambda: dense(random), run_eagerly=True), X, Y)
        ),
        "padding": error_of(lambda: c.fit(compiled(c), lambda context: changed_after_padding)),
        "iterator": error_of(lambda: c.fit(compiled(c, lambda: dense(reading)), X, Y)),
        "moved name": error_of(lambda: c.fit(compiled(c, Moved), X[:16], Y[:16], batch_size=8)),
        "not a layer": error_of(lambda: su.per_replica("model")),
    }


def declared_dropout(c):
    """The warnings of a declared step that would gather, and of one that would not."""

    def warnings_with(*middle):
        model = compiled(c, lambda: su.per_example(dense(layers.Dropout(0.5), *middle)))
        return warnings_of(lambda: c.fit(model, X, Y))

    opaque = layers.Lambda(lambda x: tf.map_fn(tf.tanh, x), (3,))
    return warnings_with(opaque), warnings_with()
