"""Losses, metrics and steps as users write them. The reference is stock Keras on one device."""

import numpy as np
import tensorflow as tf

import strategy_utils as su
from tests.programs.common import (
    BATCH,
    KERAS_3,
    TAGS,
    TOKENS,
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
from tests.programs.sharing import PERHAPS, same_as_stock

SGD = keras.optimizers.SGD


class Scale(keras.Model):
    """w * x"""

    def __init__(self, start=0.0):
        super().__init__()
        self.w = self.add_weight(name="w", shape=(), initializer=keras.initializers.Constant(start))

    def call(self, x):
        return self.w * x

    def descend(self, tape, loss, optimizer=None):
        weights = self.trainable_weights
        pairs = zip(tape.gradient(loss, weights), weights, strict=True)
        (optimizer or self.optimizer).apply_gradients(pairs)


def one_batch(c, make, labels, epochs=1, **options):
    """The last logs, and w, after steps on x = 1."""
    y = np.array(labels, "float32")[:, None]
    model = compiled(c, make, **options)
    history = c.fit(model, np.ones_like(y), y, batch_size=len(y), epochs=epochs, shuffle=False)
    return {"w": float(model.w.numpy()), **{k: v[-1] for k, v in history.history.items()}}


def masked_mean(y, y_pred):
    valid = tf.cast(y >= 0, "float32")
    return tf.reduce_sum(valid * (y - y_pred) ** 2) / tf.reduce_sum(valid)


class Decorated(Scale):
    @tf.function
    def train_step(self, data):
        return {"loss": self.inner(*data)}

    @tf.function
    def inner(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) - y) ** 2)
        self.descend(tape, loss)
        return loss


class Summing(Scale):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return tf.reduce_sum((y - y_pred) ** 2)


class Labelled(Scale):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return masked_mean(y, y_pred)


class MaskedStep(Scale):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = masked_mean(data[1], self(data[0]))
        self.descend(tape, loss)
        return {"loss": loss}


class EverySecond(Scale):
    def __init__(self):
        super().__init__()
        self.steps = tf.Variable(0, trainable=False)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        gradient = tape.gradient(loss, self.w)

        def update():
            self.optimizer.apply_gradients([(gradient, self.w)])

        tf.cond(self.steps.assign_add(1) % 2 == 0, update, lambda: None)
        return {"loss": loss}


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_weight(name="value", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(tf.abs(y_true - y_pred))))

    def result(self):
        return tf.convert_to_tensor(self.value)


def dice(y, y_pred):
    return 1 - 2 * tf.reduce_sum(y * y_pred, 0) / tf.reduce_sum(y + y_pred, 0)


@same_as_stock(gathers="for boolean_mask")
def small_programs(c):
    def kept_errors(y, y_pred):
        return tf.boolean_mask((y - y_pred) ** 2, y >= 0)

    # Each with what it must give, worked out by hand. Keras 2 logs no loss for two of them.
    programs = {
        "decorated": (one_batch(c, Decorated, [1, 1], epochs=6), {"w": 1 - 0.8**6}),
        "sum": (one_batch(c, Summing, [1, 1, 1, 1]), {"loss": 4, "w": 0.8}),
        "labelled": (one_batch(c, Labelled, [1, 1, 4, -1]), {"loss": 6, "w": 0.4}),
        "boolean_mask": (
            one_batch(c, Scale, [1, 1, 4, -1], loss=kept_errors),
            {"loss": 6, "w": 0.4},
        ),
        "masked step": (
            one_batch(c, MaskedStep, [1, 1, 1, 1, 7, -1, -1, -1]),
            {"loss": 10.6, "w": 0.44},
        ),
        "dice": (one_batch(c, lambda: Scale(0.5), [1, 0, 0, 0], loss=dice), {"loss": 2 / 3}),
        "maximum": (one_batch(c, Scale, [1, 2, 3, 4], metrics=lambda: [Largest()]), {"largest": 4}),
        "cond": (one_batch(c, EverySecond, [1, 1], epochs=2), {"w": 0.2}),
    }
    if not KERAS_3:
        del programs["sum"][1]["loss"], programs["labelled"][1]["loss"]
    return {name: {"found": found, "by hand": known} for name, (found, known) in programs.items()}


