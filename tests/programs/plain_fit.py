"""Scripts that call `model.fit`, and know nothing of us but the scope."""

import collections
import copy
import functools
import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime.jobs import job_of
from tests.programs.common import (
    BATCH,
    CLASSES,
    Messages,
    X,
    Y,
    compiled,
    dense,
    error_of,
    keras,
    layers,
    same_start,
    warnings_of,
)
from tests.programs.resuming import Crash


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        self.events = []
        for mode in ("train", "test", "predict"):
            for name in (
                f"{mode}_begin",
                f"{mode}_end",
                f"{mode}_batch_begin",
                f"{mode}_batch_end",
            ):
                setattr(self, f"on_{name}", self.noting(name))
        self.on_epoch_begin, self.on_epoch_end = (
            self.noting("epoch_begin"),
            self.noting("epoch_end"),
        )

    def noting(self, name):
        def note(*args, logs=None):
            logs = next((each for each in args if isinstance(each, dict)), logs)
            self.events.append(
                f"{name} {[n for n in args if isinstance(n, int)]} {sorted(logs or ())}"
            )

        return note


class Hooked(keras.utils.PyDataset):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index * 5 : index * 5 + 5], Y[index * 5 : index * 5 + 5]

    def on_epoch_begin(self):
        self.events.append("data begins")

    def on_epoch_end(self):
        self.events.append("data ends")


class Doubling(keras.Sequential):
    """Prepares its data in its own `fit` and `evaluate`, as a keras-hub task does."""

    def fit(self, x, y, **options):
        return super().fit(x["raw"] * 2, y, **options)

    def evaluate(self, x, y, **options):
        options.pop("_use_cached_eval_dataset", None)
        return super().evaluate(x["raw"] * 2, y, **options)


class Preprocessing(keras.Sequential):
    """As in later releases of keras-hub: `fit` prepares the validation data too."""

    def fit(self, x, y, validation_data, **options):
        held_out = validation_data[0] * 2, validation_data[1]
        return super().fit(x * 2, y, validation_data=held_out, **options)

    def evaluate(self, x, y, **options):
        is_prepared = options.get("_use_cached_eval_dataset")
        return super().evaluate(x if is_prepared else x * 2, y, **options)


class Flowing(Hooked):
    """Like what `ImageDataGenerator.flow` returns, it is an endless iterator too."""

    def __iter__(self):
        return self

    def __next__(self):
        return self[0]


def same_as_stock(c):
    """Under parameter server a batch hook makes the steps go in order."""
    recorder = Recorder()
    quiet = {"verbose": 0, "callbacks": [recorder]}
    model = compiled(c, metrics=["mae"])
    history = model.fit(X, Y, BATCH, 2, shuffle=False, validation_split=0.2, **quiet)
    results = [history.history, history is model.history, history.params["steps"]]
    results += [model.evaluate(X, Y, steps=2, **quiet), model.predict(X, BATCH, **quiet)]
    model.fit(Hooked(recorder.events), epochs=2, batch_size=99, shuffle=False, **quiet)
    own = compiled(c, lambda: same_start(Doubling([keras.Input((4,)), layers.Dense(1)])))
    raw = {"raw": X}
    results.append(own.fit(raw, Y, validation_data=(raw, Y), shuffle=False, **quiet).history)
    own = compiled(c, lambda: same_start(Preprocessing([keras.Input((4,)), layers.Dense(1)])))
    results.append(own.fit(X, Y, validation_data=(X, Y), epochs=2, shuffle=False, **quiet).history)
    named = collections.namedtuple("Split", "x y")(X, Y)
    results.append(model.fit(Flowing([]), shuffle=False, validation_data=named, **quiet).history)
    return {"results": results, "weights": model.get_weights(), "events": recorder.events}


def grouped_steps_and_limits(c):
    recorder = Recorder()
    quiet = {"verbose": 0, "callbacks": [recorder]}
    model = compiled(c, steps_per_execution=4)
    model.fit(X, Y, 3, shuffle=False, validation_data=(X, Y), **quiet)
    model.predict(X, 3, **quiet)
    keras.config.set_max_epochs(1)
    keras.config.set_max_steps_per_epoch(4)
    try:
        with warnings.catch_warnings(action="ignore"):
            model.fit(X, Y, 3, epochs=5, shuffle=False, **quiet)
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)
    loss = model.train_on_batch(X[:6], Y[:6])
    return {"results": [float(loss)], "weights": model.get_weights(), "events": recorder.events}


def backup_and_restore(c):
    def run(folder, crash=None, **options):
        steps, model = [], compiled(c, optimizer=lambda: keras.optimizers.Adam(0.05))

        def count(batch, logs):
            steps.append(batch)
            if len(steps) == crash:
                raise Crash

        callbacks = [keras.callbacks.BackupAndRestore(str(c.folder / folder), **options)]
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=count))
        error_of(lambda: model.fit(X, Y, 3, 3, 0, callbacks, shuffle=False))
        return len(steps), np.concatenate([w.ravel() for w in model.get_weights()])

    runs = {"whole": run("whole"), "crashed": run("parts", 10, save_freq=4)}
    runs["resumed"] = run("parts", save_freq=4, delete_checkpoint=False)
    return runs, sorted(path.name for path in c.folder.iterdir())


def backup_of_stock_keras(c):
    def run(model, epochs):
        backup = keras.callbacks.BackupAndRestore(str(c.folder), delete_checkpoint=False)
        return model.fit(X, Y, BATCH, epochs, 0, [backup], shuffle=False).epoch, model.get_weights()

    stock, whole = dense(), dense()
    for model in (stock, whole):
        model.compile(keras.optimizers.SGD(0.1), "mse")
    run(stock, 2)
    whole.fit(X, Y, BATCH, 3, 0, shuffle=False)
    return *run(compiled(c), 3), whole.get_weights()


