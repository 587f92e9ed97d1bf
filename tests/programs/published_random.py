"""More scripts in the manner of keras.io's examples: those with random draws or BatchNorm."""

import numpy as np
import tensorflow as tf

from tests.programs.common import keras, layers
from tests.programs.published import QUIET, adam, ops, seeded


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1337)

    def call(self, mean, log_variance):
        noise = keras.random.normal((ops.shape(mean)[0], ops.shape(mean)[1]), seed=self.seeds)
        return mean + ops.exp(0.5 * log_variance) * noise


class Autoencoder(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.total, self.divergence = keras.metrics.Mean("loss"), keras.metrics.Mean("kl")

    @property
    def metrics(self):
        return [self.total, self.divergence]

    def train_step(self, images):
        with tf.GradientTape() as tape:
            mean, log_variance, code = self.encoder(images)
            errors = keras.losses.binary_crossentropy(images, self.decoder(code))
            spread = 1 + log_variance - ops.square(mean) - ops.exp(log_variance)
            divergence = ops.mean(ops.sum(-0.5 * spread, axis=1))
            total = ops.mean(ops.sum(errors, axis=(1, 2))) + divergence
        self.optimizer.apply(tape.gradient(total, self.trainable_weights), self.trainable_weights)
        self.total.update_state(total)
        self.divergence.update_state(divergence)
        return {metric.name: metric.result() for metric in self.metrics}


def variational_autoencoder(c):
    images = seeded().random((13, 4, 4, 1), "float32")
    with c.scope():
        given = keras.Input((4, 4, 1))
        x = layers.Flatten()(layers.Conv2D(2, 3, 2, "same", activation="relu")(given))
        moments = layers.Dense(2)(x), layers.Dense(2)(x)
        encoder = keras.Model(given, [*moments, Sampling()(*moments)])
        up = layers.Conv2DTranspose(1, 3, 2, "same", activation="sigmoid")
        start = [keras.Input((2,)), layers.Dense(8), layers.Reshape((2, 2, 2))]
        model = Autoencoder(encoder, keras.Sequential([*start, up]))
    model.compile(optimizer=adam())
    return [model.fit(images, batch_size=6, **QUIET).history, encoder.predict(images, verbose=0)[0]]


def text_from_scratch(c):
    random = seeded()
    texts = [" ".join(random.choice(list("abcdef"), random.integers(1, 7))) for _ in range(15)]
    raw = tf.data.Dataset.from_tensor_slices((texts, random.integers(0, 2, 15))).batch(6)
    words = layers.TextVectorization(20, output_sequence_length=6)
    words.adapt(raw.map(lambda text, _: text))
    data = raw.map(lambda text, label: (words(text[:, None]), label)).cache().prefetch(2)
    with c.scope():
        ids = keras.Input((None,), dtype="int64")
        x = layers.Conv1D(3, 3, activation="relu")(
            layers.Dropout(0.5)(layers.Embedding(20, 4)(ids))
        )
        x = layers.Dropout(0.5)(layers.GlobalMaxPooling1D()(x))
        model = keras.Model(ids, layers.Dense(1, "sigmoid")(x))
    model.compile(adam(), "binary_crossentropy", metrics=["accuracy"])
    history = model.fit(data, validation_data=data, **QUIET).history
    text = keras.Input((1,), dtype="string")
    whole = keras.Model(text, model(words(text)))
    whole.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return [history, whole.evaluate(raw, verbose=0)]


def transfer_learning(c):
    random = seeded()
    x, y = random.random((14, 6, 6, 3), "float32") * 255, random.integers(0, 2, 14)
    block = [layers.SeparableConv2D(4, 3), layers.BatchNormalization(), layers.ReLU()]
    base = keras.Sequential([keras.Input((6, 6, 3)), *block])
    base.trainable = False
    with c.scope():
        images = keras.Input((6, 6, 3))
        turned = layers.RandomRotation(0.1)(layers.RandomFlip("horizontal")(images))
        features = base(layers.Rescaling(1 / 127.5, -1)(turned))
        pooled = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(features))
        model = keras.Model(images, layers.Dense(1)(pooled))
    histories = []
    for base.trainable in (False, True):
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        model.compile(adam(), loss, metrics=[keras.metrics.BinaryAccuracy()])
        histories.append(model.fit(x, y, 6, validation_data=(x, y), **QUIET).history)
    return [histories, model.get_weights()]


