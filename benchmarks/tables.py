"""Times a step on embedding tables of 10,000 and 1,000,000 rows, under the flags' strategy.

`speed.py` runs this. A batch has 1,024 ids, and the table's width is 32. Bytes are all that
crossed the loopback interface, so nothing else should use it meanwhile.
"""

import json
import statistics
import timeit

import numpy as np
import psutil
import tensorflow as tf
from absl import app, flags

import strategy_utils as su
from benchmarks.tiny import or_tiny
from benchmarks.workloads import OUTPUT, ROUNDS, keras, layers, timed_fit

PARTITIONED = flags.DEFINE_bool("partitioned", False, "Compare with tf-keras on two ps tasks.")
IDS, WIDTH, SMALL, LARGE = or_tiny((1024, 32, 10_000, 1_000_000), (4, 2, 10, 20))
TABLES = {
    "Embedding, SGD": (layers.Embedding, "sgd"),
    "Embedding, Adagrad": (layers.Embedding, "adagrad"),
    "ShardedEmbedding, SGD": (su.ShardedEmbedding, "sgd"),
    "ShardedEmbedding, Adagrad": (su.ShardedEmbedding, "adagrad"),
    "ShardedEmbedding, Adam": (su.ShardedEmbedding, "adam"),
}


def batches(rows):
    random = np.random.default_rng(0)
    data = random.integers(rows, size=(50, IDS)), random.normal(size=(50, IDS, 1)).astype("float32")
    return tf.data.Dataset.from_tensor_slices(data).cache().repeat()


def build(strategy, rows, table, optimizer, steps_per_execution=1):
    with su.strategy_scope(strategy):
        ids = keras.Input((), dtype="int64")
        model = keras.Model(ids, layers.Dense(1)(table(rows, WIDTH)(ids)))
        model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    return model, batches(rows)


def timed_floor(rows, steps):
    """Gather, the same dense layer, and TensorFlow's own Adagrad kernels, in a graph loop."""
    shapes = [(rows, WIDTH), (WIDTH, 1), (1,)]
    table, *dense = weights = [tf.Variable(tf.random.normal(shape)) for shape in shapes]
    table_sums, *dense_sums = [tf.Variable(tf.fill(each.shape, 0.1)) for each in weights]
    iterator = iter(batches(rows))

    @tf.function
    def loop():
        for _ in tf.range(steps):
            ids, y = next(iterator)
            ids, places = tf.unique(ids)
            touched = tf.gather(table, ids)
            with tf.GradientTape() as tape:
                tape.watch(touched)
                loss = tf.reduce_mean((tf.gather(touched, places) @ dense[0] + dense[1] - y) ** 2)
            of_rows, *of_dense = tape.gradient(loss, [touched, *dense])
            tf.raw_ops.ResourceSparseApplyAdagrad(
                var=table.handle,
                accum=table_sums.handle,
                lr=1e-3,
                grad=tf.convert_to_tensor(of_rows),
                indices=ids,
            )
            for weight, sums, gradient in zip(dense, dense_sums, of_dense, strict=True):
                tf.raw_ops.ResourceApplyAdagrad(
                    var=weight.handle, accum=sums.handle, lr=1e-3, grad=gradient
                )

    return lambda: timeit.timeit(loop, number=1)


def ours_and_stock(strategy):
    """For each loop, a function that runs an epoch, and its steps."""
    steps = or_tiny(50 if strategy else 500, 2)
    loops = {
        f"{name}, {rows}": (timed_fit(su.fit, *build(strategy, rows, *table), steps), steps)
        for name, table in TABLES.items()
        for rows in or_tiny((SMALL, LARGE), (LARGE,))
    }
    if strategy is None:  # Keras 3 runs on no cluster.
        stock = build(None, LARGE, *TABLES["Embedding, Adagrad"])
        loops["stock"] = timed_fit(keras.Model.fit, *stock, 3), 3
        for rows in (SMALL, LARGE):
            loops[f"floor, {rows}"] = timed_floor(rows, steps), steps
    return loops


def ours_and_partitioned(strategy):
    ours = build(strategy, LARGE, *TABLES["ShardedEmbedding, Adagrad"])
    loops = {"ours": (timed_fit(su.fit, *ours, 50, as_function=True), 50)}
    for grouped in (1, 25):
        model, dataset = build(strategy, LARGE, *TABLES["Embedding, Adagrad"], grouped)
        loops[f"keras {grouped}"] = timed_fit(keras.Model.fit, model, dataset, 50), 50
    return loops


def per_step(run, steps):
    """Milliseconds and kilobytes."""
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    seconds = run()
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
    return seconds * 1000 / steps, sent / 1000 / steps


def main(_):
    if PARTITIONED.value:
        halves = tf.distribute.experimental.partitioners.MinSizePartitioner(max_shards=2)
        strategy = su.get_strategy("parameter_server", variable_partitioner=halves)
        loops = ours_and_partitioned(strategy)
    else:
        loops = ours_and_stock(strategy := su.get_strategy_from_flags())
    rounds = [
        {key: per_step(*loop) for key, loop in loops.items()} for _ in range(ROUNDS.value + 1)
    ]
    results = {
        unit: {key: statistics.median(r[key][place] for r in rounds[1:]) for key in loops}
        for place, unit in enumerate(("ms", "kB"))
    }
    with su.output_path(OUTPUT.value, strategy) as path, open(path, "w") as file:
        json.dump(results, file)


if __name__ == "__main__":
    app.run(main)
