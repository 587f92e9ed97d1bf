"""The place in the data, with no model and no cluster."""

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.data import arrays, datasets
from strategy_utils.data.cursor import Cursor, Place
from strategy_utils.runtime.jobs import job_of

pytestmark = pytest.mark.stack


def shuffled():
    return tf.data.Dataset.range(10).shuffle(10, seed=1)


SOURCES = {
    "arrays": lambda: arrays.ArraySource(tf.range(10), 3, True),
    "dataset": lambda: datasets.DatasetSource(shuffled().batch(3)),
    "unknown length": lambda: datasets.DatasetSource(shuffled().batch(3).filter(lambda _: True)),
    "repeated": lambda: datasets.DatasetSource(shuffled().repeat(2).batch(5)),
    "cached": lambda: datasets.DatasetSource(
        tf.data.Dataset.range(10).cache().shuffle(10, seed=1).batch(3)
    ),
    "joined": lambda: datasets.DatasetSource(shuffled().concatenate(shuffled()).batch(5)),
}


def started(name, is_saved, place=None):
    cursor = Cursor(SOURCES[name]())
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


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_going_on_from_any_place_reads_what_would_have_followed(name, is_saved):
    whole = read(started(name, False), 16)
    assert sorted(set(np.concatenate(whole[:4]))) == list(range(10))
    assert whole[:4] != whole[4:8]
    for stop in (1, 4, 6):
        cursor = started(name, is_saved)
        for steps in (stop, 2):
            read(cursor, steps)
            cursor = started(name, is_saved, cursor.get_state(job_of(None)))
        assert read(cursor, 14 - stop) == whole[stop + 2 :]


@pytest.mark.parametrize("name", ["dataset", "unknown length"])
def test_a_place_without_a_saved_iterator_is_found_and_can_then_be_saved(name):
    whole = read(started(name, False), 8)
    cursor = started(name, True, Place(position=2))  # The iterator then begins with a `skip`.
    assert read(cursor, 1) == whole[2:3]
    place = cursor.get_state(job_of(None))
    assert read(started(name, True, place), 5) == whole[3:]
    # Reading the pass again would give those batches too, but not from a wrong position.
    assert read(started(name, True, Place(position=1, iterators=place.iterators)), 1) == whole[3:4]


def test_a_place_after_the_last_batch_of_a_pass_still_has_a_sample():
    last = read(started("unknown length", False), 4)[-1]
    cursor = started("unknown length", False, Place(position=4))
    assert cursor.samples[0].numpy().tolist() == last
    assert list(cursor.next_iterator()) == []


@pytest.mark.parametrize("laps", [1, 2])
def test_an_unseeded_shuffle_goes_on_with_the_examples_that_were_left(laps):
    def cursor_at(place):
        dataset = tf.data.Dataset.range(40).shuffle(40).repeat(laps).batch(10)
        cursor = Cursor(datasets.DatasetSource(dataset))
        cursor.set_state(job_of(None), place, True)
        return cursor

    before = cursor_at(Place())
    found = read(before, 2)
    after = cursor_at(before.get_state(job_of(None)))
    assert after.source.order() == before.source.order()
    assert sorted(np.concatenate(found + read(after, 2))) == list(range(40))


def test_named_specs_can_be_read():
    import strategy_utils as su

    spec = tf.TensorSpec([None, 1], name="x"), tf.TensorSpec([None], name="y")
    data = tf.data.Dataset.from_generator(lambda: [([[1.0]], [2.0])], output_signature=spec)
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Identity()])
    model.compile(loss="mse")
    assert su.evaluate(model, data, verbose=0) == 1
