"""Telling the same data from grown data and from other data."""

import json

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.data.arrays import ArraySource
from strategy_utils.data.datasets import DatasetSource
from strategy_utils.data.fingerprints import Fingerprint

pytestmark = pytest.mark.stack

Dataset = tf.data.Dataset
X = np.random.default_rng(0).normal(size=(200, 2)).astype("float32")


def fingerprint(data):
    is_dataset = isinstance(data, Dataset)
    source = DatasetSource(data) if is_dataset else ArraySource(tf.constant(data), 4, True)
    return source.fingerprint()


def stored(data):
    return Fingerprint.from_state(json.loads(json.dumps(fingerprint(data).get_state())))


def verdict(then, now):
    now = fingerprint(now)
    return "grown" if now.has_grown_from(then) else "other" if now.differs_from(then) else "same"


def zipped(rows):
    return Dataset.zip(tuple(map(Dataset.from_tensor_slices, rows.T))).batch(4)


@pytest.mark.parametrize("form", [np.asarray, zipped])
def test_rows_have_grown_only_if_every_earlier_one_remains(form):
    then, order = stored(form(X[10:190])), np.random.default_rng(1).permutation(200)
    assert verdict(then, form(X[189:9:-1])) == "same"
    assert [verdict(then, form(rows)) for rows in (X, X[10:], X[:190])] == ["grown"] * 3
    others = X[order[:180]], X[order[:190]], X[11:], X[10:189], np.delete(X, 50, 0)
    assert {verdict(then, form(rows)) for rows in others} == {"other"}


def test_files_have_grown_only_if_every_earlier_one_remains(tmp_path):
    def lines(*names):
        return tf.data.TextLineDataset([str(tmp_path / name) for name in names]).batch(2)

    for name in "abcd":
        (tmp_path / name).write_text(name)
    then = stored(lines("a", "c"))
    assert verdict(then, lines("c", "a")) == "same"
    assert verdict(then, lines("c", "b", "a")) == "grown"
    assert verdict(then, lines("a", "b", "d")) == "other"
    (tmp_path / "c").write_text("changed")
    assert verdict(then, lines("a", "b", "c")) == "other"


def test_an_order_counts_as_data_only_where_it_decides_what_is_held_out():
    def once(seed, rows=X):
        return Dataset.from_tensor_slices(rows).shuffle(200, seed, reshuffle_each_iteration=False)

    assert verdict(stored(once(1).batch(4)), once(2, X[::-1]).batch(4)) == "same"
    assert (
        verdict(stored(once(1).repeat().take(9).batch(4)), once(2).repeat().take(9).batch(4))
        == "same"
    )
    then = stored(once(1).skip(20).batch(4))
    assert verdict(then, once(1).skip(20).batch(4)) == "same"
    assert verdict(then, once(2).skip(20).batch(4)) == "other"
    assert verdict(then, once(1, X[::-1]).skip(20).batch(4)) == "other"
    tf.random.set_seed(None)
    unseeded = once(None).skip(20).batch(4)
    assert verdict(stored(unseeded), unseeded) == "same"
    assert verdict(stored(unseeded), once(None).skip(20).batch(4)) == "other"


def test_a_time_series_is_the_same_in_any_order():
    def windows(series, seed):
        return tf.keras.utils.timeseries_dataset_from_array(
            series, X[:, 1], 8, shuffle=True, seed=seed
        )

    then = stored(windows(X[:, 0], 1))
    assert verdict(then, windows(X[:, 0], 2)) == "same"
    assert verdict(then, windows(X[::-1, 0], 1)) == "other"


def test_the_name_of_an_op_changes_nothing():
    def scaled(factor, name):
        return Dataset.from_tensor_slices(X).map(lambda x: x * tf.constant(factor, name=name))

    then = stored(scaled(2.0, "seed_weight"))
    assert verdict(then, scaled(2.0, "factor")) == "same"
    assert verdict(then, scaled(3.0, "seed_weight")) == "other"
