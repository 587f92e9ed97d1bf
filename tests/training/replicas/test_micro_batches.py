"""With `micro_batch_size`, a step gives the whole batch's model, in the memory of a part of it."""

import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import strategy_utils as su
from strategy_utils._compat.allocators import memory_limit
from strategy_utils.runtime import micro_batch_size
from tests.comparing import assert_same
from tests.harness import KERAS_3, LIMIT, cases_fixture, on

QUICK = ["adam_global_clipnorm_class_weight", "masked_sequences_sparse_gradients"]
EVERYWHERE = [*QUICK, "in_batch_negatives", "mixed_precision", "dropout_and_xla"]
ON_ONE_DEVICE = [
    "noise_kept_tensors_and_outside_state",
    "masks_strings_and_sparse_gradients",
    "python_runs_once_in_a_process",
    "table_that_the_step_writes",
    "py_dataset_unbuilt_model_and_saving",
]
cases = cases_fixture("micro_batches", shared=True)
limited = cases_fixture("limited_memory", env=LIMIT)
unlimited = cases_fixture("limited_memory", shared=True)


def assert_cut_and_equal(cases, setting, case):
    (stock,) = cases("stock", case)
    for task in cases(setting, case):
        assert task["cuts"]
        assert_same(task["result"], stock["result"], task["expected"]["tolerance"])


@on(
    ["micro"],
    EVERYWHERE,
    core=["micro"],
    core_names=[*QUICK, "in_batch_negatives"],
    some={"micro_workers": ["in_batch_negatives", "dropout_and_xla"]},
    extra=["micro_mirrored"],
    quick=["in_batch_negatives"],
)
def test_equals_stock_keras_on_the_whole_batch(cases, setting, case):
    assert_cut_and_equal(cases, setting, case)


@on(["micro"], ON_ONE_DEVICE, core=[], extra=["micro_mirrored", "micro_workers"])
def test_so_do_other_kinds_of_step(cases, setting, case):
    assert_cut_and_equal(cases, setting, case)


@on([], [*QUICK, "in_batch_negatives"], core=[], some={"gpus_micro": ["in_batch_negatives"]})
def test_so_it_does_on_simulated_gpus(cases, setting, case):
    assert_cut_and_equal(cases, setting, case)


@on(["micro_mirrored"], "steps_that_update_and_go_on", core=[], extra=["micro"])
def test_a_step_may_update_and_go_on(cases, setting, case):
    (ours,), (stock,) = cases(setting, case), cases("stock", case)
    assert_same(ours["result"], stock["result"], 1e-5)
    assert ["takes 2 passes" in line for line in ours["cuts"]] == [True, True]


@on(["micro"], ["resumed_with_another_size", "batch_norm_per_replica"], core=[])
def test_so_do_a_run_that_resumes_with_other_sizes_and_statistics_per_replica(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)


@on(["micro_workers"], ["input_function", "equals_embedding"], core=[])
def test_so_are_unequal_shares_and_a_sharded_table(cases, setting, case):
    for result in cases(setting, case):
        assert_same(result, cases("stock", case)[0], 1e-5)


@on(["micro"], "stateful_masks", core=["micro"])
def test_every_pass_sees_one_mask_and_every_step_another(cases, setting, case):
    (history,) = cases(setting, case)
    np.testing.assert_allclose(history["found"], history["expected"], 1e-4)
    assert len(set(history["found"])) == 4


@on(["micro"], "refusals", core=["micro"])
def test_what_cannot_be_cut_is_refused_before_the_first_step(cases, setting, case):
    (refusals,) = cases(setting, case)
    assert len(refusals) == 6
    for words, (error, is_untouched) in refusals.items():
        assert error.startswith("UsageError") and words in error, error
        assert "--micro_batch_size" in error and is_untouched


@on(["micro_workers"], "sizes_that_differ", core=[])
def test_so_are_workers_with_different_sizes(cases, setting, case):
    for error in cases(setting, case):
        assert "--micro_batch_size: worker 0 has 1, worker 1 has 2" in error


@on(["micro_workers"], "lines_and_graphs", core=[])
def test_the_graph_does_not_grow_and_the_log_says_what_is_not_cut(cases, setting, case):
    found = cases(setting, case)[0]
    assert found["ops"][0] == found["ops"][1]
    assert found["collectives"]
    assert not any("micro_batches" in graph for graph in found["collectives"])
    assert "takes 1 pass" in found["frozen"][-1]
    assert re.search(r"\(TopKV2\) needs all rows at once.* 2,097,152 bytes", found["large"][-1])
    assert sum("--micro_batch_size" in line for line in found["accumulating"]) == KERAS_3


@on(["micro_auto"], "retrieval", core=[])
def test_auto_trains_stocks_model_where_stock_runs_out_of_memory(limited, unlimited, setting, case):
    (ours,), (stock,) = limited(setting, case), unlimited("stock", case)
    assert re.search(r"auto: train_step takes micro-batches of \d+ rows", ours.pop("lines")[0])
    assert stock.pop("lines") == []
    assert_same(ours, stock, 1e-5)


@on(["micro_auto"], "batch_that_fits", core=[])
def test_auto_does_not_cut_a_batch_that_fits(limited, setting, case):
    ((small, large, _),) = limited(setting, case)
    assert "train_step takes the whole batch" in small
    assert "train_step takes micro-batches of" in large


@on(["micro_auto"], "large_batch", core=[])
def test_so_does_a_contrastive_batch_of_16384(limited, setting, case):
    (history,) = limited(setting, case)
    assert np.log(16_384) / 2 < history["loss"][0] < np.log(16_384) * 2


@on(["workers2"], "running_out", core=[], extra=["auto"])
def test_without_the_flag_running_out_of_memory_names_it_on_every_task(limited, setting, case):
    for error in limited(setting, case):
        assert "The device ran out of memory. Pass --micro_batch_size=auto" in error


@pytest.mark.exhaustive
def test_stock_keras_runs_out_of_memory_on_512_rows(limited):
    assert limited("stock", "running_out")[0].startswith("ResourceExhaustedError")


@pytest.mark.parametrize(
    ("name", "words"),
    [("off", "leaves Keras as it is"), ("tpu", "a TPU"), ("parameter_server", "parameter server")],
)
def test_a_strategy_that_cannot_cut_refuses_the_setting(name, words):
    with pytest.raises(su.UsageError, match=f"--micro_batch_size=8 cannot .*{words}"):
        su.get_strategy(name, micro_batch_size=8)


def test_the_limit_of_a_devices_allocator_can_be_read():
    assert memory_limit(tf.constant(0).device) == 256 << 20  # What TensorFlow states for a CPU.


@settings(derandomize=True, database=None)
@given(st.text() | st.integers() | st.floats() | st.booleans())
def test_a_size_is_a_positive_number_or_auto_or_refused(value):
    try:
        setting = micro_batch_size.parse(value)
    except su.UsageError as error:
        assert "give a number of rows" in str(error)
    else:
        assert setting in (None, "auto") or setting == int(value) > 0
