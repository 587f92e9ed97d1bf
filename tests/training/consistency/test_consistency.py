"""The chief's model is the job's, and what cannot be copied is refused by name."""

import numpy as np
import pytest

from tests.comparing import assert_same
from tests.harness import cases_fixture, on

LIKE_THE_CHIEF_ALONE = [
    "chief_loads_a_frozen_layer",
    "each_adapts_on_its_share",
    "chief_alone_has_callbacks",
    "chief_alone_steers_the_loss",
]
cases = cases_fixture("one_model", shared=True)


@on(["workers2"], "chief_loads_the_best", core=[])
def test_weights_that_the_chief_loads_are_evaluated(cases, setting, case):
    chief, other = cases(setting, case)
    for task in (chief, other):
        best = min(task["val_loss"])
        assert task["val_loss"][-1] > 1.5 * best
        assert task["evaluated"] == pytest.approx(best, rel=1e-5)
        assert task["loss of its own weights"] == pytest.approx(best, rel=1e-5)
        assert task["error of predict"] < 1e-5
    assert (chief["logged copies"], other["logged copies"]) == (1, 0)


@on(
    ["workers2"],
    LIKE_THE_CHIEF_ALONE,
    core_names=["chief_alone_has_callbacks"],
    quick=["chief_loads_a_frozen_layer"],
)
def test_the_result_is_that_of_the_chiefs_script_on_one_device(cases, setting, case):
    assert_same(cases(setting, case), cases("stock", case) * 2, 1e-5)


@on(["workers2"], "chief_changes_a_large_table")
def test_the_smallest_change_of_a_large_weight_is_copied(cases, setting, case):
    assert cases(setting, case) == [{"swapped": True, "neighbours": True, "last_bit": True}] * 2


@on(["workers2"], "random_state_and_slots")
def test_seed_generators_and_slots_are_the_chiefs(cases, setting, case):
    (chiefs, has_seeds), (others, _) = cases(setting, case)
    assert has_seeds
    assert (chiefs[-1] == 1).all()
    np.testing.assert_equal(others, chiefs)


@on(["workers2"], "changes_between_batches", core=[])
def test_rounding_is_mended_quietly_and_drift_is_an_error(cases, setting, case):
    chief, other = cases(setting, case)
    for (quiet, lines, _), (error, _, _) in (chief, other):
        assert (quiet, lines) == ("nothing was raised", [])
        assert error.startswith("ClusterError: The weights of worker 1 have drifted")
    np.testing.assert_equal(other[0][2], chief[0][2])


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("vocabulary", ["UsageError", "vocabulary of", "words", "sorted(words)"]),
        ("adapted vocabulary", ["UsageError", "vocabulary of", "terms", "adapt"]),
        ("input function", ["UsageError", "vocabulary that the input function uses"]),
        ("array", ["UsageError", "constant of", "projected"]),
        ("tensor", ["UsageError", "constant of", "projected"]),
        ("boundaries", ["UsageError", "(Discretization) bin_boundaries"]),
        ("set", ["nothing was raised"]),
        ("rounded", ["nothing was raised"]),
    ],
)
@on(["workers2"], "fixed_values")
def test_what_cannot_be_copied_is_compared_whole(cases, setting, case, kind, words):
    chief, other = cases(setting, case)
    for error in (chief[kind], other[kind]):
        assert all(word in error for word in words), error


@on(["workers2"], "constants_of_every_type", core=[])
def test_every_constant_is_compared_but_a_seed(cases, setting, case):
    for errors in cases(setting, case):
        assert errors.pop("seed") == "nothing was raised"
        assert "LeakyRelu(alpha=0." in errors.pop("attribute")
        assert "worker 1 (3) is not that of worker 0 (2)" in errors["integer"]
        for error in errors.values():
            assert error.startswith("UsageError: The tasks differ in the constant of")


@on(["workers2"], "writer_subclasses")
def test_a_writers_subclass_runs_everywhere_and_only_the_chief_writes(cases, setting, case):
    chief, other = cases(setting, case)
    calls = [17, "checkpoint", "monitor"] * 3
    files = ["1.weights.h5", "2.weights.h5", "3.weights.h5", "board", "log.csv"]
    everywhere = {"epochs": [0, 1, 2], "calls": calls, "keeps its file name": True}
    assert chief == {**everywhere, "files": files, "posts": 3}
    assert other == {**everywhere, "files": [], "posts": 0}
