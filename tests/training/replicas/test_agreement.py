"""Synchronous training equals stock Keras on one device."""

import numpy as np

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
    *["masked_batch_norm"] * KERAS_3,
    "accumulation" if KERAS_3 else "ragged_inputs",
    *["ranking_library"] * (KERAS_3 or HAS_TF_RANKING),
]
cases = cases_fixture("agreement", CORE)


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


@on(["off", "workers2"], CORE, extra=["mirrored2", "mirrored3", "workers3"], slow=["off"])
def test_equals_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    for result in cases(setting, case):
        assert_same(result, stock, 2e-2 if case == "mixed_precision" else 1e-5)
