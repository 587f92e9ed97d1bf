"""Cases whose result must be that of stock Keras on one device."""

import functools

import numpy as np
import tensorflow as tf

import strategy_utils as su
from tests.programs.common import (
    BATCH,
    CLASSES,
    KERAS_3,
    ROWS,
    TAGS,
    TOKENS,
    WEIGHTS,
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

optimizers, losses, metrics = keras.optimizers, keras.losses, keras.metrics


@same_as_stock()
def momentum_schedule_clipnorm_frozen(c):
    def make():
        model = dense(layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.5)))
        model.layers[1].trainable = False
        return model

    schedule = optimizers.schedules.ExponentialDecay(0.2, 2, 0.5)
    model = compiled(c, make, lambda: optimizers.SGD(schedule, 0.9, clipnorm=0.3), metrics=["mae"])
    return trained(
        c, model, X, Y, validation_split=0.25, validation_freq=2, epochs=4, initial_epoch=1
    )


@same_as_stock()
def adam_global_clipnorm_class_weight(c):
    model = compiled(
        c,
        lambda: dense(activation="sigmoid"),
        lambda: optimizers.Adam(0.05, global_clipnorm=0.1, epsilon=1e-2, use_ema=True),
        loss="binary_crossentropy",
        metrics=lambda: [metrics.AUC(name="auc"), "accuracy"],
    )
    result = trained(c, model, X, CLASSES, class_weight={0: 3.0, 1: 0.5})
    return {**result, "evaluated": c.evaluate(model, X, CLASSES, batch_size=BATCH)}


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.05 * tf.reduce_sum(x**2))
        self.add_loss(0.3 * tf.reduce_mean(tf.abs(x)))
        return x


@same_as_stock()
def adamw_clipvalue_regularisers_sample_weight(c):
    model = compiled(
        c,
        lambda: dense(Penalty(), kernel_regularizer="l2", activity_regularizer="l1"),
        lambda: optimizers.AdamW(0.05, weight_decay=0.1, clipvalue=0.2, epsilon=1e-2),
        weighted_metrics=["mae"],
    )
    return trained(c, model, X, Y, sample_weight=WEIGHTS, validation_data=(X, Y, WEIGHTS))


@same_as_stock()
def accumulation(c):
    model = compiled(
        c, optimizer=lambda: optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2, clipnorm=0.5)
    )
    first = trained(c, model, X, Y)
    return [first, trained(c, model, X, Y, epochs=1), int(np.asarray(model.optimizer.iterations))]


@same_as_stock()
def masked_sequences_sparse_gradients(c):
    def make():
        embedding = layers.Embedding(6, 3, mask_zero=True)
        return same_start(keras.Sequential([keras.Input((5,)), embedding, layers.Dense(3)]))

    model = compiled(
        c,
        make,
        lambda: optimizers.Nadam(0.05, epsilon=1e-3),
        loss=losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
    )
    return trained(c, model, TOKENS, TAGS)


@same_as_stock()
def every_optimizer_of_keras_2(c):
    """`sweep.py` has those of Keras 3."""
    found = {}
    for module in (optimizers, optimizers.legacy):
        for name, kind in vars(module).items():
            if isinstance(kind, type) and name != "Optimizer":
                # A large epsilon keeps them from magnifying the rounding of a sum.
                steady = {"epsilon": 1e-2} if "epsilon" in kind().get_config() else {}
                model = compiled(c, optimizer=functools.partial(kind, 0.05, **steady))
                found[f"{module.__name__}.{name}"] = trained(c, model, X, Y)
    assert len(found) > 15
    return found


@same_as_stock(declared=True)
def nadam_in_a_declared_step(c):
    """Each replica traces this step, and Keras 2's Nadam counts its traces."""

    def make():
        return su.per_example(dense(layers.Lambda(lambda x: tf.map_fn(tf.tanh, x), (3,))))

    model = compiled(c, make, lambda: optimizers.Nadam(0.05, epsilon=1e-2))
    return trained(c, model, X, Y)


def batch_correlation(y_true, y_pred):
    """Not a mean over examples, so it needs the whole batch."""
    return -tf.reduce_sum(y_true * y_pred) / (1 + tf.reduce_sum(y_pred**2))


