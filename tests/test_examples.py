"""Every example runs."""

import re
import sys

import polars
import pytest

from tests.harness import (
    CLI,
    DATA,
    KERAS_3,
    ROOT,
    SETTINGS,
    needs_data,
    needs_tf_ranking,
    run,
    under,
)

pytestmark = pytest.mark.stack


def example(name):
    return [sys.executable, ROOT / "examples" / f"{name}.py"]


def printed(name, setting, figure, *flags):
    """The first figure of that name. No strategy flag is passed on."""
    cluster = SETTINGS[setting][0]
    launcher = [*CLI, "launch", *cluster, "--"] if cluster else []
    return float(run([*launcher, *example(name), *flags]).split(f"{figure}: ")[1].split()[0])


def keras_3(setting, extra=()):
    skip = pytest.mark.skipif(not KERAS_3, reason="model.fit is ours on Keras 3")
    return [
        pytest.param(setting, marks=[skip, pytest.mark.system]),
        *(pytest.param(each, marks=[skip, pytest.mark.exhaustive]) for each in extra),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["off", *keras_3("workers2", extra=["ps"])])
def test_scope(setting):
    assert printed("scope", setting, "loss") < 0.01


@pytest.mark.skipif(not KERAS_3, reason="model.fit is ours on Keras 3")
@pytest.mark.system
def test_retrieval_learns_the_same_on_two_devices():
    one, two = (
        printed("retrieval", "off", "recall at 10", *flags)
        for flags in (["--strategy=off"], SETTINGS["mirrored2"][1])
    )
    assert one > 0.5  # By chance, 0.05.
    assert two == pytest.approx(one, abs=0.002)


@pytest.mark.parametrize("setting", keras_3("workers2"))
def test_recommender_learns_synthetic_ratings(setting):
    assert printed("recommender", setting, "test RMSE") < 0.6  # Their spread is 1.


@needs_data
@pytest.mark.parametrize("setting", keras_3("ps2", extra=["off", "workers2"]))
def test_recommender_beats_the_mean_rating_on_movielens(setting):
    ratings = DATA / "movielens/train.csv"
    spread = polars.read_csv(ratings)["rating"].std()
    assert printed("recommender", setting, "test RMSE", f"--ratings={ratings}") < 0.9 * spread


@pytest.mark.parametrize("setting", keras_3("mirrored2"))
def test_the_recipes_run_as_written(setting, tmp_path):
    page = (ROOT / "docs/recipes.md").read_text()
    blocks = re.findall("^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    blocks = [block for block in blocks if "mlflow" not in block]  # See system/test_tracking.py.
    script = "".join(blocks).replace('"auto"', '"mirrored", num_cpu_devices=2')
    output = run([sys.executable, "-c", script], cwd=tmp_path)
    for recipe in ("best", "folds", "fine-tuned", "tape"):
        assert float(output.split(f"{recipe} loss: ")[1].split()[0]) < 1, output  # Untrained, 8.


@pytest.mark.slow
def test_flag_driven(tmp_path):
    output = run(under("workers2", [*example("flag_driven"), f"--model_dir={tmp_path}"]))
    (line,) = [line for line in output.splitlines() if "] accuracy: " in line]
    assert float(line.split()[-1]) > 0.9
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "model.keras"]


@needs_tf_ranking
@pytest.mark.parametrize(
    ("flag", "folders"),
    [("--patch", ["", "workertemp_1/"]), ("--nopatch", ["workertemp_0/", "workertemp_1/"])],
)
def test_tf_rankings_pipeline_exports_to_the_real_path_once_patched(flag, folders, tmp_path):
    run(under("workers2", [*example("tf_ranking_pipeline"), f"--model_dir={tmp_path}", flag]))
    exports = sorted(str(path.parent) for path in tmp_path.rglob("saved_model.pb"))
    assert exports == [f"{tmp_path}/{folder}export/latest_model" for folder in folders]
