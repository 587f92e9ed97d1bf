"""Any loss, metric or step gives the model of stock Keras on one device."""

import os
import re

import pytest

from tests.harness import KERAS_3, cases_fixture, on
from tests.training.replicas.test_agreement import assert_same

WRITTEN = [
    "small_programs",
    "losses_over_the_batch_axis",
    "in_batch_negatives",
    "a_sum_that_starts_at_zero",
    "two_scalers_and_a_resume",
    "written_for_tf_distribute",
    "noise_kept_tensors_and_outside_state",
    "masks_strings_and_sparse_gradients",
    *["connectionist_loss", "stateful_recurrence", "retrieval_library"] * KERAS_3,
]
GENERATED = [f"generated_{seed}" for seed in range(int(os.environ.get("GENERATED_PROGRAMS", 4)))]
cases = cases_fixture("user_steps", [*WRITTEN, *GENERATED, "what_steps_are_given"])

BY_HAND = {
    "decorated": {"w": 1 - 0.8**6},
    "sum": {"loss": 4, "w": 0.8},
    "labelled": {"loss": 6, "w": 0.4},
    "boolean_mask": {"loss": 6, "w": 0.4},
    "masked step": {"loss": 10.6, "w": 0.44},
    "dice": {"loss": 2 / 3},
    "maximum": {"largest": 4},
    "cond": {"w": 0.2},
}


@on(["workers2"], WRITTEN + GENERATED, extra=["mirrored3"], slow=WRITTEN[4:] + GENERATED[2:])
def test_equals_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    for result in cases(setting, case):
        assert_same(result, stock, 1e-5)


@on(
    ["mirrored3"],
    ["generated_0", "generated_1", "masks_strings_and_sparse_gradients"],
    core=["mirrored3"],
    core_names=["generated_1"],
    slow=["mirrored3"],
)
def test_so_it_does_on_three_replicas_of_one_task(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case), 1e-5)


@on(["off", "mirrored3"], "small_programs", core=["off"], slow=["mirrored3"])
def test_small_programs_give_the_values_worked_out_by_hand(cases, setting, case):
    for name, values in BY_HAND.items():
        found = cases(setting, case)[0][name]
        if not KERAS_3 and name in ("sum", "labelled"):  # Keras 2 logs no loss for these.
            values = {"w": values["w"]}
        assert {key: found[key] for key in values} == pytest.approx(values), name


@on(["off"], "what_steps_are_given", core=["off"])
def test_on_one_device_a_step_gets_what_stock_keras_gives_it(cases, setting, case):
    ours, stock = cases(setting, case)[0], cases("stock", case)[0]
    for name in () if KERAS_3 else ours:
        if name.startswith(("generated", "PyDataset")):  # Keras 2 forgets their static widths.
            ours[name] = re.sub(r"TensorShape\(\[\d+", "TensorShape([None", ours[name])
    assert ours == stock


@on(["mirrored3", "workers2"], "noise", slow=["mirrored3"])
def test_each_replica_draws_its_own_noise(cases, setting, case):
    rows = cases(setting, case)[0]
    assert len({row[:64].tobytes() for row in rows}) == len(rows)
    assert len({row[64:].tobytes() for row in rows}) == len(rows)
