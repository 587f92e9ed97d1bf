"""Time, memory and exactness of micro-batches, beside the other ways of saving memory.

python -m benchmarks.micro_batches [ROWS [MICRO_BATCH_SIZE]]
"""

import os

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # That of a GPU, which knows its peak.

import statistics
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import strategy_utils as su
from benchmarks.tiny import or_tiny

LENGTH, WIDTH, WORDS, BLOCKS, ROUNDS = or_tiny((128, 256, 1000, 3, 4), (2, 4, 5, 1, 1))


class Recomputed(layers.Layer):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def call(self, x):
        return tf.recompute_grad(lambda x: self.block(x))(x)

    def compute_output_shape(self, shape):
        return shape


def block():
    inputs = keras.Input((LENGTH, WIDTH))
    x = layers.MultiHeadAttention(4, WIDTH // 4)(inputs, inputs)
    x = layers.LayerNormalization()(inputs + x)
    wide = layers.Dense(4 * WIDTH, "relu")(x)
    return keras.Model(inputs, layers.LayerNormalization()(x + layers.Dense(WIDTH)(wide)))


def mean(y, logits):
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


def masked_mean(y, logits):
    is_real = tf.cast(y != 0, "float32")
    return tf.reduce_sum(mean(y, logits) * is_real) / tf.reduce_sum(is_real)


def in_batch_negatives(y, outputs):
    """Both sides come from one encoder, so that neither can wait for the last pass."""
    first, second = tf.split(tf.reduce_mean(outputs, 1), 2, axis=1)
    return mean(tf.range(tf.shape(first)[0]), tf.matmul(first, second, transpose_b=True))


def compiled(loss, wrap=lambda block: block, accumulation=None):
    keras.utils.set_random_seed(0)
    blocks = [wrap(block()) for _ in range(BLOCKS)]
    last = layers.Dense(128 if loss is in_batch_negatives else WORDS)
    table = [keras.Input((LENGTH,), dtype="int32"), layers.Embedding(WORDS, WIDTH)]
    model = keras.Sequential([*table, *blocks, last])
    model.compile(keras.optimizers.SGD(0.01, gradient_accumulation_steps=accumulation), loss)
    return model


def flat_weights(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


def timed_update(model, tokens, batch_size):
    """Returns the seconds of an update, and the most bytes that it adds to those in use."""
    data = tf.data.Dataset.from_tensor_slices((tokens, tokens)).batch(batch_size, True)
    times, before = [], tf.config.experimental.get_memory_info("CPU:0")["current"]
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: times.append(-time.perf_counter()),
        on_train_batch_end=lambda batch, logs: times.append(time.perf_counter()),
    )
    tf.config.experimental.reset_memory_stats("CPU:0")
    model.fit(data, callbacks=[clock], shuffle=False, verbose=0)
    return sum(times), tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def main(rows=64, size=8):
    strategy, random = (
        su.get_strategy("one_device", micro_batch_size=size),
        np.random.default_rng(0),
    )
    is_real = np.arange(LENGTH) < random.integers(1, LENGTH + 1, (rows, 1))
    tokens = (random.integers(1, WORDS, (rows, LENGTH)) * is_real).astype("int32")
    print("| Loss | Way | Time | Peak memory | Distance |\n|---|---|--:|--:|--:|")
    for loss in or_tiny((mean, masked_mean, in_batch_negatives), [in_batch_negatives]):
        ways = {"Stock Keras, whole batch": (compiled(loss), rows)}
        with su.strategy_scope(strategy):
            ways["`--micro_batch_size`"] = compiled(loss), rows
        ways["`gradient_accumulation_steps`"] = compiled(loss, accumulation=rows // size), size
        ways["`tf.recompute_grad`"] = compiled(loss, Recomputed), rows
        start, *_ = (flat_weights(model) for model, _ in ways.values())
        measured, updates = {name: [] for name in ways}, {}
        for _ in range(1 + ROUNDS):
            for name, (model, batch_size) in ways.items():
                measured[name].append(timed_update(model, tokens, batch_size))
                updates.setdefault(name, flat_weights(model) - start)
        seconds = {name: statistics.median(s for s, _ in x[1:]) for name, x in measured.items()}
        whole_seconds, whole_update = next(iter(seconds.values())), next(iter(updates.values()))
        for name in ways:
            distance = np.linalg.norm(updates[name] - whole_update) / np.linalg.norm(whole_update)
            print(
                f"| {loss.__name__} | {name} | {seconds[name]:.2f} s "
                f"({seconds[name] / whole_seconds:.2f}) | {measured[name][-1][1] / 1e6:.0f} MB "
                f"| {distance:.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
