"""Cases in which the tasks' scripts do different things to the model."""

import http.server
import os
import threading
from unittest import mock

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils._compat.keras import raw
from tests.programs.common import (
    KERAS_3,
    Messages,
    X,
    Y,
    compiled,
    dense,
    error_of,
    keras,
    layers,
    same_start,
)

HOW = {"batch_size": 8, "shuffle": False}


def own_error(model, x=X, y=Y):
    """Of this task's model, with no help from the others."""
    return float(np.mean((np.asarray(model(x)) - y) ** 2))


def state_of(model):
    variables = [*model.variables, *model.optimizer.variables]
    return [np.asarray(raw(variable)) for variable in variables]


def copies_in(lines):
    return [line for line in lines if "chief's values" in line]


def chief_loads_the_best(c):
    model, best = compiled(c), str(c.folder / f"{c.rank}.weights.h5")
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch < 3 else 0.9),
        keras.callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True),
    ]
    with Messages() as lines:
        history = c.fit(model, X, Y, epochs=4, validation_data=(X, Y), callbacks=callbacks, **HOW)
        if su.is_chief(c.strategy):
            model.load_weights(best)
        evaluated = c.evaluate(model, X, Y)
        wrong = np.abs(c.predict(model, X) - np.asarray(model(X))).max()
    return {
        "val_loss": history.history["val_loss"],
        "evaluated": evaluated,
        "loss of its own weights": own_error(model),
        "error of predict": wrong,
        "logged copies": len(copies_in(lines)),
    }


def chief_loads_a_frozen_layer(c):
    def make():
        model = dense()
        model.layers[1].trainable = False
        return model

    model = compiled(c, make)
    if su.is_chief(c.strategy):
        model.layers[1].set_weights([np.eye(4, 3), np.zeros(3)])
    return {"history": c.fit(model, X, Y, epochs=2, **HOW).history, "weights": model.get_weights()}


def chief_changes_a_large_table(c):
    """Each change keeps the table's norm, or nearly."""

    def make():
        table = layers.Embedding(40_001, 9)
        return same_start(keras.Sequential([keras.Input((1,), dtype="int32"), table]))

    def swapped(table):
        table[[3, 30_000]] = table[[30_000, 3]]

    def neighbours(table):
        table[7, [2, 3]] = table[7, [3, 2]]

    def last_bit(table):
        table[-1, -1] = np.nextafter(table[-1, -1], np.float32(1))

    model, ids, is_copied = compiled(c, make), np.array([[3], [7], [40_000]] * 2), {}
    (table,) = model.get_weights()
    for change in (swapped, neighbours, last_bit):
        change(table)
        if su.is_chief(c.strategy):
            model.set_weights([table])
        is_copied[change.__name__] = np.array_equal(c.predict(model, ids), table[ids])
    return is_copied


def each_adapts_on_its_share(c):
    share = slice(8 * c.rank, 8 * c.rank + 8)

    def make():
        normalization = layers.Normalization()
        normalization.adapt(X[share])
        return same_start(keras.Sequential([keras.Input((4,)), normalization, layers.Dense(1)]))

    model = compiled(c, make)
    return {"history": c.fit(model, X, Y, **HOW).history, "weights": [np.asarray(model(X))]}


def chief_alone_has_callbacks(c):
    def shrink(*_):
        model.set_weights([weight / 2 for weight in model.get_weights()])

    model = compiled(c, optimizer=lambda: keras.optimizers.SGD(0.1, momentum=0.5))
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
        keras.callbacks.LambdaCallback(on_epoch_end=shrink, on_train_end=shrink),
    ]
    mine = callbacks if su.is_chief(c.strategy) else []
    history = c.fit(model, X, Y, epochs=3, callbacks=mine, **HOW).history
    return {"history": {"loss": history["loss"]}, "weights": model.get_weights()}


def chief_alone_steers_the_loss(c):
    """The loss's weight is outside the model. It changes by epoch, by batch and between calls."""
    with c.scope():
        beta = tf.Variable(0.0, trainable=False)
    model = compiled(c, loss=lambda y, p: (y - p) ** 2 + beta * p**2)
    by_epoch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda i, _: beta.assign(i / 2))
    by_batch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda i, logs: beta.assign(i % 2)
    )
    is_chief, losses = su.is_chief(c.strategy), []
    for callback in (by_epoch, by_batch):
        losses += c.fit(model, X, Y, epochs=2, callbacks=[callback] * is_chief, **HOW).history[
            "loss"
        ]
    if is_chief:
        beta.assign(3.0)
    losses.append(c.evaluate(model, X, Y))
    return {"history": {"loss": losses}, "weights": model.get_weights()}


def constants_of_every_type(c):
    """By what differs between the tasks: the error."""

    def in_a_loop(p):
        return tf.while_loop(lambda i, _: i < 2 + c.rank, lambda i, p: (i + 1, p / 2), (0, p))[1]

    @tf.function
    def noise(seed):
        return tf.random.stateless_normal([], seed) * 0

    def error_with(change):
        return error_of(lambda: c.fit(compiled(c, loss=lambda y, p: (y - change(p)) ** 2), X, Y))

    first, second = [(0.25, 0.75), (0.75, 0.25)][c.rank]
    return {
        "integer": error_with(lambda p: p * tf.cast(tf.constant(2 + c.rank), p.dtype)),
        "integer in a loop": error_with(in_a_loop),
        "swapped": error_with(lambda p: first * p + second * tf.tanh(p)),
        "string": error_with(lambda p: p * tf.strings.to_number(str(c.rank))),
        "attribute": error_with(lambda p: tf.nn.leaky_relu(p, first)),
        "seed": error_with(lambda p: p + noise(tf.constant([c.rank, 1]) + 1)),
    }


