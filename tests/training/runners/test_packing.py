"""Batches reach a parameter-server worker as they were read."""

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.data import batches
from strategy_utils.training.runners import packing

pytestmark = pytest.mark.stack


def varied(number):
    rows = tf.cast(number, tf.int32)  # The first batch is empty.
    grid = tf.reshape(tf.range(rows * rows), [rows, rows])
    inputs = {
        "flags": grid > 1,
        "half": tf.cast(grid, tf.bfloat16),
        "ragged": tf.ragged.range(tf.range(rows)),
        "scalar": number,
        "sparse": tf.sparse.from_dense(grid),
        "unknown rank": tf.numpy_function(lambda x: x, [grid], tf.int32),
        "unsigned": tf.cast(grid, tf.uint32),
        "words": tf.strings.as_string(grid),
    }
    return inputs, None


def test_every_kind_of_tensor_comes_back_and_the_end_is_an_empty_parcel():
    dataset = tf.data.Dataset.range(5).map(varied)
    pack, iterator, found = tf.function(packing.pack, autograph=False), iter(dataset), []
    for expected_batches, expected_rows in ((3, 3), (2, 7), (0, 0)):
        parcel, rows = pack(iterator, tf.constant(3))
        assert (len(parcel.layout), rows) == (expected_batches, expected_rows)
        found += [packing.unpack(parcel, i, dataset.element_spec) for i in range(expected_batches)]
    for ours, original in zip(found, dataset, strict=True):
        assert ours[1] is None
        for a, b in zip(batches.components(ours), batches.components(original), strict=True):
            np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True)


def test_large_batches_make_short_parcels():
    dataset = tf.data.Dataset.from_tensors(tf.zeros([1, 5 << 20])).repeat()
    parcel, _ = tf.function(packing.pack, autograph=False)(iter(dataset), tf.constant(100))
    assert len(parcel.layout) == 2
