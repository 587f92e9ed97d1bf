"""Dropout, BatchNorm and layers that mix examples. The reference is stock Keras on one device."""

import contextlib

import numpy as np
import tensorflow as tf
from tensorflow.python.training import moving_averages

import strategy_utils as su
from tests.programs.common import (
    BATCH,
    KERAS_3,
    ROWS,
    TAGS,
    TOKENS,
    X,
    Y,
    compiled,
    dense,
    keras,
    layers,
    same_start,
    trained,
)
from tests.programs.sharing import same_as_stock
from tests.programs.user_steps import GatheringTowers, Largest, as_input_function, built

IMAGES = np.random.default_rng(2).random((ROWS, 32, 32, 3), "float32")


def seeded(c, make, **options):
    keras.utils.set_random_seed(0)
    return compiled(c, make, **options)


def without_padding(y, logits):
    each = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
    real = tf.cast(y != 0, "float32")
    return tf.reduce_sum(each * real) / tf.reduce_sum(real)


def accuracy_without_padding(y, logits):
    hits = tf.cast(tf.argmax(logits, -1) == tf.cast(y, "int64"), "float32")
    return tf.reduce_sum(tf.where(y != 0, hits, 0)) / tf.math.count_nonzero(y, dtype="float32")


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(5, 8)

    def call(self, x):
        return x + self.table(tf.range(tf.shape(x)[1]))


def gpt():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Dropout(0.1)(Positions()(layers.Embedding(6, 8)(tokens)))
    normal = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(2, 4, dropout=0.1)(normal, normal, use_causal_mask=True)
    x += layers.Dropout(0.1)(layers.Dense(8)(layers.Dense(16, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(6)(x))


@same_as_stock()
def gpt_with_dropout_and_a_masked_loss(c):
    model = seeded(c, gpt, loss=without_padding, metrics=[accuracy_without_padding])
    examples = tf.data.Dataset.from_tensor_slices((TOKENS, np.roll(TOKENS, 1, 0)))
    widths = examples.map(lambda *parts: [tf.ensure_shape(x, [None]) for x in parts])
    return trained(c, model, widths.batch(BATCH))


@same_as_stock()
def batch_norm_and_convolution(c):
    def make():
        first = [layers.Conv2D(3, 3, use_bias=False), layers.BatchNormalization(momentum=0.5)]
        dilated = [layers.ReLU(), layers.Conv2D(2, 2, dilation_rate=2), layers.Flatten()]
        last = [layers.Dense(4), layers.BatchNormalization(epsilon=0.1), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input((6, 6, 3)), *first, *dilated, *last]))

    model = compiled(c, make, lambda: keras.optimizers.SGD(0.02))
    return trained(c, model, IMAGES[:16, :6, :6], Y[:16], batch_size=7)


@same_as_stock(rows=4)
def batch_norm_of_large_values(c):
    """Sums of squares would give a variance of 8 here. A replica may have one row."""
    model = compiled(
        c,
        lambda: keras.Sequential(
            [keras.Input((4,)), layers.BatchNormalization(momentum=0.0), dense()]
        ),
    )
    c.fit(model, X[:4].round() + 10_000, Y[:4], batch_size=4)
    return model.layers[0].moving_variance.numpy()


@contextlib.contextmanager
def in_float64():
    def use(dtype):
        keras.backend.set_floatx(dtype)
        keras.mixed_precision.set_global_policy(dtype)

    with contextlib.ExitStack() as stack:
        use("float64")
        stack.callback(use, "float32")
        if KERAS_3:
            stack.callback(keras.config.set_x64_mode, keras.config.x64_mode())
            keras.config.set_x64_mode("explicit_x64")
        yield


@same_as_stock(rows=12, tolerance=1e-9)
def mobilenet(c):
    """Its 52 layers of BatchNorm magnify float32's rounding, also of stock on reordered rows."""

    def make():
        return keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classes=3)

    optimizer = lambda: keras.optimizers.SGD(1e-3)  # noqa: E731
    with in_float64():
        model = seeded(c, make, optimizer=optimizer, loss="sparse_categorical_crossentropy")
        return trained(c, model, IMAGES[:12], TAGS[:12, 0], batch_size=12, epochs=1)


