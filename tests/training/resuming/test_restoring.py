"""`restore` and `keep_checkpoints`."""

import contextlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils.checkpoint import bundles
from strategy_utils.training.resuming import model_state
from tests.harness import cases_fixture, on
from tests.programs.common import X, Y, dense, keras, layers
from tests.programs.owners import crash_at
from tests.programs.resuming import Crash
from tests.programs.stored_runs import table_model

cases = cases_fixture("owners", shared=True)


def build(rate=0.0, **last):
    return dense(layers.BatchNormalization(), layers.Dropout(rate), **last)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with each of five epochs' checkpoint, and the weights after each."""
    folder, model, weights = tmp_path_factory.mktemp("run"), build(), {}
    model.compile("adam", "mse")
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: weights.update({epoch + 1: model.get_weights()})
    )
    options = {"model_dir": folder, "keep_checkpoints": None, "checkpoint_steps": 2}
    su.fit(model, X, Y, 6, epochs=5, verbose=0, callbacks=[note], **options)
    return folder, weights


@pytest.mark.stack
def test_each_epoch_comes_back_and_the_folder_is_unchanged(trained):
    folder, weights = trained
    before, model = files_in(folder), build(0.5, kernel_regularizer="l2")
    assert len(list(folder.glob("checkpoints/*"))) == 5
    for path, epoch, expected in [
        *((folder, epoch, epoch) for epoch in weights),
        (folder / "checkpoints", 2, 2),
        (min(folder.glob("checkpoints/*")), None, 1),
        (folder, None, 5),
    ]:
        su.restore(model, path, epoch)
        np.testing.assert_equal(model.get_weights(), weights[expected])
    assert files_in(folder) == before


def test_a_wrong_model_or_epoch_gets_a_list_of_what_is_there(trained, tmp_path):
    folder, model = trained[0], build(use_bias=False)
    before, listed = model.get_weights(), r".*\n.*00001: after epoch 1(\n.*)+after epoch 5$"
    with pytest.raises(
        su.CheckpointError, match=rf"its weights differ \(8 there, 7 here\){listed}"
    ):
        su.restore(model, folder)
    np.testing.assert_equal(model.get_weights(), before)
    with pytest.raises(su.CheckpointError, match=f"no checkpoint after epoch 6{listed}"):
        su.restore(build(), folder, 6)
    with pytest.raises(su.CheckpointError, match="holds no checkpoint"):
        su.restore(model, tmp_path / "absent")
    with pytest.raises(su.UsageError, match="has its weights"):
        su.restore(keras.Sequential([layers.Dense(1)]), folder)
    with pytest.raises(su.UsageError, match="number of finished epochs"):
        su.restore(model, folder, -1)
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_is_passed_over_unless_it_was_asked_for(trained, tmp_path, caplog):
    folder, model = shutil.copytree(trained[0], tmp_path / "run"), build()
    max(folder.glob("checkpoints/*/*.data-*")).write_bytes(b"cut")
    before = files_in(folder)
    su.restore(model, folder)
    np.testing.assert_equal(model.get_weights(), trained[1][4])
    assert "Skipping the damaged checkpoint" in caplog.text
    with pytest.raises(su.CheckpointError, match="00005: damaged"):
        su.restore(model, folder, 5)
    assert files_in(folder) == before


def test_a_large_checkpoint_that_its_job_removes_meanwhile_is_not_mixed_in(
    trained, tmp_path, monkeypatch
):
    def write(variable, pieces, real=model_state.write):
        if newest.exists():
            shutil.rmtree(newest)
        real(variable, pieces)

    folder, model = shutil.copytree(trained[0], tmp_path / "run"), build()
    newest = max(folder.glob("checkpoints/*"))
    monkeypatch.setattr(bundles, "HELD_BYTES", 0)
    monkeypatch.setattr(model_state, "write", write)
    su.restore(model, folder)
    np.testing.assert_equal(model.get_weights(), trained[1][4])


