"""Loops of the user's own, as tutorials write them. The reference has `tf.function`."""

import collections
import contextlib
import functools
import gc
import random
import weakref
from unittest import mock

import cloudpickle
import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.api import own_loops
from strategy_utils.training.runners import graph_loop
from tests.programs import accelerators
from tests.programs.common import (
    KERAS_3,
    TOKENS,
    Messages,
    X,
    Y,
    dense,
    error_of,
    keras,
    layers,
    same_start,
)

optimizers = keras.optimizers
IMAGES = np.random.default_rng(2).normal(size=(17, 4, 4, 1)).astype("float32")
NOISE = np.random.default_rng(3).normal(size=(17, 3)).astype("float32")


def adam(rate=0.01, **options):
    """With the usual epsilon, a gradient that is zero but for rounding would be a whole step."""
    return optimizers.Adam(rate, epsilon=0.01, **options)


def dropout():
    """Keras 2's draws are not one device's."""
    return layers.Dropout(0.3 if KERAS_3 else 0.0, seed=1)


def in_batches(*arrays, size=6):
    """Of 17 rows, the last batch is short."""
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)


def descend(optimizer, tape, loss, weights):
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def loop(case):
    """The case gets the decorator to use, and its result comes with what was logged."""

    @functools.wraps(case)
    def run(c):
        keras.utils.set_random_seed(1)
        with Messages() as lines:
            result = case(c, tf.function if c.stock else su.function)
        return {"result": tf.nest.map_structure(_as_array, result), "lines": lines}

    return run


def _as_array(value):
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


@loop
def dcgan(c, function):
    """Two tapes, BatchNorm and dropout. The optimizers and one metric are outside the scope."""
    with c.scope():
        generator = keras.Sequential(
            [
                keras.Input((3,)),
                layers.Dense(8, use_bias=False),
                layers.Reshape((2, 2, 2)),
                layers.BatchNormalization(),
                layers.Conv2DTranspose(1, 2, 2, activation="tanh"),
            ]
        )
        critic = keras.Sequential([layers.Conv2D(2, 2), dropout(), layers.Flatten()])
        critic.add(layers.Dense(1))
        total = keras.metrics.Sum()
    mean, entropy = keras.metrics.Mean(), keras.losses.BinaryCrossentropy(from_logits=True)
    for_generator, for_critic = adam(clipnorm=0.1), adam()

    @function
    def train_step(images, noise):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            real = critic(images, training=True)
            fake = critic(generator(noise, training=True), training=True)
            fooled = entropy(tf.ones_like(fake), fake)
            caught = entropy(tf.ones_like(real), real) + entropy(tf.zeros_like(fake), fake)
        descend(for_generator, first, fooled, generator.trainable_variables)
        descend(for_critic, second, caught, critic.trainable_variables)
        mean.update_state(fooled)
        total.update_state(real)
        return total.result()

    seen = []
    for _ in range(2):
        seen += [train_step(*batch) for batch in in_batches(IMAGES, NOISE)]
        total.update_state(1.0)
        seen += [mean.result(), total.result()]
        mean.reset_state()
        total.reset_state()
    return [seen, generator.get_weights(), critic.get_weights(), for_critic.iterations]


@loop
def gradient_penalty(c, function):
    """A critic's several updates in one call, with a gradient of a gradient, and a scalar."""
    with c.scope():
        critic, optimizer = dense(), optimizers.SGD(0.05, momentum=0.5, global_clipnorm=1.0)

    @function
    def train_step(real, fake, weight):
        for turn in range(2):
            share = tf.random.stateless_uniform([tf.shape(real)[0], 1], [turn, 7])
            between = real + share * (fake - real)
            with tf.GradientTape() as tape:
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    score = critic(between)
                slope = tf.norm(inner.gradient(score, between), axis=1)
                loss = tf.reduce_mean(critic(fake)) - tf.reduce_mean(critic(real))
                loss += weight * tf.reduce_mean((slope - 1) ** 2)
            descend(optimizer, tape, loss, critic.trainable_weights)
        return {"loss": loss, "slopes": slope}

    seen = [train_step(X[i : i + 5], X[:5] * 2, np.float32(i)) for i in range(3)]
    return [seen, critic.get_weights()]


