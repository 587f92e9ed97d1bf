"""How input scales from one worker to two, each with one core, beside tf-keras's auto-sharding.

Run from the repository root, after `make stacks`:

    python -m benchmarks.shared_input [--peers ours] [--parts scoring]
"""

import argparse
import collections
import functools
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
LARGE_BATCH, LAPS = 192, 4
OUTPUT_WIDTH, SCORED_ROWS = 768, 100_000
STORED_SIDE, SIDE, CLASSES = 512, 32, 4
PARTS = ["training", "scoring"]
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
    """Returns each kind of input and its steps in an epoch, by its name and batch size."""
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
    cheap = {
        "Arrays in a dataset": arrays.shuffle(512),
        "The same, with a cheap `map`": arrays.shuffle(512).map(lambda x, y: (x / 255, y)),
        "The same, flipped by Python with its own generator": arrays.map(flip_in_python),
    }
    inputs = {}
    for size, laps in ((LARGE_BATCH, LAPS), (BATCH, 1)):
        images = tf.keras.utils.image_dataset_from_directory(
            f"{folder}/images", batch_size=size, image_size=(SIDE, SIDE), seed=1
        )
        augmented = records.repeat(laps).map(parse, auto).map(augment, auto).shuffle(64)
        steps = laps * BATCH * STEPS // size
        inputs[f"`image_dataset_from_directory` | {size}"] = images.repeat(laps), steps
        inputs[f"TFRecords, parsed and augmented | {size}"] = (
            augmented.batch(size).prefetch(auto),
            steps,
        )
    for name, data in cheap.items():
        inputs[f"{name} | {BATCH}"] = data.batch(BATCH).prefetch(auto), len(x) // BATCH
    return inputs


def bytes_sent():
    return psutil.net_io_counters(True)["lo"].bytes_sent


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
    for name, (data, steps) in pipelines(tf, folder).items():
        marks = []

        def mark(*_, marks=marks):
            marks.append((time.perf_counter(), bytes_sent()))

        callback = keras.callbacks.LambdaCallback(on_epoch_end=mark)
        fit(model, data, epochs=EPOCHS, callbacks=[callback], verbose=0)
        seconds, sent = map(statistics.median, np.diff(marks, axis=0).T)
        costs[name] = 1e3 * seconds / steps, sent / steps / 1e3
    return costs


def measure_scoring():
    """Returns megabytes of outputs, of added peak memory and over loopback, for each call."""
    import tensorflow as tf

    import strategy_utils as su

    def peak():
        (line,) = (x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
        return 1024 * int(line.split()[1])

    def rows(count):
        return tf.data.Dataset.range(count).map(lambda _: tf.ones([4])).batch(1000)

    def stream(model, data):
        collections.deque(su.predict_batches(model, data), 0)

    with su.strategy_scope(su.get_strategy("auto")):
        model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(OUTPUT_WIDTH)])
    stream(model, rows(2000))
    calls = [("predict_batches", stream, times * SCORED_ROWS) for times in (1, 8)]
    calls.append(("predict", functools.partial(su.predict, verbose=0), SCORED_ROWS))
    costs = []
    for name, call, count in calls:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        memory, sent = peak(), bytes_sent()
        call(model, rows(count))
        sizes = 4 * OUTPUT_WIDTH * count, peak() - memory, bytes_sent() - sent
        costs.append([name, *(size / 1e6 for size in sizes)])
    return costs


def started(peer, core, arguments, variables):
    variables |= {"TF_USE_LEGACY_KERAS": str(int(peer != "ours")), "TF_CPP_MIN_LOG_LEVEL": "3"}
    python = ["taskset", "-c", str(core), f".venv/{STACKS[peer]}/bin/python"]
    command = [*python, "-m", "benchmarks.shared_input", *arguments]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)


def measured(peer, folder, workers, part="training"):
    """Returns what the chief of so many workers measures."""
    cluster = {"worker": [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(workers)]}
    processes = []
    for rank, core in zip(range(workers), sorted(os.sched_getaffinity(0)), strict=False):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        arguments = ["--measure", part, peer, folder, f"{folder}/{rank}.json"]
        processes.append(
            started(peer, core, arguments, {"TF_CONFIG": config} if workers > 1 else {})
        )
    try:
        assert [process.wait(600) for process in processes] == [0] * workers
    finally:
        for process in processes:
            process.kill()
    return json.loads(Path(folder, "0.json").read_text())


def print_training(peers, folder):
    print("| Input | Batch | | One worker, ms | Two, ms | Speed-up | kB a step |")
    print("|---|--:|---|--:|--:|--:|--:|")
    write_images(folder)
    for peer in peers:
        alone, pair = measured(peer, folder, 1), measured(peer, folder, 2)
        for name, (ms, kilobytes) in pair.items():
            one = alone[name][0]
            figures = f"{one:.1f} | {ms:.1f} | {one / ms:.2f} | {kilobytes:,.0f}"
            print(f"| {name} | {peer} | {figures} |", flush=True)


def print_scoring(folder):
    print("\n| Call | Outputs, MB | Added memory, MB | Traffic, MB |\n|---|--:|--:|--:|")
    for name, outputs, memory, sent in measured("ours", folder, 2, "scoring"):
        print(f"| `{name}` | {outputs:,.0f} | {memory:,.0f} | {sent:,.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", default=list(STACKS), choices=STACKS)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        part, peer, folder, output = options.measure
        costs = measure(peer, folder) if part == "training" else measure_scoring()
        Path(output).write_text(json.dumps(costs))
        return
    with tempfile.TemporaryDirectory() as folder:
        if "training" in options.parts:
            print_training(options.peers, folder)
        if "scoring" in options.parts:
            print_scoring(folder)


if __name__ == "__main__":
    main()
