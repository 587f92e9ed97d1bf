"""No mistake of an operator hangs a job or loses a good checkpoint."""

import numpy as np
import pytest

from tests.harness import cases_fixture, on

cases = cases_fixture("operating", shared=True)
in_new_processes = cases_fixture("operating")


@on(["workers2"], "differing_tasks")
def test_a_setting_that_differs_is_named_with_each_value(in_new_processes, setting, case):
    results = in_new_processes(setting, case)
    assert [len(errors) for errors in results] == [11, 11]
    for errors in results:
        for expected, error in errors.items():
            assert expected in error


@on(["workers2"], "memory_after_sending", core=[])
def test_memory_does_not_grow_with_what_tasks_have_sent(in_new_processes, setting, case):
    assert max(in_new_processes(setting, case)) < 200e6


@on(["off"], "one_bad_batch", core=["off"])
def test_a_diverged_state_displaces_no_checkpoint(cases, setting, case):
    (runs,) = cases(setting, case)
    assert runs["clean"]["weights"].size
    for name in ("bad", "bad again"):
        assert runs[name]["files"] == ["ckpt-000000003-00001", "ckpt-000000006-00002"]
        assert "NaN or infinite between steps 6 and" in runs[name]["log"]
        assert runs[name]["log"].endswith("holds the checkpoint of step 6.")
    assert "NaN" not in runs["clean"]["log"]
    np.testing.assert_array_equal(runs["mended"]["weights"], runs["clean"]["weights"])


@on(["off"], "reused_folder")
def test_a_finished_run_is_not_returned_for_other_labels(cases, setting, case):
    ((again, fold, epochs),) = cases(setting, case)
    assert "Nothing is trained" in again
    assert fold.startswith("CheckpointError")
    assert "a model_dir of its own" in fold
    assert epochs == [0, 1, 2]


@on(["off"], "changed_sizes")
def test_other_sizes_on_resuming_are_noticed_and_training_ends(cases, setting, case):
    ((epochs, log),) = cases(setting, case)
    assert epochs == [0, 1]
    assert "batch size: it was 4, and is 6" in log
    assert "steps_per_epoch: it was 8, and is 3" in log


@on(["off"], "two_phases", core=["off"])
def test_two_phases_share_a_folder_and_survive_a_kill_in_either(cases, setting, case):
    (runs,) = cases(setting, case)
    assert [run["steps"] for run in runs.values()] == [15, 11, 9, 3, 0]
    for run in runs.values():
        assert (run["epochs"], run["rate"]) == ([[0, 1], [2, 3, 4]], pytest.approx(0.01))
        np.testing.assert_array_equal(run["weights"], runs["whole"]["weights"])


@on(["off"], "every_save_fails")
def test_fit_ends_by_saying_what_is_on_disk(cases, setting, case):
    (last,) = cases(setting, case)
    assert "step 12 could not be saved" in last
    assert "holds the checkpoint of step 6" in last


@on(["off"], "decoding_on_resuming", core=["off"])
def test_resuming_decodes_no_earlier_epoch(cases, setting, case):
    (((resumed, decoded), (whole, everything)),) = cases(setting, case)
    np.testing.assert_array_equal(resumed, whole)
    assert decoded < 30 < 120 < everything
