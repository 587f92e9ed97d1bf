"""The rule of ownership, and when to save, without TensorFlow."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategy_utils import CheckpointError
from strategy_utils.checkpoint import ownership, schedule
from strategy_utils.checkpoint.ownership import Call, Record
from strategy_utils.checkpoint.progress import Progress
from strategy_utils.checkpoint.traced_step import TracedStep, summary_of
from strategy_utils.data.fingerprints import Fingerprint

ROWS = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)


STEP = TracedStep({"keras": "3"}, "8 rows", [8, 8], {"Abs": 1}, [0.3, "2"], ["Sign"], [0.3])


def call(rows=ROWS[:900], rate="0.1", l2="0.01", **changes):
    data = None if rows is None else Fingerprint.of("arrays", rows)
    made = Call(0, {"l2": l2}, {"learning_rate": [rate]}, 1, data, STEP)
    return dataclasses.replace(made, **changes)


def traced(**changes):
    return call(step=dataclasses.replace(STEP, **changes))


def resized(*floats):
    return traced(conditions="16 rows", batch_sizes=[16, 16], floats=list(floats))


def record(epoch, then=None, **progress):
    stored = json.loads(json.dumps((then or call()).get_state()))
    return Record("ckpt", Progress(epoch, epochs=5, **progress), Call.from_state(stored))


@pytest.mark.parametrize(
    ("now", "why"),
    [
        (call(), None),
        (call(None), None),
        (call(rate="0.4", replicas=4), None),
        (call(l2="1", replicas=4), "another l2 (0.01 there, 1 here)"),
        (call(initial_epoch=2), "initial_epoch=0"),
        (call(rate="0.2"), "another learning_rate (0.1 there, 0.2 here)"),
        (call(ROWS), "other data"),
        (traced(constants=[0.3000001, "2"]), None),
        (traced(constants=[0.3, "3"]), "another constant in its step (2 there, 3 here)"),
        (traced(constants=[0.3, "3"], versions={"keras": "4"}), None),
        (traced(ops={"Square": 1}), "another step (of the op Square it has 0 there, and 1 here)"),
        (resized(0.3), None),
        (resized(0.15), None),
        (resized(0.3, 1 / 16), None),
        (resized(0.4), "another constant in its step (0.3 there, 0.4 here)"),
    ],
)
def test_a_backup_is_one_calls(now, why):
    assert ownership.why_not_own(record(3), now) == why
    assert ownership.why_not_own(Record("format 2", Progress(3), None), now) is None


def test_a_rate_that_a_callback_has_reached_serves_only_a_model_that_has_trained():
    halved = record(3, call(variables={"learning_rate": ["0.1", "0.05"]}))
    assert "another learning_rate" in ownership.why_not_own(halved, call(rate="0.05"))
    assert ownership.why_not_own(halved, call(rate="0.05", is_under_way=True)) is None


def test_a_backup_belongs_to_the_call_that_follows_the_same_fits():
    def second(before, count=1, **changes):
        return call(before=before, earlier_fits=count, **changes)

    stored = record(3, second(call()))
    assert ownership.why_not_own(stored, second(call())) is None
    assert "an earlier fit with another l2" in ownership.why_not_own(stored, second(call(l2="1")))
    for other in (call(), second(call(), 2)):
        assert "through fit 1 time(s)" in ownership.why_not_own(stored, other)
    later = record(3, second(call(), initial_epoch=2))
    assert ownership.why_not_own(later, call(initial_epoch=2)) is None


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(-9, 9), min_size=2, max_size=40, unique=True), st.randoms())
def test_a_constants_summary_survives_rounding_and_shows_a_change(numbers, random):
    def step(values):
        return dataclasses.replace(STEP, constants=[summary_of(np.array(values), True)])

    changed = list(numbers)
    changed[random.randrange(len(numbers))] += 0.5
    assert step(np.multiply(numbers, 1 + 1e-7)).difference_from(step(numbers)) is None
    assert step(changed).difference_from(step(numbers))


def test_only_a_finished_backup_on_the_same_data_precedes_a_later_phase():
    assert ownership.precedes(record(5), call(initial_epoch=5, rate="0.01"))
    assert not ownership.precedes(record(3), call(initial_epoch=5))
    assert not ownership.precedes(record(5), call(ROWS, initial_epoch=5))
    assert not ownership.precedes(record(5), call(initial_epoch=5, before=call(l2="1")))


@pytest.mark.parametrize(
    ("stored", "now", "epochs", "refusal"),
    [
        (record(5), call(), 5, None),
        (record(5), call(None), 5, None),
        (record(5), call(ROWS), 5, "a finished run on other data"),
        (record(2, stopped_at=5), call(ROWS), 5, "a finished run on other data"),
        (record(5), call(ROWS[500:]), 6, None),
        (record(5), call(l2="1"), 6, "a finished run with another l2"),
        (record(3), call(ROWS), 5, None),
        (record(3), call(ROWS, step=dataclasses.replace(STEP, constants=[0.4])), 5, None),
        (record(3), call(ROWS, l2="1"), 5, "an unfinished run with another l2"),
        (record(3), call(ROWS[9:909]), 5, "an unfinished run on other data"),
        (record(3), call(ROWS[9:909]), 6, "an unfinished run on other data"),
        (record(3), call(ROWS), 3, "a finished run on other data"),
        (record(3), call(rate="0.2"), 5, "an unfinished run with another learning_rate"),
        (record(3, phase=2), call(), 5, "a later phase, which began with initial_epoch=2"),
    ],
)
def test_a_model_dir_serves_its_call_and_those_that_take_it_further(stored, now, epochs, refusal):
    if refusal:
        with pytest.raises(CheckpointError, match=rf"{refusal}.*restore\(model, 'ckpt'\)"):
            ownership.require_same_run(stored, now, epochs)
    else:
        news = ownership.require_same_run(stored, now, epochs)
        assert bool(news) == now.has_other_data(stored.call)


@pytest.mark.parametrize(("cost", "interval"), [(0.1, 60), (4, 200)])
def test_saves_come_each_minute_or_take_two_percent_of_the_time(monkeypatch, cost, interval):
    clock = [0]
    monkeypatch.setattr(schedule, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    saves = schedule.SaveSchedule(None, 0)
    with saves.saving(1):
        clock[0] = cost
    for later, is_due in ((interval - 1, False), (interval + 1, True)):
        clock[0] = cost + later
        assert (saves.is_overdue(), saves.is_due_at(2)) == (is_due, False)
