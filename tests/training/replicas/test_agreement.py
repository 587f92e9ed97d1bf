"""Synchronous training equals stock Keras on one device."""

import math

import numpy as np
import pytest

from tests.harness import HAS_TF_RANKING, KERAS_3, cases_fixture, on

CORE = [
    "momentum_schedule_clipnorm_frozen",
    "adam_global_clipnorm_class_weight",
    "adamw_clipvalue_regularisers_sample_weight",
    "masked_sequences_sparse_gradients",
    "reductions_dictionaries_several_outputs",
    "no_reduction",
    "whole_batch_loss_and_metric",
    "synchronised_batch_norm",
    "convolution_and_pooling",
    "mixed_precision",
    "custom_train_step",
    "py_dataset_unbuilt_model_and_saving",
    "strings_and_sparse_inputs",
    "vocabulary_own_logs_and_seeded_shuffle",
    "steering_callbacks",
]
CORE += (
    ["masked_batch_norm", "accumulation"]
    if KERAS_3
    else ["ragged_inputs", "nadam_in_a_declared_step"]
)
if KERAS_3 or HAS_TF_RANKING:
    CORE.append("ranking_library")
# Workers add to two devices their input, their callbacks and their collectives.
ON_WORKERS = [
    "masked_sequences_sparse_gradients",
    "py_dataset_unbuilt_model_and_saving",
    "strings_and_sparse_inputs",
    "vocabulary_own_logs_and_seeded_shuffle",
    "steering_callbacks",
    "ragged_inputs",
]
# GPUs add that some types and ops must stay on the host.
ON_GPUS = {
    "gpu": ["adam_global_clipnorm_class_weight", "strings_and_sparse_inputs", "mixed_precision"],
    "gpus4": ["masked_sequences_sparse_gradients", "strings_and_sparse_inputs", "mixed_precision"],
    "gpu_workers": ["whole_batch_loss_and_metric"],
}
cases = cases_fixture("agreement", shared=True)


def assert_same(ours, stock, tolerance, where="result"):
    if isinstance(stock, dict):
        assert set(ours) == set(stock), where
        for key in stock:
            assert_same(ours[key], stock[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(stock, list):
        assert len(ours) == len(stock), where
        for index, pair in enumerate(zip(ours, stock, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{index}]")
    else:
        assert np.all(np.isfinite(stock)), where
        np.testing.assert_allclose(ours, stock, rtol=tolerance, atol=tolerance, err_msg=where)


def assert_agrees(cases, setting, case):
    """For a case that is marked `same_as_stock`, which says what to expect."""
    (stock,), tasks = cases("stock", case), cases(setting, case)
    assert stock["result"] is not None and len(stock["result"])
    for task in tasks:
        assert_same(task["result"], stock["result"], task["expected"]["tolerance"])
        assert task["warnings"] == []
        if task["replicas"] > 1:
            assert_shared(task)


def assert_shared(task):
    """A step that is not divided would agree too."""
    expected, replicas, lines = task["expected"], task["replicas"], task["lines"]
    assert lines
    for line in lines:
        assert line.startswith(f"Each step is split over {replicas} replicas"), line
    assert any("per_example declares" in line for line in lines) == expected["declared"], lines
    if not expected["gathers"]:
        assert not any("They gather" in line for line in lines), lines
    most = math.ceil(expected["rows"] * (expected["share"] or 1 / replicas))
    assert 0 < max(task["rows"]) <= most, task["rows"]


@on(
    ["mirrored2"],
    CORE,
    core=["mirrored2", "workers2"],
    some={"workers2": ON_WORKERS},
    extra=["off", "one_device", "mirrored3", "workers3"],
    quick=["adam_global_clipnorm_class_weight", "synchronised_batch_norm", "custom_train_step"],
)
def test_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)


@on([], CORE, core=[], some=ON_GPUS)
def test_so_it_does_on_simulated_gpus(cases, setting, case):
    assert_agrees(cases, setting, case)


@pytest.mark.skipif(KERAS_3, reason="the sweep has Keras 3's")
@on([], "every_optimizer_of_keras_2", extra=["off", "mirrored3", "workers2"])
def test_every_optimizer_of_keras_2_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)
