"""Steps with static sizes, rows that broadcast, effects and XLA. The reference is stock Keras."""

import functools
import os
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import strategy_utils as su
from strategy_utils.partition import planner
from strategy_utils.partition.rules import RULES, elementwise
from tests.programs.common import (
    TOKENS,
    Messages,
    X,
    Y,
    compiled,
    dense,
    error_of,
    keras,
    layers,
    same_start,
    trained,
)
from tests.programs.sharing import same_as_stock


class WithLoss(keras.Model):
    """Its step minimises `function(model, batch)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.dense = function, layers.Dense(4)
        self.dense.build((None, 4))
        self.built = True

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.function(self, data)
        weights = self.dense.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"own": loss}


def minimised(c, function, rows=12, is_static=False, **options):
    model = compiled(c, lambda: same_start(WithLoss(function)), loss=None, **options)
    data = tf.data.Dataset.from_tensor_slices(X[:rows]).batch(6, drop_remainder=is_static)
    return trained(c, model, data, epochs=1)


class TwoViews(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = layers.Dense(3)
        self.encoder.build((None, 4))
        self.built = True

    def call(self, x):
        count = x.shape[0]
        views = self.encoder(tf.concat([x, x[:, ::-1]], 0))
        self.add_loss(tf.reduce_mean((views[:count] - views[count:]) ** 2))
        return views[:count]


@same_as_stock(rows=16)
def static_batch_size(c):
    model = compiled(c, lambda: same_start(TwoViews()), loss=None)
    return [trained(c, model, X[:16], None), c.predict(model, X[:16], batch_size=8)]


@same_as_stock(gathers="for the first row", rows=6, share=1)
def one_row_against_the_batch(c):
    def anchor(model, x):
        return tf.reduce_mean(tf.square(model.dense(x[:1]) - x))

    def loop(model, x):
        shapes = (tf.TensorShape([]), tf.TensorShape([None, 4]), tf.TensorShape([]))
        body = lambda i, z, total: (i + 1, z / 2 + x, total + tf.reduce_sum(z))  # noqa: E731
        total = tf.while_loop(lambda i, *_: i < 3, body, (0, x[:1], 0.0), shapes)[2]
        return tf.reduce_mean(model.dense(x) ** 2) * total / 10

    return [minimised(c, function, 7) for function in (anchor, loop)]


@same_as_stock(gathers="for the lookups and checks after a roll", rows=6)
def checks_and_lookups_on_both_sides_of_an_exchange(c):
    lookup = layers.IntegerLookup(vocabulary=[1, 2])

    def function(model, x):
        ids = tf.argmax(x, 1)
        hidden = tf.debugging.check_numerics(model.dense(x), "not finite")
        hidden = tf.debugging.check_numerics(hidden + tf.reverse(hidden, [0]), "not finite")
        tf.debugging.assert_less(hidden, 99.0)
        weights = lookup(ids) + lookup(tf.roll(ids, 1, 0))
        return tf.reduce_mean(hidden**2 * tf.cast(weights, "float32")[:, None])

    return minimised(c, function, 11)


@same_as_stock(declared=True)
def checks_and_lookups_in_a_declared_step(c):
    lookup = layers.IntegerLookup(vocabulary=[1, 2])

    def checked(x):
        x = tf.debugging.check_numerics(tf.map_fn(tf.tanh, x), "not finite")
        return x + tf.cast(lookup(tf.argmax(x, 1)), "float32")[:, None]

    middle = lambda: [layers.Lambda(checked, (3,)), layers.BatchNormalization(epsilon=0.5)]  # noqa: E731
    return trained(c, compiled(c, lambda: su.per_example(dense(*middle(), *middle()))), X, Y)


@same_as_stock(gathers="for the table", rows=6)
def table_that_the_step_writes(c):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def function(model, x):
        ids = tf.argmax(x, 1)
        seen = tf.reshape(table.lookup(ids), [-1]) + 1
        table.insert(ids, seen)
        return tf.reduce_mean(model.dense(x) ** 2 / seen[:, None])

    return [minimised(c, function, 17), table.lookup(tf.range(4, dtype=tf.int64)).numpy()]


@same_as_stock(gathers="for Python", rows=6)
def python_runs_once_in_a_process(c):
    numbers, seen = np.random.default_rng(5), []

    def draw():
        number = tf.numpy_function(lambda: np.float32(numbers.uniform(0, 2)), [], tf.float32)
        return tf.reshape(number, [])

    def function(model, x):
        tf.numpy_function(seen.extend, [x], [])
        hidden = model.dense(x) * tf.cond(model.optimizer.iterations >= 0, draw, lambda: 1.0)
        step = lambda i, z: (i + 1, tf.tanh(z) * draw())  # noqa: E731
        return tf.reduce_mean(tf.while_loop(lambda i, _: i < 2, step, (0, hidden))[1] ** 2)

    return [minimised(c, function), np.array(seen)]


def observed(c, is_observing):
    """Returns what a step prints and summarises."""
    path, folder = c.folder / f"printed.{c.rank}", c.folder / f"summaries.{c.rank}"
    writer = tf.summary.create_file_writer(str(folder))

    def function(model, x):
        hidden = model.dense(x)
        if is_observing:
            show = functools.partial(tf.print, summarize=-1, output_stream=f"file://{path}")
            show(tf.shape(x)[0], tf.reduce_max(hidden))
            tf.cond(tf.reduce_sum(x * x) > 0, lambda: show(model.optimizer.iterations), tf.no_op)
            with writer.as_default():
                tf.summary.scalar("mean", tf.reduce_mean(tf.sort(hidden, 0)[:2]), step=0)
        return tf.reduce_mean(hidden**2)

    result = minimised(c, function, 11)
    writer.close()
    events = [event for file in folder.iterdir() for event in EventFileLoader(str(file)).Load()]
    summaries = [tf.make_ndarray(x.tensor) for event in events for x in event.summary.value]
    printed = sorted(map(float, path.read_text().split())) if path.exists() else []
    return {"model": result, "printed": printed, "summaries": summaries}


def observed_on_every_task(c):
    return observed(c, True)


def observed_on_the_chief_alone(c):
    return observed(c, c.rank == 0)


def python_beside_a_variable_in_a_loop(c):
    with c.scope():
        total = tf.Variable(0.0)

    def function(model, x):
        def step(i):
            total.assign_add(
                tf.reshape(tf.numpy_function(lambda: np.float32(1), [], "float32"), [])
            )
            return [i + 1]

        tf.while_loop(lambda i: i < 2, step, [0])
        return tf.reduce_mean(model.dense(x))

    return error_of(lambda: minimised(c, function)), float(total.numpy())


@same_as_stock(gathers="for the other examples' labels", tolerance=1e-4)
def xla_with_uneven_batches(c):
    def contrastive(y, y_pred):
        scores = tf.matmul(y_pred, y, transpose_b=True)
        return tf.nn.softmax_cross_entropy_with_logits(tf.eye(tf.shape(y_pred)[0]), scores)

    def make():
        rest = [layers.Embedding(6, 16), layers.GlobalAveragePooling1D(), layers.Dense(4)]
        return same_start(keras.Sequential([keras.Input((5,), dtype="int32"), *rest]))

    return [
        trained(
            c,
            compiled(c, make, loss=contrastive, jit_compile=True),
            TOKENS[:n],
            X[:n],
            batch_size=7,
        )
        for n in (14, 17)
    ]


def traces_and_plans(c):
    """How often a step is traced and planned, and the shapes that it sees."""
    shapes = []

    def function(model, x):
        shapes.append(x.shape.as_list())
        return tf.reduce_mean(model.dense(x) ** 2)

    with mock.patch.object(
        planner.Planner, "plan", autospec=True, side_effect=planner.Planner.plan
    ) as plan:
        minimised(c, function, is_static=True)
    return {"shapes": shapes, "plans": plan.call_count}


def checked(c):
    """The log of a model's checked steps, and the error once a rule is broken."""

    def run():
        middle = [layers.BatchNormalization(), layers.Dropout(0.2)]
        model = compiled(c, lambda: dense(*middle, layers.Lambda(tf.cumsum, (3,))))
        trained(c, model, X, Y, validation_data=(X, Y))
        c.predict(model, X, batch_size=8)

    with mock.patch.dict(os.environ, STRATEGY_UTILS_CHECK="1"):
        with Messages() as lines:
            run()
        with mock.patch.dict(RULES, Cumsum=[elementwise.unary]):
            error = error_of(run)
    return {"log": [line for line in lines if "checked" in line], "error": error}
