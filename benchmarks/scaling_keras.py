"""A worker of `scaling.py`: our `fit` on Keras 3, or tf-keras's own."""

import contextlib
import functools
import os
import sys

import numpy as np
import tensorflow as tf

import strategy_utils as su
from benchmarks.scaling_worker import CHANNELS, ROWS, TOKENS, WIDTH, WORDS, measure

keras, layers = tf.keras, tf.keras.layers
IS_STOCK = os.environ["TF_USE_LEGACY_KERAS"] == "1"
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def dense():
    stack = [layers.Dense(1024, "relu") for _ in range(12)]
    return keras.Sequential([keras.Input((1024,)), *stack, layers.Dense(10)]), CROSS_ENTROPY


def convolutional():
    x = images = keras.Input((32, 32, 3))
    for number, channels in enumerate(CHANNELS):
        x = layers.Conv2D(channels, 3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.MaxPool2D()(x) if number % 2 else x
    return keras.Model(images, layers.Dense(10)(layers.Flatten()(x))), CROSS_ENTROPY


def without_padding(y, logits):
    each = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
    real = tf.cast(y != 0, "float32")
    return tf.reduce_sum(each * real) / tf.reduce_sum(real)


def transformer():
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(tokens)
    for _ in range(4):
        attended = layers.MultiHeadAttention(4, WIDTH // 4, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        fed = layers.Dense(WIDTH)(layers.Dropout(0.1)(layers.Dense(4 * WIDTH, "relu")(x)))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(fed))
    return keras.Model(tokens, layers.Dense(WORDS)(x)), without_padding


def scope(shared):
    """Alone it is stock Keras's `fit`."""
    if not shared:
        return contextlib.nullcontext()
    if IS_STOCK:
        return tf.distribute.MultiWorkerMirroredStrategy().scope()
    return su.strategy_scope(su.get_strategy("auto"))


def trainer(name, shared):
    with scope(shared):
        model, loss = globals()[name]()
        model.compile("adam", loss)
    shape = (ROWS[name] * (2 if shared else 1), *model.input_shape[1:])
    random = np.random.default_rng(0)
    if name == "transformer":
        batch = (random.integers(0, WORDS, shape, "int32"),) * 2
    else:
        batch = random.random(shape, "float32"), random.integers(0, 10, shape[0])
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    data = tf.data.Dataset.from_tensors(batch).repeat().with_options(options)

    def train(steps, after_step):
        timing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: after_step())
        model.fit(data, steps_per_epoch=steps, callbacks=[timing], shuffle=False, verbose=0)

    return train, sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)


if __name__ == "__main__":
    measure(functools.partial(trainer, sys.argv[1]))
