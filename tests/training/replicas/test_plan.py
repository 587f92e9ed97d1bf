"""A step exchanges only what it needs and says so once. What cannot be exact is refused."""

import pytest

from tests.harness import cases_fixture, on

cases = cases_fixture("plans", shared=True)
SPLIT = "Each step is split over 3 replicas."


@pytest.mark.parametrize(
    ("program", "sums"),
    [
        ("keras's loss", 1),
        ("own loss", 1),
        ("batch norm", 5),  # For each of two layers, one forward and one backward.
        ("per_replica", 1),
    ],
)
@on(["mirrored3"], "exchanges")
def test_the_replicas_exchange_as_seldom_as_they_can(cases, setting, case, program, sums):
    lines, sizes = cases(setting, case)[0][program]
    assert len(sizes) == sums
    assert lines[0] == SPLIT
    assert ["per_replica" in line for line in lines[1:]] == ([True] if sums > 1 else [])


@pytest.mark.parametrize("program", ["masked mean", "picked logits"])
@on(["mirrored3"], "exchanges")
def test_a_loss_over_tokens_gathers_no_logits(cases, setting, case, program):
    lines, sizes = cases(setting, case)[0][program]
    weights, logits_of_one_example = 6000, 10_000
    assert lines == [SPLIT]
    assert weights <= sum(sizes) < logits_of_one_example


@on(["mirrored3"], "exchanges")
def test_a_large_gather_is_one_line_with_the_bytes_and_the_fix(cases, setting, case):
    (line,), _ = cases(setting, case)[0]["sort"]
    assert "1,200,000 bytes" in line
    assert "sort/TopKV2" in line
    assert "reduce each example" in line


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("attribute", "UsageError: train_step computes with a num_replicas_in_sync"),
        ("reciprocal", "UsageError: train_step computes with a num_replicas_in_sync"),
        ("in Python", "UsageError: train_step computes with a num_replicas_in_sync"),
        ("batch size", "nothing was raised"),
        ("read inside", "nothing was raised"),
        ("a replica's rows", "UsageError: train_step takes only 2 rows, and a batch has 6"),
        ("eager draw", "cannot be made to draw alike"),
        ("padding", "UsageError: The replicas' batches are joined into one"),
        ("iterator", "UsageError: train_step reads from an iterator"),
        ("moved name", "strategy_utils needs Moved._gone"),
        ("not a layer", "UsageError: per_replica takes a Keras model or layer"),
    ],
)
@on(["mirrored3"], "refusals")
def test_what_cannot_be_exact_is_refused(cases, setting, case, program, words):
    assert words in cases(setting, case)[0][program]


@on(["mirrored3"], "declared_dropout")
def test_only_a_declared_step_warns_that_its_draws_differ(cases, setting, case):
    ((needed, not_needed),) = cases(setting, case)
    assert "draws random numbers of its own" in needed
    assert not_needed == ""