def test_a_running_job_can_be_read_and_keeps_as_many_as_asked(tmp_path):
    def look(epoch, logs):
        if epoch:
            su.restore(reader, tmp_path)
            seen.append(np.array_equal(reader(X), model(X)))

    model, reader, seen = dense(), dense(), []
    model.compile("sgd", "mse")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=look)]
    su.fit(model, X, Y, epochs=3, callbacks=callbacks, model_dir=tmp_path, keep_checkpoints=1)
    assert seen == [True, True]
    assert len(list(tmp_path.glob("checkpoints/*"))) == 1
    with pytest.raises(su.UsageError, match="keep_checkpoints must be"):
        su.fit(model, X, Y, model_dir=tmp_path, keep_checkpoints=0)


def test_a_backup_folder_gives_the_models_own_trial_and_never_guesses(tmp_path):
    weights = {}
    for l2 in (0.1, 0.2):
        model = dense(kernel_regularizer=keras.regularizers.L2(l2))
        model.compile("sgd", "mse")
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path)), crash_at(1)]
        with contextlib.suppress(Crash):
            su.fit(model, X, Y, epochs=2, verbose=0, callbacks=callbacks)
        weights[l2] = model.get_weights()
    for l2, expected in weights.items():
        su.restore(model := dense(kernel_regularizer=keras.regularizers.L2(l2)), tmp_path)
        np.testing.assert_equal(model.get_weights(), expected)
    with pytest.raises(su.CheckpointError, match="several runs of this model"):
        su.restore(dense(), tmp_path)


@pytest.mark.stack
def test_a_normalization_layer_needs_no_adapt(tmp_path):
    def make():
        return keras.Sequential([keras.Input((4,)), layers.Normalization(), dense()])

    model, fresh = make(), make()
    model.layers[0].adapt(X * 3 + 1)
    model.compile("sgd", "mse")
    su.fit(model, X, Y, verbose=0, model_dir=tmp_path)
    su.predict(fresh, X, verbose=0)
    su.restore(fresh, tmp_path)
    np.testing.assert_allclose(su.predict(fresh, X, verbose=0), model(X), atol=1e-6)


@pytest.mark.stack
def test_weights_go_only_to_a_model_with_their_vocabulary(tmp_path):
    def make(*words):
        vectorized = layers.TextVectorization(vocabulary=words, output_mode="multi_hot")
        model = keras.Sequential([keras.Input((1,), dtype="string"), vectorized, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def rows(count):
        return tf.constant([["good"], ["bad"]] * count), np.ones((2 * count, 1))

    su.fit(trained := make("good", "bad"), *rows(2), verbose=0, model_dir=tmp_path)
    su.restore(same := make("good", "bad"), tmp_path)
    np.testing.assert_equal(same.get_weights(), trained.get_weights())
    swapped, message = make("bad", "good"), r"the vocabulary of layer \d \(StringLookup\) differs"
    with pytest.raises(su.CheckpointError, match=message):
        su.restore(swapped, tmp_path)
    for count, batch_size in [(2, 32), (2, 2), (3, 32)]:
        with pytest.raises(su.CheckpointError, match=message):
            su.fit(swapped, *rows(count), batch_size, epochs=2, verbose=0, model_dir=tmp_path)


@on(["workers2"], "restored_table", core=[], extra=["workers3", "ps2"])
def test_a_sharded_table_comes_back_on_the_cluster_and_on_one_device(cases, setting, case):
    for trained, restored, error in cases(setting, case):
        np.testing.assert_equal(restored, [trained] * len(restored))
        assert error.startswith("CheckpointError")


@on(["workers2"], "table_of_one_device", core=[], extra=["workers3", "ps2"])
def test_a_table_of_one_device_is_divided_among_any_number_of_tasks(cases, setting, case):
    for divided, whole in cases(setting, case):
        np.testing.assert_equal(divided, whole)
        assert not np.allclose(whole[0], table_model().get_weights()[0])
