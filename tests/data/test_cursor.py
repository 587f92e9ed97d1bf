"""The place in the data, with no model and no cluster."""

import json
import queue
import threading
import weakref

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.data import arrays, datasets, generators
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.places import Place
from strategy_utils.runtime.jobs import job_of

pytestmark = pytest.mark.stack


def shuffled():
    return tf.data.Dataset.range(10).shuffle(10, seed=1)


def generated(numbers=lambda: range(10)):
    return tf.data.Dataset.from_generator(numbers, output_signature=tf.TensorSpec([], tf.int64))


SOURCES = {
    "arrays": lambda: arrays.ArraySource(tf.range(10), 3, True),
    "dataset": lambda: datasets.DatasetSource(shuffled().batch(3)),
    "unknown length": lambda: datasets.DatasetSource(shuffled().batch(3).filter(lambda _: True)),
    "repeated": lambda: datasets.DatasetSource(shuffled().repeat(2).batch(5)),
    "cached": lambda: datasets.DatasetSource(
        tf.data.Dataset.range(10).cache().shuffle(10, seed=1).batch(3)
    ),
    "joined": lambda: datasets.DatasetSource(shuffled().concatenate(shuffled()).batch(5)),
    "from_generator": lambda: datasets.DatasetSource(generated().shuffle(10, seed=1).batch(3)),
}


def started(name, is_saved, place=None, looks=False):
    cursor = Cursor(SOURCES[name]())
    if looks:
        cursor.look(job_of(None))
    cursor.set_state(job_of(None), place or Place(), is_saved)
    return cursor


def read(cursor, steps):
    """Four batches make a pass."""
    found = []
    for _ in range(steps):
        assert cursor.bounded(1) == 1
        found.append(next(cursor.next_iterator()).numpy().tolist())
        cursor.advance(1)
        if cursor.position == 4:
            cursor.end_pass()
    return found


def stored(cursor):
    return Place(**json.loads(json.dumps(vars(cursor.get_state(job_of(None))))))


@pytest.mark.parametrize("looks", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("arrays", "dataset"))) for x in SOURCES],
)
def test_going_on_from_any_place_reads_what_would_have_followed(name, looks):
    whole = read(started(name, False), 16)
    assert sorted(set(np.concatenate(whole[:4]))) == list(range(10))
    assert whole[:4] != whole[4:8]
    for stop in (1, 4, 6):
        cursor = started(name, True, looks=looks)
        for steps in (stop, 2):
            read(cursor, steps)
            cursor = started(name, True, stored(cursor), looks)
        assert read(cursor, 14 - stop) == whole[stop + 2 :]


def test_a_place_after_the_last_batch_of_a_pass_still_has_a_sample():
    last = read(started("unknown length", False), 4)[-1]
    cursor = started("unknown length", False, Place(position=4))
    assert cursor.samples[0].numpy().tolist() == last
    assert list(cursor.next_iterator()) == []


def test_an_iterator_that_has_ended_is_not_deleted_by_the_thread_that_trains():
    cursor, deleters = started("unknown length", False), queue.SimpleQueue()
    read(cursor, 1)
    assert cursor.bounded(9) == 9
    weakref.finalize(cursor.next_iterator(), lambda: deleters.put(threading.current_thread()))
    cursor.advance(len(list(cursor.next_iterator())))
    cursor.end_pass()
    assert deleters.get(timeout=120) is not threading.current_thread()


def at(source, place=None):
    source.is_for_training = True
    cursor = Cursor(source)
    cursor.set_state(job_of(None), place or Place(), True)
    return cursor


def inside_a_function():
    def part(number):
        return tf.data.Dataset.range(10 * number, 10 * number + 10).shuffle(10)

    return tf.data.Dataset.range(4).interleave(part, num_parallel_calls=2, deterministic=False)


def time_series():
    windows = tf.keras.utils.timeseries_dataset_from_array(
        np.arange(41), None, 2, shuffle=True, batch_size=None
    )
    return windows.map(lambda window: window[0])


def like_a_directory_reader():
    seed = np.random.default_rng().integers(10**6)
    rows = np.random.RandomState(seed).permutation(40)
    return tf.data.Dataset.from_tensor_slices(rows).shuffle(8, seed)


UNSEEDED = {
    "shuffle": lambda: tf.data.Dataset.range(40).shuffle(40),
    "twice": lambda: tf.data.Dataset.range(40).shuffle(40).repeat(2),
    "once": lambda: tf.data.Dataset.range(40).shuffle(40, reshuffle_each_iteration=False),
    "cached": lambda: tf.data.Dataset.range(40).shuffle(40).cache().shuffle(9),
    "sampled": lambda: tf.data.Dataset.sample_from_datasets(
        [tf.data.Dataset.range(14, -1, -1), tf.data.Dataset.range(39, 14, -1)]
    ),
    "of a generator": lambda: generated(lambda: range(40)).shuffle(40),
    "by NumPy": lambda: generated(lambda: np.random.permutation(40)),
    "inside a function": inside_a_function,
    "time series": time_series,
    "a directory reader's": like_a_directory_reader,
}