@same_as_stock()
def reductions_dictionaries_several_outputs(c):
    kinds = ["sum", "sum_over_batch_size"]
    if KERAS_3:
        kinds += ["mean", "mean_with_sample_weight"]
    named = {kind: losses.MeanSquaredError(reduction=kind) for kind in kinds}

    def make():
        inputs = {"a": keras.Input((1,), name="a"), "b": keras.Input((3,), name="b")}
        x = layers.Dense(3)(layers.Concatenate()([inputs["a"], inputs["b"]]))
        return same_start(keras.Model(inputs, {k: layers.Dense(1, name=k)(x) for k in named}))

    model = compiled(
        c, make, lambda: optimizers.SGD(0.01), loss=named, loss_weights=dict.fromkeys(named, 0.5)
    )
    data = {"a": X[:16, :1], "b": X[:16, 1:]}, dict.fromkeys(named, Y[:16])
    return trained(c, model, *data, sample_weight=dict.fromkeys(named, WEIGHTS[:16]))


@same_as_stock()
def no_reduction(c):
    model = compiled(c, optimizer=lambda: optimizers.SGD(0.02), loss=losses.Huber(reduction="none"))
    return trained(c, model, X, Y)


@same_as_stock()
def whole_batch_loss_and_metric(c):
    return trained(c, compiled(c, loss=batch_correlation, metrics=[batch_correlation]), X, Y)


@same_as_stock(rows=7)
def synchronised_batch_norm(c):
    model = compiled(
        c, lambda: dense(Penalty(), layers.BatchNormalization(synchronized=True, momentum=0.5))
    )
    return trained(c, model, X[:16], Y[:16], batch_size=7)


@same_as_stock()
def masked_batch_norm(c):
    def make():
        steps = [
            layers.Embedding(6, 3, mask_zero=True),
            layers.BatchNormalization(synchronized=True),
        ]
        last = [layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input((5,), dtype="int64"), *steps, *last]))

    return trained(c, compiled(c, make, lambda: keras.optimizers.SGD(0.01)), TOKENS, Y)


@same_as_stock()
def convolution_and_pooling(c):
    """Pooling cannot take an empty batch, so idle replicas get a stand-in that must not count."""

    def make():
        image = [layers.Reshape((2, 2, 1)), layers.Conv2D(2, 2, padding="same")]
        rest = [layers.BatchNormalization(synchronized=True), layers.MaxPool2D((1, 2))]
        last = [layers.Flatten(), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input((4,)), *image, *rest, *last]))

    return trained(c, compiled(c, make, loss=batch_correlation, metrics=["mae"]), X, Y)


@same_as_stock(tolerance=2e-2)
def mixed_precision(c):
    def optimizer():
        # So large that the first steps overflow and are skipped.
        return keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.1), initial_scale=2.0**17)

    model = compiled(c, lambda: dense(layers.Dense(3, dtype="mixed_float16")), optimizer)
    return trained(c, model, X[:16], Y[:16] / 4, epochs=4)


class OwnStep(keras.Model):
    """Subclassed, with two optimizers: one for a mean, and one for a sum."""

    def __init__(self):
        super().__init__()
        self.first, self.second = layers.Dense(1), layers.Dense(1)
        self.tracker = metrics.Mean(name="tracked")
        self.other = optimizers.SGD(0.01)

    def call(self, x):
        return self.first(x) + self.second(x)

    def train_step(self, data):
        x, y = data
        with tf.GradientTape(persistent=True) as tape:
            mean = tf.reduce_mean((self.first(x) - y) ** 2)
            total = tf.reduce_sum((self.second(x) - y) ** 2)
        for optimizer, loss, layer in (
            (self.optimizer, mean, self.first),
            (self.other, total, self.second),
        ):
            weights = layer.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.tracker.update_state(mean)
        return {"tracked": self.tracker.result(), "last_sum": total}


@same_as_stock()
def custom_train_step(c):
    def make():
        model = OwnStep()
        model(X)
        return same_start(model)

    return trained(c, compiled(c, make, loss=None), X, Y)


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index * BATCH : (index + 1) * BATCH], Y[index * BATCH : (index + 1) * BATCH]


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return self.dense(x)


@same_as_stock()
def py_dataset_unbuilt_model_and_saving(c):
    model = compiled(c, Unbuilt, jit_compile=c.strategy is None)
    result = trained(c, model, Batches())
    endless = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(5)
    return [
        result,
        trained(c, model, endless, steps_per_epoch=2),
        c.predict(model, X, batch_size=BATCH),
    ]


