"""Input that is the same program on every worker trains, and other data is refused."""

import numpy as np
import pytest

from tests.harness import KERAS_3, Cases, cases_fixture, on, program, run, under

pytestmark = pytest.mark.slow

cases = cases_fixture("inputs", ["seeded_pipelines"])


def assert_each_once_and_one_model(tasks, where):
    assert len(tasks) > 1
    for task in tasks:
        assert isinstance(task, dict), (where, task)
        is_trained = ~np.isin(np.arange(24), task.get("held out", []))
        np.testing.assert_array_equal(task["counts"], [is_trained] * 3, str(where))
        np.testing.assert_equal(task["weights"], tasks[0]["weights"], str(where))


def forms_of(results, count):
    assert len(results[0]) == count
    for name in results[0]:
        assert_each_once_and_one_model([task[name] for task in results], name)
    return results[0]


@on(["workers2"], "as_started")
def test_workers_share_an_order_and_no_global_seed(cases, setting, case):
    chief, other = cases(setting, case)
    assert chief["passes"][0] != chief["passes"][1]
    assert chief["op"] != other["op"]
    assert chief["shuffle"] == other["shuffle"] != sorted(chief["shuffle"])
    assert chief["draws"] == other["draws"]


@on([], "as_started", extra=["workers3"])
def test_another_run_has_another_order(cases, setting, case):
    (first, *_), (second, *_) = cases("workers2", case), cases(setting, case)
    assert all(first[name] != second[name] for name in ("passes", "shuffle", "draws"))


@on(["workers2"], "plain_forms", extra=["workers3"])
def test_shuffled_input_trains_and_nothing_is_sent(cases, setting, case):
    forms = forms_of(cases(setting, case), 10)
    assert [name for name, found in forms.items() if found["was sent"]] == []


@on(["workers2"], "augmented_forms", extra=["workers3"])
def test_augmented_input_trains_and_is_new_in_each_epoch(cases, setting, case):
    for name, found in forms_of(cases(setting, case), 11 if KERAS_3 else 10).items():
        assert len(set(found["features"].round(4))) == 3, name


@on(["workers2"], "other_orders", core=[])
def test_the_same_data_in_other_orders_trains(cases, setting, case):
    forms_of(cases(setting, case), 8)


@on(["workers2"], "directory_readers", core=[])
def test_keras_directory_readers_train_with_their_defaults(cases, setting, case):
    forms = forms_of(cases(setting, case), 3)
    assert [found["was sent"] for found in forms.values()] == [False, False, False]


@on(["workers2"], "masked_tokens", core=[])
def test_strings_and_random_shapes_train(cases, setting, case):
    np.testing.assert_allclose(cases(setting, case), np.full((2, 24, 1), -2), 1e-5)


@on(["workers2"], "other_data")
def test_other_data_is_refused_with_the_fix(cases, setting, case):
    chief, other = cases(setting, case)
    assert len(chief) == 15
    for name, error in (*chief.items(), *other.items()):
        assert error.startswith("UsageError: The workers do not agree"), (name, error)
        assert "input function" in error
    assert "stage 2 (Shard)" in chief["shard"]


@on(["workers2"], "held_out_rows", core=[])
def test_a_split_by_shuffle_take_and_skip_stays_disjoint(cases, setting, case):
    (chief, error), (other, _) = cases(setting, case)
    assert "the rows that one holds out are another's training rows" in error
    for counts, held_out in (*chief, *other):
        assert len(set(held_out)) == 8
        np.testing.assert_array_equal(counts, [~np.isin(np.arange(24), held_out)] * 3)


@on(["workers2"], "seeded_twice", core=[])
def test_a_seeded_script_repeats(cases, setting, case):
    (first, second), _ = cases(setting, case)
    np.testing.assert_equal(first, second)
    assert first["features"].all()
    assert not first["was sent"]


@on(["workers2"], "draws_in_an_input_function")
def test_an_input_functions_workers_augment_differently(cases, setting, case):
    (chief, chief_seeded), (other, other_seeded) = cases(setting, case)
    np.testing.assert_array_equal([chief[0], chief_seeded[0]], np.ones((2, 3, 24)))
    assert np.not_equal(chief[1], other[1]).all()
    assert len(chief[2]) >= 12
    assert not chief[2] & other[2]
    assert chief[3] == other[3]
    assert chief_seeded[1][:2] == other_seeded[1][:2]


