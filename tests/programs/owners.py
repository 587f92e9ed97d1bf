"""Cases in which several calls, or several jobs, come to one folder."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.checkpoint import bundles, files, schedule
from tests.programs.common import TOKENS, Messages, X, Y, compiled, dense, error_of, keras, layers
from tests.programs.operating import flat
from tests.programs.resuming import Crash
from tests.programs.stored_runs import table_model

Backup = keras.callbacks.BackupAndRestore


def crash_at(when):
    def begin(epoch, logs):
        if epoch == when:
            raise Crash

    return keras.callbacks.LambdaCallback(on_epoch_begin=begin)


def phases(c, folder, crash, freezes=True):
    def first_model():
        model = dense()
        model.layers[1].trainable = not freezes
        return model

    model, how = compiled(c, first_model, lambda: keras.optimizers.Adam(0.05)), {"shuffle": False}
    c.fit(model, X, Y, epochs=2, callbacks=[Backup(folder)], **how)
    model.layers[1].trainable = True
    with c.scope():
        model.compile(keras.optimizers.Adam(0.01), "mse")
    c.fit(model, X, Y, initial_epoch=2, epochs=6, callbacks=[Backup(folder), crash], **how)
    return flat(model)


def lower_rate(c, folder, crash):
    return phases(c, folder, crash, freezes=False)


def folds(c, folder, crash):
    found = []
    for fold in range(2):
        rest = np.arange(16) % 4 != fold
        data = tf.data.Dataset.from_tensor_slices((X[:16][rest], Y[:16][rest])).batch(6)
        log = keras.callbacks.CSVLogger(f"{folder}.csv", append=True)
        callbacks = [Backup(folder), log, crash if fold else crash_at(None)]
        c.fit(model := compiled(c), data, epochs=5, callbacks=callbacks)
        found.append(flat(model))
    return np.array(found)


def swapped_averages(c, folder, crash):
    model = compiled(c, optimizer=lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9))
    callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True), Backup(folder), crash]
    c.fit(model, X, Y, epochs=6, shuffle=False, callbacks=callbacks)
    return flat(model)


def shared_backup(c):
    """For each script: its result unbroken, and after a crash before epoch 5 of its last call."""
    found = {}
    for script in (phases, lower_rate, folds, swapped_averages):
        folder = c.folder / script.__name__
        whole = script(c, str(c.folder / "whole"), crash_at(None))
        with contextlib.suppress(Crash):
            script(c, str(folder), crash_at(4))
        with Messages() as lines:
            resumed = script(c, str(folder), crash_at(None))
        found[script.__name__] = whole, resumed, "\n".join(lines), folder.exists()
    rows = (c.folder / "folds.csv").read_text().split()
    return found, "".join(row[0] for row in rows if row[0].isdigit())


def other_calls(c):
    """What becomes of a second call in a `model_dir`: its error, or else its log."""
    order, slices = np.random.default_rng(0).permutation(12), tf.data.Dataset.from_tensor_slices
    x, y = X[:12], Y[:12]

    def write_files(name, *texts):
        (c.folder / name).mkdir()
        for number, text in enumerate(texts):
            (c.folder / name / f"{number}.txt").write_text(text)
        lines = tf.data.TextLineDataset(sorted(map(str, (c.folder / name).iterdir())))
        return lines.map(lambda line: (tf.fill([4], tf.strings.to_number(line)), [1.0])).batch(2)

    def fold(number):
        kept = slices((X, Y)).enumerate().filter(lambda index, _: index % 3 != number)
        return kept.map(lambda _, example: example).batch(4)

    def fit(folder, *data, rate=0.1, epochs=2, **options):
        model = compiled(c, optimizer=lambda: keras.optimizers.SGD(rate))
        with Messages() as lines:
            error = error_of(
                lambda: c.fit(model, *data, epochs=epochs, model_dir=c.folder / folder, **options)
            )
        return "\n".join(lines) if error == "nothing was raised" else error

    fit("arrays", x, y)
    fit("dataset", slices((x, y)).shuffle(12, seed=1).batch(4))
    fit("filter", fold(0))
    fit("files", write_files("here", "1\n2\n", "3\n4\n"))
    fit("unfinished", x, y, callbacks=[crash_at(1)])
    return {
        "returned": [
            fit("arrays", x[order], y[order], batch_size=5),
            fit("dataset", slices((x[order], y[order])).shuffle(5).batch(3).prefetch(1)),
            fit("filter", fold(0)),
            fit("files", write_files("moved", "1\n2\n", "3\n4\n")),
        ],
        "a finished run on other data": [
            fit("arrays", x + 0.1, y),
            fit("arrays", x[order], y),
            fit("arrays", X, Y),
            fit("dataset", slices((x * 2, y)).batch(4)),
            fit("dataset", slices((x, y)).map(lambda x, y: (x * 2, y)).batch(4)),
            fit("filter", fold(1)),
            fit("files", write_files("other", "1\n2\n", "3\n5\n")),
        ],
        "a finished run with another optimizer learning_rate (0.1 there, 0.2 here)": [
            fit("arrays", x, y, rate=0.2)
        ],
        "an unfinished run on other data": [fit("unfinished", X[4:], Y[4:])],
        "Resuming from": [fit("unfinished", X, Y), fit("arrays", X[5:], Y[5:], epochs=3)],
    }


def users_files(c):
    """The names that are left after a backup, and the epochs in a log after a script's rerun."""
    best = keras.callbacks.ModelCheckpoint(str(c.folder / "out/checkpoints/best.keras"))
    c.fit(compiled(c), X, Y, callbacks=[Backup(str(c.folder / "out")), best])
    for _ in range(2):
        model, log = compiled(c), keras.callbacks.CSVLogger(str(c.folder / "log.csv"), append=True)
        for first in (0, 2):
            options = {"callbacks": [log], "model_dir": c.folder / "phases"}
            c.fit(model, X, Y, initial_epoch=first, epochs=first + 2, **options)
    epochs = [row.split(",")[0] for row in (c.folder / "log.csv").read_text().split()]
    return {"left": [path.name for path in (c.folder / "out").rglob("*")], "logged epochs": epochs}


