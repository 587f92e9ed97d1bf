"""Scripts in the manner of published examples give stock's result with only the scope added."""

import pytest

from tests.comparing import assert_same
from tests.harness import EXTRAS, KERAS_3, cases_fixture, on

pytestmark = pytest.mark.skipif(not KERAS_3, reason="Keras 2's methods stay its own")
SCRIPTS = [
    "distillation",
    "feature_space",
    "sequence_to_sequence",
    "node_classification",
    "sharpness_aware",
    "captcha",
    "forecasting",
    "triplets",
    "no_optimizer",
    "optional_inputs_and_frames",
    "global_optimizer",
]
cases = cases_fixture("published", env=EXTRAS)


@on([], SCRIPTS, core=[], extra=["auto", "mirrored2", "workers2"])
def test_a_script_equals_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    assert stock[0]
    for ours in cases(setting, case):
        assert_same(ours, stock, 1e-5)
