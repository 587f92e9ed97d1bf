"""What a released version stored still opens. `stored/` must never be regenerated."""

import json
import shutil
import zipfile

import numpy as np
import pytest

import strategy_utils as su
from strategy_utils.cli import main
from tests.harness import KERAS_3, ROOT
from tests.programs import stored_runs
from tests.programs.common import TOKENS, Y, keras

STORED = ROOT / "tests/stored/format1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_export_gives_the_scores_that_it_gave(folder):
    assert main(["predict", "--model_dir=model", "--input_pattern=data.txt", "--output=now"]) == 0
    np.testing.assert_allclose(np.loadtxt("now"), np.loadtxt("scores.txt"), atol=1e-5)


@pytest.mark.skipif(not KERAS_3, reason="the checkpoint is of a Keras 3 model")
def test_a_run_resumes_with_its_settings_and_best_model(folder, caplog):
    then = json.loads((folder / "model/metrics.json").read_text())
    assert main(["train", "--flagfile=flags.txt"]) == 0
    now = json.loads((folder / "model/metrics.json").read_text())
    tied = {"ndcg_10": 0.8713, "map": 0.9583}  # Two of its scores are equal, which now averages.
    same = {name: then["valid"][name] for name in ("queries", "documents", "mrr", "ndcg_1")}
    assert {name: now["valid"][name] for name in same | tied} == pytest.approx(
        same | tied, abs=1e-4
    )
    assert main(["train", "--flagfile=flags.txt", "--num_epochs=2"]) == 0
    assert "Resuming from model/checkpoints/ckpt-000000001-00001.zip" in caplog.text


def adam_on_a_table(epochs, model_dir=None):
    """The program that wrote `stored/format2`, with one epoch."""
    model = stored_runs.table_model()
    model.compile(keras.optimizers.Adam(0.1), "mse")
    history = su.fit(model, TOKENS, Y, 8, epochs, shuffle=False, verbose=0, model_dir=model_dir)
    return np.concatenate([*map(np.ravel, model.get_weights()), history.history["loss"]])


@pytest.mark.skipif(not KERAS_3, reason="the checkpoint is of a Keras 3 model")
def test_a_checkpoint_of_format_2_resumes_to_the_uninterrupted_model(tmp_path, caplog):
    shutil.copytree(ROOT / "tests/stored/format2", tmp_path, dirs_exist_ok=True)
    np.testing.assert_allclose(adam_on_a_table(3, tmp_path), adam_on_a_table(3), atol=1e-5)
    assert "Resuming from" in caplog.text


@pytest.fixture
def format3(tmp_path):
    source = ROOT / "tests/stored/format3" / ("keras3" if KERAS_3 else "keras2")
    return shutil.copytree(source, tmp_path / "stored")


def result_of(run, folder, **options):
    model, history = run(folder, **options)
    return np.concatenate([*map(np.ravel, model.get_weights()), history.history["loss"]])


@pytest.mark.stack
@pytest.mark.parametrize("name", ["table", "dataset", "backup", "phases"])
def test_a_checkpoint_of_format_3_resumes_to_the_uninterrupted_model(format3, name, caplog):
    run = getattr(stored_runs, name)
    whole = result_of(run, format3 / "whole")
    np.testing.assert_allclose(result_of(run, format3 / name), whole, atol=1e-5)
    assert f"Resuming from {format3 / name}" in caplog.text


def test_format_3_is_judged_by_what_it_recorded(format3, caplog):
    with pytest.raises(su.CheckpointError, match=r"learning_rate \(0.1 there, 0.2 here\)"):
        stored_runs.table(format3 / "table", rate=0.2)
    with pytest.raises(su.CheckpointError, match="on other data"):
        stored_runs.table(format3 / "table", rows=16)
    stored_runs.backup(format3 / "backup", rate=0.025)
    assert "is left alone" in caplog.text


@pytest.mark.skipif(not KERAS_3, reason="the checkpoints are of Keras 3 models")
def test_restore_reads_every_format(format3, tmp_path):
    trained, model = stored_runs.table_model(), stored_runs.table_model()
    for folder, size in ((ROOT / "tests/stored/format2", 8), (format3 / "table", 5)):
        trained.set_weights(stored_runs.table_model().get_weights())
        trained.compile(keras.optimizers.Adam(0.1), "mse")
        su.fit(trained, TOKENS, Y, size, shuffle=False, verbose=0)
        su.restore(model, folder, epoch=1)
        for restored, expected in zip(model.get_weights(), trained.get_weights(), strict=True):
            np.testing.assert_allclose(restored, expected, atol=1e-6)

    class _Block(keras.layers.Layer):
        """It stands for the layer of that name in the ranker that wrote format 1."""

        def __init__(self, units):
            super().__init__()
            self.add_weight(shape=(2, units))
            self.add_weight(shape=(units,))

        def call(self, x):
            return x

    ranker = keras.Sequential([keras.Input((2,)), _Block(2), _Block(1)])
    su.restore(ranker, STORED / "model")
    with zipfile.ZipFile(*STORED.glob("model/checkpoints/*")) as archive:
        arrays = json.loads(archive.read("state.json"))["weights"]
        for weight, array in zip(ranker.get_weights(), arrays, strict=True):
            np.testing.assert_array_equal(
                weight, np.load(archive.open(f"{array['__array__']}.npy"))
            )
