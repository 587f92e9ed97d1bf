"""Dropout, BatchNorm and layers that mix examples give the model of stock Keras on one device."""

from tests.comparing import assert_agrees
from tests.harness import KERAS_3, cases_fixture, on

ON_EVERY_KERAS = [
    "batch_norm_and_convolution",
    "batch_norm_of_large_values",
    "layers_that_mix_examples",
    "widths_that_depend_on_the_data",
    "summaries_on_the_chief_alone",
    "declared_models",
    "moving_average",
    "declarations_that_are_not_needed",
    "wide_rows_and_batches_of_several_widths",
    "recurrence_with_a_mask",
]
ON_KERAS_3 = [
    "gpt_with_dropout_and_a_masked_loss",
    "dropout_with_an_input_function",
    "noise_of_a_constant_size",
    "float8",
    "compiled_by_xla",
    "custom_gradient_of_weights",
    "every_kind_of_draw",
]
NAMES = ON_EVERY_KERAS + ON_KERAS_3 if KERAS_3 else ON_EVERY_KERAS
ON_WORKERS = [
    "batch_norm_of_large_values",
    "summaries_on_the_chief_alone",
    "wide_rows_and_batches_of_several_widths",
    "dropout_with_an_input_function",
    "padding_other_than_zeros",
]
cases = cases_fixture("real_models", shared=True)


@on(
    ["mirrored3"],
    [name for name in NAMES if name not in ON_WORKERS],
    core=["mirrored3"],
    core_names=["batch_norm_and_convolution", "declared_models", "recurrence_with_a_mask"],
    extra=["workers3"],
)
def test_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)


@on(["workers3"], [name for name in ON_WORKERS if KERAS_3 or name not in ON_KERAS_3])
def test_so_it_does_on_three_workers(cases, setting, case):
    assert_agrees(cases, setting, case)


@on(["workers3"], "resumed_on_fewer_replicas")
def test_dropout_goes_on_as_it_would_have_after_a_resume(cases, setting, case):
    assert len(cases(setting, case)) == 3  # They go first.
    assert_agrees(cases, "mirrored2", case)


@on(["mirrored2"], "per_replica_on_two", core=["mirrored2"])
def test_per_replica_normalises_each_replicas_rows_by_themselves(cases, setting, case):
    assert_agrees(cases, setting, case)


@on([], NAMES, extra=["mirrored2"])
def test_so_it_does_on_two_devices(cases, setting, case):
    assert_agrees(cases, setting, case)


@on([], "mobilenet", extra=["mirrored2", "workers3"])
def test_an_application_with_batch_norm_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)
