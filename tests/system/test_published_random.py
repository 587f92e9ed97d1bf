"""The same as test_published.py, for scripts with random draws or BatchNorm."""

import pytest

from tests.harness import EXTRAS, KERAS_3, cases_fixture, on
from tests.training.replicas.test_agreement import assert_same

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