@same_as_stock()
def losses_over_the_batch_axis(c):
    losses = [keras.losses.CosineSimilarity(axis=0)]
    losses += [keras.losses.Dice(axis=0)] if KERAS_3 else []
    measures = lambda: [keras.metrics.PearsonCorrelation(axis=0)] if KERAS_3 else []  # noqa: E731
    return [
        trained(c, compiled(c, loss=loss, metrics=measures), X[:15], abs(Y[:15])) for loss in losses
    ]


@same_as_stock(gathers="for the loss's own loops", rows=4)
def connectionist_loss(c):
    def make():
        steps = [layers.Dense(12), layers.Reshape((4, 3))]
        return same_start(keras.Sequential([keras.Input((4,)), *steps]))

    model, labels = compiled(c, make, loss=keras.losses.CTC()), TAGS[:5, :2] % 2 + 1
    result = trained(c, model, X[:5], labels, batch_size=4)
    return [result, c.evaluate(model, X[:5], labels, batch_size=4)]


@same_as_stock(gathers="the state", rows=4)
def stateful_recurrence(c):
    def make():
        inputs = keras.Input((4, 1), batch_size=4)
        return same_start(keras.Sequential([inputs, layers.SimpleRNN(1, stateful=True)]))

    return trained(c, compiled(c, make), X[:8, :, None], Y[:8], batch_size=4)


def tower(width):
    return keras.Sequential([keras.Input((width,)), layers.Dense(3, activation="tanh")])


def in_batch_loss(logits, labels):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


class TwoTowers(keras.Model):
    """Its outputs pair the examples, so only its towers' calls can be divided."""

    def __init__(self):
        super().__init__()
        self.query, self.item = tower(2), tower(2)
        self.temperature = self.add_weight(name="temperature", shape=(), initializer="ones")

    def call(self, x):
        return tf.matmul(self.query(x[:, :2]), self.item(x[:, 2:]), False, True) * self.temperature

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return in_batch_loss(y_pred, tf.range(tf.shape(y_pred)[0]))


class GatheringTowers(TwoTowers):
    compute_loss = keras.Model.compute_loss

    def call(self, x):
        queries, items = self.query(x[:, :2]), su.all_gather(self.item(x[:, 2:]))
        logits = tf.matmul(queries, items, False, True) * self.temperature
        self.add_loss(in_batch_loss(logits, su.own_rows(tf.range(tf.shape(items)[0]))))
        self.add_loss(0.01 * tf.reduce_sum(tf.reduce_mean(items, 0) ** 2 + items**2))
        return tf.reduce_sum(queries - tf.reduce_mean(items, 0), 1, keepdims=True)


def built(kind):
    def make():
        model = kind()
        model(X)
        return same_start(model)

    return make


@same_as_stock(gathers="the items")
def in_batch_negatives(c):
    return [
        trained(c, compiled(c, built(TwoTowers), loss=None), X, Y),
        trained(c, model := compiled(c, built(GatheringTowers)), X, Y),
        c.predict(model, X, batch_size=BATCH),
        trained(c, compiled(c, built(GatheringTowers), loss=masked_mean), X, abs(Y)),
    ]


@same_as_stock(gathers="the items")
def retrieval_library(c):
    import keras_rs

    class Retrieval(TwoTowers):
        def __init__(self):
            super().__init__()
            self.remove = keras_rs.layers.RemoveAccidentalHits()
            self.mine = keras_rs.layers.HardNegativeMining(2)
            self.task = keras.losses.CategoricalCrossentropy(from_logits=True, reduction="sum")

        def call(self, x):
            return self.query(x[:, :2])

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            logits = tf.matmul(y_pred, self.item(x[:, 2:]), False, True) * self.temperature
            labels = tf.eye(tf.shape(logits)[0])
            logits, labels = self.mine(self.remove(logits, labels, y), labels)
            return self.task(labels, logits)

    return trained(c, compiled(c, built(Retrieval), loss=None), X[:16], TOKENS[:16, 0])


