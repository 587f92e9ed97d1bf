"""Tasks that are missing, killed, frozen or preempted."""

import contextlib
import os
import pickle
import re
import signal
import socket
import sys
import time

import numpy as np
import pytest

from strategy_utils.cluster import peers
from strategy_utils.cluster.spec import Task
from tests.harness import Process, addresses, program, run, tf_config, under, until

pytestmark = [pytest.mark.slow, pytest.mark.waits]
JOB = program("job")
ENDLESS = ["--epochs=1000000", "--pause=0.02"]
IMPATIENT = {"STRATEGY_UTILS_PEER_TIMEOUT": "8"}


@contextlib.contextmanager
def by_hand(cluster, *flags, env=None):
    """Yields a function that starts one task, with no launcher."""
    with contextlib.ExitStack() as stack:

        def start(role, index, *more):
            environment = {**tf_config(cluster, role, index), **(env or {})}
            return stack.enter_context(Process([*JOB, *flags, *more], environment))

        yield start


def test_a_missing_peer_is_named_while_waiting_and_at_the_deadline():
    cluster = addresses(worker=3)
    with socket.create_server(("127.0.0.1", int(cluster["worker"][2].split(":")[1]))):
        output = run([*JOB, "--startup_timeout=5"], 1, env=tf_config(cluster, "worker", 0))
    refusing, silent = (f"worker {i} ({cluster['worker'][i]})" for i in (1, 2))
    assert f"Waiting for {refusing}" in output
    assert f"{refusing} did not start within 5 s: connection refused" in output
    assert f"{silent} did not start within 5 s: no answer" in output


@pytest.mark.parametrize(
    "place",
    [
        pytest.param("training", marks=pytest.mark.stack),
        "evaluation",
        pytest.param("saving", marks=pytest.mark.exhaustive),
    ],
)
def test_a_killed_peer_ends_the_job_by_name(place, tmp_path):
    cluster = addresses(worker=2)
    flags = ENDLESS if place == "training" else ["--epochs=1", f"--hold={place}"]
    # Nothing listens on port 9, so traffic that went to the proxy would fail.
    proxy = dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:9")
    with by_hand(cluster, *flags, f"--result={tmp_path}/out", env=proxy) as start:
        second, first = start("worker", 1), start("worker", 0)
        second.wait_for("step 3 done" if place == "training" else "holding")
        second.popen.kill()
        assert first.wait(30) == 1
        assert f"Lost worker 1 ({cluster['worker'][1]}) during {place}" in first.output
    assert not list(tmp_path.iterdir())


def test_tasks_meet_through_torchruns_variables_outlive_a_pause_and_name_a_kill():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(os.getpid()), "WORLD_SIZE": "2"}
    with (
        Process([*JOB, *ENDLESS], {**meeting, "RANK": "1"}) as second,
        Process([*JOB, *ENDLESS], {**meeting, "RANK": "0"}) as first,
    ):
        first.wait_for("step 3 done")
        assert "Cluster from torchrun: 2 workers" in first.output
        second.popen.send_signal(signal.SIGSTOP)
        time.sleep(14)  # TensorFlow's own heartbeat would give up after 10 s.
        second.popen.send_signal(signal.SIGCONT)
        first.wait_for(" done\n", count=first.output.count(" done\n") + 30)
        second.popen.kill()
        assert first.wait(20) == 1
        assert re.search(r"Lost worker 1 .* exited or was killed", first.output)


SIGNALLED_WHILE_JOINING = """
import json, os, signal, time, numpy as np, tensorflow as tf, strategy_utils as su
class Signalled(tf.distribute.MultiWorkerMirroredStrategy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1:
            os.kill(os.getpid(), signal.SIGTERM)
tf.distribute.MultiWorkerMirroredStrategy = Signalled
with su.strategy_scope(su.get_strategy("auto")):
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
slow = tf.keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.2))
su.fit(model, np.ones((8, 2)), np.ones((8, 1)), epochs=50, callbacks=[slow], model_dir="run")
"""


@pytest.mark.exhaustive
@pytest.mark.stack
def test_a_sigterm_while_the_workers_join_is_not_lost(tmp_path):
    cluster, command = addresses(worker=2), [sys.executable, "-c", SIGNALLED_WHILE_JOINING]
    with Process(command, tf_config(cluster, "worker", 1), tmp_path) as worker:
        output = run(command, 143, env=tf_config(cluster, "worker", 0), cwd=tmp_path)
        assert worker.wait(60) == 143, worker.output
    assert "is saved" in output