@same_as_stock(gathers="the sparse input")
def strings_and_sparse_inputs(c):
    def make():
        word, bag = keras.Input((1,), dtype="string"), keras.Input((4,), sparse=True)
        looked_up = layers.Embedding(4, 2)(layers.Hashing(4)(word))
        x = layers.Concatenate()([layers.Flatten()(looked_up), layers.Dense(2)(bag)])
        return same_start(keras.Model([word, bag], layers.Dense(1)(x)))

    model = compiled(c, make)
    words = tf.constant([[f"word {i % 5}"] for i in range(ROWS)])
    inputs = words, tf.sparse.from_dense(np.maximum(X, 0))
    dataset = tf.data.Dataset.from_tensor_slices((inputs, Y)).batch(BATCH)
    return [
        trained(c, model, dataset.filter(lambda *_: True)),
        c.predict(model, inputs, batch_size=BATCH),
    ]


class Floor(layers.Layer):
    def build(self, shape):
        lowest = keras.initializers.Constant(-np.inf)
        self.floor = self.add_weight(name="floor", shape=(), initializer=lowest, trainable=False)

    def call(self, x):
        return tf.maximum(x, self.floor)


class OwnLogs(keras.Model):
    def __init__(self, vectoriser):
        super().__init__()
        self.vectoriser = vectoriser

    def build(self, shape):
        self.dense, self.floor = layers.Dense(1, kernel_initializer="ones"), Floor()

    def call(self, words):
        return self.floor(self.dense(tf.cast(self.vectoriser(words), "float32")))

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        return {**logs, "mean_output": tf.reduce_mean(y_pred)}


@same_as_stock()
def vocabulary_own_logs_and_seeded_shuffle(c):
    words = tf.constant([["a b" if i % 3 else "c a a"] for i in range(ROWS)])

    def make():  # Without an input shape, so that `fit` builds it.
        vectoriser = layers.StringLookup(output_mode="multi_hot")
        vectoriser.adapt(words)
        return OwnLogs(vectoriser)

    def add_tensor(epoch, logs):
        logs["added"] = tf.constant(1.0)

    model, callbacks = compiled(c, make), [keras.callbacks.LambdaCallback(on_epoch_end=add_tensor)]
    dataset = tf.data.Dataset.from_tensor_slices((words, Y)).shuffle(ROWS, 7, False).batch(BATCH)
    saving = {} if c.stock else {"model_dir": c.folder}
    result = trained(c, model, dataset, epochs=1, callbacks=callbacks, **saving)
    return {**result, "weights": [weight.numpy() for weight in model.trainable_weights]}


@same_as_stock(gathers="the ragged input")
def ragged_inputs(c):
    def make():
        tokens = keras.Input((None,), dtype="int64", ragged=True)
        return same_start(
            keras.Model(tokens, layers.Dense(1)(tf.reduce_mean(layers.Embedding(6, 2)(tokens), 1)))
        )

    return trained(c, compiled(c, make), tf.RaggedTensor.from_tensor(TOKENS, padding=0), Y)


@same_as_stock()
def ranking_library(c):
    if KERAS_3:
        import keras_rs

        loss = keras_rs.losses.PairwiseLogisticLoss()
        measures = lambda: [keras_rs.metrics.NDCG(name="ndcg", shuffle_ties=False)]  # noqa: E731
    else:
        import tensorflow_ranking as tfr

        loss = tfr.keras.losses.SoftmaxLoss()
        measures = lambda: [tfr.keras.metrics.NDCGMetric(name="ndcg")]  # noqa: E731

    def make():
        return same_start(keras.Sequential([keras.Input((4,)), layers.Dense(5)]))

    return trained(c, compiled(c, make, loss=loss, metrics=measures), X, TAGS.astype("float32"))


@same_as_stock()
def steering_callbacks(c):
    seen = []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 1.5),
        keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.9),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda i, logs: seen.append([i, logs["loss"]])
        ),
    ]
    model = compiled(c, optimizer=lambda: optimizers.SGD(0.01))
    result = trained(c, model, X, Y, epochs=8, validation_data=(X, -Y), callbacks=callbacks)
    poisoned = Y.copy()
    poisoned[BATCH] = np.nan
    c.fit(
        model,
        X,
        poisoned,
        batch_size=BATCH,
        epochs=2,
        shuffle=False,
        callbacks=[keras.callbacks.TerminateOnNaN()],
    )
    return [result, seen, int(np.asarray(model.optimizer.iterations))]
