"""`--serving_dir` takes no model that is worse than its newest."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from scipy import stats
from sklearn.metrics import ndcg_score

from strategy_utils import StrategyUtilsError, UsageError, ranking
from strategy_utils.cli import main

pytestmark = pytest.mark.slow
SMALL = {"hidden_layer_dims": 8, "dropout": 0, "learning_rate": 0.03, "num_epochs": 3}


def day(seed, queries=160):
    random = np.random.default_rng(seed)
    stars, age, luck = random.normal(size=(3, queries * 5))
    label = np.digitize(stars - age / 2 + luck / 4, [0, 1])
    return pl.DataFrame(
        {"qid": np.arange(len(age)) // 5, "label": label, "stars": stars, "age": age}
    )


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    ranking.train(
        model_dir=folder / "run", train_input_pattern=day(0), serving_dir=folder / "shop", **SMALL
    )
    return folder / "shop"


@pytest.fixture
def shop(first, tmp_path):
    return shutil.copytree(first, tmp_path / "shop")


def versions(shop):
    return sorted(path.name for path in shop.iterdir())


def test_a_worse_model_exits_with_1_and_the_figures_unless_it_is_forced(shop, tmp_path, capsys):
    day(1).with_columns(label=2 - pl.col("label")).write_csv(tmp_path / "train")
    (valid := day(2, 40)).write_csv(tmp_path / "valid")
    command = ["train", f"--model_dir={tmp_path}/run", f"--serving_dir={shop}"]
    command += [f"--{part}_input_pattern={tmp_path}/{part}" for part in ("train", "valid")]
    command += [f"--{name}={value}" for name, value in SMALL.items()]
    assert main(command) == 1
    assert versions(shop) == ["1"]
    gains = 2 ** valid["label"].to_numpy().reshape(-1, 1, 5) - 1
    new, old = (
        list(map(ndcg_score, gains, ranking.predict(model, valid).reshape(-1, 1, 5)))
        for model in (tmp_path / "run", shop / "1")
    )
    message = capsys.readouterr().err
    assert f"is {np.mean(new):.4f}, against {np.mean(old):.4f} for {shop}/1" in message
    serving = json.loads((tmp_path / "run/metrics.json").read_text())["serving"]
    assert serving["version"] is None
    assert serving["difference"]["high"] == pytest.approx(
        stats.ttest_rel(new, old).confidence_interval().high, abs=1e-6
    )
    assert main([*command, "--force_serving"]) == 0
    assert versions(shop) == ["1", "2"]


def test_a_model_with_a_new_column_is_compared_on_the_held_out_queries(shop, tmp_path):
    (shop / "2").mkdir()  # Left by a copy that failed.
    frame = day(1).with_columns(hint=pl.col("label") * 0.5)
    report = ranking.train(model_dir=tmp_path, train_input_pattern=frame, serving_dir=shop, **SMALL)
    serving = report["serving"]
    assert (serving["version"], serving["against"]) == (f"{shop}/3", f"{shop}/1")
    assert serving["queries"] == report["valid"]["queries"] < 30
    assert serving["new"] == pytest.approx(report["valid"]["ndcg_10"])
    assert serving["old"] > 0.8

    description = json.loads((shop / "3/assets.extra/ranker.json").read_text())
    rows = frame.select(description["dense_inputs"]).cast(pl.Float32).to_numpy()
    model = tf.saved_model.load(str(shop / "3"))
    served = model.signatures["dense"](inputs=tf.constant(rows[None]))["outputs"][0]
    np.testing.assert_allclose(served, ranking.predict(shop / "3", frame), atol=1e-5)


def test_a_model_that_cannot_be_compared_is_not_published(shop, tmp_path):
    flags = {"model_dir": tmp_path / "run", "serving_dir": shop} | SMALL
    with pytest.raises(UsageError, match=r"no validation data.*--force_serving"):
        ranking.train(train_input_pattern=day(1), valid_fraction=0, **flags)
    with pytest.raises(StrategyUtilsError, match=r"cannot be compared with.*no column 'age'"):
        ranking.train(train_input_pattern=day(1).drop("age"), **flags)
    assert versions(shop) == ["1"]


def test_a_later_run_learns_from_a_gap_that_the_first_never_saw(first, tmp_path):
    frame = day(1).with_columns(age=pl.when(pl.col("label") < 2).then("age"), stars=0.0)
    flags = {"train_input_pattern": frame, "test_input_pattern": frame} | SMALL
    ranking.train(model_dir=tmp_path, init_from=first / "1", **flags)
    scores, is_best = ranking.predict(tmp_path, frame), frame["label"].to_numpy() == 2
    assert (scores[~is_best] < scores[is_best].min()).mean() > 0.95
