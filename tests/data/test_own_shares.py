"""Comparing an input function's shares in one process, as a parameter-server chief does."""

import numpy as np
import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils.data.arrays import ArraySource
from strategy_utils.data.datasets import DatasetSource
from strategy_utils.data.own_shares import OwnShares
from strategy_utils.data.sources import Beginning
from strategy_utils.runtime.jobs import job_of

pytestmark = [pytest.mark.stack, pytest.mark.filterwarnings("error:The input function")]

slices, plain = tf.data.Dataset.from_tensor_slices, tf.autograph.experimental.do_not_convert
X = np.random.default_rng(0).normal(size=(60, 2)).astype("float32")
LABELS = np.arange(60) % 3
APART, OVERLAPPING = (slice(0, 30), slice(30, 60)), (slice(0, 40), slice(20, 60))


def prepared(share_of):
    """Returns the two shares that `share_of` makes from a worker's number."""
    shares = [share_of(worker) for worker in range(2)]
    sources = [DatasetSource(x.batch(3)) if isinstance(x, tf.data.Dataset) else x for x in shares]
    shares = OwnShares(sources, [tf.distribute.InputContext(2, i) for i in range(2)], trained=0)
    shares.is_sent = True
    shares.prepare(job_of(None), Beginning())
    return shares


def augmented(rows):
    noisy = plain(lambda x, *_: x + tf.random.normal([]))
    return tf.data.Dataset.zip((slices(X[rows]), slices(LABELS[rows]))).shuffle(9).map(noisy)


def with_own_words(worker):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [worker]), 0)
    return slices(["a", "b"]).shard(2, worker).map(table.lookup)


REFUSED = {
    "the same data": lambda worker: augmented(slice(None)),
    "take the shards 0 of 4, 1 of 4": lambda worker: slices(X).shard(4, worker),
    "take the shards 0 of 2. Give": lambda worker: slices(X[APART[worker]]).shard(2, worker),
    "in another order": lambda worker: slices(np.roll(X, worker, 0)).shard(2, worker),
    "a vocabulary": with_own_words,
    "of 80 examples, 20 were": lambda worker: augmented(OVERLAPPING[worker]),
}
ACCEPTED = {
    "slices": lambda worker: augmented(APART[worker]),
    "one empty": lambda worker: augmented(slice(60 * worker, None)),
    "equal examples": lambda worker: slices(LABELS[: 20 + worker]),
    "cut apart later": lambda worker: slices(X[OVERLAPPING[worker]]).take(20),
    "sampled for ever": lambda worker: augmented(OVERLAPPING[worker]).repeat(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_shares_that_do_not_make_up_the_data_are_refused(message):
    with pytest.raises(su.UsageError, match=message):
        prepared(REFUSED[message])


@pytest.mark.parametrize("name", ACCEPTED)
def test_shares_that_are_apart_are_accepted(name):
    assert len(prepared(ACCEPTED[name]).shares) == 2


def test_one_equal_row_may_be_two_examples_and_only_warns():
    with pytest.warns(UserWarning, match="of 61 examples, 1 were"):
        prepared(lambda worker: slices(X[30 * worker : 31 + 30 * worker]))


def test_one_file_in_two_shares_is_refused(tmp_path):
    paths = [str(tmp_path / name) for name in "abcde"]
    for path in paths:
        tf.io.write_file(path, path)
    prepared(lambda worker: tf.data.TextLineDataset(paths[worker::2]))
    with pytest.raises(su.UsageError, match="of 6 files, 1 were"):
        prepared(lambda worker: tf.data.TextLineDataset(paths[2 * worker : 3 + 2 * worker]))


def test_equal_names_of_files_that_cannot_be_compared_are_no_overlap():
    names = [f"absent-{number}" for number in range(9)]
    assert len(prepared(lambda worker: tf.data.TextLineDataset(names[worker:])).shares) == 2


def test_shares_that_the_chief_reads_are_compared_at_the_end_of_their_first_pass():
    def read(cuts):
        shares = prepared(lambda worker: ArraySource(tf.constant(X[cuts[worker]]), 3, True))
        for number, share in enumerate(shares.shares):
            list(shares.logged(number, share.open(0, 0)))
        shares.close()

    read(APART)
    with pytest.raises(su.UsageError, match="of 80 examples, 20 were"):
        read(OVERLAPPING)
