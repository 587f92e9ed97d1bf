"""When one task's call raises, the others name it and quote the error."""

import sys

import numpy as np
import pytest

from tests.harness import Process, addresses, cases_fixture, on, tf_config

cases = cases_fixture("failures", env={"CASE_SECONDS": "90"})


@on(["workers2"], "between_steps")
def test_a_failure_between_steps_reaches_the_others_and_the_job_can_go_on(cases, setting, case):
    (chiefs, chiefs_weights), (others, others_weights) = cases(setting, case)
    assert len(others) == 6
    for cause, error in others.items():
        assert cause in error
        assert not error.startswith("ClusterError")
        assert chiefs[cause].startswith("ClusterError: worker 1 (")
        assert f"has failed with {error}" in chiefs[cause]
    np.testing.assert_array_equal(chiefs_weights, others_weights)


@on(["workers2"], "alike_but_later")
def test_tasks_that_fail_alike_keep_their_own_errors(cases, setting, case):
    assert cases(setting, case) == [["LookupError: pruned", "nothing was raised"]] * 2


@on(["workers2"], "within_a_step")
def test_a_failure_within_a_step_ends_this_call_and_later_ones(cases, setting, case):
    chiefs, (own, later) = cases(setting, case)
    assert own.startswith("NotFoundError")
    for error in (*chiefs, later):
        assert error.startswith("ClusterError: worker 1 (")
        assert "1/40; No such file" in error
        assert "start the job again" in error


CHIEF_RAISES = """
import numpy as np, tensorflow as tf, strategy_utils as su
strategy = su.get_strategy("auto")
with su.strategy_scope(strategy):
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
def begin(batch, logs):
    if batch == 3 and su.is_chief(strategy):
        raise OSError("Stale file handle")
callbacks = [tf.keras.callbacks.LambdaCallback(on_train_batch_begin=begin)]
su.fit(model, np.ones((80, 2)), np.ones((80, 1)), 8, callbacks=callbacks)
"""


@pytest.mark.slow
def test_a_chief_that_exits_has_told_the_others_why():
    cluster, command = addresses(worker=2), [sys.executable, "-c", CHIEF_RAISES]
    with (
        Process(command, tf_config(cluster, "worker", 0)) as chief,
        Process(command, tf_config(cluster, "worker", 1)) as worker,
    ):
        assert (chief.wait(90), worker.wait(30)) == (1, 1), worker.output
        failure = f"worker 0 ({cluster['worker'][0]}) has failed with OSError: Stale file handle"
        assert failure in worker.output