def random_state_and_slots(c):
    model = compiled(c, lambda: dense(layers.Dropout(0.5)), keras.optimizers.Adam)
    c.fit(model, X, Y)
    if su.is_chief(c.strategy):
        model(X, training=True)
        for slot in model.optimizer.variables:
            if len(slot.shape):
                slot.assign(tf.ones(slot.shape))
    c.predict(model, X)
    seeds = [np.asarray(v) for v in model.variables if "seed" in v.name]
    return state_of(model), len(seeds) == KERAS_3


def changes_between_batches(c):
    def scaled_by(factor):
        def change(batch, logs):
            if c.rank:
                model.set_weights([weight * factor for weight in model.get_weights()])

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=change)
        with Messages() as lines:
            error = error_of(lambda: c.fit(model, X, Y, callbacks=[callback], **HOW))
        return error, copies_in(lines), state_of(model)

    model = compiled(c)
    return scaled_by(1 + 1e-6), scaled_by(2)


class Projected(layers.Layer):
    def __init__(self, matrix, **options):
        super().__init__(**options)
        self.matrix = matrix

    def call(self, x):
        return tf.matmul(x, self.matrix)


def fixed_values(c):
    """Each differs in its last entries only."""
    words = [f"w/{number}" for number in range(3000)]
    mine = [*words[:-2], *words[-2:][:: 1 - 2 * c.rank]]
    matrix = np.ones((4, 500), "float32")
    matrix[-1, -1] += c.rank
    rounded = np.ones((4, 500), "float32") * np.float32(1 + c.rank * 2e-7)

    def adapted():
        layer = layers.TextVectorization(output_sequence_length=1, name="terms")
        layer.adapt(["a b c", "b" if c.rank else "c"])
        return layer

    def error_with(make, x=X):
        def model():
            inputs = keras.Input(x.shape[1:], dtype=tf.as_dtype(x.dtype).name)
            return keras.Model(inputs, layers.Dense(1)(make()(inputs)))

        data = tf.data.Dataset.from_tensor_slices((x, Y)).batch(8)
        return error_of(lambda: c.fit(compiled(c, model), data))

    def lookup(vocabulary):
        return layers.StringLookup(vocabulary=vocabulary, output_mode="multi_hot", name="words")

    def floats(layer):
        return keras.Sequential([layer, layers.Rescaling(1.0)])

    def input_function(context):
        numbered = layers.StringLookup(vocabulary=mine)
        rows = tf.data.Dataset.from_tensor_slices((X, text)).batch(4)
        return rows.map(lambda x, word: (x, tf.cast(numbered(word), "float32")))

    text, edges = np.array([["a"]] * len(X), object), [*range(50), 50 + c.rank]
    return {
        "vocabulary": error_with(lambda: floats(lookup(mine)), text),
        "adapted vocabulary": error_with(lambda: floats(adapted()), text),
        "input function": error_of(lambda: c.fit(compiled(c), input_function)),
        "array": error_with(lambda: Projected(matrix, name="projected")),
        "tensor": error_with(lambda: Projected(tf.constant(matrix), name="projected")),
        "boundaries": error_with(lambda: floats(layers.Discretization(edges))),
        "set": error_with(lambda: floats(lookup(list(set(words)))), text),
        "rounded": error_with(lambda: Projected(rounded)),
    }


def writer_subclasses(c):
    own, calls, posts = c.folder / f"task{c.rank}", [], []
    own.mkdir()

    class Scored(keras.callbacks.CSVLogger):
        def on_epoch_end(self, epoch, logs):
            logs["score"] = [3, 1, 2, 2, 2][epoch]
            super().on_epoch_end(epoch, logs)

    class Pictures(keras.callbacks.TensorBoard):
        def on_epoch_end(self, epoch, logs):
            calls.append(len(c.predict(self.model, X)))
            super().on_epoch_end(epoch, logs)

    class Counted(keras.callbacks.ModelCheckpoint):
        def on_epoch_end(self, epoch, logs):
            calls.append("checkpoint")
            super().on_epoch_end(epoch, logs)

    class Monitor(keras.callbacks.RemoteMonitor):
        def on_epoch_end(self, epoch, logs):
            calls.append("monitor")
            super().on_epoch_end(epoch, logs)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    model, scored = compiled(c), Scored(str(own / "log.csv"))
    with (
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as server,
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        callbacks = [
            scored,
            keras.callbacks.EarlyStopping("score", mode="min", patience=1),
            Pictures(str(own / "board")),
            Counted(str(own / "{epoch}.weights.h5"), save_weights_only=True),
            Monitor(f"http://127.0.0.1:{server.server_port}"),
        ]
        history = c.fit(model, X, Y, epochs=5, callbacks=callbacks, **HOW)
        server.shutdown()
    files = sorted(path.name for path in own.iterdir())
    return {
        "epochs": history.epoch,
        "calls": calls,
        "files": files,
        "posts": len(posts),
        "keeps its file name": scored.filename == str(own / "log.csv"),
    }
