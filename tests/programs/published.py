"""Small scripts in the manner of keras.io's examples. Their only line of ours is the scope."""

import numpy as np
import pandas as pd
import tensorflow as tf

from tests.programs.common import keras, layers

ops, optimizers = keras.ops, keras.optimizers
QUIET = {"epochs": 2, "verbose": 0, "shuffle": False}


def seeded():
    keras.utils.set_random_seed(1)
    return np.random.default_rng(0)


def adam():
    """With Keras's epsilon, Adam would magnify rounding."""
    return optimizers.Adam(0.01, epsilon=0.01)


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.teacher, self.student = teacher, student

    def compile(self, optimizer, metrics, hard, soft):
        super().compile(optimizer=optimizer, metrics=metrics)
        self.hard, self.soft = hard, soft

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, allow_empty=False):
        taught = ops.softmax(self.teacher(x, training=False) / 3, axis=1)
        return 0.1 * self.hard(y, y_pred) + 8 * self.soft(taught, ops.softmax(y_pred / 3, axis=1))

    def call(self, x):
        return self.student(x)


def distillation(c):
    random = seeded()
    x, y = random.random((21, 6, 6, 1)), random.integers(0, 3, 21)

    def convnet(filters):
        rest = [layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3)]
        return keras.Sequential([keras.Input((6, 6, 1)), layers.Conv2D(filters, 3), *rest])

    hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    with c.scope():
        teacher, student = convnet(4), convnet(2)
    teacher.compile(adam(), hard, metrics=[keras.metrics.SparseCategoricalAccuracy()])
    teacher.fit(x, y, 8, **QUIET)
    distiller = Distiller(student, teacher)
    accuracy = [keras.metrics.SparseCategoricalAccuracy()]
    distiller.compile(adam(), accuracy, hard, keras.losses.KLDivergence())
    history = distiller.fit(x, y, 8, **QUIET).history
    return [history, distiller.evaluate(x, y, verbose=0), distiller.get_weights()]


def feature_space(c):
    random = seeded()
    frame = pd.DataFrame(
        {
            "age": random.normal(50, 9, 30),
            "sex": random.integers(0, 2, 30),
            "kind": random.choice(["fixed", "normal", "reversible"], 30),
        }
    )
    data = tf.data.Dataset.from_tensor_slices((dict(frame), frame["age"] > 50)).batch(8)
    kinds = {"age": "float_normalized", "sex": "integer_categorical", "kind": "string_categorical"}
    space = keras.utils.FeatureSpace(kinds, "concat", crosses=[("sex", "kind")], crossing_dim=4)
    space.adapt(data.map(lambda x, _: x))
    with c.scope():
        inputs, encoded = space.get_inputs(), space.get_encoded_features()
        chance = layers.Dense(1, activation="sigmoid")(layers.Dense(4, activation="relu")(encoded))
        training, inference = keras.Model(encoded, chance), keras.Model(inputs, chance)
    training.compile(adam(), "binary_crossentropy", metrics=["accuracy"])
    prepared = data.map(lambda x, y: (space(x), y))
    history = training.fit(prepared, validation_data=prepared, **QUIET).history
    sample = {"age": 60.0, "sex": 1, "kind": "fixed"}
    sample = {name: tf.convert_to_tensor([value]) for name, value in sample.items()}
    return [history, inference.predict(sample, verbose=0)]


def sequence_to_sequence(c):
    """The models that decode are put together afterwards, from the trained layers."""
    random = seeded()
    source, target = (np.eye(5, dtype="float32")[random.integers(0, 5, (20, n))] for n in (4, 6))
    with c.scope():
        given, so_far = keras.Input((None, 5)), keras.Input((None, 5))
        _, *state = layers.LSTM(3, return_state=True)(given)
        decoder = layers.LSTM(3, return_sequences=True, return_state=True)
        head = layers.Dense(5, activation="softmax")
        model = keras.Model([given, so_far], head(decoder(so_far, initial_state=state)[0]))
    model.compile(adam(), "categorical_crossentropy", metrics=["accuracy"])
    history = model.fit([source, target[:, :-1]], target[:, 1:], 7, validation_split=0.2, **QUIET)
    carried = [keras.Input((3,)), keras.Input((3,))]
    output, *after = decoder(so_far, initial_state=carried)
    stepper = keras.Model([so_far, *carried], [head(output), *after])
    first = keras.Model(given, state).predict(source[:1], verbose=0)
    return [history.history, list(stepper.predict([target[:1, :1], *first], verbose=0))]


