"""Functions, branches and loops in a layer give the model of stock Keras on one device."""

from tests.harness import cases_fixture, on
from tests.training.replicas.test_agreement import assert_agrees

ALSO_ON_KERAS_2 = ["function_that_needs_xla", "recurrence_before_a_layer_that_mixes", "layer_norm"]
NAMES = [
    *ALSO_ON_KERAS_2,
    "one_function_on_some_rows_and_on_none",
    "branches",
    "batch_norm_in_a_branch_and_a_loop",
    "sizes_that_are_found_as_it_runs",
    "python_that_differs_between_replicas",
]
cases = cases_fixture("control_flow", NAMES)


@on(["workers2"], NAMES, core_names=ALSO_ON_KERAS_2, extra=["mirrored3"], slow=["workers2"])
def test_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)


@on(["mirrored2"], "batch_norm_in_a_branch_and_a_loop", slow=["mirrored2"])
def test_the_loops_of_two_devices_do_not_wait_for_each_other(cases, setting, case):
    assert_agrees(cases, setting, case)
