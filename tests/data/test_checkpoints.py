"""What a checkpoint holds of its data, and resuming from what format 3 held."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import strategy_utils as su
from tests.harness import KERAS_3, ROOT
from tests.programs.common import keras, layers

pytestmark = pytest.mark.stack


def counts_after(folder, data, epochs=2, **options):
    """Example i is one_hot(i), and each step on it lowers weight i by one."""
    bias = keras.initializers.Constant(1e3)
    dense = layers.Dense(1, kernel_initializer="zeros", bias_initializer=bias)
    model = keras.Sequential([keras.Input((24,)), dense])
    model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanAbsoluteError("sum"))
    su.fit(model, data, epochs=epochs, verbose=0, model_dir=folder, checkpoint_steps=1, **options)
    return -model.get_weights()[0][:, 0]


def test_a_checkpoint_holds_no_example(tmp_path):
    records = tf.data.Dataset.range(5000).map(lambda i: "patient-" + tf.strings.as_string(i))
    data = records.shuffle(5000).map(lambda record: (tf.ones([24]), [0.0])).batch(4).repeat()
    counts_after(tmp_path, data, epochs=1, steps_per_epoch=2)
    (*_, newest) = sorted((tmp_path / "checkpoints").glob("ckpt-*"))
    held = b"".join(path.read_bytes() for path in newest.iterdir())
    assert b"patient" not in held
    assert len(held) < 30_000


@pytest.mark.skipif(not KERAS_3, reason="the checkpoints are of a Keras 3 model")
@pytest.mark.parametrize(("name", "seed"), [("seeded", 1), ("unseeded", None)])
def test_format_3_goes_on_with_the_examples_that_were_left(tmp_path, caplog, name, seed):
    """Each was stopped after two of the second epoch's six steps."""

    def data(label):
        rows = tf.data.Dataset.range(24).shuffle(24, seed)
        return rows.map(lambda i: (tf.one_hot(i, 24), [label])).batch(4)

    tf.random.set_seed(None)
    shutil.copytree(ROOT / "tests/stored/format3-iterator" / name, tmp_path, dirs_exist_ok=True)
    with pytest.raises(su.CheckpointError, match="other data"):
        counts_after(tmp_path, data(1.0))
    np.testing.assert_array_equal(counts_after(tmp_path, data(0.0)), 2)
    assert "epoch 2, step 8" in caplog.text
    np.testing.assert_array_equal(counts_after(tmp_path, data(0.0), epochs=3), 3)
