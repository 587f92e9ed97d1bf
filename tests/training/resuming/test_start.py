"""A job that is run again ends as one that was never stopped."""

import numpy as np

from tests.harness import KERAS_3, cases_fixture, on

cases = cases_fixture("resuming", shared=True)


def assert_same(resumed, whole, tolerance=1e-6):
    assert resumed["result"].keys() == whole["result"].keys()
    for name, values in whole["result"].items():
        np.testing.assert_allclose(resumed["result"][name], values, 0, tolerance, err_msg=name)


@on(
    [],
    ["arrays", "dataset", "endless_dataset", "py_dataset", "input_function"],
    core_names=["arrays"],
    some={
        "off": ["dataset", "endless_dataset", "py_dataset"],
        "workers2": ["arrays", "input_function"],
    },
)
def test_resuming_in_mid_epoch_is_exact(cases, setting, case):
    results = cases(setting, case)
    for whole, resumed in results:
        assert_same(resumed, whole)
        assert (whole["steps"], resumed["steps"]) == (24, 8)
        assert resumed["csv"] == whole["csv"]
        assert "Resuming from" in resumed["messages"]
    assert [len(resumed["files"]) for _, resumed in results] == [3, 0][: len(results)]


@on(["off"], "outside_state", core=["off"], extra=["workers2"] if KERAS_3 else [])
def test_so_it_is_with_an_optimizer_and_variables_that_the_model_does_not_hold(
    cases, setting, case
):
    for whole, resumed in cases(setting, case):
        np.testing.assert_allclose(resumed, whole, 0, 1e-6)


@on(["off"], "outside_state_without_a_graph")
def test_such_an_optimizer_is_refused_in_a_step_that_cannot_be_traced(cases, setting, case):
    (error,) = cases(setting, case)
    assert error.startswith("UsageError: train_step runs only eagerly, and uses an optimizer")


@on(["workers2"], "in_validation", core=[])
def test_sigterm_in_validation_loses_no_step(cases, setting, case):
    for whole, resumed in cases(setting, case):
        assert_same(resumed, whole)
        assert resumed["steps"] == 12


@on(["workers2"], "in_validation_on_the_cpu")
def test_sigterm_does_not_wait_for_the_end_of_a_validation_on_the_cpu(cases, setting, case):
    assert cases(setting, case) == [["ckpt-000000001-00000"]] * 2


@on(["off"], "finished")
def test_a_finished_job_says_so_and_can_go_on(cases, setting, case):
    (runs,) = cases(setting, case)
    assert_same(runs["again"], runs["half"])
    assert_same(runs["stopped again"], runs["stopped"])
    assert_same(runs["more"], runs["whole"])
    assert [runs[name]["steps"] for name in ("again", "stopped again", "more")] == [0, 0, 12]
    assert "The learning rate is the checkpoint's" in runs["more"]["messages"]
    assert "finished: it has 2 epochs" in runs["again"]["messages"]
    assert "finished: a callback stopped it" in runs["stopped again"]["messages"]


@on(["off"], "damaged")
def test_a_damaged_checkpoint_costs_one_interval(cases, setting, case):
    ((whole, resumed),) = cases(setting, case)
    assert_same(resumed, whole)
    assert resumed["steps"] == 12
    assert "Skipping the damaged checkpoint" in resumed["messages"]
    aside = ["ckpt-000000016-00002", "ckpt-000000016-00002.damaged.txt"]
    assert resumed["files"] == aside + whole["files"]


@on(["off"], "full_disk")
def test_a_full_disk_warns_and_keeps_the_earlier_checkpoints(cases, setting, case):
    ((whole, full, resumed),) = cases(setting, case)
    assert "could not be written" in full["messages"]
    assert full["files"][-1] == "ckpt-000000012-00002"
    assert_same(resumed, whole)


@on(["mirrored3"], "other_strategy")
def test_resuming_under_another_strategy(cases, setting, case):
    ((whole, resumed),) = cases(setting, case)
    assert_same(resumed, whole, 1e-5)
    assert resumed["steps"] == 8


@on(["workers2"], "refusals")
def test_the_checkpoint_of_another_model_is_refused_and_left_intact(cases, setting, case):
    for errors, intact, future in cases(setting, case):
        for aspect, error in errors.items():
            assert error.startswith("CheckpointError")
            assert f"its {aspect} differ" in error
        assert intact
        assert "format version 99" in future