class Hinge(layers.Layer):
    """Its sum is zero until the outputs have grown."""

    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.nn.relu(x - 0.05)))
        return x


@same_as_stock()
def a_sum_that_starts_at_zero(c):
    def make():
        zeros = layers.Dense(1, kernel_initializer="zeros")
        return keras.Sequential([keras.Input((4,)), zeros, Hinge()])

    return [trained(c, compiled(c, make, loss=loss), X, abs(Y)) for loss in ("mse", masked_mean)]


class TwoScalers(keras.Model):
    """One optimizer is a sub-model's. Both losses are scaled before either is applied."""

    def __init__(self):
        super().__init__()
        self.first, self.second = tower(4), tower(4)
        self.second.compile(keras.mixed_precision.LossScaleOptimizer(SGD(0.1, 0.9)))

    def call(self, x):
        return self.first(x) + self.second(x)

    @su.per_example
    def train_step(self, data):
        parts = [(self.first, self.optimizer), (self.second, self.second.optimizer)]
        with tf.GradientTape(persistent=True) as tape:
            losses = [tf.reduce_mean((part(data[0]) - data[1]) ** 2) for part, _ in parts]
            scaled = [
                optimizer.scale_loss(loss) if KERAS_3 else optimizer.get_scaled_loss(loss)
                for (_, optimizer), loss in zip(parts, losses, strict=True)
            ]
        for (part, optimizer), loss in zip(parts, scaled, strict=True):
            gradients = tape.gradient(loss, part.trainable_weights)
            gradients = gradients if KERAS_3 else optimizer.get_unscaled_gradients(gradients)
            optimizer.apply_gradients(zip(gradients, part.trainable_weights, strict=True))
        return {"error": losses[0] + losses[1]}


@same_as_stock()
def two_scalers_and_a_resume(c):
    def model():
        return compiled(
            c, built(TwoScalers), lambda: keras.mixed_precision.LossScaleOptimizer(SGD(0.1))
        )

    saving = {} if c.stock else {"model_dir": c.folder}
    trained(c, model(), X, Y, epochs=1, **saving)
    return trained(c, model(), X, Y, **saving)


class Pooling(keras.Model):
    """Sums rows by their owners, as a graph network sums a molecule's atoms."""

    def __init__(self):
        super().__init__()
        self.each, self.head = layers.Dense(3, "tanh"), layers.Dense(1)

    def call(self, inputs):
        pooled = tf.math.unsorted_segment_sum(self.each(inputs["rows"]), inputs["owners"], BATCH)
        return self.head(pooled + inputs["extra"][:, :3])


class SemiSupervised(keras.Sequential):
    """Its step can be traced only with the sizes that its data has."""

    def train_step(self, data):
        (x, y), unlabelled = data
        with tf.GradientTape() as tape:
            found = self(tf.concat([x, unlabelled], 0), training=True)
            loss = tf.reduce_mean((found[: y.shape[0]] - y) ** 2)
            loss += tf.reduce_sum(found[y.shape[0] :] ** 2) / unlabelled.shape[0]
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"error": loss}


@same_as_stock(gathers="what they have computed of the whole batch")
def parts_with_different_numbers_of_rows(c):
    def graph(count):
        parts = {"extra": X[:BATCH], "owners": np.arange(count) % BATCH, "rows": -X[:count]}
        return tf.nest.map_structure(tf.constant, parts)

    def pooling():
        model = Pooling()
        model(graph(BATCH))
        return same_start(model)

    def semi_supervised():
        return SemiSupervised([keras.Input((4,)), dense(layers.BatchNormalization())])

    kinds = {"extra": (4,), "owners": (), "rows": (4,)}
    spec = {name: tf.TensorSpec([None, *kinds[name]], x.dtype) for name, x in graph(1).items()}
    graphs = tf.data.Dataset.from_generator(
        lambda: ((graph(count), Y[:BATCH]) for count in (11, 8, 5)),
        output_signature=(spec, tf.TensorSpec([None, 1])),
    ).apply(tf.data.experimental.assert_cardinality(3))
    model = compiled(c, pooling)
    found = [trained(c, model, graphs), c.predict(model, graphs)]
    model = compiled(c, semi_supervised, loss=None)
    slices = tf.data.Dataset.from_tensor_slices
    labelled, unlabelled = slices((X, Y)).batch(2, True), slices(-X).batch(5, True)
    return [*found, trained(c, model, tf.data.Dataset.zip((labelled, unlabelled)))]