@on(["workers2"], "resumed_in_mid_epoch")
def test_an_unseeded_shuffle_resumes_with_each_example_once(cases, setting, case):
    np.testing.assert_array_equal(cases(setting, case), np.ones((2, 2, 1, 24)))


@on(["workers2"], "split_forms", extra=["workers3"])
def test_each_worker_maps_its_own_rows_and_draws_its_own_numbers(cases, setting, case):
    tasks = cases(setting, case)
    for name in tasks[0]:
        for task in tasks:
            np.testing.assert_array_equal(task[name]["counts"], np.ones((1, 24)), name)
            assert not task[name]["was sent"], name
            assert len(task[name]["drawn"]) == 24 / len(tasks), name
        assert len({noise for task in tasks for noise in task[name]["drawn"]}) == 24, name


@on(["workers2"], "seeded_pipelines", extra=["workers3", "gpu_workers"])
def test_a_split_pipeline_gives_the_batches_of_stock_keras(cases, setting, case):
    (stock,) = cases("stock", case)
    for task in cases(setting, case):
        for name, expected in stock.items():
            np.testing.assert_allclose(task[name], expected, atol=1e-5, err_msg=name)


@on(["workers2"], "input_functions", core=[], extra=["workers3"])
def test_an_input_functions_shares_hold_each_example_once_or_are_refused(cases, setting, case):
    trained, errors = zip(*cases(setting, case), strict=True)
    forms_of(trained, 8)
    for task in errors:
        assert len(task) == 9
        for words, error in task.items():
            assert error.startswith("UsageError"), (words, error)
            assert words in error


@on(["workers2"], "streamed", core=[], extra=["workers3", "gpu_workers", "mirrored3", "off"])
def test_predict_batches_gives_each_task_its_own_rows(cases, setting, case):
    tasks, warned = zip(*cases(setting, case), strict=True)
    for name in ("arrays", "dataset"):
        rows, outputs = map(np.concatenate, zip(*(task[name] for task in tasks), strict=True))
        np.testing.assert_array_equal(rows, outputs)
        assert sorted(rows) == list(range(23))
        assert len(tasks[0][name][0]) <= 23 / len(tasks) + 2
    for rank, task in enumerate(tasks):
        rows, outputs = task["input function"]
        np.testing.assert_array_equal(outputs, np.arange(rank, 23, len(tasks)))
        np.testing.assert_array_equal(rows, np.arange(len(rows)))
    assert ("batches in turns" in warned[0]) == (len(tasks) > 1)


@pytest.fixture(scope="module")
def killed_scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    output = run(under("workers2", [*program("cases"), "inputs", folder, "killed_scripts"]), 1)
    assert "worker 0 was killed by SIGKILL" in output, output[-6000:]
    return folder / "killed_scripts"


@pytest.mark.parametrize("then", ["off", pytest.param("workers3", marks=pytest.mark.exhaustive)])
def test_killed_scripts_resume_on_another_number_of_workers(killed_scripts, tmp_path, then):
    with Cases("inputs", tmp_path, {"KILLED_SCRIPTS": str(killed_scripts)}) as again:
        chief, *_ = again(then, "resumed_scripts")
    assert len(chief) == 10
    for parts, result in chief:
        assert isinstance(result, dict), (parts, result)
        assert len(result["counts"]) == 2, parts  # The first epoch is not trained again.
        counts = -result["weights"][0][:24, 0].round(3)
        expected = 3 * ~np.isin(np.arange(24), result["held out"])
        np.testing.assert_array_equal(counts, expected, str(parts))
        is_python = parts["source"] in ("PyDataset", "generator")
        has_shares = parts["passed as"] == "an input function" and parts["source"] != "arrays"
        assert is_python or result["taken back"] == has_shares, parts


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
    assert [(parts, found) for parts, found in chief if isinstance(found, str)] == []
    for (parts, first), (_, second) in zip(chief, other, strict=True):
        assert_each_once_and_one_model([first, second], parts)
