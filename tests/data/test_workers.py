"""Input that is the same program on every worker trains, and other data is refused."""

import numpy as np
import pytest

from tests.harness import Cases, cases_fixture, on, program, run, under
from tests.programs.inputs import COUNT, EPOCHS, HELD_OUT, KILLED_SEEDS

cases = cases_fixture("inputs", shared=True)
in_new_tasks = cases_fixture("inputs")


def assert_each_once_and_one_model(tasks, where):
    assert len(tasks) > 1
    for task in tasks:
        assert isinstance(task, dict), (where, task)
        is_trained = ~np.isin(np.arange(COUNT), task.get("held out", []))
        np.testing.assert_array_equal(task["counts"], [is_trained] * EPOCHS, str(where))
        np.testing.assert_equal(task["weights"], tasks[0]["weights"], str(where))


def checked_forms(tasks):
    """Returns the chief's result for each form of input, having compared all tasks' results."""
    assert tasks[0]
    for name in tasks[0]:
        assert_each_once_and_one_model([task[name] for task in tasks], name)
    return tasks[0]


@on(["workers2"], "as_started")
def test_workers_share_an_order_and_no_global_seed(in_new_tasks, setting, case):
    chief, other = in_new_tasks(setting, case)
    assert chief["passes"][0] != chief["passes"][1]
    assert chief["op"] != other["op"]
    assert chief["shuffle"] == other["shuffle"] != sorted(chief["shuffle"])
    assert chief["draws"] == other["draws"]


@on([], "as_started", extra=["workers3"])
def test_another_run_has_another_order(in_new_tasks, setting, case):
    (first, *_), (second, *_) = in_new_tasks("workers2", case), in_new_tasks(setting, case)
    assert all(first[name] != second[name] for name in ("passes", "shuffle", "draws"))


@on(["workers2"], "plain_forms", extra=["workers3"])
def test_shuffled_input_trains_and_nothing_is_sent(cases, setting, case):
    forms = checked_forms(cases(setting, case))
    assert [name for name, result in forms.items() if result["was sent"]] == []


@on(["workers2"], "augmented_forms", core=[], extra=["workers3"])
def test_augmented_input_trains_and_is_new_in_each_epoch(cases, setting, case):
    for name, result in checked_forms(cases(setting, case)).items():
        assert len(set(result["features"].round(4))) == EPOCHS, name


@on(["workers2"], "other_orders", core=[])
def test_the_same_data_in_other_orders_trains(cases, setting, case):
    checked_forms(cases(setting, case))


@on(["workers2"], "directory_readers", core=[])
def test_keras_directory_readers_train_with_their_defaults(cases, setting, case):
    forms = checked_forms(cases(setting, case))
    assert [name for name, result in forms.items() if result["was sent"]] == []


@on(["workers2"], "masked_tokens", core=[])
def test_strings_and_random_shapes_train(cases, setting, case):
    for task in cases(setting, case):
        np.testing.assert_allclose(task["uses of each row"], [task["epochs"]] * COUNT, 1e-5)


@on(["workers2"], "other_data", core=[])
def test_other_data_is_refused_with_the_fix(cases, setting, case):
    for errors in cases(setting, case):
        assert errors
        for name, error in errors.items():
            assert error.startswith("UsageError: The workers do not agree"), (name, error)
            assert "input function" in error


@on(["workers2"], "held_out_rows", core=[])
def test_a_split_by_shuffle_take_and_skip_stays_disjoint(cases, setting, case):
    chief, other = cases(setting, case)
    assert "one holds out are another's training rows" in chief["error with a seed for each"]
    for split in zip(chief["splits"], other["splits"], strict=True):
        assert [len(set(task["held out"])) for task in split] == [HELD_OUT] * 2
        assert_each_once_and_one_model(split, case)


@on(["workers2"], "seeded_twice", core=[])
def test_a_seeded_script_repeats(cases, setting, case):
    (first, second), _ = cases(setting, case)
    np.testing.assert_equal(first, second)
    assert first["features"].all()
    assert not first["was sent"]


@on(["workers2"], "draws_in_an_input_function")
def test_an_input_functions_workers_augment_differently(cases, setting, case):
    tasks, inside = cases(setting, case), "Python's draws in the function"
    checked_forms(tasks)
    chief, other = (task["unseeded"] for task in tasks)
    assert np.not_equal(chief[inside], other[inside]).all()
    assert len(chief["the layer's draws"]) >= COUNT / 2
    assert not chief["the layer's draws"] & other["the layer's draws"]
    assert chief["Python's draws after fit"] == other["Python's draws after fit"]
    chief, other = (task["seeded"] for task in tasks)
    assert chief[inside][:2] == other[inside][:2]


