"""Only building the model needs the scope."""

import numpy as np
import pytest

from tests.comparing import assert_same
from tests.harness import KERAS_3, cases_fixture, on
from tests.programs.common import X, dense

pytestmark = pytest.mark.skipif(not KERAS_3, reason="Keras 2's variables cannot be moved")
SCRIPTS = [
    "metrics_and_optimizer_first",
    "adapt_and_compile_again",
    "backbone_first",
    "head_last",
    "lora_and_load_weights",
    "quantize_after_predicting",
    "own_compile",
    "optimizer_of_the_script",
    "inner_averages",
    "numbers",
    "single_batches",
    "unusual_single_batches",
]
cases = cases_fixture("outside_scope", shared=True)


def assert_equals_stock(cases, setting, case):
    (stock,) = cases("stock", case)
    assert stock["results"]
    assert not stock["ours"]
    for found in cases(setting, case):
        assert found["ours"]
        assert_same(found["results"], stock["results"], 1e-5)


@on(
    ["mirrored2"],
    SCRIPTS,
    core=[],
    some={"workers2": ["single_batches"]},
    extra=["one_device"],
    quick=["backbone_first"],
)
def test_the_result_is_stock_keras_on_one_device(cases, setting, case):
    assert_equals_stock(cases, setting, case)


@on(["micro"], "single_batches", extra=["micro_workers"])
def test_so_it_is_in_micro_batches(cases, setting, case):
    assert_equals_stock(cases, setting, case)


@on(["mirrored2"], "traced_outside", core=[])
def test_a_function_that_was_traced_outside_is_refused_by_name(cases, setting, case):
    (((first, second), outputs),) = cases(setting, case)
    assert first == second
    assert first.startswith("UsageError: The weight '")
    assert "TFSMLayer" in first
    np.testing.assert_allclose(outputs, dense()(X), atol=1e-6)


@on(["mirrored2"], "optimizer_out_of_sight", core=[])
def test_an_optimizer_that_cannot_be_found_is_refused_with_the_cause(cases, setting, case):
    (error,) = cases(setting, case)
    assert error.startswith("UsageError: The step uses an optimizer that was made outside")


@on([], ["single_batches", "metrics_and_optimizer_first"], core=[], extra=["ps"])
def test_a_parameter_server_job_runs_them_too(cases, setting, case):
    """Single batches go in order. Steps in `fit` do not, so there only the logs' names agree."""
    ((ours,), (stock,)) = cases(setting, case), cases("stock", case)
    if case == "single_batches":
        assert_same(ours["results"], stock["results"], 1e-5)
    else:
        assert ours["results"][0].keys() == stock["results"][0].keys()


@on(["workers2"], "batches_that_differ", core=[])
def test_single_batches_that_differ_between_workers_are_refused_untrained(cases, setting, case):
    for (values, shapes), steps in cases(setting, case):
        assert values.startswith("UsageError: The batch of worker 1 is not that of worker 0")
        assert shapes == values
        assert steps == 0