def parts_that_come_to_differ(c):
    slices = tf.data.Dataset.from_tensor_slices
    data = tf.data.Dataset.zip((slices(X[:9]).batch(BATCH), slices(Y).batch(BATCH)))
    return error_of(lambda: c.fit(compiled(c), data))


class ForDistribute(keras.Sequential):
    def train_step(self, data):
        x, y = data
        context = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            errors = tf.reduce_sum((self(x) - y) ** 2, 1)
            loss = tf.nn.compute_average_loss(errors, global_batch_size=BATCH)
            loss += tf.reduce_mean(errors) / self.distribute_strategy.num_replicas_in_sync
            loss += tf.nn.scale_regularization_loss(tf.add_n(self.losses))
            loss += 0.1 * tf.reduce_max(context.all_gather(errors, 0))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.5)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"error": context.all_reduce("SUM", loss)}


@same_as_stock()
def written_for_tf_distribute(c):
    def make():
        return same_start(
            ForDistribute([keras.Input((4,)), layers.Dense(1, kernel_regularizer="l2")])
        )

    return trained(c, compiled(c, make), X, Y)


class Noisy(keras.Model):
    """It draws outside the call, keeps a tensor of the call, and counts outside the scope."""

    def __init__(self, total):
        super().__init__()
        self.encoder, self.decoder, self.count = tower(4), tower(3), lambda: total

    def call(self, x):
        self.code = self.encoder(x)
        return self.decoder(self.code)

    def train_step(self, x):
        noise = tf.random.normal(tf.shape(x), seed=5)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x + noise) - x[:, :3]) ** 2) + tf.reduce_max(self.code)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.count().assign_add(1.0)
        return {"error": loss}


@same_as_stock()
def noise_kept_tensors_and_outside_state(c):
    tf.random.set_seed(3)
    total = tf.Variable(0.0, trainable=False)
    model = compiled(c, built(lambda: Noisy(total)), loss=None)
    return [trained(c, model, X[:16], batch_size=BATCH), total.numpy()]


@same_as_stock(share=3 / 4)
def masks_strings_and_sparse_gradients(c):
    def make():
        tokens, word = keras.Input((5,), dtype="int64"), keras.Input((1,), dtype="string")
        x = layers.Embedding(6, 3, mask_zero=True)(tokens)
        x = layers.GRU(3, return_sequences=True, name="steps")(x)
        other = layers.Flatten(name="word")(layers.Embedding(4, 1)(layers.Hashing(4)(word)))
        return same_start(keras.Model([tokens, word], [x, other, layers.Dense(1)(other)]))

    def cross_entropy(y, logits):
        return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)

    model = compiled(
        c,
        make,
        lambda: keras.optimizers.AdamW(0.05, epsilon=1e-2, weight_decay=0.5),
        loss=[cross_entropy, masked_mean, None],
    )
    words = tf.constant([[f"word {i % 5}"] for i in range(len(X))])
    whole = tf.data.Dataset.from_tensor_slices(((TOKENS, words), (TAGS, abs(Y), Y)))
    return trained(c, model, as_input_function(c, whole.take(16), BATCH))


