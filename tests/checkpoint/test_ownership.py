"""The rule of ownership, and when to save, without TensorFlow."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategy_utils import CheckpointError
from strategy_utils.checkpoint import ownership, schedule
from strategy_utils.checkpoint.ownership import Call, Fingerprint, Record
from strategy_utils.checkpoint.progress import Progress

ROWS = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)


def call(rows=ROWS[:900], rate="0.1", **changes):
    data = None if rows is None else Fingerprint.of("arrays", rows)
    made = Call(0, ["model"], ["adam"], {}, {"learning_rate": [rate]}, 1, data)
    return dataclasses.replace(made, **changes)


def record(epoch, then=None, **progress):
    stored = json.loads(json.dumps((then or call()).get_state()))
    return Record("ckpt", Progress(epoch, epochs=5, **progress), Call.from_state(stored))


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.integers(2, 1000), st.integers(1, 3), st.randoms())
def test_order_and_repetition_keep_a_fingerprint_and_one_row_changes_it(count, times, random):
    then, order = Fingerprint.of("arrays", ROWS[:count]), [*range(count)] * times
    random.shuffle(order)
    assert not Fingerprint.of("arrays", ROWS[order]).differs_from(then)
    assert Fingerprint.of("arrays", ROWS[1:count]).differs_from(then)


@pytest.mark.parametrize(
    ("now", "why"),
    [
        (call(), None),
        (call(None), None),
        (call(rate="0.4", replicas=4), None),
        (call(initial_epoch=2), "initial_epoch=0"),
        (call(layouts=["wider"]), "another model"),
        (call(compilations=["sgd"]), "another optimizer or other trainable weights"),
        (call(rate="0.2"), "another learning_rate (0.1 there, 0.2 here)"),
        (call(ROWS), "other data"),
    ],
)
def test_a_backup_is_one_calls(now, why):
    assert ownership.why_not_own(record(3), now) == why
    assert ownership.why_not_own(Record("format 2", Progress(3), None), now) is None


def test_only_a_finished_backup_on_the_same_data_precedes_a_later_phase():
    assert ownership.precedes(record(5), call(initial_epoch=5, rate="0.01"))
    assert not ownership.precedes(record(3), call(initial_epoch=5))
    assert not ownership.precedes(record(5), call(ROWS, initial_epoch=5))


@pytest.mark.parametrize(
    ("stored", "now", "epochs", "refusal"),
    [
        (record(5), call(), 5, None),
        (record(5), call(None), 5, None),
        (record(5), call(ROWS), 5, "a finished run on other data"),
        (record(2, stopped_at=5), call(ROWS), 5, "a finished run on other data"),
        (record(5), call(ROWS[500:]), 6, None),
        (record(3), call(ROWS), 5, None),
        (record(3), call(ROWS[9:909]), 5, "an unfinished run on other data"),
        (record(3), call(ROWS), 3, "a finished run on other data"),
        (record(3), call(ROWS[300:]), 5, "an unfinished run on other data"),
        (record(3), call(rate="0.2"), 5, "an unfinished run with another learning_rate"),
        (record(3, phase=2), call(), 5, "a later phase, which began with initial_epoch=2"),
    ],
)
def test_a_model_dir_serves_its_call_and_those_that_take_it_further(stored, now, epochs, refusal):
    if refusal:
        with pytest.raises(CheckpointError, match=refusal):
            ownership.require_same_run(stored, now, epochs)
    else:
        news = ownership.require_same_run(stored, now, epochs)
        assert news == ("on other data" if now.has_other_data(stored.call) else None)


@pytest.mark.parametrize(("cost", "interval"), [(0.1, 60), (4, 200)])
def test_saves_come_each_minute_or_take_two_percent_of_the_time(monkeypatch, cost, interval):
    clock = [0]
    monkeypatch.setattr(schedule, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    saves = schedule.SaveSchedule(None, 0)
    with saves.saving(1):
        clock[0] = cost
    for later, is_due in ((interval - 1, False), (interval + 1, True)):
        clock[0] = cost + later
        assert (saves.is_time(), saves.is_step(2)) == (is_due, False)