class InHalves(layers.BatchNormalization):
    """What `per_replica` means on two replicas, written for one device."""

    def call(self, x, training=False):
        halves = tf.reshape(x, [2, -1, x.shape[-1]])
        mean, variance = tf.nn.moments(halves, 1, keepdims=True)
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign((moving + tf.reduce_mean(value, [0, 1])) / 2)
        found = tf.nn.batch_normalization(halves, mean, variance, self.beta, self.gamma, 1e-3)
        return tf.reshape(found, tf.shape(x))


@same_as_stock()
def per_replica_on_two(c):
    def make():
        own = (InHalves if c.stock else layers.BatchNormalization)(momentum=0.5)
        model = dense(own, layers.BatchNormalization(synchronized=True))
        return model if c.stock else su.per_replica(model)

    return trained(c, compiled(c, make), X[:16], Y[:16])


class Draws(layers.Layer):
    """Every way to draw: in each type, with the examples on any axis, and within a loop."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        rows, random = tf.shape(x)[0], keras.random
        found = [
            draw((rows, 3), dtype=dtype, seed=self.seeds)
            for draw in (random.uniform, random.normal)
            for dtype in ("float16", "bfloat16", "float32", "float64")
        ]
        found += [
            random.normal((rows, 3)),  # From Keras's global generator.
            random.truncated_normal((rows, 3), seed=self.seeds),
            random.randint((rows, 3), 0, 9, seed=self.seeds),
            tf.transpose(random.uniform((3, rows), seed=self.seeds)),
            random.uniform((1, 3), seed=self.seeds) + tf.zeros_like(x),
            random.shuffle(x, seed=self.seeds),
            tf.while_loop(
                lambda i, _: i < 2,
                lambda i, y: (i + 1, y + random.normal(tf.shape(y), seed=self.seeds)),
                (0, x),
            )[1],
        ]
        return tf.concat([tf.cast(each, "float32") for each in found], 1)

    def compute_output_shape(self, shape):
        return shape[0], 45


@same_as_stock(gathers="for a shuffle")
def every_kind_of_draw(c):
    model = seeded(c, lambda: dense(Draws()), optimizer=lambda: keras.optimizers.SGD(1e-3))
    history = trained(c, model, X, Y, validation_data=(X, Y))
    return [history, c.predict(model, X, batch_size=BATCH), keras.random.normal((2,)).numpy()]


@same_as_stock(share=3 / 4)
def dropout_with_an_input_function(c):
    model = seeded(c, lambda: dense(layers.Dropout(0.5), layers.GaussianNoise(0.1)))
    examples = tf.data.Dataset.from_tensor_slices((X, Y))
    return trained(c, model, as_input_function(c, examples, BATCH))


class Unseeded(layers.Layer):
    def call(self, x):
        return x + keras.random.normal(tf.shape(x), stddev=0.1)


@same_as_stock()
def resumed_on_fewer_replicas(c):
    """Three workers train one epoch, and two devices the second. Stock trains both."""
    model = seeded(c, lambda: dense(layers.Dropout(0.5), Unseeded()))
    if c.stock:
        return trained(c, model, X, Y)["weights"]
    folder = c.folder.parent.parent / "resumed"
    assert c.tasks == 3 or folder.exists()
    trained(c, model, X, Y, epochs=1 if c.tasks == 3 else 2, model_dir=folder)
    return model.get_weights()


class Denoising(keras.Sequential):
    def train_step(self, x):
        noise = keras.random.normal((BATCH, 4))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x + noise) - noise) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


@same_as_stock()
def noise_of_a_constant_size(c):
    def with_a_skip():
        given = keras.Input((4,))
        hidden = layers.Dense(3)(given)
        joined = layers.Concatenate()([layers.Dense(2)(hidden), hidden])
        return Denoising([keras.Input((4,)), keras.Model(given, joined), layers.Dense(4)])

    return trained(c, seeded(c, with_a_skip), X[:16], batch_size=BATCH)


class Ranks(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * tf.reduce_max(x) + 0.01 * tf.reduce_sum(tf.reduce_sum(x, 0) ** 2))
        return x - tf.reduce_mean(x, 0) + tf.sort(x, 0)


@same_as_stock(gathers="for a sort over the examples")
def layers_that_mix_examples(c):
    model = compiled(c, lambda: dense(Ranks(), layers.Softmax(axis=-2), layers.Dense(3)))
    return [trained(c, model, X[:15], Y[:15]), c.predict(model, X, batch_size=BATCH)]


@same_as_stock(gathers="to find the longest text")
def widths_that_depend_on_the_data(c):
    def make():
        words = layers.TextVectorization(vocabulary=["a", "b"])
        pooled = [layers.Embedding(4, 3), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input((1,), dtype="string"), words, *pooled]))

    texts = tf.constant([["a b " * (1 + row % 8)] for row in range(ROWS)])
    model = compiled(c, make)
    history = c.fit(model, texts, Y, batch_size=BATCH, shuffle=False).history
    return [history, [weight.numpy() for weight in model.trainable_weights]]


@same_as_stock()
def float8(c):
    def make():
        model = dense()
        model.quantize("float8")
        return model

    return trained(c, compiled(c, make), X[:16], Y[:16])


@tf.custom_gradient
def with_clipped_gradient(weights):
    return tf.identity(weights), lambda upstream: tf.clip_by_norm(upstream, 0.1)


class Clipped(layers.Dense):
    def call(self, x):
        return x @ with_clipped_gradient(tf.convert_to_tensor(self.kernel)) + self.bias


@same_as_stock()
def custom_gradient_of_weights(c):
    return trained(c, compiled(c, lambda: dense(Clipped(3))), X, Y)


class Clipping(keras.Sequential):
    @su.per_example
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.01)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"error": loss}


@same_as_stock()
def declarations_that_are_not_needed(c):
    """Neither is true, and neither does harm."""
    largest = su.per_example(lambda y, y_pred: tf.reduce_max(tf.abs(y - y_pred)))
    clipping = compiled(c, lambda: same_start(Clipping([keras.Input((4,)), layers.Dense(1)])))
    return [trained(c, compiled(c, loss=largest), X, Y), trained(c, clipping, X, Y)]


@same_as_stock(gathers="the wide rows", share=3 / 4)
def wide_rows_and_batches_of_several_widths(c):
    """An input function's batches are joined as `padded_batch` would join them."""

    def make():
        pooled = [layers.Embedding(6, 20), layers.GlobalAveragePooling1D()]
        mixed = [layers.Softmax(axis=0), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input((None,), dtype="int64"), *pooled, *mixed]))

    def unpadded(tokens, y):
        width = tf.reduce_max(tf.math.count_nonzero(tokens, 1))
        return tokens[:, : tf.maximum(width, 1)], y

    data = as_input_function(c, tf.data.Dataset.from_tensor_slices((TOKENS[:13], Y[:13])), 4)
    trimmed = data.map(unpadded) if c.stock else lambda context: data(context).map(unpadded)
    return [
        trained(c, compiled(c, make), trimmed),
        trained(c, compiled(c, make), TOKENS[:12], Y[:12], batch_size=6),
    ]


