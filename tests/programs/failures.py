"""Cases in which one task leaves a call by an exception, and its process lives on."""

import time

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime import communicator
from tests.programs.common import X, Y, compiled, error_of, keras


def failing(c, hook, rank=1):
    def fail(*_, **__):
        if c.rank == rank:
            raise OSError(f"no room in {hook}")

    callback = keras.callbacks.Callback()
    setattr(callback, hook, fail)
    return [callback]


def between_steps(c):
    """By what went wrong: this task's error. Then the weights of a `fit` that follows them all."""
    model = compiled(c)

    def write():
        with su.output_path(c.folder / "result", c.strategy):
            if c.rank:
                raise OSError("no room in output_path")

    calls = {
        "on_epoch_end": lambda: c.fit(model, X, Y, callbacks=failing(c, "on_epoch_end")),
        "on_train_end": lambda: c.fit(model, X, Y, callbacks=failing(c, "on_train_end")),
        "on_test_end": lambda: c.evaluate(model, X, Y, callbacks=failing(c, "on_test_end")),
        "on_predict_end": lambda: c.predict(model, X, callbacks=failing(c, "on_predict_end")),
        "output_path": write,
        "batch_size must be": lambda: c.fit(model, X, Y, batch_size=-1 if c.rank else 8),
    }
    errors = {name: error_of(call) for name, call in calls.items()}
    c.fit(model, X, Y)
    return errors, np.concatenate([weight.ravel() for weight in model.get_weights()])


def alike_but_later(c):
    """Both raise, as a tuner's pruning does, and the chief only once the other has gone on."""

    def prune(epoch, logs):
        time.sleep(0 if c.rank else 3)
        raise LookupError("pruned")

    seconds, communicator._TELLING_SECONDS = communicator._TELLING_SECONDS, 0.1
    model, callbacks = compiled(c), [keras.callbacks.LambdaCallback(on_epoch_end=prune)]
    errors = [error_of(lambda: c.fit(model, X, Y, callbacks=callbacks))]
    communicator._TELLING_SECONDS = seconds
    return [*errors, error_of(lambda: c.fit(model, X, Y))]


def within_a_step(c):
    """One machine lacks a file. The job cannot go on after it, so this case comes last."""
    folder = c.folder / str(c.rank)
    folder.mkdir()
    for number in set(range(60)) - {40 * c.rank or None}:
        (folder / str(number)).write_text(str(number))

    def shard(context):
        names = tf.data.Dataset.from_tensor_slices([str(folder / str(i)) for i in range(60)])
        numbers = names.map(lambda name: tf.strings.to_number(tf.io.read_file(name)) + c.rank)
        return numbers.map(lambda number: (X[:4] * number / 60, Y[:4]))

    model = compiled(c)
    return [error_of(lambda: c.fit(model, shard)) for _ in range(2)]
