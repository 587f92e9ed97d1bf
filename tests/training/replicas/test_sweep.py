"""Every layer, loss, metric and optimizer of Keras 3 gives stock's result on several replicas."""

import pytest

from tests.comparing import assert_same
from tests.harness import EXTRAS, KERAS_3, cases_fixture, on

GROUPS = [
    *("core", "random", "normalising", "merging", "attention", "convolution", "pooling"),
    *("recurrent", "more_recurrent", "convolutional_recurrent"),
    *("encoding", "geometry", "colour", "policies", "losses", "metrics", "optimizers"),
]
STATIC = [f"static_{name}" for name in [*GROUPS, "elastic"]]
# oneDNN's kernels are slow to start, and each of these runs for only a few steps.
cases = cases_fixture("sweep", env={**EXTRAS, "TF_ENABLE_ONEDNN_OPTS": "0"})
pytestmark = [
    pytest.mark.skipif(not KERAS_3, reason="it sweeps Keras 3"),
    pytest.mark.slow,
    pytest.mark.timeout(600),
]


@on(["mirrored2"], "unswept")
def test_the_sweep_has_arguments_for_every_class(cases, setting, case):
    (found,) = cases(setting, case)
    assert sorted(found.pop("groups")) == sorted([*GROUPS, "elastic"])
    assert found.keys() == {"layers", "losses", "metrics", "optimizers"}
    for module, (count, lacking) in found.items():
        assert count > 10, module
        assert lacking == set(), module


@on(["mirrored2"], GROUPS)
def test_a_group_equals_stock_keras_for_an_unknown_number_of_rows(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)


@on(["mirrored2"], STATIC)
def test_a_group_equals_stock_keras_for_a_fixed_number_of_rows(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)


@on(["mirrored2"], "elastic")
def test_a_layer_that_is_wrong_for_an_unknown_number_of_rows_is_refused(cases, setting, case):
    (refusal,) = cases(setting, case)
    assert refusal.startswith("UsageError") and "RandomElasticTransform" in refusal
