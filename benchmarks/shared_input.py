"""How input scales from one worker to two, each with one core, beside tf-keras's auto-sharding.

Run from the repository root, after `make stacks`:

    python -m benchmarks.shared_input [--peers ours] [--parts scoring] [--tiny]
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
from typing import NamedTuple

import numpy as np
import portpicker
import psutil

BATCH, FILES, SIDE, CLASSES, OUTPUT_WIDTH = 32, 8, 32, 4, 768
PARTS = ["training", "scoring"]
STACKS = {"ours": "current", "tf-keras": "keras2"}


class Sizes(NamedTuple):
    """Holds how much is measured. `laps` gives each batch size its readings of the images."""

    images: int = 384
    stored_side: int = 512
    laps: tuple[tuple[int, int], ...] = ((192, 4), (BATCH, 1))
    epochs: int = 4
    scored_rows: int = 100_000


TINY = Sizes(images=BATCH, stored_side=64, laps=((BATCH, 1),), epochs=2, scored_rows=1000)


def write_images(tf, folder, sizes):
    """Writes the same JPEGs as files in a folder for each class, and as TFRecords."""
    random = np.random.default_rng(0)
    writers = [tf.io.TFRecordWriter(f"{folder}/{number}.tfrecord") for number in range(FILES)]
    for row in range(sizes.images):
        image = tf.image.resize(random.integers(0, 255, (64, 64, 3)), [sizes.stored_side] * 2)
        jpeg = tf.io.encode_jpeg(tf.cast(image, tf.uint8))
        tf.io.write_file(f"{folder}/images/{row % CLASSES}/{row}.jpg", jpeg)
        example = tf.train.Example()
        example.features.feature["image"].bytes_list.value.append(jpeg.numpy())
        example.features.feature["label"].int64_list.value.append(row % CLASSES)
        writers[row % FILES].write(example.SerializeToString())
    for writer in writers:
        writer.close()


def pipelines(tf, folder, sizes):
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
        side = sizes.stored_side * 7 // 8
        image = tf.image.random_crop(image, [side, side, 3])
        return tf.image.random_flip_left_right(tf.image.resize(image, (SIDE, SIDE))), label

    def flip_in_python(image, label):
        def flip(image):
            return image[:, :: np.random.default_rng().choice([1, -1])]

        return tf.ensure_shape(tf.numpy_function(flip, [image], image.dtype), image.shape), label

    records = tf.data.TFRecordDataset(sorted(map(str, Path(folder).glob("*.tfrecord"))))
    x = random.random((8 * sizes.images, SIDE, SIDE, 3), "float32")
    arrays = tf.data.Dataset.from_tensor_slices((x, random.integers(0, CLASSES, len(x))))
    cheap = {
        "Arrays in a dataset": arrays.shuffle(512),
        "The same, with a cheap `map`": arrays.shuffle(512).map(lambda x, y: (x / 255, y)),
        "The same, flipped by Python with its own generator": arrays.map(flip_in_python),
    }
    inputs = {}
    for size, laps in sizes.laps:
        images = tf.keras.utils.image_dataset_from_directory(
            f"{folder}/images", batch_size=size, image_size=(SIDE, SIDE), seed=1
        )
        augmented = records.repeat(laps).map(parse, auto).map(augment, auto).shuffle(64)
        steps = laps * sizes.images // size
        inputs[f"`image_dataset_from_directory` | {size}"] = images.repeat(laps), steps
        inputs[f"TFRecords, parsed and augmented | {size}"] = (
            augmented.batch(size).prefetch(auto),
            steps,
        )
    for name, data in cheap.items():
        inputs[f"{name} | {BATCH}"] = data.batch(BATCH).prefetch(auto), len(x) // BATCH
    return inputs


@functools.cache
def our_strategy():
    import strategy_utils as su

    return su.get_strategy("auto")


def bytes_sent():
    return psutil.net_io_counters(True)["lo"].bytes_sent


def measure_training(peer, folder, sizes):
    """Returns milliseconds, and kilobytes over loopback, for a step of each kind of input."""
    import tensorflow as tf

    if peer == "ours":
        import strategy_utils as su

        scope, fit = su.strategy_scope(our_strategy()), su.fit
    else:
        has_peers, distribute = "TF_CONFIG" in os.environ, tf.distribute
        make = distribute.MultiWorkerMirroredStrategy if has_peers else distribute.get_strategy
        scope, fit = make().scope(), tf.keras.Model.fit
    keras, layers = tf.keras, tf.keras.layers
    with scope:
        stack = [layers.Conv2D(8, 3), layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)]
        model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), *stack])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    if not Path(folder, "images").exists():  # One worker is measured first.
        write_images(tf, folder, sizes)
    costs = {}
    for name, (data, steps) in pipelines(tf, folder, sizes).items():
        marks = []

        def mark(*_, marks=marks):
            marks.append((time.perf_counter(), bytes_sent()))

        callback = keras.callbacks.LambdaCallback(on_epoch_end=mark)
        fit(model, data, epochs=sizes.epochs, callbacks=[callback], verbose=0)
        seconds, sent = map(statistics.median, np.diff(marks, axis=0).T)
        costs[name] = 1e3 * seconds / steps, sent / steps / 1e3
    return costs


def measure_scoring(sizes):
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

    with su.strategy_scope(our_strategy()):
        model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(OUTPUT_WIDTH)])
    stream(model, rows(2000))
    calls = [("predict_batches", stream, times * sizes.scored_rows) for times in (1, 8)]
    calls.append(("predict", functools.partial(su.predict, verbose=0), sizes.scored_rows))
    costs = []
    for name, call, count in calls:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        memory, sent = peak(), bytes_sent()
        call(model, rows(count))
        amounts = 4 * OUTPUT_WIDTH * count, peak() - memory, bytes_sent() - sent
        costs.append([name, *(amount / 1e6 for amount in amounts)])
    return costs


def started(peer, core, arguments, variables):
    variables |= {"TF_USE_LEGACY_KERAS": str(int(peer != "ours")), "TF_CPP_MIN_LOG_LEVEL": "3"}
    python = ["taskset", "-c", str(core), f".venv/{STACKS[peer]}/bin/python"]
    command = [*python, "-m", "benchmarks.shared_input", *arguments]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)


def measured(peer, folder, workers, parts, is_tiny):
    """Returns what the chief of so many workers measures, for each part."""
    cluster = {"worker": [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(workers)]}
    processes = []
    for rank, core in zip(range(workers), sorted(os.sched_getaffinity(0)), strict=False):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        arguments = ["--measure", peer, folder, f"{folder}/{rank}.json", "--parts", *parts]
        arguments += ["--tiny"] * is_tiny
        processes.append(
            started(peer, core, arguments, {"TF_CONFIG": config} if workers > 1 else {})
        )
    try:
        assert [process.wait(600) for process in processes] == [0] * workers
    finally:
        for process in processes:
            process.kill()
    return json.loads(Path(folder, "0.json").read_text())


def print_training(peer, alone, pair):
    print(f"\n| Input | Batch | {peer}: one worker, ms | Two, ms | Speed-up | kB a step |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (ms, kilobytes) in pair.items():
        one = alone[name][0]
        print(f"| {name} | {one:.1f} | {ms:.1f} | {one / ms:.2f} | {kilobytes:,.0f} |", flush=True)


def print_scoring(costs):
    print("\n| Call | Outputs, MB | Added memory, MB | Traffic, MB |\n|---|--:|--:|--:|")
    for name, outputs, memory, sent in costs:
        print(f"| `{name}` | {outputs:,.0f} | {memory:,.0f} | {sent:,.1f} |", flush=True)


def measure(peer, folder, output, parts, sizes):
    """Runs in each worker. Scoring comes first, while no freed memory can hide its rise."""
    costs = {}
    if "scoring" in parts:
        costs["scoring"] = measure_scoring(sizes)
    if "training" in parts:
        costs["training"] = measure_training(peer, folder, sizes)
    Path(output).write_text(json.dumps(costs))


def compare(peer, folder, parts, is_tiny):
    alone = measured(peer, folder, 1, ["training"], is_tiny) if "training" in parts else None
    pair = measured(peer, folder, 2, parts, is_tiny)
    if alone:
        print_training(peer, alone["training"], pair["training"])
    if "scoring" in parts:
        print_scoring(pair["scoring"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=STACKS, help="All, or with --tiny ours.")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--tiny", action="store_true", help="Only check that each part runs.")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure, options.parts, TINY if options.tiny else Sizes())
        return
    with tempfile.TemporaryDirectory() as folder:
        for peer in options.peers or (["ours"] if options.tiny else STACKS):
            if parts := [part for part in options.parts if peer == "ours" or part == "training"]:
                compare(peer, folder, parts, options.tiny)


if __name__ == "__main__":
    main()