RESTARTED = """
import os, time, tensorflow as tf, strategy_utils as su
strategy = su.get_strategy("auto")
print("joined")
while not os.path.exists("go"):
    time.sleep(0.1)
with su.strategy_scope(strategy):
    tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
"""


@pytest.mark.exhaustive
def test_a_peer_that_has_restarted_is_a_cluster_error(tmp_path):
    cluster, command = addresses(worker=2), [sys.executable, "-c", RESTARTED]
    first, second = (tf_config(cluster, "worker", index) for index in (0, 1))
    with Process(command, second, tmp_path) as worker:
        with Process(command, first, tmp_path) as chief:
            chief.wait_for("joined")
            worker.wait_for("joined")
        with Process(command, first, tmp_path):
            until(lambda: peers.probe(Task("worker", 0, cluster["worker"][0])) is None, 60)
            (tmp_path / "go").touch()
            assert worker.wait(60) == 1
    assert "Lost worker 0" in worker.output


def test_a_frozen_chief_ends_the_job_by_name():
    cluster = addresses(chief=1, worker=1)
    with by_hand(cluster, *ENDLESS, env=IMPATIENT) as start:
        chief, worker = start("chief", 0), start("worker", 0)
        chief.wait_for("step 3 done")
        chief.popen.send_signal(signal.SIGSTOP)
        assert worker.wait(60) == 1
        assert f"Lost chief 0 ({cluster['chief'][0]})" in worker.output
        assert "frozen or cut off" in worker.output


@pytest.mark.parametrize(
    "place", [pytest.param("evaluation", marks=pytest.mark.exhaustive), "saving"]
)
def test_a_peer_that_freezes_outside_training_ends_the_job_by_name(place, tmp_path):
    cluster = addresses(worker=2)
    flags = ["--epochs=1", f"--hold={place}", f"--result={tmp_path}/out"]
    with by_hand(cluster, *flags, env=IMPATIENT) as start:
        first, second = start("worker", 0), start("worker", 1)
        second.wait_for("holding")
        second.popen.send_signal(signal.SIGSTOP)
        assert first.wait(60) == 1
        assert f"Lost worker 1 ({cluster['worker'][1]}) during {place}" in first.output


def test_a_slow_peer_gets_a_warning_and_is_never_declared_lost():
    output = run(under("workers2", [*JOB, "--epochs=1", "--stall=15"]), env=IMPATIENT)
    assert re.search(r"worker 0.*No progress in training .* the others wait for worker 1", output)
    assert re.search(r"worker 1.*in on_train_batch_end", output)
    assert "Lost" not in output
    assert output.count("the job is complete") == 2


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    result = tmp_path_factory.mktemp("whole") / "result"
    run(under("workers2", [*JOB, f"--result={result}"]))
    return pickle.loads(result.read_bytes())


def assert_same(result, uninterrupted):
    resumed = pickle.loads(result.read_bytes())
    assert resumed.keys() == uninterrupted.keys()
    for name, values in uninterrupted.items():
        np.testing.assert_allclose(resumed[name], values, 0, 1e-6, err_msg=name)


def test_sigterm_to_one_task_saves_and_a_restart_after_a_kill_resumes(uninterrupted, tmp_path):
    flags = [f"--model_dir={tmp_path}/model", f"--result={tmp_path}/result"]
    with by_hand(addresses(worker=2), *flags, "--fault=SIGTERM,1,9") as start:
        for task in [start("worker", 0), start("worker", 1)]:
            assert task.wait() == 143, task.output
            assert "Step 9 is saved" in task.output
    (tmp_path / "model.fault").unlink()
    output = run(under("workers2", [*JOB, *flags, "--fault=SIGKILL,0,17"], "--max_restarts=1"))
    assert "epoch 2, step 9." in output
    assert "worker 0 was killed by SIGKILL" in output
    assert "epoch 3, step 16." in output
    assert_same(tmp_path / "result", uninterrupted)


def test_a_kill_in_the_middle_of_a_save_costs_one_interval(tmp_path):
    command = [*JOB, "--strategy=off", f"--model_dir={tmp_path}/model", "--epochs=2"]
    run([*command, "--kill_in_save=8"], -signal.SIGKILL)
    assert not list((tmp_path / "model/checkpoints/ckpt-000000008-00001").iterdir())
    assert "epoch 2, step 6." in run(command)
    assert [path.name for path in sorted(tmp_path.glob("model/checkpoints/*"))] == [
        "ckpt-000000006-00001",
        "ckpt-000000008-00001",
        "ckpt-000000012-00002",
    ]


def test_ctrl_c_leaves_a_checkpoint(tmp_path):
    flags = ["--strategy=off", f"--model_dir={tmp_path}/model", "--fault=SIGINT,0,9"]
    assert "KeyboardInterrupt" in run([*JOB, *flags], -signal.SIGINT)
    assert (tmp_path / "model/checkpoints/ckpt-000000009-00001").exists()


