"""Cases in which an operator makes a mistake."""

import resource
import threading
import time

import numpy as np
import psutil
import tensorflow as tf

from strategy_utils.runtime import variable_io
from strategy_utils.runtime.jobs import job_of
from tests.programs.common import Messages, X, Y, compiled, dense, error_of, keras, layers
from tests.programs.resuming import Crash, attempt


def differing_tasks(c):
    def fit(model=None, **options):
        return error_of(lambda: c.fit(model or compiled(c), X, Y, **options))

    def margin(y, y_pred):
        return tf.nn.relu(tf.abs(y - y_pred) - 0.25 * (1 + c.rank))

    chief_only = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)] * (
        1 - c.rank
    )
    return {
        "checkpoint_steps: worker 0 has 3, worker 1 has 5": fit(
            model_dir=c.folder, checkpoint_steps=3 + 2 * c.rank
        ),
        "steps_per_epoch: worker 0 has 3, worker 1 has 5": fit(steps_per_epoch=3 + 2 * c.rank),
        "epochs: worker 0 has 1, worker 1 has 2": fit(epochs=1 + c.rank),
        "model_dir: worker 0 has not given": fit(model_dir=c.folder if c.rank else None),
        "validation_data: worker 0 has not given": fit(validation_data=(X, Y) if c.rank else None),
        "activation: worker 0 has relu, worker 1 has tanh": fit(
            compiled(c, lambda: dense(activation=["relu", "tanh"][c.rank]))
        ),
        "momentum: worker 0 has 0, worker 1 has 0.5": fit(
            compiled(c, optimizer=lambda: keras.optimizers.SGD(0.1, 0.5 * c.rank))
        ),
        "loss 0: worker 0 has mean_squared_error, worker 1 has mean_absolute_error": fit(
            compiled(c, loss=["mse", "mae"][c.rank])
        ),
        "constants in train_step": fit(compiled(c, loss=margin)),
        "shape of a new variable: worker 0 has float32[3, 2]": error_of(
            lambda: compiled(c, lambda: dense(layers.Dense(2 + c.rank)))
        ),
        "nothing was raised": fit(
            verbose=2 * c.rank, callbacks=chief_only, model_dir=c.folder / str(c.rank)
        ),
    }


def logged(c, model, *data, **options):
    with Messages() as lines:
        history = c.fit(model, *data, **{"model_dir": c.folder, **options})
    return history, "\n".join(lines)


