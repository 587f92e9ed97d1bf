"""The runs that wrote `stored/format3`, each stopped by a crash after its seventh step."""

import tensorflow as tf

import strategy_utils as su
from tests.programs.common import TOKENS, X, Y, dense, keras, layers, same_start

CRASH_STEP = 7


class Crash(Exception):
    pass


def crash_after(steps):
    done = []

    def count(batch, logs):
        done.append(batch)
        if len(done) == steps:
            raise Crash

    return keras.callbacks.LambdaCallback(on_train_batch_end=count)


def table_model():
    table = su.ShardedEmbedding(6, 2)
    parts = [keras.Input((5,), dtype="int64"), table, layers.Flatten(), layers.Dense(1)]
    return same_start(keras.Sequential(parts))


def table(folder, crash=None, rate=0.1, rows=17):
    model = table_model()
    model.compile(keras.optimizers.Adam(rate), "mse", metrics=["mae"])
    options = {"model_dir": folder, "checkpoint_steps": 2, "callbacks": [crash_after(crash)]}
    return model, su.fit(model, TOKENS[:rows], Y[:rows], 5, 3, shuffle=False, verbose=0, **options)


def dataset(folder, crash=None):
    model = dense(kernel_regularizer=keras.regularizers.L2(0.01))
    model.compile(keras.optimizers.SGD(0.05, 0.5), keras.losses.Huber(0.5))
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(17, seed=3).batch(5)
    options = {"model_dir": folder, "checkpoint_steps": 2, "callbacks": [crash_after(crash)]}
    return model, su.fit(model, data, epochs=3, verbose=0, **options)


def backup(folder, crash=None, rate=0.05):
    model = dense()
    model.compile(keras.optimizers.SGD(rate), "mae")
    callbacks = [
        keras.callbacks.BackupAndRestore(str(folder)),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2),
        crash_after(crash),
    ]
    return model, su.fit(model, X, Y, 5, 3, shuffle=False, verbose=0, callbacks=callbacks)


def phases(folder, crash=None):
    model = dense()
    model.layers[1].trainable = False
    model.compile(keras.optimizers.SGD(0.1), "mse")
    options = {"model_dir": folder, "callbacks": [crash_after(crash)], "shuffle": False}
    su.fit(model, X, Y, 5, 1, verbose=0, checkpoint_steps=2, **options)
    model.layers[1].trainable = True
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model, su.fit(model, X, Y, 5, 3, 0, initial_epoch=1, checkpoint_steps=2, **options)
