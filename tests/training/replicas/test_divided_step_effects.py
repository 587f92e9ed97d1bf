"""A step sees stock's shapes, and its effects happen as on one device."""

from tests.comparing import assert_agrees, assert_same
from tests.harness import cases_fixture, on

AGREEING = [
    "static_batch_size",
    "one_row_against_the_batch",
    "checks_and_lookups_on_both_sides_of_an_exchange",
    "table_that_the_step_writes",
    "python_runs_once_in_a_process",
    "checks_and_lookups_in_a_declared_step",
    "xla_with_uneven_batches",
]
OBSERVED = ["observed_on_every_task", "observed_on_the_chief_alone"]
ON_WORKERS = ["checks_and_lookups_on_both_sides_of_an_exchange", "python_runs_once_in_a_process"]
ON_DEVICES = [name for name in AGREEING if name not in ON_WORKERS]
cases = cases_fixture("steps", shared=True)


@on(
    [],
    AGREEING,
    core=["mirrored2", "workers2"],
    core_names=AGREEING[:5],
    some={"mirrored2": ON_DEVICES, "workers2": ON_WORKERS},
)
def test_equals_stock_keras(cases, setting, case):
    assert_agrees(cases, setting, case)


@on([], OBSERVED, core=[], some={"mirrored2": ["observed_on_every_task"], "workers2": OBSERVED})
def test_prints_and_summaries_are_those_of_one_device(cases, setting, case):
    (stock,), chief = cases("stock", case), cases(setting, case)[0]
    assert len(stock["printed"]) == 6
    assert len(stock["summaries"]) == 2
    assert_same(chief, stock, 1e-5)


@on(["mirrored2"], "python_beside_a_variable_in_a_loop", core=[])
def test_a_loop_that_one_replica_must_run_and_all_must_is_refused(cases, setting, case):
    ((error, total),) = cases(setting, case)
    assert error.startswith("UsageError")
    assert "But it also writes a variable" in error
    assert total == 0


@on(["mirrored2"], "traces_and_plans", extra=["workers2"], quick=True)
def test_a_step_is_traced_and_planned_once_with_the_batchs_size(cases, setting, case):
    # Two dry runs find its variables and its logs.
    assert cases(setting, case)[0] == {"shapes": [[6, 4]] * 3, "plans": 1}


@on(["mirrored2"], "checked", extra=["workers2"])
def test_the_check_passes_and_names_the_op_of_a_broken_rule(cases, setting, case):
    for task in cases(setting, case):
        assert [line.split()[0] for line in task["log"]] == [
            "train_step",
            "test_step",
            "predict_step",
        ]
        assert "STRATEGY_UTILS_CHECK in train_step" in task["error"]
        assert "(Cumsum)" in task["error"]
