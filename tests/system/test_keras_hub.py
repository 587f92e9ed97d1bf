"""Real keras-hub: `make test STACK=hub TESTS=tests/system/test_keras_hub.py`."""

import importlib.util

import numpy as np
import pytest

from tests.comparing import assert_same
from tests.harness import LIMIT, cases_fixture, on

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("keras_hub") is None, reason="needs the hub stack"
)
TASKS = ["image_classifier", "text_classifier", "masked_language_model", "causal_language_model"]
cases = cases_fixture("hub", shared=True)
limited = cases_fixture("hub", env=LIMIT)


@on(["mirrored2"], TASKS, core=[], extra=["auto", "workers2"])
def test_a_task_equals_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    assert "val_loss" in stock["results"][0]
    for ours in cases(setting, case):
        assert ours["ours"]
        assert_same(ours["results"], stock["results"], 1e-5)
        assert ours.get("text") == stock.get("text")


@on(["workers2"], "random_masks", core=[])
def test_workers_train_one_model_on_random_masks(cases, setting, case):
    chief, other = cases(setting, case)
    assert chief[0] == 22
    np.testing.assert_equal(other, chief)


@on(["workers2"], "grain_from_an_input_function", core=[])
def test_an_input_function_may_return_a_grain_dataset(cases, setting, case):
    for counts in cases(setting, case):
        np.testing.assert_array_equal(counts, 1)


@on(["micro_auto"], "large_language_model", core=[])
def test_a_language_model_trains_in_less_memory_than_stock_needs(cases, limited, setting, case):
    assert_same(limited(setting, case)[0]["results"], cases("stock", case)[0]["results"], 1e-5)
    assert limited("stock", "running_out")[0].startswith("ResourceExhaustedError")