@same_as_stock(rows=3)
def padding_other_than_zeros(c):
    """On three replicas, each of which gets one example a step."""

    def make():
        steps = [keras.Input((None,), dtype="int64"), layers.Embedding(6, 3), layers.Dense(3)]
        return same_start(keras.Sequential(steps))

    def without_zeros(tokens, tags):
        return tokens[tokens > 0], tags[tokens > 0]

    def batched(examples, size):
        return examples.padded_batch(size, padding_values=(np.int64(5), np.int64(-1))).prefetch(1)

    def own_batches(context):
        own = examples.shard(context.num_input_pipelines, context.input_pipeline_id)
        return batched(own, 1)

    examples = tf.data.Dataset.from_tensor_slices((TOKENS[:12], TAGS[:12])).map(without_zeros)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    model = compiled(c, make, loss=loss)
    return trained(c, model, batched(examples, 3) if c.stock else own_batches)


class Averaging(layers.Layer):
    """As in a VQ-VAE, with TensorFlow's own moving average, which uses `merge_call`."""

    def build(self, shape):
        self.average = self.add_weight(
            name="average", shape=(3,), initializer="zeros", trainable=False
        )

    def call(self, x):
        average = getattr(self.average, "_value", self.average)
        moving_averages.assign_moving_average(average, tf.reduce_max(x, 0), 0.5, zero_debias=False)
        return x - self.average