def flat(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


class Masked(layers.Layer):
    def build(self, shape):
        lowest = keras.initializers.Constant(-np.inf)
        self.floor = self.add_weight(name="floor", shape=(), initializer=lowest, trainable=False)

    def call(self, x):
        return tf.nn.relu(tf.maximum(x, self.floor))


def one_bad_batch(c):
    def run(folder, bad=None, *callbacks):
        model = compiled(c, lambda: dense(Masked()), lambda: keras.optimizers.SGD(0.01))
        x, y = np.tile(X[:12], (4, 1)), np.tile(Y[:12], (4, 1))
        x[bad or []] = np.nan
        batches = ((x[at : at + 4], y[at : at + 4]) for at in range(0, len(x), 4))
        options = {"steps_per_epoch": 3, "epochs": 4, "model_dir": c.folder / folder}
        _, log = logged(c, model, batches, callbacks=list(callbacks), **options)
        files = sorted(path.name for path in (c.folder / folder).glob("checkpoints/*"))
        return {"weights": flat(model), "log": log, "files": files}

    runs = {"clean": run("clean"), "bad": run("bad", [30])}
    runs["bad again"] = run("bad", [30], keras.callbacks.TerminateOnNaN())
    return {**runs, "mended": run("bad")}


def reused_folder(c):
    order = np.random.default_rng(0).permutation(12)
    logged(c, compiled(c), X[:12], Y[:12], epochs=2)
    again = logged(c, compiled(c), X[order], Y[order], epochs=2)[1]
    fold = error_of(lambda: logged(c, compiled(c), X[5:], Y[5:], epochs=2))
    return again, fold, logged(c, compiled(c), X[5:], Y[5:], epochs=3)[0].epoch


def changed_sizes(c):
    def run(size, steps, crash=None):
        def stop(batch, logs):
            if batch == crash:
                raise Crash

        endless = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(size)
        options = {"steps_per_epoch": steps, "epochs": 2, "checkpoint_steps": 2}
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
        return logged(c, compiled(c), endless, callbacks=callbacks, **options)

    error_of(lambda: run(4, 8, crash=5))
    history, log = run(6, 3)
    return history.epoch, log


def two_phases(c):
    def script(folder, crash=None):
        keras.utils.set_random_seed(0)
        steps = []

        def count(batch, logs):
            steps.append(1)
            if len(steps) == crash:
                raise Crash

        def frozen():
            model = dense()
            model.layers[1].trainable = False
            return model

        options = {"batch_size": 6, "model_dir": c.folder / folder, "checkpoint_steps": 2}
        options["callbacks"] = [keras.callbacks.LambdaCallback(on_train_batch_end=count)]
        model = compiled(c, frozen)
        try:
            first = c.fit(model, X, Y, epochs=2, **options)
            model.layers[1].trainable = True
            with c.scope():
                model.compile(keras.optimizers.Adam(0.01), "mse")
            second = c.fit(model, X, Y, initial_epoch=len(first.epoch), epochs=5, **options)
        except Crash:
            return None
        rate = float(np.asarray(model.optimizer.learning_rate))
        return {
            "weights": flat(model),
            "epochs": [first.epoch, second.epoch],
            "rate": rate,
            "steps": len(steps),
        }

    runs = {"whole": script("whole")}
    for crash in (5, 7, 14):
        assert script(f"killed{crash}", crash) is None
        runs[crash] = script(f"killed{crash}")
    return {**runs, "again": script("whole")}


def every_save_fails(c):
    attempt(c, "run", epochs=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        return attempt(c, "run", epochs=2)["messages"].splitlines()[-1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def decoding_on_resuming(c):
    """How many examples a resumed run decodes for its last 2 steps of 3, after 40 steps."""
    decoded = []

    def decode(x, y):
        same = tf.numpy_function(lambda x: decoded.append(1) or x, [x], x.dtype)
        return tf.ensure_shape(same, x.shape), y

    def run(folder, epochs):
        model, examples = compiled(c), tf.data.Dataset.from_tensor_slices((X, Y))
        endless = examples.shuffle(17, seed=1).repeat().map(decode).batch(3)
        decoded.clear()
        c.fit(model, endless, steps_per_epoch=2, epochs=epochs, model_dir=c.folder / folder)
        return flat(model), len(decoded)

    run("parts", 20)
    return run("parts", 21), run("whole", 21)


def memory_after_sending(c):
    """What 0.8 GB, sent in the pieces of a checkpoint, leave behind in this task."""
    piece, held = tf.ones(variable_io.PIECE_BYTES // 4), []
    for _ in range(24):
        job_of(c.strategy).communicator.all_gather_tensors("sending", [piece] * (1 - c.rank))
        held.append(psutil.Process().memory_info().rss)
    return held[-1] - held[3]


def memory_of_a_large_model(c):
    """What saving and restoring 2.5 GB add to this task, and to each other task of a launcher."""

    class Large(layers.Layer):
        def build(self, shape):
            self.held = self.add_weight(
                name="held", shape=(625_000, 1000), initializer="ones", trainable=False
            )

        def call(self, x):
            return x

    me = psutil.Process()
    tasks = [p for p in me.parent().children() if "TF_CONFIG" in p.environ()] or [me]
    model, added = compiled(c, lambda: dense(Large())), []
    held = next(w for w in model.weights if "held" in w.name)
    c.fit(model, X, Y)
    for epochs in (1, 2):  # The second run restores first.
        before = peaks = np.array([task.memory_info().rss for task in tasks])
        done = threading.Event()

        def watch(done=done):
            nonlocal peaks
            while not done.is_set():
                peaks = np.maximum(peaks, [task.memory_info().rss for task in tasks])
                time.sleep(0.01)

        (watcher := threading.Thread(target=watch)).start()
        _, log = logged(c, model, X, Y, epochs=epochs, model_dir=c.folder / str(c.rank))
        done.set()
        watcher.join(10)
        added.append(int((peaks - before).max()))
    return added, log, tuple(held.shape)
