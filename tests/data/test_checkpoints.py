"""What a checkpoint holds of its data, and which examples a resumed job trains on."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import strategy_utils as su
from tests.harness import KERAS_3, ROOT
from tests.programs.common import keras, layers

X, Y = np.eye(24, dtype="float32"), np.arange(24, dtype="float32")[:, None]


def counter():
    """Example i is one_hot(i), and each step on it lowers weight i by one."""
    bias = keras.initializers.Constant(1e3)
    dense = layers.Dense(1, kernel_initializer="zeros", bias_initializer=bias)
    model = keras.Sequential([keras.Input((24,)), dense])
    model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanAbsoluteError("sum"))
    return model


def counts_after(folder, x, epochs=2, model=None, **options):
    model = model or counter()
    su.fit(model, x, epochs=epochs, verbose=0, model_dir=folder, checkpoint_steps=1, **options)
    return -model.get_weights()[0][:, 0]


def stopped(folder, epoch, step=5, callbacks=(), **options):
    """Leaves the checkpoints of a job that has crashed after so many steps of an epoch."""
    begun = []

    def after_step(index, logs):
        if (begun[-1], index) == (epoch, step):
            raise ZeroDivisionError

    crash = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: begun.append(epoch), on_train_batch_end=after_step
    )
    with pytest.raises(ZeroDivisionError):
        counts_after(folder, epochs=3, callbacks=[crash, *callbacks], **options)


def rows(count=24):
    return tf.data.Dataset.from_tensor_slices((X[:count], Y[:count]))


def laps(permutation):
    while True:
        yield from ((X[batch], Y[batch]) for batch in permutation(24).reshape(6, 4))


def laps_by(seed):
    return {"x": laps(np.random.default_rng(seed).permutation), "steps_per_epoch": 6}


def endless(size):
    return {"x": rows().shuffle(24).repeat().batch(size), "steps_per_epoch": 24 // size}


CHANGES = {
    "arrays in other batches": (lambda size: {"x": X, "y": Y, "batch_size": size}, 4, 5),
    "a dataset in other batches": (lambda size: {"x": rows().shuffle(24).batch(size)}, 4, 5),
    "another buffer": (lambda size: {"x": rows().shuffle(size).batch(4)}, 24, 9),
    "endless data in other batches": (endless, 4, 8),
    "a generator in another order": (laps_by, 1, 2),
}


@pytest.mark.parametrize(
    ("change", "epoch"), [*((change, 1) for change in CHANGES), ("arrays in other batches", 0)]
)
@pytest.mark.slow
def test_an_epoch_whose_order_is_lost_is_taken_back(tmp_path, caplog, change, epoch):
    data, before, after = CHANGES[change]
    stopped(tmp_path, epoch, **data(before))
    np.testing.assert_array_equal(counts_after(tmp_path, epochs=3, **data(after)), 3)
    assert f"Epoch {epoch + 1} begins again, and its 5 steps are taken back" in caplog.text
    assert len(list(tmp_path.glob("checkpoints/*"))) == 3


@pytest.mark.stack
@pytest.mark.slow
def test_added_rows_join_that_epoch_also_if_it_is_stopped_again(tmp_path):
    stopped(tmp_path, 1, x=rows(18).shuffle(18).batch(3))
    stopped(tmp_path, 1, step=2, x=rows().shuffle(24).batch(3))
    counts = counts_after(tmp_path, rows().shuffle(24).batch(3), epochs=3)
    np.testing.assert_array_equal(counts, [3] * 18 + [2] * 6)


@pytest.mark.parametrize("keep", [1, 3])
@pytest.mark.slow
def test_the_first_epoch_of_a_phase_is_taken_back_to_the_phase_before_it(tmp_path, keep):
    def first_phase():
        counts_after(tmp_path, X, 1, model := counter(), y=Y, keep_checkpoints=keep)
        return {"model": model, "initial_epoch": 1, "x": X, "y": Y, "keep_checkpoints": keep}

    stopped(tmp_path, 1, batch_size=4, **first_phase())
    counts = counts_after(tmp_path, epochs=3, batch_size=5, **first_phase())
    np.testing.assert_array_equal(counts, 3)


def test_endless_data_in_other_batches_goes_on_from_the_row_at_which_the_epoch_began(tmp_path):
    def data(size, steps):
        return {"x": rows().shuffle(24).repeat().batch(size), "steps_per_epoch": steps}

    stopped(tmp_path, 1, step=3, **data(size=2, steps=4))  # Its first epoch had 8 rows.
    stopped(tmp_path, 2, step=1, **data(size=5, steps=4))  # The second has 20.
    laps = (8 + 20 + 20) / 24
    np.testing.assert_array_equal(counts_after(tmp_path, epochs=3, **data(size=5, steps=4)), laps)


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.slow
def test_draws_between_epochs_that_have_changed_a_generators_order_are_noticed(
    tmp_path, caplog, draws
):
    def data():
        np.random.seed(1)
        draw = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: np.random.rand(9 * draws))
        return {"x": laps(np.random.permutation), "steps_per_epoch": 6, "callbacks": [draw]}

    stopped(tmp_path, 1, step=3, **data())
    np.testing.assert_array_equal(counts_after(tmp_path, epochs=3, **data()), 3)
    assert ("taken back" in caplog.text) == draws


@pytest.mark.slow
def test_steps_that_cannot_be_taken_back_are_refused(tmp_path):
    stopped(tmp_path / "long pass", 1, x=rows().batch(1), steps_per_epoch=8)
    with pytest.raises(su.CheckpointError, match=r"began in an earlier epoch.*restore"):
        counts_after(tmp_path / "long pass", rows().batch(2), 3, steps_per_epoch=4)
    counts = counts_after(tmp_path / "long pass", rows().batch(1), 3, steps_per_epoch=8)
    np.testing.assert_array_equal(counts, 1)

    stopped(tmp_path / "removed", 1, x=rows().batch(4))
    shutil.rmtree(tmp_path / "removed/checkpoints/ckpt-000000006-00001")
    with pytest.raises(su.CheckpointError, match=r"epoch began is not kept.*restore"):
        counts_after(tmp_path / "removed", rows().batch(5), 3)


@pytest.mark.stack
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
@pytest.mark.slow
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


@pytest.mark.skipif(not KERAS_3, reason="the checkpoints are of a Keras 3 model")
@pytest.mark.slow
def test_format_3_in_another_order_reads_its_epoch_from_the_start(tmp_path, caplog):
    data = tf.data.Dataset.range(24).shuffle(24, 1).map(lambda i: (tf.one_hot(i, 24), [0.0]))
    tf.random.set_seed(None)
    shutil.copytree(ROOT / "tests/stored/format3-iterator/seeded", tmp_path, dirs_exist_ok=True)
    rows_before_the_stop = 8
    counts = counts_after(tmp_path, data.batch(6))
    assert sorted(counts) == [2] * (24 - rows_before_the_stop) + [3] * rows_before_the_stop
    assert "is from an earlier release" in caplog.text
