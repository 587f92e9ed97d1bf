"""Mistakes are named, and work runs on the device that was asked for."""

import pytest

from tests.comparing import assert_same
from tests.harness import cases_fixture, on

cases = cases_fixture("mistakes", shared=True)


REFUSALS = [
    *("outside the strategy's scope", "The optimizer", "not compiled", "KERAS_BACKEND=tensorflow"),
    *("data is empty", "gave no batch", "so steps_per_epoch is needed", "so validation_steps"),
    *("not batched", "batch_size applies to arrays", "validation_split needs arrays"),
    *("differ in their number of rows", "needs a model_dir", "Pass fit(..., model_dir"),
    *("drift apart", "no device 'GPU:3'"),
]


@pytest.mark.parametrize("expected", REFUSALS)
@on(["mirrored3"], "refusals")
def test_each_mistake_is_refused_by_name(cases, setting, case, expected):
    (errors,) = cases(setting, case)
    assert errors.keys() == set(REFUSALS)
    assert errors[expected].startswith("UsageError")
    assert expected in errors[expected]


@on(["mirrored3"], "warned")
def test_what_can_go_on_is_a_warning(cases, setting, case):
    (found,) = cases(setting, case)
    assert len(found) == 2
    for expected, warnings in found.items():
        assert expected in warnings


@on(["mirrored3"], ["eager", "unknown_rank"], core_names=["eager"], extra=["mirrored2"])
def test_eager_steps_and_unusual_shapes_equal_stock_keras(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)


@on(["mirrored3"], "validation_device")
def test_validation_runs_on_its_own_device(cases, setting, case):
    ((training, validation, predicting, difference),) = cases(setting, case)
    assert training == {"CPU:0", "CPU:1", "CPU:2"}
    assert (validation, predicting) == ({"CPU:2"}, {"CPU:1"})
    assert abs(difference) < 1e-6


@on(["mirrored3"], "out_of_memory")
def test_running_out_of_memory_suggests_the_cpu(cases, setting, case):
    assert 'device="CPU"' in cases(setting, case)[0]
