"""What `train` stored in earlier formats still works. The folders must never be regenerated."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from strategy_utils import CheckpointError, UsageError, ranking
from strategy_utils.cli import main
from tests.harness import KERAS_3, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(ROOT / "tests/stored" / name, ".", dirs_exist_ok=True)


@pytest.mark.skipif(not KERAS_3, reason="the checkpoint is of a Keras 3 model")
def test_a_run_of_format_1_ends_as_it_would_have(stored, tmp_path, caplog):
    """It ignored its .weight file, and has an input for each of 1,010 features."""
    stored("format1-unused-weights")
    for epochs in (2, 4):  # The second time, the record is of the present format.
        assert main(["train", "--flagfile=flags.txt", f"--num_epochs={epochs}"]) == 0
    assert "data.txt.weight is not used" in caplog.text
    assert json.loads((tmp_path / "model/settings.json").read_text())["format_version"] == 4
    np.testing.assert_allclose(
        ranking.predict("model", "data.txt"), np.loadtxt("scores.txt"), atol=1e-5
    )


def test_an_export_of_format_1_is_evaluated_but_not_trained_on(stored, tmp_path):
    stored("format1")
    then = json.loads((tmp_path / "model/metrics.json").read_text())["valid"]
    now = ranking.evaluate("model", "data.txt", importance=True)
    # Two of its scores tie. They stood in their best order, and are now averaged.
    gains, scores = np.split([3, 0, 1, 1, 0], [3]), np.split(np.loadtxt("scores.txt"), [3])
    expected = np.mean([ndcg_score([g], [s]) for g, s in zip(gains, scores, strict=True)])
    assert now["ndcg_10"] == pytest.approx(expected)
    assert now["ndcg_1"] == pytest.approx(then["ndcg_1"])
    with pytest.raises(UsageError, match="Run its `train` command again"):
        ranking.train(init_from="model", train_input_pattern="data.txt")


@pytest.mark.stack
def test_an_export_of_format_2_scores_and_starts_a_run(stored):
    stored("format2-ranker")
    expected = np.loadtxt("scores.txt")
    np.testing.assert_allclose(ranking.predict("export", "data.csv"), expected, atol=1e-5)
    flags = {"train_input_pattern": "data.csv", "learning_rate": 1e-9, "num_epochs": 1}
    ranking.train(init_from="export", model_dir="next", batch_norm_moment=1 - 1e-9, **flags)
    np.testing.assert_allclose(ranking.predict("next", "data.csv"), expected, atol=1e-5)


@pytest.mark.skipif(not KERAS_3, reason="the checkpoints are of Keras 3 models")
@pytest.mark.parametrize(
    ("run", "flags"),
    [
        ("alone", []),
        pytest.param("validated", ["--valid_input_pattern=data.csv"], marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_of_format_2_ends_as_it_would_have(stored, run, flags):
    """Its table has blanks, accents, times and row numbers, and enough queries to hold some out."""
    stored("format2-runs")
    for epochs in (2, 12):  # The second time, the record is of the present format.
        command = ["train", "--flagfile=flags.txt", f"--model_dir={run}", f"--num_epochs={epochs}"]
        assert main([*command, *flags]) == 0
        expected = np.loadtxt(f"{run}-scores-{epochs}.txt")
        np.testing.assert_allclose(ranking.predict(run, "data.csv"), expected, atol=1e-5)


def test_a_run_started_from_format_2_reads_blanks_times_and_accents_as_its_weights_need(stored):
    """Its float32 logarithm of a time differs between processors, so no scores are stored."""
    stored("format2-runs")
    flags = {"train_input_pattern": "hours.csv", "learning_rate": 1e-9, "num_epochs": 1}
    ranking.train(init_from="hours-export", model_dir="next", **flags)
    then, now = (ranking.predict(model, "hours.csv") for model in ("hours-export", "next"))
    # The match features move, as the words are counted again.
    np.testing.assert_allclose(now, then, atol=0.05 * then.std())


@pytest.mark.stack
def test_an_export_of_format_3_scores_and_starts_a_run(stored, caplog):
    """Its table has lists in its tag column, a category in two Unicode forms, and a \\" in one."""
    stored("format3-ranker")
    expected = np.loadtxt("scores-2.txt")
    np.testing.assert_allclose(ranking.predict("export", "data.csv"), expected, atol=1e-5)
    assert "The column 'tags' holds lists" in caplog.text
    flags = {"train_input_pattern": "data.csv", "learning_rate": 1e-9, "num_epochs": 1}
    ranking.train(init_from="export", model_dir="next", **flags)
    np.testing.assert_allclose(ranking.predict("next", "data.csv"), expected, atol=1e-5)


@pytest.mark.skipif(not KERAS_3, reason="the checkpoint is of a Keras 3 model")
def test_a_run_of_format_3_with_default_flags_ends_as_it_would_have(stored):
    stored("format3-ranker")
    for epochs in (2, 6):  # The second time, the record is of the present format.
        command = ["train", "--flagfile=flags.txt", "--model_dir=run", f"--num_epochs={epochs}"]
        assert main(command) == 0
        expected = np.loadtxt(f"scores-{epochs}.txt")
        np.testing.assert_allclose(ranking.predict("run", "data.csv"), expected, atol=1e-5)


def test_a_later_format_is_refused(stored, tmp_path):
    stored("format2-ranker")
    (tmp_path / "export/assets.extra/ranker.json").write_text('{"format_version": 5}')
    with pytest.raises(CheckpointError, match="Upgrade strategy_utils"):
        ranking.predict("export", "data.csv")
