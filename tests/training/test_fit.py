"""Every example counts once, under every strategy."""

import numpy as np
import pytest

from tests.harness import KERAS_3, cases_fixture, on

cases = cases_fixture("counting", shared=True)
in_new_processes = cases_fixture("counting")
EVERYWHERE, EXTRA = ["workers2", "ps2"], ["one_device", "mirrored3", "workers3"]


@on(EVERYWHERE, "every_example_once", core=["workers2"], extra=EXTRA)
def test_each_example_is_used_once_an_epoch(cases, setting, case):
    for seen in cases(setting, case):
        assert len(seen) == 6
        for form, counts in seen.items():
            np.testing.assert_array_equal(counts, np.ones((len(counts), 23)), form)


@on([*EVERYWHERE, "mirrored3"], "rows_in_order", extra=["one_device", "workers3"], quick=True)
def test_predict_returns_every_row_in_order(cases, setting, case):
    for predictions in cases(setting, case):
        for rows in predictions:
            np.testing.assert_array_equal(rows, np.arange(23)[:, None])


@on(["workers2"], "memory_of_predict", core=[])
def test_predict_holds_its_outputs_once(in_new_processes, setting, case):
    chief, other = in_new_processes(setting, case)
    assert 0.5 < chief < 1.6
    assert 0.5 < other < 1.6


@on(EVERYWHERE, "stateful_metrics", extra=EXTRA)
def test_evaluate_equals_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    for results in cases(setting, case):
        for ours, reference in zip(results, stock, strict=True):
            assert ours == pytest.approx(reference, abs=1e-6)


@on(["workers2"], "disagreement", core=[])
def test_workers_that_disagree_are_refused_with_the_fix(cases, setting, case):
    for *data_errors, calls in cases(setting, case):
        for error in data_errors:
            assert "UsageError: The workers do not agree" in error
            assert "input function" in error
        assert "worker 0: fit; worker 1: evaluate" in calls


@on(["ps2"], "no_lost_update")
def test_parameter_server_loses_no_update(cases, setting, case):
    ((ours,), (stock,)) = cases(setting, case), cases("stock", case)
    assert ours["iterations"] == 3 * 128
    assert ours["positives"] == [1, 1, 1]
    assert ours["accuracy"] > stock["accuracy"] - 0.03


@pytest.mark.system
@on(["ps"], "beyond_2_gb", core=[])
def test_parameter_server_takes_arrays_and_datasets_beyond_2_gb(in_new_processes, setting, case):
    assert in_new_processes(setting, case) == [{"rows": 2200, "arrays": 2200, "dataset": 2200}]


@on(["ps2"], "places_of_an_update")
def test_an_optimizer_updates_where_its_slots_are(cases, setting, case):
    assert cases(setting, case) == [{"ps"}]


@on(["ps2"], "partitioned_embedding")
def test_embeddings_are_partitioned_on_keras_2(cases, setting, case):
    (result,) = cases(setting, case)
    assert result["servers"] == (1 if KERAS_3 else 2)
    assert result["rows"] == 40_000
    assert result["losses"][-1] < result["losses"][0] / 4
    assert result["restored"]


@on(["ps2"], "refused_under_parameter_server")
def test_what_parameter_server_cannot_honour_is_refused(cases, setting, case):
    (errors,) = cases(setting, case)
    assert all("UsageError" in error and "cannot be honoured" in error for error in errors)


@on(EVERYWHERE, "files_written_once", core=["workers2"], extra=["mirrored3"])
def test_callbacks_write_on_the_chief_and_all_tasks_stop_together(cases, setting, case):
    chief, *others = cases(setting, case)
    assert chief["files"] == ["1.keras", "2.keras", *["alone.keras"] * KERAS_3, "board", "log.csv"]
    assert b"strategy_utils" not in chief["archive"]
    for task in (chief, *others):
        assert task["batches"] == [0, 1, 2, 3, 4, 5, 0, 1]
        assert task["out"] == ["model.keras"]
        assert task["difference"] < 1e-5
    for task in others:
        assert task["files"] == []
        for ours, chiefs in zip(task["weights"], chief["weights"], strict=True):
            np.testing.assert_array_equal(ours, chiefs)  # BatchNorm's statistics too.


@on(["workers2", "mirrored3"], "failed_output", core=[], quick=True)
def test_output_path_keeps_the_old_result_if_any_task_fails(cases, setting, case):
    for error, files in cases(setting, case):
        assert "disk on fire" in error
        assert files == {"result": "old"}
