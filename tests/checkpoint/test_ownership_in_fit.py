"""A checkpoint goes only to the call that it belongs to, and we delete only what we wrote."""

import numpy as np
import pytest

from tests.harness import KERAS_3, cases_fixture, on

cases = cases_fixture("owners", shared=True)


@pytest.mark.skipif(not KERAS_3, reason="it uses Keras 3's SwapEMAWeights")
@on(["off"], "shared_backup")
def test_calls_that_share_a_backup_folder_each_resume_and_delete_their_own(cases, setting, case):
    ((scripts, logged_epochs),) = cases(setting, case)
    assert list(scripts) == ["phases", "lower_rate", "folds", "swapped_averages"]
    for name, (whole, resumed, log, is_left) in scripts.items():
        np.testing.assert_array_equal(resumed, whole, name)
        assert log.count("Resuming from") == 1
        assert ": epoch 5, step" in log
        assert ("is left alone" in log) == (name != "swapped_averages")
        assert not is_left
    assert logged_epochs == "01234" + "0123" + "01234" + "4"


@on(["off"], "other_calls")
def test_a_model_dir_is_returned_refused_or_taken_further(cases, setting, case):
    (outcomes,) = cases(setting, case)
    assert [len(found) for found in outcomes.values()] == [4, 7, 1, 1, 2]
    for expected, found in outcomes.items():
        for text in found:
            assert expected.replace("returned", "Nothing is trained") in text, found
            assert text.startswith("CheckpointError") == (" run " in expected)


@on(["off"], "users_files")
def test_a_users_files_and_log_rows_stay(cases, setting, case):
    (found,) = cases(setting, case)
    assert found["left"] == ["checkpoints", "best.keras"]
    assert found["logged epochs"] == ["epoch", "0", "1", "2", "3"]


@on(["off"], "lost_folder")
def test_a_job_that_has_lost_its_folder_says_so_and_never_mixes_with_another(cases, setting, case):
    ((alone, live, ended),) = cases(setting, case)
    assert alone["error"] == "nothing was raised"
    assert "was removed during training" in alone["log"]
    assert alone["locked after each epoch"] == [True, False, True]
    assert alone["checkpoints"] == ["ckpt-000000002-00002", "ckpt-000000003-00003"]
    assert "has lost" in live["error"]
    assert "has lost" in ended["error"]
    assert live["checkpoints"] == []
    assert ended["checkpoints"] == ["ckpt-000000001-00001"]


@on(["off"], "large_and_damaged")
def test_damage_that_shows_while_restoring_ends_that_run_and_not_the_next(cases, setting, case):
    ((first, second, is_kept),) = cases(setting, case)
    assert "is damaged" in first["error"]
    assert second["error"] == "nothing was raised"
    assert "ckpt-000000001-00001: epoch 2" in second["log"]
    assert is_kept


@on(["off"], "saved_by_the_clock")
def test_a_long_epoch_is_saved_by_the_clock(cases, setting, case):
    assert cases(setting, case)[0] >= 1


@on(["off"], "vector_history")
def test_a_metric_of_several_values_adds_no_array_with_each_epoch(cases, setting, case):
    ((counts, (whole, resumed)),) = cases(setting, case)
    assert counts == [counts[0]] * 3
    assert np.shape([*whole.values()][1]) == (4, 2)
    for then, now in zip(whole.values(), resumed.values(), strict=True):
        assert type(now) is list
        np.testing.assert_array_equal(now, then, strict=True)


@on([], "swapped_disks", extra=["workers2"])
def test_a_chief_without_checkpoints_says_who_has_them(cases, setting, case):
    assert all("worker 1 has checkpoints and the chief has" in log for log in cases(setting, case))
