"""A call of many steps ends on time, however slow they become."""

import numpy as np

from tests.harness import cases_fixture, on
from tests.programs.slowdowns import FAST, STEPS

cases = cases_fixture("slowdowns")


@on(["off", "workers2"], "sigterm_after_a_slowdown", core=[], extra=["mirrored2"])
def test_sigterm_saves_within_a_few_slow_steps_and_resuming_is_exact(cases, setting, case):
    results = cases(setting, case)
    assert len({stopped["steps"] for _, stopped, _ in results}) == 1
    for whole, stopped, resumed in results:
        assert whole["steps"] == resumed["steps"] == STEPS
        assert FAST < stopped["steps"] <= FAST + 4
        np.testing.assert_array_equal(resumed["weights"], whole["weights"])


@on(["workers2"], "sigterm_in_a_slow_validation", core=[])
def test_tasks_that_validate_stay_close_enough_to_stop_together(cases, setting, case):
    read, checkpoints = cases(setting, case)[-1]
    assert 1 <= read <= 12
    assert checkpoints == ["ckpt-000000001-00000"]


@on([], "moving_slowly", extra=["off", "workers2"])
def test_a_job_that_moves_is_seen_to(cases, setting, case):
    steps, unnoticed = cases(setting, case)[-1]
    assert steps == STEPS
    assert unnoticed <= 6