class NodeClassifier(keras.Model):
    """A batch is node numbers. The whole graph is a constant of the model."""

    def __init__(self, features, edges):
        super().__init__()
        self.features, self.edges = features, edges
        self.prepare, self.update = layers.Dense(3, activation="gelu"), layers.Dense(3)
        self.head = layers.Dense(2)

    def call(self, nodes):
        x = self.prepare(self.features)
        heard = tf.math.unsorted_segment_sum(tf.gather(x, self.edges[1]), self.edges[0], 16)
        x = tf.nn.l2_normalize(self.update(tf.concat([x, heard], 1)), -1) + x
        return self.head(tf.gather(x, nodes))


def node_classification(c):
    random = seeded()
    features = tf.constant(random.random((16, 4)), tf.float32)
    nodes, labels = np.arange(16), pd.Series(random.integers(0, 2, 16))
    with c.scope():
        model = NodeClassifier(features, random.integers(0, 16, (2, 40)))
    model(tf.constant([1, 10]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(adam(), loss, metrics=[keras.metrics.SparseCategoricalAccuracy(name="acc")])
    stopping = keras.callbacks.EarlyStopping("val_acc", mode="max", restore_best_weights=True)
    history = model.fit(nodes, labels, 8, validation_split=0.15, callbacks=[stopping], **QUIET)
    return [history.history, model.predict(nodes, verbose=0)]


error_tracker = keras.metrics.Mean(name="loss")


class SharpnessAware(keras.Model):
    """It moves the weights uphill, takes the gradient there, and moves them back."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    @property
    def metrics(self):
        return [error_tracker]

    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            loss = self.loss(y, self.network(x))
        return loss, tape.gradient(loss, self.network.trainable_variables)

    def train_step(self, data):
        weights, (_, first) = self.network.trainable_variables, self.gradients(*data)
        climbs = [each * 0.05 / tf.linalg.global_norm(first) for each in first]
        for weight, climb in zip(weights, climbs, strict=True):
            weight.assign_add(climb)
        loss, second = self.gradients(*data)
        for weight, climb in zip(weights, climbs, strict=True):
            weight.assign_sub(climb)
        self.optimizer.apply_gradients(zip(second, weights, strict=True))
        error_tracker.update_state(loss)
        return {"loss": error_tracker.result()}


def sharpness_aware(c):
    random = seeded()
    x, y = random.random((19, 3), "float32"), random.random((19, 1), "float32")
    network = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1)])
    with c.scope():
        model = SharpnessAware(network)
    model.compile(adam(), keras.losses.MeanSquaredError())
    slower = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9)
    history = model.fit(x, y, 8, callbacks=[slower], **{**QUIET, "epochs": 3}).history
    return [history, network.predict(x, verbose=0)]


class CtcEndpoint(layers.Layer):
    def call(self, labels, logits):
        rows = ops.ones((ops.shape(labels)[0],), "int32")
        lengths = rows * ops.shape(labels)[1], rows * ops.shape(logits)[1]
        self.add_loss(ops.ctc_loss(ops.cast(labels, "int32"), logits, *lengths)[:, None])
        return logits


def captcha(c):
    """The loss is a layer's, and a callback predicts with a second model after each epoch."""
    random, decoded = seeded(), []
    columns = {"image": random.random((13, 6, 4)), "label": random.integers(1, 4, (13, 2))}
    data = tf.data.Dataset.from_tensor_slices(columns).batch(5).prefetch(tf.data.AUTOTUNE)
    with c.scope():
        image, label = keras.Input((6, 4), name="image"), keras.Input((None,), name="label")
        read = layers.Bidirectional(layers.GRU(2, return_sequences=True))(image)
        logits = layers.Dense(4, name="logits")(read)
        model = keras.Model({"image": image, "label": label}, CtcEndpoint()(label, logits))
        reader = keras.Model(image, model.get_layer("logits").output)
    model.compile(adam())
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: decoded.append(reader.predict(columns["image"], verbose=0))
    )
    return [model.fit(data, validation_data=data, callbacks=[look], **QUIET).history, decoded]


class Centralising(optimizers.RMSprop):
    def update_step(self, gradient, variable, learning_rate):
        if len(gradient.shape) > 1:
            gradient -= ops.mean(gradient, axis=0, keepdims=True)
        super().update_step(gradient, variable, learning_rate)


def forecasting(c):
    series = seeded().random((40, 3))
    data = keras.utils.timeseries_dataset_from_array(series, series[5:, :1], 5, 2, batch_size=7)
    with c.scope():
        inputs = keras.Input((5, 3))
        model = keras.Model(inputs, layers.Dense(1)(layers.LSTM(3)(inputs)))
    schedule = optimizers.schedules.CosineDecay(0.01, 9, warmup_target=0.02, warmup_steps=2)
    model.compile(Centralising(schedule, epsilon=0.01, use_ema=True, ema_momentum=0.5), "mse")
    callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]
    callbacks.append(keras.callbacks.TerminateOnNaN())
    history = model.fit(data, validation_data=data, callbacks=callbacks, **QUIET).history
    return [history, [model.predict(x, verbose=0) for x, _ in data.take(2)]]