@pytest.mark.parametrize("name", UNSEEDED)
def test_an_unseeded_shuffle_goes_on_with_the_examples_that_were_left(name):
    def source():
        return datasets.DatasetSource(UNSEEDED[name]().batch(10))

    before = at(source())
    read(before, 4 * (name != "twice"))
    first = read(before, 2)
    after = at(source(), stored(before))
    assert not after.has_lost_order
    assert sorted(np.concatenate(first + read(after, 2))) == list(range(40))
    assert first[0] != sorted(first[0])


def in_any_order():
    return np.random.default_rng().permutation(40)


@pytest.mark.parametrize(
    "source",
    [
        lambda: arrays.ArraySource(tf.constant(in_any_order()), 10, False),
        lambda: datasets.DatasetSource(
            tf.data.Dataset.from_tensor_slices(in_any_order()).batch(10)
        ),
        lambda: datasets.DatasetSource(generated(in_any_order).batch(10)),
        lambda: generators.GeneratorSource(iter(in_any_order().reshape(4, 10)), tf.constant, False),
    ],
)
def test_an_order_that_is_gone_is_noticed_and_a_whole_pass_follows(source):
    before = at(source())
    read(before, 2)
    after = at(source(), stored(before))
    assert after.has_lost_order
    assert sorted(np.concatenate(read(after, 4))) == list(range(40))


@pytest.mark.parametrize(("size", "is_lost"), [(2, True), (10, False)])
def test_equal_labels_show_the_order_of_augmented_batches_unless_they_are_few(size, is_lost):
    def source(noise):
        items = iter([(np.full([size], noise), np.arange(size))] * 4)
        return generators.GeneratorSource(items, lambda x: tuple(map(tf.constant, x)), False)

    before = at(source(0.0))
    before.advance(before.bounded(1))
    assert at(source(1.0), stored(before)).has_lost_order == is_lost


def test_a_late_place_in_endless_data_is_found_without_maps_or_earlier_laps(tmp_path):
    (tmp_path / "rows").write_text("\n".join(map(str, range(10))))
    printed = f"file://{tmp_path}/mapped"

    def parse(line):
        tf.print(line, output_stream=printed)
        return tf.strings.to_number(line, tf.int64)

    def pipeline():
        lines = tf.data.TextLineDataset(str(tmp_path / "rows"))
        return lines.map(parse).shuffle(4, seed=1).repeat().batch(3)

    stock = pipeline().skip(1000).take(3)
    expected = [batch.tolist() for batch in stock.as_numpy_iterator()]
    (tmp_path / "mapped").unlink()
    cursor = at(datasets.DatasetSource(pipeline()), Place(position=1000))
    assert [next(cursor.next_iterator()).numpy().tolist() for _ in range(3)] == expected
    assert len((tmp_path / "mapped").read_text().split()) < 300
    # Reading a million laps of a million rows would never end.
    rows = tf.data.Dataset.range(10**6).shuffle(4, seed=1).repeat().batch(1000)
    assert len(at(datasets.DatasetSource(rows), Place(position=10**7)).samples) == 1


@pytest.mark.parametrize("kind", ["layer", "op"])
def test_a_seeded_map_does_not_repeat_its_first_draws_after_a_resume(kind):
    def draws(place):
        flip = tf.keras.layers.RandomBrightness(0.5, seed=1)
        noise = flip if kind == "layer" else lambda x: x + tf.random.normal([], seed=1)
        data = tf.data.Dataset.from_tensor_slices(tf.fill([4, 1, 1, 1], 128.0)).map(noise)
        cursor = at(datasets.DatasetSource(data.repeat().batch(4)), place)
        return {*cursor.samples[0].numpy().ravel(), *next(cursor._stream.iterator).numpy().ravel()}

    first = draws(Place())
    assert first == draws(Place())
    assert len(first) == 8
    assert not first & draws(Place(position=5))


def test_named_specs_can_be_read():
    import strategy_utils as su

    spec = tf.TensorSpec([None, 1], name="x"), tf.TensorSpec([None], name="y")
    data = tf.data.Dataset.from_generator(lambda: [([[1.0]], [2.0])], output_signature=spec)
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Identity()])
    model.compile(loss="mse")
    assert su.evaluate(model, data, verbose=0) == 1
