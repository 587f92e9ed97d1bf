"""Published scripts with random draws or BatchNorm give stock's result with the scope added."""

import pytest

from tests.comparing import assert_same
from tests.harness import EXTRAS, KERAS_3, cases_fixture, on

pytestmark = pytest.mark.skipif(not KERAS_3, reason="Keras 2's methods stay its own")
SCRIPTS = [
    "variational_autoencoder",
    "text_from_scratch",
    "transfer_learning",
    "wasserstein_gan",
    "vision_transformer",
]
cases = cases_fixture("published_random", env=EXTRAS)


@on([], SCRIPTS, core=[], extra=["auto", "mirrored2", "workers2"])
def test_a_script_equals_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    assert stock[0]
    for ours in cases(setting, case):
        assert_same(ours, stock, 1e-5)
