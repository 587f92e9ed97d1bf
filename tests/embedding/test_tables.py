"""Embedding tables, and the input of parameter-server workers."""

import pickle

import numpy as np
import pytest

from tests.comparing import assert_same
from tests.harness import cases_fixture, on, program, run, under
from tests.programs.tables import IDS

cases = cases_fixture("tables", shared=True)
EVERYWHERE = ["workers2", "off", "ps2"]


@on(["workers2", "ps2"], "equals_embedding", core=["workers2"], extra=["off"])
def test_with_sgd_and_adagrad_a_table_equals_stock_embedding(cases, setting, case):
    (stock,) = cases("stock", case)
    assert len(stock[0]) == 5
    for result in cases(setting, case):
        assert_same(result, stock, 1e-5)


@on(EVERYWHERE, "whole_tables_in_a_step")
def test_no_op_of_a_step_reads_or_makes_a_whole_stock_table(cases, setting, case):
    found = cases(setting, case)[0]
    assert list(found) == ["SGD", "Adagrad"]
    for name, (gathers, wholes) in found.items():
        assert len(gathers) >= 2, name
        assert wholes == [], name


@on(EVERYWHERE, "row_wise_adam", quick=True)
def test_adam_moves_only_touched_rows_and_each_task_holds_its_own(cases, setting, case):
    results = cases(setting, case)
    for ours, reference, _ in results:
        np.testing.assert_allclose(ours, reference, atol=1e-5)
    shards = [shard for _, _, held in results for shard in held]
    assert [rows for rows, _ in shards] == ([] if setting == "off" else [6, 5])
    assert len({device for _, device in shards}) == len(shards)


@on(["workers2", "workers4"], "bytes_of_a_step", core=[])
def test_a_worker_sends_little_more_when_there_are_more_workers(cases, setting, case):
    rows_and_gradients = 2 * 2000 * 32 * 4
    on_two = cases("workers2", case)[0][0]
    assert 0.5 < on_two / rows_and_gradients < 0.8  # Half of them are another worker's.
    for sent, (first, second) in cases(setting, case):
        assert on_two <= sent <= 1.8 * on_two
        assert second != first


@on(["off"], "every_optimizer", core=[], extra=["mirrored2", "workers2", "ps2"])
def test_every_optimizer_equals_itself_on_a_variable_of_the_touched_rows(cases, setting, case):
    for found in cases(setting, case):
        assert set(found) >= {"SGD", "Adam", "Nadam", "Ftrl", "Adafactor", "Lion", "square"}
        errors = {name: np.abs(ours - expected).max() for name, (ours, expected) in found.items()}
        assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


@on(["workers2", "ps2"], "saved_whole", core=["workers2"])
def test_saving_and_exporting_give_the_whole_table(cases, setting, case):
    for pairs in cases(setting, case):
        assert pairs.shape == (3, 2, len(IDS), 1)
        np.testing.assert_allclose(pairs[:, 0], pairs[:, 1], atol=1e-5)


@on(["off"], "table_mistakes", core=["off"])
def test_mistakes_are_named(cases, setting, case):
    messages = cases(setting, case)[0]
    assert "takes ids from 0 to 10, and got 12" in messages["an id too large"]
    assert "and got -1" in messages["a negative id"]
    assert "use_ema would touch every row" in messages["a moving average"]
    assert "SlotsByPath cannot train a ShardedEmbedding" in messages["slots by path"]
    assert "strategy_utils.fit" in messages["stock fit"]
    assert "ShardedEmbedding updates only those" in messages["a large stock table"]


@on(["workers2"], "called_on_one_task")
def test_a_call_on_one_task_raises(cases, setting, case):
    for error in cases(setting, case):
        assert "worker 0: calling a ShardedEmbedding; worker 1: evaluate" in error


@on(["workers2"], "slow_input", core=[])
def test_workers_that_wait_for_decoding_are_shown_an_input_function(cases, setting, case):
    for warnings in cases(setting, case):
        assert warnings.count("context.input_pipeline_id") == 1
        assert "its `map` stage is in the way" in warnings


@on(["ps2"], "where_input_is_read", core=[])
def test_workers_read_their_input_unless_they_cannot(cases, setting, case):
    (found,) = cases(setting, case)
    assert list(found) == ["on_workers", "in_python", "from_chiefs_file"]
    for seen, _ in found.values():
        np.testing.assert_array_equal(seen, np.ones((2, 23)))
    assert found["on_workers"][1] == []
    for name, cause in (("in_python", "Python code"), ("from_chiefs_file", "only_here.txt")):
        (line,) = found[name][1]
        assert "through the chief" in line
        assert cause in line


@on(["ps2"], "shuffled_before_the_shard", core=[])
def test_shards_of_a_shuffle_hold_each_example_once(cases, setting, case):
    (trained,) = cases(setting, case)
    assert len(trained) == 8
    for name, seen in trained.items():
        np.testing.assert_array_equal(seen, np.ones((2, 23)), name)


@on(["ps2"], "resumed_endless_shares", core=[])
def test_an_endless_share_resumes_within_its_lap(cases, setting, case):
    (counts,) = cases(setting, case)
    assert counts.sum(1).tolist() == [36, 72, 108]
    for share in (counts[:, 0::2], counts[:, 1::2]):
        assert np.ptp(share, axis=1).max() <= 1, share


@on(["ps2"], "chiefs_traffic", core=[])
def test_with_an_input_function_no_batch_passes_through_the_chief(cases, setting, case):
    (traffic,) = cases(setting, case)
    assert max(traffic["input function"]) < 20_000
    assert traffic["dataset"][1] > 32_768 * 20


@pytest.mark.system
def test_a_checkpoint_resumes_with_other_shards_and_a_lost_worker_drops_nothing(tmp_path):
    def results(setting, *names):
        run(under(setting, [*program("cases"), "tables", tmp_path, *names]))
        return [pickle.loads((tmp_path / f"{name}.0.pickle").read_bytes()) for name in names]

    ((_, first),) = results("workers3", "one_more_epoch")
    (_, second), (failure, lost) = results("ps2", "one_more_epoch", "a_lost_worker")
    np.testing.assert_array_equal(second["before"], first["after"])
    assert not failure, failure
    seen, lines = lost
    assert "reads that share again" in " ".join(lines)
    assert np.shape(seen) == (2, 23)
    assert (np.array(seen) >= 1).all()
    assert (seen[0][0::2] == 1).all()
