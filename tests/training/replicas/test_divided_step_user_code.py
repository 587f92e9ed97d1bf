"""Any loss, metric or step gives the model of stock Keras on one device."""

import os
import re

import pytest

from tests.comparing import assert_agrees, assert_same, assert_shared
from tests.harness import KERAS_3, cases_fixture, on

WRITTEN = [
    "losses_over_the_batch_axis",
    "in_batch_negatives",
    "a_sum_that_starts_at_zero",
    "two_scalers_and_a_resume",
    "written_for_tf_distribute",
    "noise_kept_tensors_and_outside_state",
    "masks_strings_and_sparse_gradients",
    "parts_with_different_numbers_of_rows",
]
if KERAS_3:
    WRITTEN += ["connectionist_loss", "stateful_recurrence", "retrieval_library"]
GENERATED = [f"generated_{seed}" for seed in range(int(os.environ.get("GENERATED_PROGRAMS", 4)))]
ON_WORKERS = [
    "in_batch_negatives",
    "two_scalers_and_a_resume",
    "parts_with_different_numbers_of_rows",
]
ON_DEVICES = [name for name in WRITTEN + GENERATED if name not in (*ON_WORKERS, "generated_1")]
cases = cases_fixture("user_steps", shared=True)


@on(
    [],
    WRITTEN + GENERATED,
    core=["mirrored2", "workers2"],
    core_names=WRITTEN,
    some={"mirrored2": ON_DEVICES, "workers2": ON_WORKERS, "mirrored3": GENERATED[1:2]},
)
def test_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)


@on(["off", "mirrored3"], "small_programs", core=["mirrored3"], extra=["workers2"])
def test_small_programs_give_the_values_worked_out_by_hand(cases, setting, case):
    stock = cases("stock", case)[0]["result"]
    for task in cases(setting, case):
        assert len(task["result"]) == 8
        for name, program in task["result"].items():
            found, by_hand = program["found"], program["by hand"]
            assert {key: found[key] for key in by_hand} == pytest.approx(by_hand), name
            expected = stock[name]["found"]
            if KERAS_3 and name in ("decorated", "masked step", "cond"):
                # We differ on purpose: stock logs 0 for a loss that the step only returns.
                assert expected["loss"] == 0 < found["loss"]
                expected = {**expected, "loss": found["loss"]}
            assert_same(found, expected, 1e-5, name)
        if task["replicas"] > 1:
            assert_shared(task)


@on(["mirrored3"], "parts_that_come_to_differ")
def test_a_batch_is_never_cut_to_the_rows_of_its_first_part(cases, setting, case):
    (error,) = cases(setting, case)
    assert error.startswith("InputError: The parts of the first batch had equally many rows")
    assert error.endswith("drop_remainder=True. The numbers of rows are 1 8.")


@on(["off"], "what_steps_are_given", core=["off"])
def test_on_one_device_a_step_gets_what_stock_keras_gives_it(cases, setting, case):
    ours, stock = cases(setting, case)[0], cases("stock", case)[0]
    for name in ours:
        if not KERAS_3 and name.startswith(("generated", "PyDataset")):  # It forgets their widths.
            ours[name] = re.sub(r"TensorShape\(\[\d+", "TensorShape([None", ours[name])
    assert ours == stock


@on(["mirrored3", "workers2"], "noise")
def test_each_replica_draws_its_own_noise(cases, setting, case):
    rows = cases(setting, case)[0]
    assert len({row[:64].tobytes() for row in rows}) == len(rows)
    assert len({row[64:].tobytes() for row in rows}) == len(rows)


@on(["mirrored3", "workers2"], "nested_noise")
def test_draws_in_functions_branches_and_loops_are_independent(cases, setting, case):
    draws = cases(setting, case)[0].ravel().tolist()
    assert len(set(draws)) == len(draws) >= 16


@on(["mirrored3", "workers2"], "noise_of_many_passes")
def test_no_two_rows_get_one_pass_of_a_loops_draws(cases, setting, case):
    draws = cases(setting, case)[0].reshape(-1, 4)
    assert len({draw.tobytes() for draw in draws}) == len(draws)
