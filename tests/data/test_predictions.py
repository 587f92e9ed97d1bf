"""Joining the outputs of `predict`'s steps."""

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.data.predictions import Predictions

pytestmark = pytest.mark.stack


def test_each_kind_of_output_is_joined_in_order():
    predictions = Predictions()
    for step, (rows, width) in enumerate([(2, 2), (2, 2), (1, 3)]):
        predictions.add(
            {
                "dense": (tf.fill([rows, 2], float(step)), None),
                "half": tf.cast(tf.fill([rows], step), tf.bfloat16),
                "wider": tf.fill([rows, width], step),
                "words": tf.fill([rows], str(step)),
                "scalar": tf.constant(step),
                "sparse": tf.sparse.from_dense(tf.fill([rows, 1], step)),
            }
        )
    found, steps = predictions.result(), np.array([0, 0, 1, 1, 2])
    np.testing.assert_equal(found["dense"], (np.stack([steps, steps], 1), None))
    assert found["half"].astype(int).tolist() == steps.tolist()
    assert found["wider"].to_list() == [[0, 0], [0, 0], [1, 1], [1, 1], [2, 2, 2]]
    assert found["words"].tolist() == [b"0", b"0", b"1", b"1", b"2"]
    assert found["scalar"].tolist() == [0, 1, 2]
    np.testing.assert_equal(tf.sparse.to_dense(found["sparse"]).numpy()[:, 0], steps)


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.bool])
def test_outputs_of_many_blocks_become_one_ordinary_array(dtype):
    values = tf.cast(np.random.default_rng(0).integers(0, 2, (9000, 3, 200)), dtype)
    predictions = Predictions()
    for part in tf.split(values, [0, 1, 3000, 700, 700, 0, 4500, 99]):
        predictions.add(part)
    found = predictions.result()
    assert found.flags.owndata
    assert found.dtype == dtype.as_numpy_dtype
    np.testing.assert_array_equal(found, values.numpy())