@pytest.mark.stack
def test_parameter_server_outlives_workers_and_its_servers_end_with_the_chief(tmp_path):
    cluster = addresses(chief=1, worker=2, ps=1)
    with by_hand(cluster, *ENDLESS, f"--until={tmp_path}/stop", env=IMPATIENT) as start:
        first, second, ps, chief = (
            start("worker", 0),
            start("worker", 1),
            start("ps", 0),
            start("chief", 0),
        )

        def goes_on():
            steps = chief.output.count(" done\n")
            chief.wait_for(" done\n", count=steps + 12)

        goes_on()
        second.popen.kill()
        chief.wait_for("Lost worker 1")
        goes_on()
        second = start("worker", 1)
        chief.wait_for("is back")
        first.popen.send_signal(signal.SIGSTOP)  # Only the one that came back can now work.
        chief.wait_for("Lost worker 0")
        goes_on()
        (tmp_path / "stop").touch()
        for task in (chief, second, ps):
            assert task.wait(90) == 0, task.output


LOSES_A_WORKER = """
import os, signal, time, numpy as np, strategy_utils as su
strategy = su.get_strategy("auto", stall_timeout=40)
import tensorflow as tf
keras = tf.keras
with su.strategy_scope(strategy):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.001), "mse", steps_per_execution=10)
def end(step, logs):
    if step == 329 and not model.history.epoch:
        os.kill(int(os.environ["VICTIM"]), signal.SIGKILL)
def share(context):
    rows = tf.data.Dataset.from_tensor_slices((np.ones((4000, 6), "f"), np.ones((4000, 1), "f")))
    return rows.shard(context.num_input_pipelines, context.input_pipeline_id).batch(10)
callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=end)]
su.fit(model, share, epochs=2, callbacks=callbacks, verbose=0)
print("steps:", int(np.asarray(model.optimizer.iterations)))
begun = [keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: print("begun"))]
endless = tf.data.Dataset.from_tensors((tf.ones([8, 6]), tf.ones([8, 1]))).repeat()
su.fit(model, endless, steps_per_epoch=10**7, callbacks=begun, verbose=0, model_dir="run")
"""


def test_a_lost_workers_share_goes_on_and_sigterm_to_a_ps_task_saves(tmp_path):
    cluster, command = addresses(chief=1, worker=2, ps=1), [sys.executable, "-c", LOSES_A_WORKER]
    with contextlib.ExitStack() as stack:

        def start(role, index, **more):
            environment = tf_config(cluster, role, index) | more
            return stack.enter_context(Process(command, environment, tmp_path))

        _, victim, ps = start("worker", 0), start("worker", 1), start("ps", 0)
        chief = start("chief", 0, VICTIM=str(victim.popen.pid))
        chief.wait_for("begun")
        assert "steps: 800\n" in chief.output
        ps.popen.terminate()
        assert (chief.wait(20), ps.wait(20)) == (143, 143), chief.output
    assert "got SIGTERM, so training stops and saves" in chief.output
    assert "is saved" in chief.output
    assert "Executor.__del__" not in chief.output, chief.output


def test_servers_fail_when_the_chief_is_gone():
    cluster = addresses(chief=1, worker=1, ps=1)
    with by_hand(cluster, *ENDLESS) as start:
        chief, *servers = start("chief", 0), start("worker", 0), start("ps", 0)
        chief.wait_for("step 3 done")
        chief.popen.kill()
        for server in servers:
            assert server.wait(30) == 1
            assert "Lost chief 0" in server.output


def test_a_lost_ps_task_ends_the_job_by_name():
    cluster = addresses(chief=1, worker=1, ps=1)
    with by_hand(cluster, *ENDLESS) as start:
        chief, worker, ps = start("chief", 0), start("worker", 0), start("ps", 0)
        chief.wait_for("step 3 done")
        ps.popen.kill()
        assert chief.wait(30) == 1
        assert "Lost ps 0" in chief.output
        assert worker.wait(30) == 1


def test_launch_passes_sigterm_to_a_parameter_server_chief_which_saves(tmp_path):
    with Process(under("ps", [*JOB, *ENDLESS, f"--model_dir={tmp_path}"])) as job:
        job.wait_for("step 3 done")
        job.popen.terminate()
        assert job.wait(60) == 143
        assert "is saved" in job.output
        job.assert_nothing_left()


