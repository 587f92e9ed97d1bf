"""The recipe for experiment trackers, with the real MLflow and a store in a folder."""

import importlib.util
import re
import sys

import pytest

from tests.harness import EXTRAS, KERAS_3, ROOT, run, under


@pytest.mark.system
@pytest.mark.skipif(not (KERAS_3 and importlib.util.find_spec("mlflow")), reason="needs MLflow")
def test_two_workers_make_one_mlflow_run(tmp_path):
    page = (ROOT / "docs/recipes.md").read_text()
    start, *blocks = re.findall("^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (recipe,) = [block for block in blocks if "mlflow" in block]
    environment = {
        **EXTRAS,
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    run(under("workers2", [sys.executable, "-c", start + recipe]), cwd=tmp_path, env=environment)
    (losses,) = tmp_path.glob("store/*/*/metrics/loss")
    assert len(list(tmp_path.glob("store/*/*/meta.yaml"))) == 1
    assert len(losses.read_text().splitlines()) == 3
