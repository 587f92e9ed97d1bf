"""`strategy-utils bench`."""

import json
import sys

import pytest
from absl import flags

from strategy_utils.bench import results, trial
from strategy_utils.bench.candidates import Candidate
from strategy_utils.bench.trial import BENCH_VARIABLE
from strategy_utils.flags import define_flags, strategy_arguments
from tests.harness import CLI, EXTRAS, ROOT, run

RECORD = {
    "format_version": 1,
    "strategy": "multi_worker_mirrored",
    "workers": 8,
    "replicas": 8,
    "devices": "CPU",
    "global_batch": 60,
    "steps": 10,
    "examples": 500,
    "seconds": 1.0,
    "input_seconds_per_step": 0.0,
    "startup_seconds": 5.0,
    "memory_bytes": 10**9,
    "logs": {"loss": 1.0},
}


@pytest.mark.slow
def test_a_script_is_compared_unchanged_and_its_model_dir_is_left_alone(tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps(RECORD))
    flags = ["--strategies=off,multi_worker_mirrored,tpu", "--repeats=1", "--steps=30", "--notune"]
    flags += ["--batch_flag=batch_size", "--batch_sizes=60", f"--merge={tmp_path}/cluster.json"]
    script = [sys.executable, ROOT / "examples/flag_driven.py", f"--model_dir={tmp_path}/model"]
    command = [*CLI, "bench", *flags, f"--output={tmp_path}/bench.json", "--", *script]
    output = run(command, env=EXTRAS)
    report = json.loads((tmp_path / "bench.json").read_text())
    alone, workers, tpu, merged = report["results"]
    assert (alone["speed_up"], alone["global_batch"], workers["global_batch"]) == (1, 60, 60)
    assert workers["speed_up"] == workers["examples_per_second"] / alone["examples_per_second"]
    assert workers["final"] == pytest.approx(alone["final"], abs=1e-4)
    assert workers["peak_memory_bytes"] > alone["peak_memory_bytes"]
    assert list(workers["shares"]) == ["worker 0", "worker 1"]
    for shares in workers["shares"].values():
        assert shares["computing"] > 0
        assert sum(shares.values()) == pytest.approx(1)
    assert "waiting" in output
    assert "No TPU could be used" in tpu["error"]
    assert (merged["workers"], merged["examples_per_second"]) == (8, 500)
    assert report["versions"]["tensorflow"]
    assert report["recommendation"] in output
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "model").exists()


@pytest.mark.system
def test_the_built_in_ranker_under_a_sweep_of_devices_and_parameter_server(tmp_path):
    flags = ["--strategies=mirrored,parameter_server", "--workers=1,2", "--repeats=1", "--steps=5"]
    run([*CLI, "bench", "--notune", *flags, f"--output={tmp_path}/bench.json"], seconds=400)
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [(row["strategy"], row["workers"], row["error"]) for row in rows] == [
        (name, workers, None) for name in ("mirrored", "parameter_server") for workers in (1, 2)
    ]
    assert all(row["global_batch"] == 16 and row["examples_per_second"] > 0 for row in rows)


NOTING = """
import os, sys, keras, numpy as np, tensorflow as tf, strategy_utils as su
from absl import flags
def loss(y, y_pred):
    with open(sys.argv[1], "a") as file:
        is_compiled = tf.__internal__.get_enclosing_xla_context() is not None
        print(os.environ.get("TF_ENABLE_ONEDNN_OPTS"), is_compiled, file=file)
    return (y - y_pred) ** 2
su.define_flags()
flags.FLAGS(sys.argv[:1])
with su.strategy_scope(su.get_strategy_from_flags()):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", loss)
su.fit(model, np.ones((64, 1)), np.ones((64, 1)))
"""


@pytest.mark.slow
def test_the_fastest_strategy_is_tried_with_xla_and_onednn_on_and_off(tmp_path):
    flags = ["--strategies=off", "--repeats=1", "--steps=5", f"--output={tmp_path}/bench.json"]
    (tmp_path / "train.py").write_text(NOTING)
    script = [sys.executable, tmp_path / "train.py", tmp_path / "seen"]
    output = run([*CLI, "bench", *flags, "--", *script])
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    labels = ["off", *(f"off {xla}XLA {onednn}oneDNN" for xla in "-+" for onednn in "-+")]
    assert [(results.label(row), row["error"]) for row in rows] == [(x, None) for x in labels]
    assert set((tmp_path / "seen").read_text().splitlines()) >= {"0 True", "1 True", "0 False"}
    assert f"{tmp_path}/seen --strategy=off" in output.partition("The fastest run here was")[2]