@loop
def autoencoder(c, function):
    """The model and the optimizer are arguments, and a second step is nested in the first."""

    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = layers.Dense(4), layers.Dense(4)

        @function
        def decode(self, z):
            return self.decoder(z)

    def loss_of(model, x):
        mean, spread = tf.split(model.encoder(x), 2, axis=1)
        if KERAS_3:
            noise = keras.random.normal(mean.shape)
        else:
            noise = tf.random.stateless_normal(mean.shape, [1, 2])
        error = (model.decode(mean + noise * tf.exp(spread / 2)) - x) ** 2
        return tf.reduce_mean(error) + tf.reduce_mean(mean**2 + tf.exp(spread) - spread)

    @function
    def train_step(model, x, optimizer):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x)
        descend(optimizer, tape, loss, model.trainable_variables)

    with c.scope():
        model, optimizer = Autoencoder(), adam()
    for (x,) in in_batches(X):
        assert train_step(model, x, optimizer) is None
    return [model.trainable_variables, model.decode(X[:3, :2]), random.random()]


@loop
def actor_critic(c, function):
    """A method, a loop over the rows, a target network, and a temperature outside the scope."""

    class Agent:
        def __init__(self):
            self.log_alpha = tf.Variable(-1.0)
            with c.scope():
                self.actor, self.critic, self.target = dense(), dense(), dense()
                self.optimizer = adam()

        @function(reduce_retracing=True)
        def update(self, states, rewards):
            returns, running = tf.TensorArray(tf.float32, tf.shape(rewards)[0]), 0.0
            for i in tf.range(tf.shape(rewards)[0]):
                running = rewards[-1 - i] + 0.9 * running
                returns = returns.write(i, running)
            returns = returns.stack()[::-1, None] + self.target(states)
            returns = (returns - tf.reduce_mean(returns)) / (tf.math.reduce_std(returns) + 0.1)
            with tf.GradientTape() as tape:
                values, actions = self.critic(states), self.actor(states)
                loss = tf.reduce_mean(actions * tf.stop_gradient(values - returns))
                loss += keras.losses.Huber()(returns, values) + tf.exp(self.log_alpha)
            weights = [*self.actor.trainable_weights, *self.critic.trainable_weights]
            descend(self.optimizer, tape, loss, [*weights, self.log_alpha])
            for slow, fast in zip(self.target.weights, self.critic.weights, strict=True):
                slow.assign(0.9 * slow + 0.1 * fast)
            return loss

    agent = Agent()
    seen = [agent.update(X[:rows], Y[:rows, 0]) for rows in (6, 9, 1, 4)]
    return [seen, agent.actor.get_weights(), agent.target.get_weights(), agent.log_alpha]


@loop
def contrastive(c, function):
    """Every row meets every other, arguments are nested, and the teacher is a moving average."""
    Views = collections.namedtuple("Views", "left right")
    with c.scope():
        student = keras.Sequential([keras.Input((4,)), layers.Dense(3, use_bias=False)])
        student.add(layers.BatchNormalization())
        optimizer, accuracy = adam(weight_decay=0.1), keras.metrics.SparseCategoricalAccuracy()
        scale = tf.Variable(2.0)
    average = tf.train.ExponentialMovingAverage(0.5)

    @function
    def step(batch, *, training):
        with tf.GradientTape() as tape:
            left, right = (
                tf.math.l2_normalize(student(x, training=training), 1) for x in batch["views"]
            )
            logits = scale * left @ tf.transpose(right) / batch["temperature"]
            labels = tf.range(len(logits))
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        if training:
            descend(optimizer, tape, loss, [*student.trainable_weights, scale])
            average.apply([scale])
        accuracy.update_state(labels, logits)
        return loss, Views(left, 3)

    seen = [
        step({"views": Views(X[i:][:8], X[i:][:8] + 0.3), "temperature": 0.5}, training=i < 3)
        for i in range(4)
    ]
    seen = [[loss, *views] for loss, views in seen]
    return [seen, student.get_weights(), accuracy.result(), average.average(scale)]


@loop
def without_keras(c, function):
    """Raw variables and a hand-written optimizer, all of them made in the first call."""

    class Linear(tf.Module):
        weights = None

        def __call__(self, x):
            if self.weights is None:
                self.weights = tf.Variable(tf.random.stateless_normal([x.shape[1], 1], [1, 2]))
                self.first = tf.Variable(self.weights, trainable=False)
            return x @ self.weights

    class Momentum:
        speeds = None

        def apply_gradients(self, gradients, weights):
            self.speeds = self.speeds or [tf.Variable(tf.zeros(w.shape)) for w in weights]
            for speed, gradient, weight in zip(self.speeds, gradients, weights, strict=True):
                weight.assign_sub(0.1 * speed.assign(0.5 * speed + gradient))

    model, optimizer, count = Linear(), Momentum(), tf.Variable(0)

    @function(input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1])])
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply_gradients(tape.gradient(loss, [model.weights]), [model.weights])
        if loss > 3:
            count.assign_add(1)
        return loss

    seen = [step(x, y=y) for x, y in in_batches(X, Y, size=8)]
    return [seen, step(X[:2].tolist(), Y[:2]), model.weights, model.first, count]


