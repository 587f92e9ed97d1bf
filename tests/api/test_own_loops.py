"""`function`: a loop of the user's own gives what it does with `tf.function` on one device."""

import sys

import pytest

from tests.comparing import assert_same
from tests.harness import Process, addresses, cases_fixture, on, tf_config

# Each loop, and whether its steps may gather rows, as they must to return them.
DIVIDED = {
    "dcgan": False,
    "without_keras": False,
    "compiled_with_xla": False,
    "loss_scaling": False,
    "changed_by_the_chief": False,
    "evaluated_between_steps": False,
    "seeded_draws": False,
    "resumed": False,
    "gradient_penalty": True,
    "autoencoder": True,
    "actor_critic": True,
    "contrastive": True,
    "other_tensors": True,
    "sharded_table": True,
}
LOOPS = [*DIVIDED, "style_transfer", "run_eagerly"]
ON_WORKERS = ["autoencoder", "without_keras", "sharded_table", "changed_by_the_chief", "resumed"]
ON_DEVICES = [name for name in LOOPS if name not in (*ON_WORKERS, "loss_scaling", "run_eagerly")]
cases = cases_fixture("own_loops", shared=True)
in_new_processes = cases_fixture("own_loops")


def assert_equals_one_device(cases, setting, case):
    (stock,), tasks = cases("stock", case), cases(setting, case)
    assert stock["result"] is not None
    for task in tasks:
        assert_same(task["result"], stock["result"], 1e-5)
    return " ".join(tasks[0]["lines"])


@on(
    [],
    LOOPS,
    core=["mirrored2"],
    core_names=["dcgan"],
    some={"mirrored2": ON_DEVICES, "workers2": ON_WORKERS},
)
def test_a_loop_is_divided_and_gives_one_devices_result(cases, setting, case):
    logged = assert_equals_one_device(cases, setting, case)
    assert ("Each step is split" in logged) == (case in DIVIDED)
    assert ("They gather" in logged) == DIVIDED.get(case, False)
    is_copied = (setting, case) == ("workers2", "changed_by_the_chief")
    assert logged.count("All now have the chief's values") == is_copied


@on([], ["dcgan", "without_keras"], core=[], extra=["one_device", "auto"])
def test_and_on_one_device(cases, setting, case):
    assert assert_equals_one_device(cases, setting, case) == ""


@on(["micro"], ["gradient_penalty", "autoencoder", "without_keras"], extra=["micro_workers"])
def test_and_in_micro_batches(cases, setting, case):
    assert "is cut into micro-batches of at most 3" in assert_equals_one_device(
        cases, setting, case
    )


@on(["micro"], "training_batch_norm", core=[])
def test_micro_batches_refuse_batch_norm_that_trains(cases, setting, case):
    (error,) = cases(setting, case)
    assert error.startswith("UsageError") and "BatchNorm" in error


@on(["workers2"], "workers_that_differ", core=[])
def test_workers_that_differ_are_refused_untrained_and_can_go_on(cases, setting, case):
    chief, other = cases(setting, case)
    for errors, steps_before, steps_after in (chief, other):
        for name in ("values", "rows", "number"):
            assert errors[name].startswith("UsageError: train_step(): The arguments of worker 1")
            assert "set_random_seed" in errors[name]
        assert "different calls (worker 0: train_step(); worker 1: abs())" in errors["call"]
        assert errors["constant"].startswith("UsageError: The tasks differ in the constant")
        assert (steps_before, steps_after) == (1, 2)
    assert other[0]["one fails"].startswith("UsageError: train_step() got a dataset")
    assert chief[0]["one fails"].startswith("ClusterError: worker 1")


@on(["mirrored2"], "mistakes", core=[])
def test_what_cannot_be_divided_is_refused_with_the_cause(cases, setting, case):
    causes = {
        "option": "does not take experimental_implements",
        "dataset": "Loop over it in Python",
        "iterator": "Loop over it in Python",
        "captured iterator": "pass each batch as an argument",
        "distributed": "got a PerReplica",
        "signature": "where its input_signature has",
        "new variables": "makes a variable every time",
        "from data": "makes a variable from its arguments",
        "after a write": "from a variable that it has just changed",
        "other strategy": "that was made under another",
        "replica count": "computes with a num_replicas_in_sync",
    }
    (errors,) = cases(setting, case)
    assert errors.keys() == causes.keys()
    for name, cause in causes.items():
        assert errors[name].startswith("UsageError: ") and cause in errors[name], errors[name]


@on(["mirrored2"], "undivided_updates", core=["mirrored2"])
def test_an_update_outside_our_steps_is_logged_once(in_new_processes, setting, case):
    (found,) = in_new_processes(setting, case)
    ((bare,), (taped,)) = found.pop("bare"), found.pop("taped")
    assert "put @strategy_utils.function on the step" in bare
    assert taped.startswith("<lambda>() is called within a tf.function or a GradientTape")
    assert not any(found.values()), found


@on(["mirrored2"], "own_statistics", core=[])
def test_per_replica_holds_for_a_model_that_the_step_calls(cases, setting, case):
    assert cases(setting, case) == [pytest.approx([0] * 4, abs=1e-3)]


@on(["mirrored2"], "traces", quick=True)
def test_traces_are_reused_and_end_with_their_object(cases, setting, case):
    expected = {"again": 4.0, "runs": 0, "other number": 3.0, "concrete": 5.0, "pickled": 2.0}
    assert cases(setting, case) == [{**expected, "doc": "Its own words.", "is freed": True}]


@on([], "on_a_tpu", extra=["tpu"])
def test_on_a_tpu_every_gradient_crosses_the_replicas(cases, setting, case):
    (follows_a_sum,) = cases(setting, case)
    assert follows_a_sum == [True] * 4  # The kernel and the bias of two layers.


ENDLESS = """
import itertools, tensorflow as tf, strategy_utils as su
with su.strategy_scope(su.get_strategy("auto")):
    total = tf.Variable(0.0)
@su.function
def add(x):
    total.assign_add(tf.reduce_sum(x))
for step in itertools.count():
    add(tf.ones([4]))
    if step == 3:
        print("under way")
"""


@pytest.mark.slow
def test_a_killed_peer_is_named():
    cluster, command = addresses(worker=2), [sys.executable, "-c", ENDLESS]
    with (
        Process(command, tf_config(cluster, "worker", 0)) as chief,
        Process(command, tf_config(cluster, "worker", 1)) as worker,
    ):
        worker.wait_for("under way")
        chief.wait_for("under way")
        worker.popen.kill()
        assert chief.wait(60) == 1
        assert f"Lost worker 1 ({cluster['worker'][1]}) during add()" in chief.output
