"""Cases whose steps become slow in the middle of a call."""

import collections
import contextlib
import os
import signal
import time

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime.jobs import job_of
from tests.programs.common import X, Y, compiled
from tests.programs.operating import flat

FAST, STEPS = 600, 630


def data(c, wait):
    """The last task calls `wait` for each late batch."""

    def waited(number):
        if c.rank == c.tasks - 1:
            wait(number)
        return number

    def batch(number):
        late = lambda: tf.reshape(tf.numpy_function(waited, [number], tf.int64), [])  # noqa: E731
        rows = (tf.cond(number < FAST, lambda: number, late) + tf.range(4, dtype=tf.int64)) % len(X)
        return tf.gather(X, rows), tf.gather(Y, rows)

    def share(context):
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        numbers = tf.data.Dataset.range(STEPS * c.tasks).shard(c.tasks, c.rank)
        return numbers.map(lambda number: batch(number // c.tasks)).with_options(options)

    return share if c.tasks > 1 else share(None)


def run(c, folder, wait):
    model = compiled(c, optimizer=lambda: tf.keras.optimizers.SGD(0.001))
    with contextlib.suppress(su.Preempted):
        c.fit(model, data(c, wait), model_dir=c.folder / folder)
    return {"steps": int(np.asarray(model.optimizer.iterations)), "weights": flat(model)}


def sigterm_after_a_slowdown(c):
    def wait(number):
        if number == FAST + 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.7)

    whole, stopped = run(c, "whole", lambda number: None), run(c, "parts", wait)
    return whole, stopped, run(c, "parts", lambda number: None)


def sigterm_in_a_slow_validation(c):
    """The slow batches that were read, and the checkpoints."""
    read = []

    def wait(number):
        read.append(number)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)

    with contextlib.suppress(su.Preempted):
        c.fit(compiled(c), X, Y, validation_data=data(c, wait), model_dir=c.folder)
    return len(read), [path.name for path in c.folder.glob("checkpoints/*")]


def moving_slowly(c):
    """The steps taken, and the most of them between two moments that the watchdog saw progress."""
    stalls, seen = job_of(c.strategy).health.stalls, collections.Counter([0])

    def wait(number):
        time.sleep(0.2)
        seen[stalls._moved_at] += 1

    return run(c, "run", wait)["steps"], max(seen.values())