@loop
def style_transfer(c, function):
    """The argument is the variable that is trained, and no argument has rows."""
    with c.scope():
        extractor = same_start(keras.Sequential([keras.Input((4, 4, 1)), layers.Conv2D(2, 2)]))
    style, optimizer = extractor(IMAGES[:1]), adam(0.1)
    image = tf.Variable(IMAGES[1:2])

    def gram(features):
        return tf.einsum("bijc,bijd->bcd", features, features)

    @function()
    def train_step(image):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((gram(extractor(image)) - gram(style)) ** 2)
        descend(optimizer, tape, loss, [image])
        image.assign(tf.clip_by_value(image, -1, 1))

    for _ in range(3):
        train_step(image)
    return image


@loop
def other_tensors(c, function):
    """Ragged, sparse and string arguments and results, parts of unequal rows, and no rows."""
    with c.scope():
        table, optimizer = layers.Embedding(6, 2), optimizers.Adagrad(0.1)

    @function
    def train_step(tokens, counts, words):
        with tf.GradientTape() as tape:
            found = tf.ragged.map_flat_values(table, tokens)
            loss = tf.reduce_sum(found.flat_values**2) * tf.reduce_sum(counts.values)
        (gradient,) = tape.gradient(loss, table.trainable_weights)
        optimizer.apply_gradients([(gradient, table.trainable_weights[0])])
        return found, tf.strings.upper(words), gradient

    tokens, counts = tf.ragged.constant([[1, 2], [], [5, 1, 3]]), tf.sparse.from_dense(X[:3] ** 2)
    found, words, gradient = train_step(tokens, counts, np.array(["a", "b", "c"]))
    assert words.numpy().tolist() == [b"A", b"B", b"C"]
    distances = function(lambda a, b: tf.reduce_sum(a @ tf.transpose(b), 0))
    others = [distances(X[:4], X[:3]), distances(X[:0], X[:0])]
    return [found.to_tensor(), tf.convert_to_tensor(gradient), table.get_weights(), others]


@loop
def compiled_with_xla(c, function):
    with c.scope():
        model, optimizer = dense(layers.BatchNormalization()), optimizers.SGD(0.1, clipnorm=0.5)

    @function(jit_compile=True)
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        descend(optimizer, tape, loss, model.trainable_weights)
        return loss

    seen = [train_step(*batch) for batch in in_batches(X[:15], Y[:15], size=5)]
    return [seen, model.get_weights()]


@loop
def loss_scaling(c, function):
    with c.scope():
        model = dense()
        options = {"gradient_accumulation_steps": 2} if KERAS_3 else {}
        optimizer = keras.mixed_precision.LossScaleOptimizer(adam(use_ema=True, **options))

    @function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
            scaled = optimizer.scale_loss(loss) if KERAS_3 else optimizer.get_scaled_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_weights)
        gradients = gradients if KERAS_3 else optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

    return [[train_step(*batch) for batch in in_batches(X, Y, size=4)], model.get_weights()]


@loop
def sharded_table(c, function):
    """With plain SGD, updating only the rows that a batch touches changes nothing."""
    with c.scope():
        table = (layers.Embedding if c.stock else su.ShardedEmbedding)(6, 2)
        model = same_start(keras.Sequential([keras.Input((5,), dtype="int64"), table]))
        optimizer = optimizers.SGD(0.5)

    @function
    def train_step(tokens):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(tokens) - 1) ** 2)
        descend(optimizer, tape, loss, model.trainable_weights)
        return loss

    seen = [train_step(TOKENS[start:][:4]) for start in range(3)]
    return [seen, function(lambda tokens: model(tokens))(TOKENS[:3]), model.get_weights()]