def test_the_command_of_a_run_has_its_variables_its_launcher_and_its_flags():
    candidate = Candidate("multi_worker_mirrored", 4, xla=True, onednn=False)
    assert candidate.how_to_run(["python", "my job.py"], has_gpus=False) == (
        "TF_ENABLE_ONEDNN_OPTS=0 strategy-utils launch --workers=4 -- python 'my job.py' "
        "--strategy=multi_worker_mirrored  # with compile(..., jit_compile=True)"
    )


@pytest.mark.parametrize(
    ("given", "strategy", "used"),
    [(4, "off", None), (4, "mirrored", 2), (4, "parameter_server", 1), (0, "off", 0)],
)
def test_a_trial_decides_the_gpus_unless_the_script_chose_the_cpu(
    given, strategy, used, monkeypatch
):
    asked = trial.Trial("unused", 1, Candidate(strategy, 2).flags(has_gpus=True))
    monkeypatch.setenv(BENCH_VARIABLE, asked.environment()[BENCH_VARIABLE])
    values = flags.FlagValues()
    define_flags(values)
    values(["script", f"--num_gpus={given}"])
    assert strategy_arguments(values)["num_gpus"] == used


def test_another_machines_rows_are_compared_with_its_own_one_device():
    rows = [
        results.summarise(strategy, 1, [{**RECORD, "seconds": seconds}], where)
        for strategy, seconds, where in (
            ("off", 8, "here"),
            ("off", 2, "far"),
            ("mirrored", 1, "far"),
        )
    ]
    results.add_speed_ups(rows)
    assert [row["speed_up"] for row in rows] == [1, 1, 2]


def test_a_script_that_does_not_use_our_fit_is_told_so():
    output = run([*CLI, "bench", "--workers=500", "--", sys.executable, "-c", "pass"], 2)
    assert "ended without calling strategy_utils.fit" in output
    assert "502 tasks will share" in output


def test_a_script_that_fails_or_hangs_is_a_row_with_the_reason():
    bench = [*CLI, "bench", "--strategies=off", "--timeout=2", "--", sys.executable, "-c"]
    assert "ZeroDivisionError" in run([*bench, "1 / 0"], 1)
    assert "no result within" in run([*bench, "import time; time.sleep(600)"], 1)


def alone_in(*workers):
    """Each worker's seconds of input and of computing, in a step of 0.1 s."""
    parts = [{"input": reading, "computing": computing} for reading, computing in workers]
    return {"seconds_alone": {f"worker {rank}": own for rank, own in enumerate(parts)}}


def test_no_task_is_named_where_all_wait_alike():
    record = {**RECORD, **alone_in((0.01, 0.03), (0.0, 0.05))}
    row = results.summarise("multi_worker_mirrored", 2, [record], "here")
    assert row["shares"]["worker 0"] == pytest.approx(
        {"input": 0.1, "computing": 0.3, "waiting": 0.6}
    )
    assert results.straggler(row) is None


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"seconds": 2.0}, "One device is fastest"),
        ({"seconds": 0.99}, "One device is as fast as any"),
        ({"seconds": 0.5}, "mirrored x2 is fastest at a global batch of 60: 2.00 times"),
        ({"examples": 5000, "global_batch": 600}, "One device was not measured at that batch"),
        (alone_in((0.0, 0.02), (0.0, 0.09)), "worker 1 holds the others back with its computing"),
        (alone_in((0.07, 0.02), (0.0, 0.02)), "worker 0 holds the others back with its input"),
        ({"input_seconds_per_step": 0.09}, "waits on its input under mirrored x2"),
    ],
)
def test_recommendations(changes, advice):
    rows = [
        results.summarise("off", 1, [RECORD], "here"),
        results.summarise("mirrored", 2, [{**RECORD, **changes}], "here"),
    ]
    results.add_speed_ups(rows)
    assert advice in results.recommend(rows)