def lost_folder(c):
    """The error or log of a job whose folder is removed, and meanwhile perhaps used by another."""

    def job(name, meanwhile):
        def end(epoch, logs):
            if epoch == 1:
                shutil.rmtree(c.folder / name)
                meanwhile(c.folder / name)
            locks.append((c.folder / name / "job.lock").exists())

        locks, options = [], {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=end)]}
        with Messages() as lines:
            error = error_of(
                lambda: c.fit(compiled(c), X, Y, epochs=3, model_dir=c.folder / name, **options)
            )
        names = sorted(path.name for path in (c.folder / name).glob("checkpoints/*"))
        log = "\n".join(lines)
        return {"error": error, "log": log, "locked after each epoch": locks, "checkpoints": names}

    with contextlib.ExitStack() as stack:
        return [
            job("alone", lambda folder: None),
            job("live", lambda path: stack.enter_context(files.Checkpoints(str(path)).locked())),
            job("ended", lambda folder: c.fit(compiled(c), X, -Y, model_dir=folder)),
        ]


def large_and_damaged(c):
    def fit():
        with Messages() as lines:
            error = error_of(lambda: c.fit(compiled(c), X, Y, epochs=2, model_dir=c.folder))
        return {"error": error, "log": "\n".join(lines)}

    fit()
    (tensors,) = c.folder.glob("checkpoints/*-00002/*.data-*")
    tensors.write_bytes(bytes(len(tensors.read_bytes())))
    held, bundles.HELD_BYTES = bundles.HELD_BYTES, 0
    try:
        return fit(), fit(), tensors.exists()
    finally:
        bundles.HELD_BYTES = held


def saved_by_the_clock(c):
    def stop(batch, logs):
        if batch == 2:
            raise Crash

    seconds, schedule.SAVE_SECONDS = schedule.SAVE_SECONDS, 0
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
    error_of(lambda: c.fit(compiled(c), X, Y, 2, callbacks=callbacks, model_dir=c.folder))
    schedule.SAVE_SECONDS = seconds
    return len(list(c.folder.glob("checkpoints/*-00000")))


def vector_history(c):
    """The number of arrays in each checkpoint, and the history as it was and as it is resumed."""

    def fit():
        model = compiled(c, metrics=lambda: [keras.metrics.Precision(thresholds=[0.2, 0.7])])
        model.layers[-1].activation = keras.activations.sigmoid
        return c.fit(model, X, Y > 1, epochs=4, model_dir=c.folder).history

    histories, store = [fit(), fit()], files.Checkpoints(str(c.folder))
    return [len(stored.state["arrays"]) for stored in store.readable()], histories


def swapped_disks(c):
    c.fit(compiled(c), X, Y, model_dir=c.folder / str(c.rank))
    with Messages() as lines:
        c.fit(compiled(c), X, Y, model_dir=c.folder / str(1 - c.rank))
    return "\n".join(lines)


def traced_otherwise(c):
    """The errors of calls that take one run further, each traced otherwise than the last."""

    def make():
        tokens = keras.Input((5,), dtype="int64")
        x = layers.Embedding(6, 4, mask_zero=True)(tokens)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(1, 2)(x, x))
        x = layers.BatchNormalization()(layers.Dropout(0.1)(layers.GRU(3)(x)))
        return keras.Model(tokens, layers.Dense(1, "gelu", activity_regularizer="l2")(x))

    def fit(strategy, epochs, rows, margin=0.3):
        c.strategy = strategy
        model = compiled(c, make, loss=lambda y, p: tf.nn.relu(tf.abs(y - p) - margin) / rows)
        data = tf.data.Dataset.from_tensor_slices((TOKENS, Y)).batch(rows, drop_remainder=rows == 8)
        return error_of(lambda: c.fit(model, data, epochs=epochs, model_dir=c.folder))

    several = c.strategy
    return [fit(None, 1, 6), fit(several, 2, 8), fit(None, 3, 8), fit(None, 4, 5, margin=0.4)]


def restored_table(c):
    """A table on the chief's disk, read by every task, and by the chief as if alone."""
    folder = c.folder / str(c.rank)
    trained = compiled(c, table_model, lambda: keras.optimizers.Adagrad(0.1))
    c.fit(trained, TOKENS, Y, model_dir=folder)
    with c.scope():
        models = [table_model()]
    models += [table_model()] * (not c.rank)
    for model in models:
        su.restore(model, folder)
    restored = [model.get_weights() for model in models]
    return trained.get_weights(), restored, error_of(lambda: su.restore(models[0], folder, 7))


def table_of_one_device(c):
    """A checkpoint that one device wrote, read under the strategy and without it."""
    with c.scope():
        models = [table_model()]
    models.append(table_model())
    for model in models:
        su.restore(model, Path(__file__).parents[1] / "stored/format3/keras3/table")
    return [model.get_weights() for model in models]
