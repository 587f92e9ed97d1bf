"""The time of each of our calls, on small and large inputs, beside stock Keras on one device.

Run as `python -m benchmarks.calls`. Each time is that of a whole call, after one that traces.
"""

import statistics
import tempfile
import timeit

import numpy as np
from absl import app, flags

import strategy_utils as su
from benchmarks.processes import report, result_under
from benchmarks.tiny import or_tiny

su.define_flags()
SETTINGS = flags.DEFINE_list(
    "settings",
    or_tiny(["One device", "2 devices", "2 workers", "4 workers"], ["One device"]),
    "Names from processes.py.",
)
TIMED = flags.DEFINE_bool("timed", False, "Time the calls here, under the flags' strategy.")
# Name: the rows, the batch size and the layers' width.
SIZES = or_tiny({"small": (100, 32, 24), "large": (12_000, 500, 700)}, {"tiny": (4, 2, 2)})
WORDS, VARIABLES, REPEATS = or_tiny((150_000, 1000, 3), (5, 2, 1))
FEATURES = 50


def compiled(strategy, make_layers, optimizer="adam"):
    import keras

    with su.strategy_scope(strategy):
        model = keras.Sequential([keras.Input((FEATURES,)), *make_layers(keras.layers)])
        model.compile(optimizer, "mse", metrics=["mae"])
    return model


def dense_calls(strategy, folder, rows, batch_size, width):
    """Yields each call's name and a function that makes it. Stock has its nearest equivalent."""
    import tensorflow as tf

    model = compiled(strategy, lambda layers: [layers.Dense(n, "tanh") for n in (width, width, 1)])
    x = np.random.default_rng(0).random((rows, FEATURES), "float32")
    y, batch = x[:, :1], (x[:batch_size], x[:batch_size, :1])
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size)

    @(su.function if strategy else tf.function)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))
        return loss

    yield "`fit`, arrays", lambda: model.fit(x, y, batch_size, verbose=0)
    yield "`fit`, a dataset", lambda: model.fit(data, shuffle=False, verbose=0)
    yield "`evaluate`, arrays", lambda: model.evaluate(x, y, batch_size, verbose=0)
    yield "`evaluate`, a dataset", lambda: model.evaluate(data, verbose=0)
    yield "`predict`, arrays", lambda: model.predict(x, batch_size, verbose=0)
    yield "`predict`, a dataset", lambda: model.predict(data, verbose=0)
    yield "`train_on_batch`", lambda: model.train_on_batch(*batch)
    yield "`function`", lambda: float(step(*batch))
    if strategy:
        yield "`predict_batches`", lambda: list(su.predict_batches(model, data))
        su.fit(model, *batch, verbose=0, model_dir=folder)
        yield "`restore`", lambda: su.restore(model, folder)
    else:
        yield "`predict_batches`", lambda: [model.predict_on_batch(each) for each, _ in data]
        model.save_weights(f"{folder}/model.weights.h5")
        yield "`restore`", lambda: model.load_weights(f"{folder}/model.weights.h5")


def awkward_fits(strategy):
    import keras

    class ManyBiases(keras.layers.Layer):
        def build(self, shape):
            self.biases = [self.add_weight(shape=shape[1:]) for _ in range(VARIABLES)]

        def call(self, x):
            return x + keras.ops.mean(keras.ops.stack([bias / 2 for bias in self.biases]), 0)

    def table(layers):
        return [layers.Embedding(WORDS, 24), layers.Flatten(), layers.Dense(1)]

    ids = np.random.default_rng(0).integers(WORDS, size=(640, FEATURES))
    x, y = ids / WORDS, ids[:, :1] / WORDS
    embedding = compiled(strategy, table)
    yield "`fit`, Adam on a large `Embedding`", lambda: embedding.fit(ids, y, 64, verbose=0)
    biases = compiled(strategy, lambda layers: [ManyBiases(), layers.Dense(1)], "sgd")
    yield "`fit`, a thousand variables", lambda: biases.fit(x, y, 64, verbose=0)


def time_calls():
    strategy, seconds = su.get_strategy_from_flags(), {}

    def time_each(calls, suffix=""):
        for name, call in calls:
            call()
            seconds[name + suffix] = statistics.median(
                timeit.repeat(call, number=1, repeat=REPEATS)
            )

    for size, numbers in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            time_each(dense_calls(strategy, folder, *numbers), f", {size}")
    time_each(awkward_fits(strategy))
    if su.is_chief(strategy):
        report(seconds)


def main(_):
    if TIMED.value:
        time_calls()
        return
    settings = ["Stock Keras", *SETTINGS.value]
    results = [result_under(setting, "benchmarks.calls", "--timed") for setting in settings]
    print(f"| Call, in ms | {' | '.join(settings)} |")
    for name in results[0]:
        print(f"| {name} | {' | '.join(f'{result[name] * 1000:,.1f}' for result in results)} |")


if __name__ == "__main__":
    app.run(main)