def no_trace_and_no_retrace(c):
    calls = []

    class Counting(layers.Layer):
        def call(self, x):
            calls.append(1)
            return x

    model, counts = compiled(c, lambda: dense(Counting())), []
    for _ in range(7):
        model.fit(X, Y, verbose=0)
        model.evaluate(X, Y, verbose=0)
        model.predict(X, verbose=0)
        counts.append(len(calls))
    plain = compiled(c)
    plain.fit(X, Y, verbose=0)
    with su.output_path(c.folder / "export", c.strategy) as path:
        plain.export(path)
    stored = [pickle.dumps(plain), (c.folder / "export/saved_model.pb").read_bytes()]
    copies = [pickle.loads(stored[0]), copy.deepcopy(plain), keras.models.clone_model(plain)]
    return (
        counts,
        stored,
        [name for each in copies for name in vars(each) if "strategy_utils" in name],
    )


def whose_methods(c):
    def lines_of(scope):
        with scope:
            model = dense()
            model.compile("sgd", "mse")
        with Messages() as lines:
            model.fit(X[:12], Y[:12], 6, verbose=0)
        return lines

    scopes = {"ours": c.scope(), "bare": c.strategy.scope(), "none": su.strategy_scope(None)}
    found = {name: lines_of(scope) for name, scope in scopes.items()}
    model = compiled(c)
    shared_out = c.strategy.experimental_distribute_dataset(
        tf.data.Dataset.from_tensor_slices((X[:12], Y[:12])).batch(6)
    )
    found["fallback"] = warnings_of(lambda: model.fit(shared_out, verbose=0, shuffle=False))
    found["steps"] = int(model.optimizer.iterations.numpy())
    with_scalar = tf.data.Dataset.from_tensors((X, Y, 1.0))
    found["refused"] = error_of(lambda: model.fit(with_scalar, verbose=0))
    found["uneven"] = error_of(lambda: model.train_on_batch(X, Y[1:]))
    with su.strategy_scope(su.get_strategy("one_device")):
        found["mixed"] = error_of(lambda: (model.compile("sgd", "mse"), model.fit(X, Y)))
    found["mixed outside"] = error_of(lambda: model.fit(X, Y))
    return found


def own_step(c):
    return error_of(lambda: su.function(tf.abs)(X))


class OwnLoop(keras.Sequential):
    def make_train_function(self, force=False):
        self.was_asked = True
        return super().make_train_function(force)


def one_device_by_default(c):
    """What a script had with no strategy, it still has."""
    with c.scope():
        is_plain = not tf.distribute.has_strategy()
        table = su.ShardedEmbedding(6, 1)
        sharded = keras.Sequential([keras.Input((), dtype="int64"), table])
    sharded.compile("adam", "mse")
    sharded.fit(CLASSES, Y, verbose=0)
    sharded.train_on_batch(CLASSES, Y)

    model = compiled(c, optimizer=keras.optimizers.Adam, jit_compile=True)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(X))
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    model.fit(X, Y, verbose=0)
    own = compiled(c, lambda: OwnLoop([keras.Input((4,)), layers.Dense(1)]))
    own.fit(X, Y, verbose=0)
    return {
        "the scope has no strategy": is_plain,
        "steps of fit and train_on_batch": int(sharded.optimizer.iterations),
        "steps of a tape and fit": int(model.optimizer.iterations),
        "steps of its own train function": int(own.optimizer.iterations),
        "jit_compile": model.jit_compile,
        "make_train_function was called": own.was_asked,
    }


def sigterm_with_a_backup(c):
    def terminate(batch, logs):
        if batch == 3:
            signal.raise_signal(signal.SIGTERM)

    backup = keras.callbacks.BackupAndRestore(str(c.folder))
    stopping = keras.callbacks.LambdaCallback(on_train_batch_end=terminate)
    code, recorder = None, Recorder()
    try:
        compiled(c).fit(X, Y, 3, 1, 0, [backup, stopping])
    except su.Preempted as stop:
        code = stop.code
    compiled(c).fit(X, Y, 3, 1, 0, [backup, recorder])
    begun = [event for event in recorder.events if event.startswith("train_batch_begin")]
    return {"exit code": code, "batches after resuming": begun}


def what_scripts_do_around_fit(c):
    found = {}

    class Scaling(layers.Layer):
        factor = 1.0

        def call(self, x):
            tf.summary.scalar("mean", tf.reduce_mean(x), step=0)
            return x * self.factor

    scaling = Scaling(name="scaling")
    model = compiled(c, lambda: keras.Sequential([keras.Input((4,)), scaling, dense()], name="m"))
    with tf.summary.create_file_writer(str(c.folder)).as_default():
        model.fit(X, Y, BATCH, verbose=0, shuffle=False)
    records = tf.data.TFRecordDataset(list(map(str, c.folder.iterdir()))).as_numpy_iterator()
    events = map(tf.compat.v1.Event.FromString, records)
    found["tags"] = [value.tag for event in events for value in event.summary.value]

    found["results"] = [model.predict(X, verbose=0)]
    scaling.factor = 2.0
    model.make_predict_function(force=True)
    with ThreadPoolExecutor(4) as pool:
        found["results"] += pool.map(lambda n: model.predict(X[: n + 1], verbose=0), range(12))
    found["activity"] = job_of(c.strategy).health.stalls.activity
    return found


def odd_values(c):
    model = compiled(c)
    odd = {"initial_epoch": -3, "validation_split": float("nan"), "batch_size": 10**30}
    return {
        name: error_of(functools.partial(model.fit, X, Y, **{name: value}))
        for name, value in odd.items()
    }
