"""Synchronous training equals stock Keras on one device."""

import pytest

from tests.comparing import assert_agrees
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
ON_DEVICES = [name for name in CORE if name not in ON_WORKERS]
# GPUs add that some types and ops must stay on the host.
ON_GPUS = {
    "gpu": ["adam_global_clipnorm_class_weight", "strings_and_sparse_inputs", "mixed_precision"],
    "gpus4": ["masked_sequences_sparse_gradients", "strings_and_sparse_inputs", "mixed_precision"],
    "gpu_workers": ["whole_batch_loss_and_metric"],
}
cases = cases_fixture("agreement", shared=True)


@on(
    [],
    CORE,
    core=["mirrored2", "workers2"],
    some={"mirrored2": ON_DEVICES, "workers2": ON_WORKERS},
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
