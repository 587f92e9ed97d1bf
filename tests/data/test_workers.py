"""Input that is the same program on every worker trains, and other data is refused."""

import numpy as np
import pytest

from tests.harness import KERAS_3, cases_fixture, on

pytestmark = pytest.mark.slow

cases = cases_fixture("inputs")


def assert_each_once_and_one_model(tasks, where):
    assert len(tasks) > 1
    for task in tasks:
        assert isinstance(task, dict), (where, task)
        np.testing.assert_array_equal(task["counts"], np.ones((3, 24)), str(where))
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
    forms_of(cases(setting, case), 5)


@on(["workers2"], "directory_readers", core=[])
def test_keras_directory_readers_train_with_their_defaults(cases, setting, case):
    forms = forms_of(cases(setting, case), 3)
    assert [found["was sent"] for found in forms.values()] == [False, False, True]


@on(["workers2"], "masked_tokens", core=[])
def test_strings_and_random_shapes_train(cases, setting, case):
    np.testing.assert_allclose(cases(setting, case), np.full((2, 24, 1), -2), 1e-5)


@on(["workers2"], "other_data")
def test_other_data_is_refused_with_the_fix(cases, setting, case):
    chief, other = cases(setting, case)
    assert len(chief) == 13
    for name, error in (*chief.items(), *other.items()):
        assert error.startswith("UsageError: The workers do not agree"), (name, error)
        assert "input function" in error
    assert "stage 2 (Shard)" in chief["shard"]


@on(["workers2"], "held_out_rows", core=[])
def test_a_split_by_shuffle_take_and_skip_stays_disjoint(cases, setting, case):
    chief, other = cases(setting, case)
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
def test_an_input_functions_workers_draw_alike_only_if_seeded(cases, setting, case):
    (chief, chief_seeded), (other, other_seeded) = cases(setting, case)
    np.testing.assert_array_equal([chief[0], chief_seeded[0]], np.ones((2, 3, 24)))
    assert len(chief[1]) == (3 if KERAS_3 else 2)
    assert np.not_equal(chief[1], other[1]).all()
    assert chief[2] == other[2]
    assert chief_seeded[1][:2] == other_seeded[1][:2]


@on(["workers2"], "resumed_in_mid_epoch")
def test_an_unseeded_shuffle_resumes_with_each_example_once(cases, setting, case):
    np.testing.assert_array_equal(cases(setting, case), np.ones((2, 2, 1, 24)))


@pytest.mark.parametrize(
    ("setting", "case", "count"),
    [
        ("workers2", "a_few_scripts", 12),
        pytest.param("workers2", "many_scripts", 60, marks=pytest.mark.exhaustive),
    ],
)
def test_generated_scripts_count_each_example_once(cases, setting, case, count):
    chief, other = cases(setting, case)
    assert len(chief) == count
    assert [(parts, found) for parts, found in chief if isinstance(found, str)] == []
    for (parts, first), (_, second) in zip(chief, other, strict=True):
        assert_each_once_and_one_model([first, second], parts)