@same_as_stock()
def moving_average(c):
    return trained(c, compiled(c, lambda: dense(Averaging())), X, Y)


@same_as_stock(tolerance=1e-4)
def compiled_by_xla(c):
    """The reference is not compiled, since XLA would draw other numbers."""
    middle = lambda: dense(layers.BatchNormalization(), layers.Dropout(0.5))  # noqa: E731
    model = seeded(c, middle, jit_compile=not c.stock)
    return trained(c, model, X[:15], Y[:15])


class Summarising(layers.Layer):
    def call(self, x):
        if self.writer:
            with self.writer.as_default():
                tf.summary.scalar("mean", tf.reduce_mean(x), step=0)
                tf.summary.histogram("values", x, step=0)
            tf.print(tf.reduce_max(x), output_stream=f"file://{self.folder}/printed")
        return x


@same_as_stock(gathers="for what the chief looks at")
def summaries_on_the_chief_alone(c):
    """They must not make the chief wait for an exchange that no other task joins."""
    writer = tf.summary.create_file_writer(str(c.folder)) if c.rank == 0 else None

    def make():
        layer = Summarising()
        vars(layer).update(writer=None, folder=c.folder)
        model = dense(layer)
        vars(layer).update(writer=writer)
        return model

    return trained(c, compiled(c, make), X, Y)


@same_as_stock()
def recurrence_with_a_mask(c):
    def make():
        cell = layers.LSTM(2, dropout=0.3) if KERAS_3 else layers.LSTM(2)
        steps = [layers.Embedding(6, 3, mask_zero=True), layers.Bidirectional(cell)]
        return keras.Sequential([keras.Input((5,), dtype="int32"), *steps, layers.Dense(1)])

    return trained(c, seeded(c, make), TOKENS[:16], Y[:16])


class Opaque(layers.Layer):
    """It keeps examples apart, in a way that the graph does not show."""

    def compute_mask(self, x, mask=None):
        return mask

    def call(self, x):
        return tf.map_fn(tf.tanh, x)


@same_as_stock(declared=True)
def declared_models(c):
    def sequences():
        steps = [layers.Embedding(6, 3, mask_zero=True), Opaque(), layers.BatchNormalization()]
        stack = [keras.Input((5,), dtype="int32"), *steps, layers.Dense(3)]
        return su.per_example(same_start(keras.Sequential(stack)))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    measures = lambda: [Largest(), su.per_example(keras.metrics.MeanAbsoluteError())]  # noqa: E731
    summing = compiled(
        c,
        lambda: su.per_example(dense(Opaque())),
        lambda: keras.optimizers.SGD(0.01),
        loss=keras.losses.MeanSquaredError(reduction="sum"),
        metrics=measures,
    )
    return [
        trained(c, compiled(c, sequences, loss=loss), TOKENS, TAGS),
        trained(c, summing, X, Y, validation_data=(X, Y)),
        c.predict(summing, X, batch_size=BATCH),
        trained(c, compiled(c, lambda: su.per_example(built(GatheringTowers)())), X, Y),
    ]