def regression(c, function):
    """Returns a model, its optimizer, a metric, and a step that uses them all."""
    with c.scope():
        model, optimizer, total = dense(), optimizers.SGD(0.1, momentum=0.5), keras.metrics.Sum()

    @function
    def train_step(x, y, scale=1.0):
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_mean((model(x) - y) ** 2)
        descend(optimizer, tape, loss, model.trainable_weights)
        total.update_state(loss)
        return total.result()

    return model, optimizer, total, train_step


@loop
def changed_by_the_chief(c, function):
    model, optimizer, total, train_step = regression(c, function)
    changes = [
        lambda: model.set_weights([2 * weight for weight in model.get_weights()]),
        lambda: optimizer.learning_rate.assign(0.01),
        lambda: model.weights[0].assign(model.weights[0].numpy()[::-1]),
        total.reset_state,
    ]
    seen = []
    for change in changes:
        if c.rank == 0:
            change()
        seen.append(train_step(X[:8], Y[:8]))
    return [seen, model.get_weights()]


@loop
def run_eagerly(c, function):
    model, _, _, train_step = regression(c, function)
    tf.config.run_functions_eagerly(True)
    try:
        return [[train_step(X[:5], Y[:5]) for _ in range(2)], model.get_weights()]
    finally:
        tf.config.run_functions_eagerly(False)


@loop
def evaluated_between_steps(c, function):
    """Keras 3's `evaluate` moves into the strategy the weights that were made outside its scope."""
    with contextlib.nullcontext() if KERAS_3 else c.scope():
        backbone = dense()
    with c.scope():
        model = keras.Sequential([keras.Input((4,)), backbone])
        model.compile(loss="mse")
    optimizer = adam(0.1)

    @function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        descend(optimizer, tape, loss, model.trainable_weights)
        return loss

    return [[train_step(X[:8], Y[:8]), c.evaluate(model, X, Y)] for _ in range(3)]


@loop
def seeded_draws(c, function):
    """The batch is drawn in the step, by `tf.random` and by a generator from the scope."""
    with c.scope():
        model = keras.Sequential([keras.Input((2, 2)), layers.Flatten(), layers.Dense(1)])
        generator = tf.random.Generator.from_seed(1)
    optimizer = optimizers.RMSprop(0.01, epsilon=0.01)

    @function
    def train_step(y):
        noise = tf.random.normal([len(y), 2, 2]) * generator.uniform([len(y), 1, 1])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(noise) - y) ** 2)
        descend(optimizer, tape, loss, model.trainable_weights)
        return loss

    return [[train_step(Y[:6] + tf.random.normal([6, 1])) for _ in range(3)], model.get_weights()]


@loop
def resumed(c, function):
    """As in the recipe. The reference is not interrupted."""
    for stop in [6] if c.stock else [3, 6]:
        model, optimizer, _, train_step = regression(c, function)
        with c.scope():
            optimizer.build(model.trainable_weights)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        manager = tf.train.CheckpointManager(checkpoint, c.folder, max_to_keep=1)
        manager.restore_or_initialize()
        steps = range(int(optimizer.iterations.numpy()), stop)
        for step in steps:
            train_step(X[step:][:4], Y[step:][:4])
        if su.is_chief(c.strategy):
            manager.save()
    assert len(steps) == (6 if c.stock else 3)
    return [model.get_weights(), optimizer.iterations]


def own_statistics(c):
    """Returns the outputs of a `per_replica` BatchNorm, whose replicas each hold one value."""
    with c.scope():
        model = su.per_replica(keras.Sequential([keras.Input((1,)), layers.BatchNormalization()]))
    x = np.array([[1], [1], [5], [5]], "float32")
    return su.function(lambda x: model(x, training=True))(x).numpy().ravel().tolist()


def training_batch_norm(c):
    with c.scope():
        model = dense(layers.BatchNormalization())
    return error_of(lambda: su.function(lambda x: model(x, training=True))(X))


def workers_that_differ(c):
    _, optimizer, _, train_step = regression(c, su.function)
    train_step(X, Y)
    errors = {
        "values": error_of(lambda: train_step(X + c.rank, Y)),
        "rows": error_of(lambda: train_step(X[c.rank :], Y[c.rank :])),
        "number": error_of(lambda: train_step(X, Y, scale=1.0 + c.rank)),
        "call": error_of(lambda: (su.function(tf.abs) if c.rank else train_step)(X, Y)),
        "one fails": error_of(lambda: train_step(iter(X) if c.rank else X, Y)),
        "constant": error_of(lambda: su.function(lambda x: x * float(c.rank))(X)),
    }
    steps = int(optimizer.iterations.numpy())
    train_step(X, Y)
    return errors, steps, int(optimizer.iterations.numpy())


