"""Mistakes are named, and work runs on the device that was asked for."""

import pytest

from tests.harness import cases_fixture, on
from tests.training.replicas.test_agreement import assert_same

cases = cases_fixture("mistakes", ["eager", "unknown_rank"])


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
    assert len(found) == 4
    for expected, warnings in found.items():
        assert expected in warnings


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("mixing layer", ["first batch", "'centring'", "all_gather"]),
        ("mixing layer, gathered", ["first batch", "'centring'", "all_gather"]),
        ("add_loss", ["first batch", "add_loss term of 'peak", "all_gather"]),
        ("declared loss", ["first batch", "declared with per_example"]),
        ("declared step", ["first batch", "train_step is declared with per_example"]),
        ("captured count", ["scales by 'n'", "num_replicas_in_sync"]),
        ("too large", ["MiB a batch", "strategy_utils.per_example", "first batch"]),
        ("rightly declared", []),
        ("ordinary", []),
    ],
)
@on(["mirrored3"], "inexact")
def test_what_cannot_be_exact_is_a_warning_and_nothing_else_is(
    cases, setting, case, program, words
):
    warnings = cases(setting, case)[0][program]
    assert bool(warnings) == bool(words), warnings
    assert [word for word in words if word not in warnings] == [], warnings


@on(["mirrored3"], "ways")
def test_the_way_is_logged_once_and_layers_get_only_their_own_rows(cases, setting, case):
    (found,) = cases(setting, case)
    for name, way, collectives in (
        ("known", "split", 1),
        ("declared", "split", 1),
        ("unknown", "gathered", 3),
    ):
        (line,), count, rows = found[name]
        assert line.startswith(f"Each step is {way} over 3 replicas")
        assert count == collectives  # In a training step and a validation step together.
        assert rows == {2}


@on(["mirrored3"], ["eager", "unknown_rank"])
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
