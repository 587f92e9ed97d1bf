"""Random kills, preemptions and mishaps, the steps that they cost, and how soon they are reported.

Run as `python -m benchmarks.faults [trials|reports|SEED...]`, as root for the partitions.
"""

import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.tiny import or_tiny
from tests.harness import Process, addresses, program, run, tf_config, under

JOB = [*program("job"), "--epochs=8", "--pause=0.05"]
STOCK = """
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
add = lambda: tf.distribute.get_replica_context().all_reduce("SUM", tf.ones(1))
step = tf.function(lambda: strategy.run(add))
for number in range(10**9):
    step()
    number < 9 and print(f"step {number} done")
"""
PATIENCE = 150
STEPS = 48
IMPATIENT = {"STRATEGY_UTILS_PEER_TIMEOUT": "10"}
OUTAGE_SECONDS = 15


def two_workers(command, restarts=0, *flags):
    return under("workers2", command, f"--max_restarts={restarts}", *flags)


# Each mishap befalls a job that was stopped before `step`, and the job is then run to its end.


def kill_in_mid_write(command, step, model_dir):
    run(two_workers([*command, f"--kill_in_save={step}"]), 1)
    assert not (max(model_dir.glob("checkpoints/*")) / "state.json").exists()
    run(two_workers(command))


def flags_that_differ(command, step, model_dir):
    output = run(two_workers([*command, "--checkpoint_steps=4,5"]), 1)
    assert "checkpoint_steps: worker 0 has 4, worker 1 has 5" in output
    run(two_workers(command))


def weights_that_become_nan(command, step, model_dir):
    assert "NaN or infinite between steps" in run(two_workers([*command, "--nan"]))
    run(two_workers(command))


def full_disk(command, step, model_dir):
    assert "could not be saved" in run(two_workers(["prlimit", "--fsize=16384", *command]))
    run(two_workers(command))


def stalled_callback(command, step, model_dir):
    output = run(two_workers([*command, f"--fault=WAIT,1,{step}", "--stall_timeout=30"], 1))
    assert "the others wait for worker 1" in output


def second_job(command, step, model_dir):
    with Process(two_workers([*command, f"--fault=WAIT,1,{step}"])) as job:
        job.wait_for(f"step {step} done")
        assert "Another job is training" in run(under("off", command), 1)
        Path(f"{model_dir}.go").touch()
        assert job.wait(PATIENCE) == 0, job.output[-4000:]


def pause(command, step, model_dir):
    outlast(frozen, two_workers([*command, f"--fault=WAIT,1,{step}"]), step, model_dir)


def partition(command, step, model_dir):
    launcher = two_workers([*command, f"--fault=WAIT,1,{step}"], 0, "--private_network")
    outlast(cut_off, launcher, step, model_dir)


def outlast(outage, launcher, step, model_dir):
    """The job is held at `step` until the outage has begun, and must end without a restart."""
    with Process(launcher) as job:
        job.wait_for(f"step {step} done")
        with outage(job.task("worker", 1)):
            Path(f"{model_dir}.go").touch()
            time.sleep(OUTAGE_SECONDS)
        assert job.wait(PATIENCE) == 0, job.output[-4000:]


@contextlib.contextmanager
def frozen(worker):
    worker.suspend()
    yield
    worker.resume()


@contextlib.contextmanager
def cut_off(worker):
    """The job has a network of its own, whose one link goes down."""
    theirs, ours = (os.readlink(f"/proc/{pid}/ns/net") for pid in (worker.pid, "self"))
    assert theirs != ours
    link = ["nsenter", f"--net=/proc/{worker.pid}/ns/net", "ip", "link", "set", "lo"]
    subprocess.run([*link, "down"], check=True)
    yield
    subprocess.run([*link, "up"], check=True)


def slowdown(command, step, model_dir):
    """A worker gets a twentieth of its time, and the job is preempted meanwhile."""
    with Process(two_workers([*command, "--stall_timeout=30"], 1)) as job:
        job.wait_for(" done\n")
        worker = job.task("worker", 1)
        for turn in range(4):
            with frozen(worker):
                time.sleep(0.95)
            if turn == 3:
                worker.terminate()
            time.sleep(0.05)
        assert job.wait(PATIENCE) == 0, job.output[-4000:]
        assert "is saved" in job.output


MISHAPS = (
    *(None, kill_in_mid_write, flags_that_differ, weights_that_become_nan, full_disk),
    *(stalled_callback, second_job, pause, partition, slowdown),
)


