"""The manual's Ray recipe, on a real Ray that sees no network but its own."""

import importlib.util
import io
import re
import sys
import tempfile
import zipfile

import pytest

from tests.harness import ROOT
from tests.system.namespaces import isolated

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray stack"),
]


def test_two_workers_train_one_model_on_their_own_shards(tmp_path):
    import h5py

    manual = (ROOT / "docs/clusters.md").read_text()
    recipe = re.search(r"# train_on_ray.py\n(.*?)```", manual, re.S)[1]
    (tmp_path / "recipe.py").write_text(
        re.sub("resources = .*# Without GPUs:", "resources =", recipe)
    )
    # Ray's workers reserve a CPU each, and reading the data needs one more.
    start = "import ray, runpy; ray.init(num_cpus=4, include_dashboard=False)"
    with tempfile.TemporaryDirectory() as scratch:  # A socket's path must be short.
        output = isolated(f"""
            cd {tmp_path}
            export HOME={tmp_path} RAY_TMPDIR={scratch} RAY_USAGE_STATS_ENABLED=0 RAY_DEDUP_LOGS=0
            export TEST_EXTRAS=1  # Ray Train needs pandas.
            {sys.executable} -c "{start}; runpy.run_path('recipe.py', run_name='__main__')"
        """)
    assert output.count("Cluster from TF_CONFIG: 2 workers") == 2
    # 1,024 rows in global batches of 64, five times.
    assert list(tmp_path.glob("run/checkpoints/ckpt-000000080-00005*"))
    archive = zipfile.ZipFile(tmp_path / "run/model.keras")
    with h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as weights:
        assert weights["layers/dense/vars/0"][:, 0] == pytest.approx([1] * 8, abs=0.02)
