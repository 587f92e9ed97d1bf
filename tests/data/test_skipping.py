"""Finding a place in a share that is sent to a parameter-server worker."""

import pytest
import tensorflow as tf

from strategy_utils._compat.tensorflow import graph_of
from strategy_utils.data import skipping
from strategy_utils.data.datasets import DatasetSource

pytestmark = pytest.mark.stack

plain = tf.autograph.experimental.do_not_convert
POSITION, LAPS_BEFORE = 25, 7  # In batches of 3, of laps of 10 rows.


def rows():
    return tf.data.Dataset.range(10)


# Each pipeline, and how many of its laps are started in place of being read.
PIPELINES = {
    "shuffled": (lambda: rows().shuffle(10).repeat().batch(3).prefetch(9), LAPS_BEFORE),
    "mapped, of unknown length": (
        lambda: rows().filter(plain(lambda x: x >= 0)).map(tf.square).shuffle(4).repeat().batch(3),
        LAPS_BEFORE,
    ),
    "batched first": (lambda: rows().shuffle(10).batch(2).repeat(), POSITION // 5),
    "in one order": (lambda: rows().repeat().batch(3), 0),
    "shuffled across laps": (lambda: rows().repeat().shuffle(10).batch(3), 0),
    "cached": (lambda: rows().shuffle(10).cache().shuffle(5).repeat().batch(3), 0),
    "zipped": (
        lambda: (
            tf.data.Dataset.zip((rows().shuffle(9).repeat(), rows().skip(3).shuffle(5).repeat()))
            .map(tf.subtract)
            .batch(3)
        ),
        0,
    ),
}


def as_sent(stage):
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph_of(stage.dataset))
    return tf.data.experimental.from_variant(variant, stage.spec)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_sent_share_goes_on_with_the_batches_that_would_have_followed(name):
    make, expected_laps = PIPELINES[name]
    ordering = DatasetSource(make()).ordering
    unbroken, copy = (ordering.copy({}, is_for_reading=False) for _ in range(2))
    expected = list(map(list, as_sent(unbroken).skip(POSITION).take(8).as_numpy_iterator()))
    rest, laps = skipping.skipped_for_sending(copy, POSITION, salt=1)
    skipping.start(dataset := as_sent(rest), laps)
    assert list(map(list, dataset.take(8).as_numpy_iterator())) == expected
    assert laps == expected_laps


FINITE = {
    "shuffled": lambda: rows().shuffle(10).batch(3).prefetch(9),
    "twice": lambda: rows().shuffle(10).repeat(2).batch(3),
    "cached": lambda: rows().shuffle(10).cache().batch(3),
    "joined": lambda: rows().concatenate(rows().shuffle(10)).batch(3),
}


@pytest.mark.parametrize("name", FINITE)
def test_a_later_pass_of_a_sent_share_has_the_order_that_it_had(name):
    ordering = DatasetSource(FINITE[name]()).ordering
    unbroken, copy = (ordering.copy({}, is_for_reading=False) for _ in range(2))
    first_run, resumed = as_sent(unbroken), as_sent(copy)
    *earlier, expected = (list(map(list, first_run.as_numpy_iterator())) for _ in range(3))
    skipping.replay_sent(copy, resumed, len(earlier))
    assert list(map(list, resumed.as_numpy_iterator())) == expected