def trial(seed, folder, whole):
    """A signal at a random moment of start-up, training or saving. The job must end as `whole`.

    Either `launch` restarts the job, or an operator does and a mishap follows.
    """
    chance, mishap = random.Random(seed), MISHAPS[seed % len(MISHAPS)]
    number, victim = chance.choice([signal.SIGKILL, signal.SIGTERM]), chance.randrange(2)
    step, delay = chance.randrange(-4, 28 if mishap else 44), chance.uniform(0, 0.2)
    model_dir, result, log = (folder / f"{name}{seed}" for name in ("model", "result", "steps"))
    command = [*JOB, f"--model_dir={model_dir}", f"--result={result}", f"--step_log={log}"]
    log.touch()
    with Process(two_workers(command, 0 if mishap else 1)) as job:
        job.wait_for(f"step {step} done" if step > 0 else "Cluster from")
        time.sleep(delay)
        job.task("worker", victim).send_signal(number)
        assert bool(job.wait(PATIENCE)) == bool(mishap), job.output[-4000:]
        assert mishap or "Restarting the job" in job.output, job.output[-4000:]
        job.assert_nothing_left()
    before = len(log.read_text().split())
    if mishap:
        mishap(command, chance.choice([40, 44]), model_dir)
    steps = list(map(int, log.read_text().split()))
    lost = len(steps) - STEPS
    by_signal = before + 1 - steps[before] if mishap else lost
    ended = pickle.loads(result.read_bytes())
    gaps = {key: np.abs(np.subtract(ended[key], values)).max() for key, values in whole.items()}
    then = mishap.__name__.replace("_", " ") if mishap else "a restart by launch"
    print(
        f"| {seed} | {number.name} to worker {victim} after step {max(step, 0)} | {by_signal} | "
        f"{then} | {lost - by_signal} | {gaps['weights']:g} | {max(gaps.values()):.1g} |",
        flush=True,
    )
    assert gaps["weights"] == 0
    assert max(gaps.values()) <= 1e-6


def trials(seeds):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(under("workers2", [*JOB, f"--result={folder}/whole"]))
        whole = pickle.loads((folder / "whole").read_bytes())
        print("| Seed | Signal | Steps lost | Then | Steps lost | Weights off by | History by |")
        print("|--:|---|--:|---|--:|--:|--:|", flush=True)
        with ThreadPoolExecutor(3) as pool:
            ends = {seed: pool.submit(trial, seed, folder, whole) for seed in seeds}
    failed = [seed for seed, end in ends.items() if end.exception()]
    for seed in failed:
        print(f"Trial {seed} failed:", *traceback.format_exception(ends[seed].exception()))
    print(f"{len(ends) - len(failed)} of {len(ends)} ended bit for bit.")
    if failed:
        sys.exit(1)


def report(command, number):
    """What worker 0 does once worker 1 gets the signal, or if that is None, never starts."""
    cluster = addresses(worker=2)
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(Process(command, tf_config(cluster, "worker", i) | IMPATIENT))
            for i in range(1 + bool(number))
        ]
        if number:
            tasks[1].wait_for("step 5 done")
            tasks[1].popen.send_signal(number)
        start = time.monotonic()
        try:
            code = tasks[0].popen.wait(PATIENCE if number else 60)
        except subprocess.TimeoutExpired:
            code = None
        outcome = "still waiting after" if code is None else f"exit {code} after"
        named = cluster["worker"][1] in tasks[0].output
        seconds = time.monotonic() - start
        return f"{outcome} {seconds:.0f} s; {'gives' if named else 'without'} its address"


def reports():
    ours = [*program("job"), "--epochs=1000000", "--pause=0.05", "--startup_timeout=30"]
    print("| Worker 1 | Worker 0, ours | Worker 0, stock TensorFlow |\n|---|---|---|")
    for fault, number in (
        ("never starts", None),
        ("is killed", signal.SIGKILL),
        ("is frozen", signal.SIGSTOP),
    ):
        print(
            f"| {fault} | {report(ours, number)} | "
            f"{report([sys.executable, '-c', STOCK], number)} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].isdigit():
        trials(list(map(int, sys.argv[1:])))
    else:
        for part in sys.argv[1:] or or_tiny(["trials", "reports"], ["trials"]):
            {"trials": lambda: trials(range(or_tiny(20, 1))), "reports": reports}[part]()
