"""Every layer, loss, metric and optimizer of Keras 3 gives stock's result on several replicas."""

import pytest

from tests.comparing import assert_same
from tests.harness import EXTRAS, KERAS_3, cases_fixture, on

QUICK = ["random", "normalising", "attention"]
REST = [
    *("core", "merging", "convolution", "pooling", "recurrent", "more_recurrent"),
    *("convolutional_recurrent", "encoding", "geometry", "colour", "policies"),
    *("losses", "metrics", "optimizers"),
]
STATIC = [f"static_{name}" for name in [*QUICK, *REST, "elastic"]]
cases = cases_fixture(
    "sweep", QUICK + REST + STATIC, {"CASE_SECONDS": "600", **EXTRAS}, seconds=1500
)
pytestmark = [
    pytest.mark.skipif(not KERAS_3, reason="it sweeps Keras 3"),
    pytest.mark.timeout(2400),
]


@on(["mirrored3"], "unswept", slow=["mirrored3"])
def test_the_sweep_has_arguments_for_every_class(cases, setting, case):
    from tests.programs import sweep

    assert sorted(sweep.GROUPS) == sorted([*QUICK, *REST, "elastic"])
    (found,) = cases(setting, case)
    assert found.keys() == {"layers", "losses", "metrics", "optimizers"}
    for module, (count, lacking) in found.items():
        assert count > 10, module
        assert lacking == set(), module


@on(["mirrored3"], QUICK, slow=["mirrored3"])
def test_a_quick_part_equals_stock_keras(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)


@on(["mirrored3"], "elastic", slow=["mirrored3"])
def test_a_layer_that_is_wrong_for_an_unknown_number_of_rows_is_refused(cases, setting, case):
    (refusal,) = cases(setting, case)
    assert refusal.startswith("UsageError") and "RandomElasticTransform" in refusal


@pytest.mark.exhaustive
@on(["mirrored3"], REST)
def test_so_does_the_rest_with_uneven_shares(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)


@pytest.mark.exhaustive
@on(["mirrored2"], STATIC)
def test_so_does_all_of_it_with_even_shares(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)