def test_a_parameter_server_chief_with_no_worker_left_still_saves_on_sigterm(tmp_path):
    cluster = addresses(chief=1, worker=1, ps=1)
    with by_hand(cluster, *ENDLESS, f"--model_dir={tmp_path}") as start:
        chief, worker, ps = start("chief", 0), start("worker", 0), start("ps", 0)
        chief.wait_for("step 3 done")
        worker.popen.kill()
        chief.wait_for("Lost worker 0")
        chief.popen.terminate()
        assert chief.wait(60) == 143, chief.output
        assert "is saved" in chief.output
        assert ps.wait(60) == 143, ps.output


def test_an_evaluator_follows_the_checkpoints_and_exits_inside_fit(tmp_path):
    cluster = addresses(worker=1)
    with by_hand(cluster, f"--model_dir={tmp_path}", "--epochs=2", "--pause=0.7") as start:
        worker = start("worker", 0)
        worker.wait_for("Cluster from")
        evaluator = start("evaluator", 0, "--startup_timeout=1")  # Training outlasts this.
        assert worker.wait() == 0
        assert evaluator.wait(60) == 0, evaluator.output
        assert 'Step 12: {"loss"' in evaluator.output
        assert "the job is complete" not in evaluator.output
    until(lambda: list(tmp_path.glob("validation/*.evaluator")), 1)


def test_launch_runs_an_evaluator_beside_several_workers(tmp_path):
    command = [*JOB, f"--model_dir={tmp_path}", "--epochs=2"]
    output = run(under("workers2", command, "--evaluator"))
    assert "[evaluator 0]" in next(line for line in output.splitlines() if "Step 12: {" in line)
    assert output.count("the job is complete") == 2


WITH_A_BACKUP = """
import os, time, numpy as np, tensorflow as tf, strategy_utils as su
with su.strategy_scope(su.get_strategy("auto")):
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
def wait(epoch, logs):
    while epoch == 1 and not os.path.exists("go"):
        time.sleep(0.1)
data, callbacks = (np.ones((8, 2)), np.ones((8, 1))), tf.keras.callbacks
callbacks = [callbacks.BackupAndRestore("backup"), callbacks.LambdaCallback(on_epoch_begin=wait)]
su.fit(model, *data, epochs=2, validation_data=data, callbacks=callbacks)
"""


@pytest.mark.exhaustive
def test_an_evaluator_ends_well_when_the_backup_is_deleted(tmp_path):
    cluster, command = addresses(worker=1), [sys.executable, "-c", WITH_A_BACKUP]
    with (
        Process(command, tf_config(cluster, "worker", 0), tmp_path) as worker,
        Process(command, tf_config(cluster, "evaluator", 0), tmp_path) as evaluator,
    ):
        evaluator.wait_for('Step 1: {"loss"')
        time.sleep(0.5)  # It has now seen the chief, and waits for the next checkpoint.
        evaluator.popen.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        assert worker.wait() == 0, worker.output
        evaluator.popen.send_signal(signal.SIGCONT)
        assert evaluator.wait(60) == 0, evaluator.output
        assert "its backup was deleted" in evaluator.output


def test_a_second_job_in_one_folder_is_refused_and_sigterm_ends_a_stalled_one(tmp_path):
    command = [*JOB, "--strategy=off", f"--model_dir={tmp_path}", "--hold=evaluation", "--holder=0"]
    with Process(command) as first:
        first.wait_for("holding")
        second = run(command, 1)
        first.popen.terminate()
        assert f"Another job is training in {tmp_path}: process {first.popen.pid}" in second
        assert first.wait(60) == 143
        assert "in on_test_begin" in first.output


def test_a_stall_past_its_timeout_fails_and_names_the_late_task():
    flags = ["--epochs=1", "--hold=evaluation", "--stall_timeout=16"]
    with by_hand(addresses(worker=2), *flags) as start:
        first, second = start("worker", 0), start("worker", 1)
        assert (first.wait(), second.wait(60)) == (1, 1)
        assert "the others wait for worker 1" in first.output
        assert "in on_test_begin" in second.output
        assert "past --stall_timeout=16" in first.output + second.output


LATER_MODEL = """
import os, time, tensorflow as tf, strategy_utils as su
strategy = su.get_strategy("auto")
if not su.is_chief(strategy):
    os.kill(os.getpid(), 9)
time.sleep(1)
with su.strategy_scope(strategy):
    tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
"""


def test_a_peer_that_is_lost_between_calls_is_a_cluster_error():
    cluster, command = addresses(worker=2), [sys.executable, "-c", LATER_MODEL]
    with Process(command, tf_config(cluster, "worker", 1)):
        output = run(command, 1, env=tf_config(cluster, "worker", 0))
    assert "ClusterError: Lost worker 1" in output
