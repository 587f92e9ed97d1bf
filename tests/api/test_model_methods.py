"""`model.fit` in `strategy_scope`."""

import numpy as np
import pytest

from tests.comparing import assert_same
from tests.harness import KERAS_3, cases_fixture, on

pytestmark = pytest.mark.skipif(not KERAS_3, reason="Keras 2's methods stay its own")
cases = cases_fixture("plain_fit", shared=True)
in_new_processes = cases_fixture("plain_fit")  # For a case that chooses another strategy.


def assert_equals_stock(cases, setting, case):
    (stock,) = cases("stock", case)
    for ours in cases(setting, case):
        assert ours["events"] == stock["events"]
        assert_same([ours["results"], ours["weights"]], [stock["results"], stock["weights"]], 1e-5)


@on(["auto", "workers2", "ps"], "same_as_stock", core=[], extra=["mirrored2"])
def test_results_and_callbacks_are_stock_keras(cases, setting, case):
    assert_equals_stock(cases, setting, case)


@on(["mirrored2"], "grouped_steps_and_limits")
def test_so_they_are_with_grouped_steps_and_limits(cases, setting, case):
    assert_equals_stock(cases, setting, case)


@on(["workers2", "ps"], "backup_and_restore", core=[], quick=True)
def test_backup_and_restore_resumes_in_mid_epoch_and_cleans_up(cases, setting, case):
    for runs, folders in cases(setting, case):
        assert [steps for steps, _ in runs.values()] == [18, 10, 10]
        np.testing.assert_allclose(runs["resumed"][1], runs["whole"][1], atol=1e-6)
        assert folders == ["parts"]


@on(["mirrored2"], "backup_of_stock_keras", core=[])
def test_a_backup_of_stock_keras_is_taken_up(cases, setting, case):
    ((epochs, ours, whole),) = cases(setting, case)
    assert epochs == [2]
    assert_same(ours, whole, 1e-5)


@on(["workers2"], "no_trace_and_no_retrace", core=[])
def test_calls_trace_once_and_stored_models_carry_nothing_of_ours(cases, setting, case):
    for counts, stored, attributes in cases(setting, case):
        assert len(set(counts)) == 1
        assert not any(b"strategy_utils" in each for each in stored)
        assert attributes == []


@on(["mirrored2"], "whose_methods", core=[])
def test_only_models_of_our_scope_are_ours_and_a_fallback_says_so(in_new_processes, setting, case):
    (found,) = in_new_processes(setting, case)
    assert (len(found["ours"]), found["bare"], found["none"]) == (1, [], [])
    assert found["fallback"].count("stock Keras's here") == 1
    assert found["steps"] == 2
    assert found["refused"].startswith("UsageError: A batch holds a scalar")
    assert "needs the same number of rows" in found["uneven"]
    assert "under one strategy object (OneDeviceStrategy)" in found["mixed"]
    assert "under one strategy object (OneDeviceStrategy)" in found["mixed outside"]


@on(["ps"], "own_step", core=[])
def test_function_is_refused_under_parameter_server(cases, setting, case):
    (error,) = cases(setting, case)
    assert error.startswith("UsageError: abs() cannot run under parameter server")


@on(["auto"], "one_device_by_default")
def test_auto_on_one_device_is_ours_and_leaves_tape_loops_and_xla_alone(cases, setting, case):
    (found,) = cases(setting, case)
    assert found == {
        "the scope has no strategy": True,
        "steps of fit and train_on_batch": 2,
        "steps of a tape and fit": 2,
        "steps of its own train function": 1,
        "jit_compile": True,
        "make_train_function was called": True,
    }


@on(["auto"], "sigterm_with_a_backup")
def test_auto_on_one_device_saves_at_sigterm(cases, setting, case):
    (found,) = cases(setting, case)
    assert found == {
        "exit code": 143,
        "batches after resuming": ["train_batch_begin [4] []", "train_batch_begin [5] []"],
    }


@on(["auto", "mirrored2"], "what_scripts_do_around_fit")
def test_summaries_retracing_and_threads_are_as_in_stock_keras(cases, setting, case):
    ((ours,), (stock,)) = cases(setting, case), cases("stock", case)
    assert len(stock["tags"]) == 3
    assert set(ours["tags"]) == set(stock["tags"])
    assert_same(ours["results"], stock["results"], 1e-5)
    assert ours["activity"] is None


@on(["auto"], "odd_values")
def test_odd_values_are_refused_by_name(cases, setting, case):
    (errors,) = cases(setting, case)
    for name in ("initial_epoch", "validation_split", "batch_size"):
        assert errors[name].startswith(f"UsageError: {name}")
