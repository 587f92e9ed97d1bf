"""Every benchmark runs at a tiny size, so that none goes stale. No time is looked at."""

import os
import sys

import pytest

from tests.harness import DATA, EXTRAS, ROOT, run

pytestmark = pytest.mark.system
PEERS = ["ours", "tf-keras", *["DDP"] * (ROOT / ".venv/torch/installed").exists()]
# For each benchmark, its arguments and some of what it prints at its end.
BENCHMARKS = {
    "agreement": ([], "| `momentum_schedule_clipnorm_frozen` |"),
    "batch_norm": (["4"], "per_replica"),
    "calls": ([], "a thousand variables"),
    "checkpoints": ([], "comparing two workers' weights takes"),
    "faults": ([], "1 of 1 ended bit for bit"),
    "first_step": ([], "| dense |"),
    "memory": ([], "| text | 240 |"),
    "micro_batches": (["4", "2"], "`tf.recompute_grad`"),
    "own_loops": ([], "train_on_batch:"),
    "quality": (["trecqa"], "| BM25 |"),
    "reading": ([], "ratio"),
    "scaling": (["--peers", *PEERS], "transformer-tiny, 64 workers"),
    "shared_input": (["--tiny"], "predict_batches"),
    "speed": ([], "Reading 100 MB of LibSVM"),
    "whole_job": ([], "| LightGBM |"),
}
PARTS_OF_THOSE = {
    *("cost_model", "scaling_keras", "scaling_models", "scaling_torch", "scaling_worker"),
    *("processes", "tables", "tf_ranking_job", "tiny", "workloads"),
}


def test_every_benchmark_is_listed():
    assert {path.stem for path in ROOT.glob("benchmarks/*.py")} == {*BENCHMARKS, *PARTS_OF_THOSE}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_runs_to_its_end(name):
    if name == "quality" and not DATA.is_dir():
        pytest.skip(f"no ranking data at {DATA}")
    if name == "scaling" and (os.geteuid() or not (ROOT / ".venv/keras2/installed").exists()):
        pytest.skip("needs root and the keras2 stack")
    arguments, expected = BENCHMARKS[name]
    needs_extras = name in ("memory", "quality", "reading", "speed", "whole_job")
    environment = {"BENCHMARKS_TINY": "1", **(EXTRAS if needs_extras else {})}
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    assert expected in run(command, env=environment, cwd=ROOT)