class Siamese(keras.Model):
    def __init__(self, network):
        super().__init__()
        self.network, self.tracker = network, keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, inputs):
        return self.network(inputs)

    def margins(self, triplet):
        near, far = self.network(triplet)
        return tf.maximum(near - far + 0.5, 0.0)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.margins(data)
        weights = self.network.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}

    def test_step(self, data):
        self.tracker.update_state(self.margins(data))
        return {"loss": self.tracker.result()}


def triplets(c):
    random = seeded()
    parts = [tf.data.Dataset.from_tensor_slices(random.random((17, 4), "float32")) for _ in "apn"]
    data = tf.data.Dataset.zip(tuple(parts)).shuffle(32, seed=1, reshuffle_each_iteration=False)
    with c.scope():
        embed, inputs = layers.Dense(3), [keras.Input((4,)) for _ in "apn"]
        anchor, *others = map(embed, inputs)
        model = Siamese(keras.Model(inputs, [ops.sum((anchor - x) ** 2, -1) for x in others]))
    model.compile(optimizer=adam())
    history = model.fit(data.take(12).batch(5), validation_data=data.skip(12).batch(5), **QUIET)
    return [history.history, model.get_weights()]


class SelfOrganising(keras.Model):
    """It learns without gradients, and so without an optimizer."""

    def __init__(self):
        super().__init__()
        self.centres = self.add_weight((3, 2), "uniform", trainable=False)

    def call(self, x):
        return ops.softmax(-ops.sum((x[:, None] - self.centres) ** 2, -1))

    def train_step(self, x):
        near = self(x)
        step = ops.transpose(near) @ x / ops.sum(near, 0)[:, None] - self.centres
        self.centres.assign_add(0.5 * step)
        return {"moved": ops.sum(step**2)}


def no_optimizer(c):
    x = seeded().random((14, 2), "float32")
    with c.scope():
        model = SelfOrganising()
    model.compile(optimizer=None)
    return [model.fit(x, batch_size=6, **QUIET).history, model.get_weights()]


def optional_inputs_and_frames(c):
    """pandas objects, an input that is left out, and outputs with a weight each."""
    random = seeded()
    frame = pd.DataFrame(random.random((15, 3)), columns=list("abc"))

    class Adding(layers.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    with c.scope():
        inputs = {"x": keras.Input((3,)), "extra": keras.Input((3,), optional=True)}
        hidden = Adding()(inputs["x"], inputs["extra"])
        model = keras.Model(inputs, {name: layers.Dense(1)(hidden) for name in "pq"})
    model.compile(adam(), {"p": "mse", "q": "mae"}, {"p": 1.0, "q": 0.2})
    x, y = {"x": frame, "extra": None}, {"p": frame["a"], "q": frame["b"]}
    weights = {"p": frame["c"].to_numpy(), "q": np.ones(15)}
    history = model.fit(x, y, 5, sample_weight=weights, **QUIET).history
    return [history, model.predict(x, verbose=0)]


critic_optimizer = optimizers.SGD(0.1, momentum=0.5)


class UsesGlobalOptimizer(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.mean((self(data[0]) - data[1]) ** 2)
        gradients = tape.gradient(loss, self.trainable_weights)
        critic_optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"error": loss}


def global_optimizer(c):
    random = seeded()
    x, y = random.random((19, 3), "float32"), random.random((19, 1), "float32")
    with c.scope():
        model = UsesGlobalOptimizer([keras.Input((3,)), layers.Dense(1)])
    model.compile()
    return [model.fit(x, y, 8, **QUIET).history, model.get_weights()]