@on(["workers2"], "resumed_in_mid_epoch")
def test_an_unseeded_shuffle_resumes_with_each_example_once(cases, setting, case):
    once = np.ones((1, COUNT))
    np.testing.assert_equal(cases(setting, case), [{"plain": once, "noisy": once}] * 2)


@on(["workers2"], "split_pipeline", extra=["workers3"])
def test_each_worker_maps_its_own_rows_and_draws_its_own_numbers(cases, setting, case):
    tasks = cases(setting, case)
    for task in tasks:
        np.testing.assert_array_equal(task["counts"], np.ones((1, COUNT)))
        assert not task["was sent"]
        assert len(task["drawn"]) == COUNT / len(tasks)
    assert len({noise for task in tasks for noise in task["drawn"]}) == COUNT


@on(["workers2"], "seeded_pipelines", core=[], extra=["workers3", "gpu_workers"])
def test_a_split_pipeline_gives_the_batches_of_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    for task in cases(setting, case):
        for name, expected in stock.items():
            np.testing.assert_allclose(task[name], expected, atol=1e-5, err_msg=name)


@on(["workers2"], "input_functions", core=[], extra=["workers3"])
def test_an_input_functions_shares_hold_each_example_once_or_are_refused(cases, setting, case):
    tasks = cases(setting, case)
    checked_forms([task["trained"] for task in tasks])
    for task in tasks:
        assert task["errors"]
        for words, error in task["errors"].items():
            assert error.startswith("UsageError"), (words, error)
            assert words in error


@on(["workers2"], "streamed", core=[], extra=["workers3", "gpu_workers", "mirrored3", "off"])
def test_predict_batches_gives_each_task_its_own_rows(cases, setting, case):
    tasks, count = cases(setting, case), COUNT - 1
    for name in ("arrays", "dataset"):
        rows, ids = (np.concatenate([task[name][key] for task in tasks]) for key in ("rows", "ids"))
        np.testing.assert_array_equal(rows, ids)
        assert sorted(rows) == list(range(count))
        assert len(tasks[0][name]["rows"]) <= count / len(tasks) + 2
    for rank, task in enumerate(tasks):
        share = task["input function"]
        np.testing.assert_array_equal(share["ids"], np.arange(rank, count, len(tasks)))
        np.testing.assert_array_equal(share["rows"], np.arange(len(share["rows"])))
    assert ("batches in turns" in tasks[0]["warning"]) == (len(tasks) > 1)


@pytest.fixture(scope="module")
def killed_scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    output = run(under("workers2", [*program("cases"), "inputs", folder, "killed_scripts"]), 1)
    assert "worker 0 was killed by SIGKILL" in output, output[-6000:]
    return folder / "killed_scripts"


@pytest.mark.slow
@pytest.mark.parametrize("then", ["off", pytest.param("workers3", marks=pytest.mark.exhaustive)])
def test_killed_scripts_resume_on_another_number_of_workers(killed_scripts, tmp_path, then):
    with Cases("inputs", tmp_path, {"KILLED_SCRIPTS": str(killed_scripts)}) as again:
        chief, *_ = again(then, "resumed_scripts")
    assert len(chief) == len(KILLED_SEEDS)
    for parts, result in chief:
        assert isinstance(result, dict), (parts, result)
        assert len(result["counts"]) == EPOCHS - 1, parts  # The first epoch is not trained again.
        counts = -result["weights"][0][:COUNT, 0].round(3)
        expected = EPOCHS * ~np.isin(np.arange(COUNT), result["held out"])
        np.testing.assert_array_equal(counts, expected, str(parts))
        is_python = parts["source"] in ("PyDataset", "generator")
        has_shares = parts["passed as"] == "an input function" and parts["source"] != "arrays"
        assert is_python or result["taken back"] == has_shares, parts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "case", "count"),
    [
        ("workers2", "a_few_scripts", 16),
        pytest.param("workers2", "many_scripts", 80, marks=pytest.mark.exhaustive),
    ],
)
def test_generated_scripts_count_each_example_once(cases, setting, case, count):
    chief, other = cases(setting, case)
    assert len(chief) == count
    assert [(parts, error) for parts, error in chief if isinstance(error, str)] == []
    for (parts, first), (_, second) in zip(chief, other, strict=True):
        assert_each_once_and_one_model([first, second], parts)
