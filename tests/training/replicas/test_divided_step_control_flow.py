"""Functions, branches and loops in a layer give the model of stock Keras on one device."""

from tests.comparing import assert_agrees, assert_same
from tests.harness import cases_fixture, on

ALSO_ON_KERAS_2 = ["function_that_needs_xla", "recurrence_before_a_layer_that_mixes", "layer_norm"]
NAMES = [
    *ALSO_ON_KERAS_2,
    "batch_norm_in_a_branch_and_a_loop",
    "python_that_differs_between_replicas",
]
cases = cases_fixture("control_flow", shared=True)


@on(
    [],
    NAMES,
    core=["mirrored2"],
    core_names=ALSO_ON_KERAS_2,
    some={
        "mirrored2": [*ALSO_ON_KERAS_2, "batch_norm_in_a_branch_and_a_loop"],
        "workers2": ["batch_norm_in_a_branch_and_a_loop", "python_that_differs_between_replicas"],
    },
    extra=["mirrored3"],
)
def test_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)


@on(["mirrored2"], "per_replica_on_images", core=["mirrored2"])
def test_per_replica_has_the_gradients_of_each_half_by_itself(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)
