"""What it costs two workers to take their steps on the same batches, for each kind of input.

python -m benchmarks.shared_input
"""

import statistics
import time

import numpy as np
import psutil

import strategy_utils as su

BATCH, STEPS, SIDE = 64, 40, 64


def measure():
    """For each kind: milliseconds, and kilobytes over loopback, for a step."""
    strategy = su.get_strategy("auto")
    import tensorflow as tf

    keras, layers = tf.keras, tf.keras.layers
    random = np.random.default_rng(0)
    x = random.random((BATCH * STEPS, SIDE, SIDE, 3), "float32")
    y = random.integers(0, 10, len(x))
    with su.strategy_scope(strategy):
        stack = [layers.Conv2D(16, 3), layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
        model.compile("sgd", "sparse_categorical_crossentropy")

    class Flipped(keras.utils.Sequence):
        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            rows = slice(index * BATCH, (index + 1) * BATCH)
            return x[rows, :, :: np.random.choice([1, -1])], y[rows]

    def flip(image, label):
        return tf.image.random_flip_left_right(image), label

    def shares(context):
        own = pairs.shard(context.num_input_pipelines, context.input_pipeline_id).shuffle(512)
        return own.map(flip).batch(context.get_per_replica_batch_size(BATCH)).prefetch(2)

    pairs = tf.data.Dataset.from_tensor_slices((x, y))
    kinds = {
        "Arrays": {"x": x, "y": y, "batch_size": BATCH},
        "A dataset with an unseeded shuffle": {"x": pairs.shuffle(512).batch(BATCH).prefetch(2)},
        "A PyDataset that flips with NumPy's generator": {"x": Flipped()},
        "A dataset with a random map": {"x": pairs.shuffle(512).map(flip).batch(BATCH).prefetch(2)},
        "The same from an input function": {"x": shares},
    }
    found = {}
    for name, data in kinds.items():
        marks = []

        def mark(*_, marks=marks):
            marks.append((time.perf_counter(), psutil.net_io_counters(True)["lo"].bytes_sent))

        callback = keras.callbacks.LambdaCallback(on_epoch_end=mark)
        su.fit(model, **data, epochs=6, callbacks=[callback], verbose=0)
        seconds, sent = map(statistics.median, np.diff(marks, axis=0).T)
        found[name] = 1e3 * seconds / STEPS, sent / STEPS / 1e3
    return found


if __name__ == "__main__":
    print("| Input | ms a step | kB a step |\n|---|--:|--:|")
    for name, (milliseconds, kilobytes) in su.launch(measure).items():
        print(f"| {name} | {milliseconds:.0f} | {kilobytes:,.0f} |")
