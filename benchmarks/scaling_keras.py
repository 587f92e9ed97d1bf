"""A worker of `scaling.py`: our `fit` on Keras 3, or tf-keras's own."""

import contextlib
import functools
import os

import numpy as np
import tensorflow as tf

import strategy_utils as su
from benchmarks.scaling_models import CLASSES, Convolutional, Dense, Transformer
from benchmarks.scaling_worker import CLUSTER, measure

keras, layers = tf.keras, tf.keras.layers
IS_STOCK = os.environ["TF_USE_LEGACY_KERAS"] == "1"
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def dense(sizes):
    stack = [layers.Dense(width, "relu") for width in sizes.widths[1:]]
    model = keras.Sequential([keras.Input(sizes.widths[:1]), *stack, layers.Dense(CLASSES)])
    return model, CROSS_ENTROPY


def convolutional(sizes):
    x = images = keras.Input((sizes.pixels, sizes.pixels, 3))
    for number, channels in enumerate(sizes.channels):
        x = layers.Conv2D(channels, 3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.MaxPool2D()(x) if number % 2 else x
    return keras.Model(images, layers.Dense(CLASSES)(layers.Flatten()(x))), CROSS_ENTROPY


def without_padding(y, logits):
    each = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
    real = tf.cast(y != 0, "float32")
    return tf.reduce_sum(each * real) / tf.reduce_sum(real)


def transformer(sizes):
    tokens, width = keras.Input((sizes.tokens,), dtype="int32"), sizes.width
    x = layers.Embedding(sizes.words, width)(tokens)
    for _ in range(sizes.blocks):
        attended = layers.MultiHeadAttention(sizes.heads, width // sizes.heads, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        fed = layers.Dense(width)(layers.Dropout(0.1)(layers.Dense(4 * width, "relu")(x)))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(fed))
    return keras.Model(tokens, layers.Dense(sizes.words)(x)), without_padding


BUILDERS = {Dense: dense, Convolutional: convolutional, Transformer: transformer}


@functools.cache
def cluster_strategy():
    return tf.distribute.MultiWorkerMirroredStrategy() if IS_STOCK else su.get_strategy("auto")


def scope(shared):
    """Alone it is stock Keras's `fit`."""
    if not shared:
        return contextlib.nullcontext()
    return cluster_strategy().scope() if IS_STOCK else su.strategy_scope(cluster_strategy())


def trainer(sizes, shared):
    with scope(shared):
        model, loss = BUILDERS[type(sizes)](sizes)
        model.compile("adam", loss)
    shape = (sizes.rows * (2 if shared else 1), *model.input_shape[1:])
    random = np.random.default_rng(0)
    if isinstance(sizes, Transformer):
        batch = (random.integers(0, sizes.words, shape, "int32"),) * 2
    else:
        batch = random.random(shape, "float32"), random.integers(0, CLASSES, shape[0])
    options = tf.data.Options()
    options.autotune.enabled = False  # Each `fit` would end with a wait for the tuner's thread.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    data = tf.data.Dataset.from_tensors(batch).repeat().with_options(options)

    def train(steps, after_step):
        timing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: after_step())
        model.fit(data, steps_per_epoch=steps, callbacks=[timing], shuffle=False, verbose=0)

    return train, sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)


if __name__ == "__main__":
    if CLUSTER:
        cluster_strategy()
    measure(trainer)
