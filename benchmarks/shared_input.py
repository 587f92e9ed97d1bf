"""How input scales from one worker to two, each with one core, beside tf-keras's auto-sharding.

Run from the repository root, after `make stacks`:

    python -m benchmarks.shared_input [--peers ours]
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import portpicker
import psutil

BATCH, STEPS, EPOCHS, FILES = 32, 12, 4, 8
STORED_SIDE, SIDE, CLASSES = 512, 32, 4
STACKS = {"ours": "current", "tf-keras": "keras2"}


def write_images(folder):
    """Writes the same JPEGs as files in a folder for each class, and as TFRecords."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    writers = [tf.io.TFRecordWriter(f"{folder}/{number}.tfrecord") for number in range(FILES)]
    for row in range(BATCH * STEPS):
        image = tf.image.resize(random.integers(0, 255, (64, 64, 3)), (STORED_SIDE, STORED_SIDE))
        jpeg = tf.io.encode_jpeg(tf.cast(image, tf.uint8))
        tf.io.write_file(f"{folder}/images/{row % CLASSES}/{row}.jpg", jpeg)
        example = tf.train.Example()
        example.features.feature["image"].bytes_list.value.append(jpeg.numpy())
        example.features.feature["label"].int64_list.value.append(row % CLASSES)
        writers[row % FILES].write(example.SerializeToString())
    for writer in writers:
        writer.close()


def pipelines(tf, folder):
    """Returns each kind of input, by its name in the table."""
    auto, random = tf.data.AUTOTUNE, np.random.default_rng(0)
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(record):
        example = tf.io.parse_single_example(record, features)
        return tf.io.decode_jpeg(example["image"], 3), example["label"]

    def augment(image, label):
        image = tf.image.random_crop(image, [448, 448, 3])
        return tf.image.random_flip_left_right(tf.image.resize(image, (SIDE, SIDE))), label

    def flip_in_python(image, label):
        def flip(image):
            return image[:, :: np.random.default_rng().choice([1, -1])]

        return tf.ensure_shape(tf.numpy_function(flip, [image], image.dtype), image.shape), label

    records = tf.data.TFRecordDataset(sorted(map(str, Path(folder).glob("*.tfrecord"))))
    x = random.random((8 * BATCH * STEPS, SIDE, SIDE, 3), "float32")
    arrays = tf.data.Dataset.from_tensor_slices((x, random.integers(0, CLASSES, len(x))))
    rows = {
        "TFRecords, parsed and augmented": records.map(parse, auto).map(augment, auto).shuffle(64),
        "Arrays in a dataset": arrays.shuffle(512),
        "The same, with a cheap `map`": arrays.shuffle(512).map(lambda x, y: (x / 255, y)),
        "The same, flipped by Python with its own generator": arrays.map(flip_in_python),
    }
    reader = tf.keras.utils.image_dataset_from_directory
    return {
        "`image_dataset_from_directory`": reader(
            f"{folder}/images", image_size=(SIDE, SIDE), seed=1
        ),
        **{name: data.batch(BATCH).prefetch(auto) for name, data in rows.items()},
    }


def measure(peer, folder):
    """Returns milliseconds, and kilobytes over loopback, for a step of each kind of input."""
    import tensorflow as tf

    if peer == "ours":
        import strategy_utils as su

        scope, fit = su.strategy_scope(su.get_strategy("auto")), su.fit
    else:
        has_peers, distribute = "TF_CONFIG" in os.environ, tf.distribute
        make = distribute.MultiWorkerMirroredStrategy if has_peers else distribute.get_strategy
        scope, fit = make().scope(), tf.keras.Model.fit
    keras, layers = tf.keras, tf.keras.layers
    with scope:
        stack = [layers.Conv2D(8, 3), layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)]
        model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), *stack])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    costs = {}
    for name, data in pipelines(tf, folder).items():
        marks, steps = [], len(data) if data.cardinality() > 0 else STEPS

        def mark(*_, marks=marks):
            marks.append((time.perf_counter(), psutil.net_io_counters(True)["lo"].bytes_sent))

        callback = keras.callbacks.LambdaCallback(on_epoch_end=mark)
        fit(model, data, epochs=EPOCHS, callbacks=[callback], verbose=0)
        seconds, sent = map(statistics.median, np.diff(marks, axis=0).T)
        costs[name] = 1e3 * seconds / steps, sent / steps / 1e3
    return costs


def started(peer, core, arguments, variables):
    variables |= {"TF_USE_LEGACY_KERAS": str(int(peer != "ours")), "TF_CPP_MIN_LOG_LEVEL": "3"}
    python = ["taskset", "-c", str(core), f".venv/{STACKS[peer]}/bin/python"]
    command = [*python, "-m", "benchmarks.shared_input", *arguments]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)


def measured(peer, folder, workers):
    """Returns what the chief of so many workers measures."""
    cluster = {"worker": [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(workers)]}
    processes = []
    for rank, core in zip(range(workers), sorted(os.sched_getaffinity(0)), strict=False):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        arguments = ["--measure", peer, folder, f"{folder}/{rank}.json"]
        processes.append(
            started(peer, core, arguments, {"TF_CONFIG": config} if workers > 1 else {})
        )
    try:
        assert [process.wait(600) for process in processes] == [0] * workers
    finally:
        for process in processes:
            process.kill()
    return json.loads(Path(folder, "0.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", default=list(STACKS), choices=STACKS)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        peer, folder, output = options.measure
        Path(output).write_text(json.dumps(measure(peer, folder)))
        return
    print(
        "| Input | | One worker, ms | Two, ms | Speed-up | kB a step |\n|---|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        write_images(folder)
        for peer in options.peers:
            alone, pair = measured(peer, folder, 1), measured(peer, folder, 2)
            for name, (ms, kilobytes) in pair.items():
                one = alone[name][0]
                figures = f"{one:.1f} | {ms:.1f} | {one / ms:.2f} | {kilobytes:,.0f}"
                print(f"| {name} | {peer} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
