"""Milliseconds a step for a small model: `function` and `train_on_batch` beside `fit`.

Run it as `python -m benchmarks.own_loops`, with the flags or the launcher of a strategy.
"""

import statistics
import time

import numpy as np
import tensorflow as tf
from absl import app

import strategy_utils as su
from benchmarks.tiny import or_tiny

su.define_flags()
STEPS, ROUNDS, ROWS = or_tiny((100, 5, 64), (2, 1, 4))


def build(strategy):
    keras = tf.keras
    with su.strategy_scope(strategy):
        hidden = [keras.layers.Dense(64, activation="relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
    return model


def own_loop(model, decorator, x, y):
    @decorator
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        gradients = tape.gradient(loss, model.trainable_weights)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

    return lambda: [float(step(x, y)) for _ in range(STEPS)]


def fit_with_a_hook(model, x, y):
    """Only the time between the hooks counts, and not that of starting `fit`."""
    data, times = tf.data.Dataset.from_tensors((x, y)).repeat(STEPS + 1), []
    hook = tf.keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: times.append(time.perf_counter())
    )
    su.fit(model, data, callbacks=[hook], shuffle=False, verbose=0)
    return times[-1] - times[0]


def seconds_of(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main(_):
    strategy = su.get_strategy_from_flags()
    x = np.random.default_rng(0).normal(size=(ROWS, 32)).astype("float32")
    y = x[:, :1]
    fitted, stepped = build(strategy), build(strategy)
    loops = {"function": own_loop(build(strategy), su.function, x, y)}
    loops["tf.function, one device"] = own_loop(build(None), tf.function, x, y)
    loops["train_on_batch"] = lambda: [stepped.train_on_batch(x, y) for _ in range(STEPS)]
    rounds = [
        {"fit with a batch hook": fit_with_a_hook(fitted, x, y)}
        | {name: seconds_of(loop) for name, loop in loops.items()}
        for _ in range(1 + ROUNDS)
    ]
    for name in rounds[0] if su.is_chief(strategy) else ():
        print(f"{name}: {statistics.median(x[name] for x in rounds[1:]) / STEPS * 1000:.2f} ms")


if __name__ == "__main__":
    app.run(main)