def as_input_function(c, examples, size):
    """Global batches of `size`, given as each replica's own uneven share of them."""
    if c.stock:
        return examples.batch(size)

    def own_batches(context):
        replicas = context.num_replicas_in_sync
        mine = replicas // context.num_input_pipelines
        parts = []
        for batch in examples.batch(size):
            rows = len(tf.nest.flatten(batch)[0])
            for replica in range(
                mine * context.input_pipeline_id, mine * (context.input_pipeline_id + 1)
            ):
                start, stop = (rows * r * r // replicas**2 for r in (replica, replica + 1))
                parts.append(tf.nest.map_structure(lambda x, a=start, b=stop: x[a:b], batch))
        spec = examples.batch(size).element_spec
        return tf.data.Dataset.from_generator(lambda: iter(parts), output_signature=spec)

    return own_batches


def noise(c):
    """What each example got from dropout and from `tf.random`."""

    class Draw(layers.Layer):
        def call(self, x):
            dropped = self.dropout(tf.ones([tf.shape(x)[0], 64]), training=True)
            return tf.concat([dropped, tf.random.normal(tf.shape(x))], 1)

    def make():
        draw = Draw()
        draw.dropout = layers.Dropout(0.5)
        return keras.Sequential([keras.Input((4,)), draw])

    tf.random.set_seed(0)
    return c.predict(compiled(c, make), X[: c.replicas], batch_size=c.replicas)


def nested_noise(c):
    """Without any seed, two draws each from a function, a branch and a loop, side by side."""

    def draw(x):
        return x + tf.random.normal(tf.shape(x))

    function = tf.function(draw)
    outer_function = tf.function(lambda x: function(x))
    ways = [
        function,
        outer_function,
        lambda x: tf.cond(tf.reduce_sum(x) < 1, lambda: draw(x), lambda: x),
        lambda x: tf.map_fn(draw, x),
    ]

    class Draws(layers.Layer):
        def call(self, x):
            return tf.concat([way(x) for way in ways for _ in range(2)], 1)

    tf.random.set_seed(None)
    model = compiled(c, lambda: keras.Sequential([keras.Input((1,)), Draws()]))
    return c.predict(model, np.zeros((c.replicas, 1), "float32"), batch_size=c.replicas)


def noise_of_many_passes(c):
    """Each row's draws from a loop, and from a loop in a branch, whose passes could race."""

    def each_row(x):
        return tf.map_fn(lambda row: row + tf.random.normal([64])[:4], x)

    class Draws(layers.Layer):
        def call(self, x):
            in_a_branch = tf.cond(tf.reduce_sum(x) < 1, lambda: each_row(x), lambda: x)
            return tf.stack([each_row(x), in_a_branch], 1)

    tf.random.set_seed(None)
    model = compiled(c, lambda: keras.Sequential([keras.Input((4,)), Draws()]))
    return c.predict(model, np.zeros((2400, 4), "float32"), batch_size=6)


# Programs made from parts.

ERRORS = [
    lambda y, p: (y - p) ** 2,
    lambda y, p: tf.abs(y - p) * tf.cast(y > 0.5, "float32"),
    lambda y, p: tf.nn.softplus((tf.transpose(p) - p) * tf.sign(y - tf.transpose(y))),
    lambda y, p: (tf.sort(p, 0) - tf.sort(y, 0)) ** 2,
    lambda y, p: tf.boolean_mask((y - p) ** 2, y >= tf.reduce_mean(y)),
    lambda y, p: -y * tf.nn.log_softmax(p, 0),
]
REDUCTIONS = [
    lambda e: 0.1 * tf.reduce_sum(e),
    tf.reduce_mean,
    tf.reduce_max,
    lambda e: tf.reduce_mean(tf.math.top_k(tf.reshape(e, [-1]), tf.minimum(3, tf.size(e))).values),
    lambda e: tf.reduce_sum(e) / (1 + tf.math.count_nonzero(e, dtype="float32")),
    tf.reduce_logsumexp,
]


@same_as_stock(gathers=PERHAPS)
def generated(c, seed):
    random = np.random.default_rng(seed)

    def function():
        error, reduce = ERRORS[random.integers(6)], REDUCTIONS[random.integers(6)]
        return lambda y, y_pred: reduce(error(y, y_pred))

    loss, other_loss, metric = function(), function(), function()
    normalises, size, as_function = random.integers(2), random.choice([2, 5, 8]), random.integers(2)
    # A custom step's last layer gets two batches joined. Few rows cannot be shared very unevenly.
    joined = 2 * -(-size // c.replicas) * c.replicas  # A replica has its share of each.
    c.expected.update(rows=size if seed % 3 else joined, share=0.8 if as_function else None)

    def body():
        middle = [layers.BatchNormalization(synchronized=True, epsilon=0.5)] * normalises
        return dense(*middle, kernel_regularizer="l2")

    class Generated(keras.Model):
        def __init__(self):
            super().__init__()
            self.main, self.critic, self.other = body(), dense(), SGD(0.02, 0.9)
            self.tracker = keras.metrics.Mean(name="tracked")

        def call(self, x):
            return self.main(x)

        def train_step(self, data):
            x, y = data
            with tf.GradientTape(persistent=True) as tape:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    scores = self.critic(tf.concat([x, x * self(x, training=True)], 0))
                slopes = tf.reduce_sum(inner.gradient(scores, x) ** 2, 1, keepdims=True)
                losses = loss(y, self.main(x)), other_loss(y, slopes) + loss(y, scores[len_of(x) :])
                total = losses[0] + losses[1]
            for optimizer, value, part in (
                (self.optimizer, total, self.main),
                (self.other, losses[1], self.critic),
            ):
                gradients = tape.gradient(
                    value, part.trainable_weights, unconnected_gradients="zero"
                )
                gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
                optimizer.apply_gradients(zip(gradients, part.trainable_weights, strict=True))
            self.tracker.update_state(metric(y, slopes))
            return {"total": total, "tracked": self.tracker.result()}

    def len_of(x):
        return tf.shape(x)[0]

    optimizer = lambda: SGD(0.02, 0.5)  # noqa: E731
    if seed % 3 == 0:
        model = compiled(c, built(Generated), optimizer, loss=None)
    else:
        measures = lambda: [keras.metrics.MeanMetricWrapper(metric, name="made"), Largest()]  # noqa: E731
        model = compiled(
            c, body, optimizer, loss=loss if seed % 3 == 1 else "mse", metrics=measures
        )
    examples = tf.data.Dataset.from_tensor_slices((X[:11], Y[:11]))
    return trained(
        c, model, as_input_function(c, examples, size) if as_function else examples.batch(size)
    )


def __getattr__(name):
    if not name.startswith("generated_"):
        raise AttributeError(name)
    return lambda c: generated(c, int(name.removeprefix("generated_")))


class Echo(Scale):
    """Notes what its steps are given."""

    def note(self, data):
        self.given.append(repr(tf.nest.map_structure(_described, data)))
        return {"loss": self.w * 1.0}

    def call(self, x):
        return self.w * 1.0

    train_step = test_step = predict_step = note


def _described(part):
    return None if part is None else (type(part).__name__[:6], part.dtype.name, part.shape[1:])


def what_steps_are_given(c):
    x = X[:8].astype("float64")

    class OneArray(keras.utils.Sequence):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return x

    forms = {
        "array": lambda: [x],
        "list": lambda: [[x, TAGS[:8]]],
        "dictionary": lambda: [{"a": x}],
        "labels": lambda: [[x, x], {"b": Y[:8, 0]}],
        "dataset": lambda: [tf.data.Dataset.from_tensor_slices(x).batch(4)],
        "one-tuples": lambda: [tf.data.Dataset.from_tensor_slices((x,)).batch(4)],
        "generated tuples": lambda: [((x,) for _ in range(2))],
        "generated pairs": lambda: [(({"a": x}, Y[:8]) for _ in range(2))],
        "PyDataset": lambda: [OneArray()],
    }
    seen = {}
    for name, form in forms.items():
        for call in (c.fit, c.evaluate):
            model = compiled(c, Echo)
            vars(model)["given"] = given = []
            call(model, *form())
            seen[f"{name} {call.args[0]}"] = given[-1]
    return seen
