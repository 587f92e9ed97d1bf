"""The outer loop, with a runner that only counts."""

import signal

import pytest
import tensorflow as tf

from strategy_utils.data.arrays import ArraySource
from strategy_utils.data.cursor import Cursor
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training.loop import BatchCallbacks, Loop
from strategy_utils.training.runners.base import LoopResult
from strategy_utils.training.signals import Interrupted, signals_deferred


class CountingRunner:
    seconds_per_loop, job, strategy, method = 3600, job_of(None), None, "train_step"

    def __init__(self):
        self.calls, self.step = [], self

    def run(self, cursor, count):
        self.calls.append(count)
        return LoopResult(count, count, {"steps": sum(self.calls)})


def loop_over(rows):
    cursor = Cursor(ArraySource(tf.range(rows), 1, False))
    cursor.start(job_of(None))
    return Loop(CountingRunner(), cursor)


def test_calls_grow_and_end_with_the_data_or_at_the_limit():
    for limit, calls, ran_out in ((None, [1, 16, 83], True), (20, [1, 16, 3], False)):
        loop = loop_over(100)
        list(loop.steps(BatchCallbacks(), 0, limit))
        assert (loop.runner.calls, loop.ran_out) == (calls, ran_out)


def test_a_step_beyond_the_limit_runs_nothing():
    loop = loop_over(100)
    assert list(loop.steps(BatchCallbacks(), 7, 5)) == []


def test_hooks_enclose_their_steps_wherever_the_calls_are_cut():
    loop, events = loop_over(10), []
    hooks = BatchCallbacks(events.append, lambda step, logs: events.append((step, logs["steps"])))
    hooks.steps_per_loop = 4
    list(loop.steps(hooks, 0, None, room=lambda: 3))
    assert loop.runner.calls == [3, 1, 3, 1, 2]
    assert events == [0, (3, 4), 4, (7, 8), 8, (9, 10)]


def test_a_stop_is_noticed_after_one_step():
    loop = loop_over(10)
    list(loop.steps(BatchCallbacks(wants_stop=lambda: True), 0, None))
    assert loop.runner.calls == [1]


def test_a_signal_waits_for_the_end_of_the_call():
    loop = loop_over(10)
    hooks = BatchCallbacks(begin=lambda step: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted), signals_deferred(loop.job.health.stalls):
        list(loop.steps(hooks, 0, None))
    assert loop.runner.calls == [1]