class Adversaries(keras.Model):
    """With a gradient penalty, and two steps of the critic for one of the generator."""

    def __init__(self, critic, generator):
        super().__init__()
        self.critic, self.generator = critic, generator
        self.seeds = keras.random.SeedGenerator(7)

    def compile(self, for_critic, for_generator):
        super().compile()
        self.for_critic, self.for_generator = for_critic, for_generator

    def forged(self, count):
        return self.generator(keras.random.normal((count, 2), seed=self.seeds), training=True)

    def train_step(self, real):
        count = tf.shape(real)[0]
        for _ in range(2):
            with tf.GradientTape() as tape:
                fake = self.forged(count)
                mixed = real + keras.random.uniform((count, 1), seed=self.seeds) * (fake - real)
                with tf.GradientTape() as inner:
                    inner.watch(mixed)
                    judged = self.critic(mixed, training=True)
                slopes = tf.sqrt(tf.reduce_sum(inner.gradient(judged, mixed) ** 2, 1) + 1e-6)
                gap = self.critic(fake, training=True) - self.critic(real, training=True)
                loss = tf.reduce_mean(gap) + 10 * tf.reduce_mean((slopes - 1) ** 2)
            weights = self.critic.trainable_variables
            self.for_critic.apply(tape.gradient(loss, weights), weights)
        with tf.GradientTape() as tape:
            fooled = -tf.reduce_mean(self.critic(self.forged(count), training=True))
        weights = self.generator.trainable_variables
        self.for_generator.apply(tape.gradient(fooled, weights), weights)
        return {"d_loss": loss, "g_loss": fooled}


def wasserstein_gan(c):
    real, shown = seeded().random((12, 3), "float32"), []
    with c.scope():
        judging = [layers.Dense(6, "tanh"), layers.Dropout(0.2), layers.Dense(1)]
        forging = [layers.Dense(4, use_bias=False), layers.BatchNormalization(), layers.Dense(3)]
        critic = keras.Sequential([keras.Input((3,)), *judging])
        model = Adversaries(critic, keras.Sequential([keras.Input((2,)), *forging]))
    model.compile(adam(), adam())
    show = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: shown.append(model.generator(np.ones((1, 2))).numpy())
    )
    return [model.fit(real, batch_size=6, callbacks=[show], **QUIET).history, shown]


class Patches(layers.Layer):
    def __init__(self):
        super().__init__()
        self.project, self.places = layers.Dense(4), layers.Embedding(4, 4)

    def call(self, images):
        patches = ops.image.extract_patches(images, size=2)
        patches = ops.reshape(patches, (ops.shape(images)[0], 4, 12))
        return self.project(patches) + self.places(ops.arange(4)[None])


def vision_transformer(c):
    random = seeded()
    x, y = random.random((18, 6, 6, 3), "float32"), random.integers(0, 5, (18, 1))
    augment = keras.Sequential(
        [layers.Normalization(), layers.Resizing(4, 4), layers.RandomZoom(0.2, 0.2)]
    )
    augment.layers[0].adapt(x)
    with c.scope():
        images = keras.Input((6, 6, 3))
        tokens = Patches()(augment(images))
        normal = layers.LayerNormalization(epsilon=1e-6)(tokens)
        tokens += layers.MultiHeadAttention(2, 2, dropout=0.1)(normal, normal)
        model = keras.Model(images, layers.Dense(5)(layers.Dropout(0.5)(layers.Flatten()(tokens))))
    model.compile(
        keras.optimizers.AdamW(0.01, 1e-4, epsilon=0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2, name="top")],
    )
    path = c.folder / "best.weights.h5"
    best = keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True)
    history = model.fit(x, y, 6, validation_split=0.1, callbacks=[best], **QUIET).history
    model.load_weights(path)
    return [history, model.evaluate(x, y, verbose=0)]