def mistakes(c):
    model, _, _, train_step = regression(c, su.function)
    batches = in_batches(X, Y)
    iterator, made = iter(batches), []

    def from_data(x):
        made[:] = made or [tf.Variable(tf.reduce_mean(x))]

    def after_a_write(x):
        model.weights[0].assign_add(tf.ones_like(model.weights[0]))
        made[:] = made or [tf.Variable(model.weights[0] * 1)]

    with tf.distribute.MirroredStrategy(c.strategy.extended.worker_devices).scope():
        foreign = tf.Variable(1.0)
    count = c.strategy.num_replicas_in_sync
    attempts = {
        "option": lambda: su.function(experimental_implements="x"),
        "dataset": lambda: train_step(batches, Y),
        "iterator": lambda: train_step(iterator, Y),
        "captured iterator": su.function(lambda: train_step(*next(iterator))),
        "distributed": lambda: train_step(
            *next(iter(c.strategy.experimental_distribute_dataset(batches)))
        ),
        "signature": lambda: su.function(tf.abs, [tf.TensorSpec([None])])(X),
        "new variables": lambda: su.function(lambda x: layers.Dense(1)(x))(X),
        "from data": lambda: su.function(from_data)(X),
        "after a write": lambda: su.function(after_a_write)(X),
        "other strategy": lambda: su.function(lambda x: x * foreign)(X),
        "replica count": lambda: su.function(lambda x: tf.reduce_sum(x) / count)(X),
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


def on_a_tpu(c):
    """The stand-in only traces. Returns whether each update of a weight follows a sum."""
    found = []

    def prepared(self, *args, real=graph_loop.Traced.prepared):
        real(self, *args)
        found.extend(accelerators.operations(self._traces[-1][1].graph))
        return lambda *_: None

    own_loops.run_under(c.strategy)
    with c.scope():
        model, optimizer = dense(), optimizers.Adam()

    @su.function
    def train_step(x, y, scale):
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_mean((model(x) - y) ** 2)
        descend(optimizer, tape, loss, model.trainable_weights)

    with mock.patch.object(graph_loop.Traced, "prepared", prepared):
        train_step(X[:8], Y[:8], tf.constant(2.0))
    on_cores = [op for op in found if "_tpu_replicate" in op.node_def.attr]
    return [accelerators.follows_a_sum(op) for op in on_cores if op.type.startswith("AssignSub")]


def undivided_updates(c):
    """Returns what is logged of each way to take a step."""
    model, optimizer, _, train_step = regression(c, su.function)
    forward = su.function(lambda x: model(x))

    def bare_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(X))
        descend(optimizer, tape, loss, model.trainable_weights)

    def taped():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(X))
        np.testing.assert_allclose(tape.gradient(loss, model.weights[-1]), [len(X)])

    actions = {
        "ours": lambda: train_step(X, Y),
        "set_weights": lambda: model.set_weights(model.get_weights()),
        "strategy.run": tf.function(lambda: c.strategy.run(bare_step)),
        "bare": bare_step,
        "bare again": bare_step,
        "taped": taped,
        "traced again": tf.function(lambda: forward(X)),
    }
    found = {}
    for name, action in actions.items():
        with Messages() as lines:
            action()
        found[name] = [line for line in lines if "not divided" in line]
    return found


def traces(c):
    """Returns how often Python runs for a call like an earlier one, and whether objects die."""
    runs = []

    class Scaler:
        @su.function
        def scaled(self, x, factor):
            """Its own words."""
            runs.append(factor)
            return x * factor

    scaler, ones, double = Scaler(), tf.ones([4]), su.function(lambda x: 2 * x)
    double(ones)
    scaler.scaled(ones, 2.0)
    runs.clear()
    found = {"again": float(scaler.scaled(ones + 1, 2.0)[0]), "runs": len(runs)}
    found["other number"] = float(scaler.scaled(ones, 3.0)[0])
    concrete = scaler.scaled.get_concrete_function(tf.TensorSpec([None]), 5.0)
    found |= {"concrete": float(concrete(ones)[0]), "doc": scaler.scaled.__doc__}
    found["pickled"] = float(cloudpickle.loads(cloudpickle.dumps(double))(ones)[0])
    reference = weakref.ref(scaler)
    del scaler, concrete
    gc.collect()
    return {**found, "is freed": reference() is None}
