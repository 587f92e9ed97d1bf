"""Scripts that build the model in the scope, and do everything else where it suits them."""

import tensorflow as tf

import strategy_utils as su
from tests.programs.common import (
    BATCH,
    CLASSES,
    WEIGHTS,
    X,
    Y,
    compiled,
    dense,
    error_of,
    keras,
    layers,
    same_start,
)

optimizers = keras.optimizers


def fitted(c, model, y=Y):
    """What a script would see, and whether the replicas shared the work."""
    history = model.fit(X, y, BATCH, 2, 0, shuffle=False, validation_data=(X, y)).history
    results = [history, model.get_weights(), model.predict(X, BATCH, 0)]
    return {"results": results, "ours": "strategy_utils_cache" in vars(model)}


def metrics_and_optimizer_first(c):
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.BinaryAccuracy()]
    weighted = [keras.metrics.Precision(name="precision")]
    optimizer = keras.mixed_precision.LossScaleOptimizer(optimizers.Adam(0.01, epsilon=0.01))
    with c.scope():
        model = dense(activation="sigmoid")
        model.compile(optimizer, "bce", metrics=metrics, weighted_metrics=weighted)
    return fitted(c, model, CLASSES[:, None])


def adapt_and_compile_again(c):
    with c.scope():
        last = layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([layers.Normalization(), last])
        model.compile("sgd", "mse")
    model.layers[0].adapt(X * 3 + 1)
    model.fit(X, Y, BATCH, verbose=0, shuffle=False)
    optimizer = optimizers.AdamW(0.01, weight_decay=0.5, epsilon=0.01)
    optimizer.exclude_from_weight_decay([last.bias])
    model.compile(optimizer, "mse", metrics=["mae"])
    return fitted(c, model)


def backbone_first(c):
    """It has been trained, and has predicted. Afterwards its old trace sees the new weights."""
    backbone = dense()
    backbone.compile(optimizers.SGD(0.1, momentum=0.5), "mse")
    backbone.fit(X, Y, BATCH, verbose=0, shuffle=False)
    backbone.predict(X, verbose=0)
    traced = tf.function(backbone).get_concrete_function(X)
    with c.scope():
        model = keras.Sequential([keras.Input((4,)), backbone, layers.Activation("tanh")])
    model.compile(backbone.optimizer, "mse")
    found = fitted(c, model)
    found["results"] += [backbone.predict(X, verbose=0), traced(X).numpy()]
    return found


def head_last(c):
    """The model itself is put together outside, around layers from the scope."""
    with c.scope():
        backbone = dense()
    model = keras.Model(backbone.input, layers.Dense(1, kernel_initializer="ones")(backbone.output))
    model.compile("sgd", "mse")
    return fitted(c, model)


def lora_and_load_weights(c):
    path = c.folder / f"{c.rank}.weights.h5"
    first = compiled(c, optimizer=lambda: optimizers.SGD(0.1, momentum=0.5))
    first.fit(X, Y, BATCH, verbose=0, shuffle=False)
    first.save_weights(path)
    model = compiled(c, optimizer=lambda: optimizers.SGD(0.1, momentum=0.5))
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    model.fit(X, Y, BATCH, verbose=0, shuffle=False)
    model.layers[1].enable_lora(2, a_initializer="ones")
    model.compile("sgd", "mse")
    return fitted(c, model)


def quantize_after_predicting(c):
    model = compiled(c)
    model.trainable = False
    before = model.predict(X, verbose=0)
    model.quantize("int8")
    results = [before, model.predict(X, verbose=0), model.evaluate(X, Y, verbose=0)]
    return {"results": results, "ours": "strategy_utils_cache" in vars(model)}


class TwoOptimizers(keras.Model):
    """As GANs are written: `compile` is given the optimizers, and makes the trackers."""

    def __init__(self):
        super().__init__()
        self.first, self.second = dense(), dense()

    def compile(self, one, other):
        super().compile()
        self.one, self.other, self.tracker = one, other, keras.metrics.Mean(name="error")

    def call(self, x):
        return self.first(x) + self.second(x)

    def train_step(self, data):
        for part, optimizer in ((self.first, self.one), (self.second, self.other)):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        self.tracker.update_state(loss)
        return {"error": self.tracker.result()}

    def test_step(self, data):
        self.tracker.update_state((self(data[0]) - data[1]) ** 2)
        return {"error": self.tracker.result()}


def own_compile(c):
    with c.scope():
        model = TwoOptimizers()
    model.compile(optimizers.SGD(0.05, momentum=0.5), optimizers.Adagrad(0.1))
    return fitted(c, model)


def optimizer_of_the_script(c):
    optimizer = optimizers.SGD(0.1, momentum=0.5)

    class Stepping(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"error": loss}

    return fitted(c, compiled(c, lambda: Stepping([keras.Input((4,)), dense()])))


def inner_averages(c):
    def optimizer():
        averaged = optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        if not hasattr(optimizers, "MultiOptimizer"):
            return averaged
        by_path = optimizers.OptimizerMap(averaged, {".*bias": optimizers.Adagrad(0.1)})
        return optimizers.MultiOptimizer(by_path)

    with c.scope():
        model = dense()
    model.compile(optimizer(), "mse")
    return fitted(c, model)


def numbers(c):
    model, seen = compiled(c), []

    def note(epoch, logs):
        seen.append([float(model.optimizer.learning_rate), int(model.optimizer.iterations)])

    model.fit(X, Y, BATCH, 2, 0, [keras.callbacks.LambdaCallback(on_epoch_end=note)])
    with su.output_path(c.folder / "model.keras", c.strategy) as path:
        model.save(path)
    seen.append(int(keras.models.load_model(c.folder / "model.keras").optimizer.iterations))
    return {"results": seen, "ours": "strategy_utils_cache" in vars(model)}


def single_batches(c):
    model = compiled(c, lambda: dense(activation="sigmoid"), loss="bce", metrics=["mae"])
    y = CLASSES[:, None]
    results = [model.train_on_batch(X[:rows], y[:rows]) for rows in (8, 8, 5, 1, 7)]
    results.append(model.train_on_batch(X, y, class_weight={0: 1.0, 1: 3.0}, return_dict=True))
    results.append(model.test_on_batch(X.astype("float64"), y, WEIGHTS))
    results += [model.predict_on_batch(X[:rows]) for rows in (4, 1)]

    def pair():
        a, b = keras.Input((4,)), keras.Input((None, 1))
        joined = layers.Concatenate()([a, layers.GlobalMaxPooling1D()(b)])
        return same_start(keras.Model([a, b], layers.Dense(1)(joined)))

    other = compiled(c, pair)
    for width in (2, 3, 4):
        results.append(other.train_on_batch([X, X[:, :width, None]], Y))
    results = [*results, model.get_weights(), other.get_weights()]
    return {"results": results, "ours": "strategy_utils_cache" in vars(model)}


class Remembering(keras.metrics.Sum):
    """Its reset acts in Python too."""

    resets = 0

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_pred)

    def reset_state(self):
        self.resets += 1
        super().reset_state()


def unusual_single_batches(c):
    """A declared step that sorts rows, a metric's own reset, XLA, run_eagerly and a new compile."""

    def sorted_loss(y_true, y_pred):
        return tf.reduce_mean(tf.sort(y_true - y_pred, 0) ** 2)

    declared = compiled(c, lambda: su.per_example(dense()), loss=sorted_loss, metrics=["mae"])
    remembering = compiled(c, metrics=lambda: [Remembering()])
    with_xla = compiled(c, metrics=lambda: ["mae"], jit_compile=True)
    results = []
    for model in (declared, remembering, with_xla, compiled(c, run_eagerly=True)):
        results += [model.train_on_batch(X[:7], Y[:7]) for _ in range(2)]
        results += [
            model.predict_on_batch(X[:3]),
            list(map(float, model.get_metrics_result().values())),
        ]
    with_xla.compile(optimizers.SGD(0.5), "mae")
    results += [with_xla.train_on_batch(X[:7], Y[:7]), with_xla.get_weights()]
    (metric,) = remembering.metrics[1].metrics
    earlier = metric.resets
    results += [remembering.train_on_batch(X[:7], Y[:7]), metric.resets - earlier]
    return {"results": results, "ours": "strategy_utils_cache" in vars(declared)}


def traced_outside(c):
    with su.output_path(c.folder / "export", c.strategy) as path:
        dense().export(path, verbose=False)
    loaded = layers.TFSMLayer(str(c.folder / "export"))
    model = compiled(c, lambda: keras.Sequential([keras.Input((4,)), loaded]))
    return [error_of(lambda: model.fit(X, Y, verbose=0)) for _ in range(2)], loaded(X).numpy()


def optimizer_out_of_sight(c):
    settings = {"optimizer": optimizers.SGD(0.1, momentum=0.5)}

    class Stepping(keras.Sequential):
        def train_step(self, data):
            settings["optimizer"].apply(list(map(tf.ones_like, self.weights)), self.weights)
            return {}

    model = compiled(c, lambda: Stepping([keras.Input((4,)), dense()]))
    return error_of(lambda: model.fit(X, Y, verbose=0))


def batches_that_differ(c):
    model = compiled(c)
    errors = [
        error_of(lambda: model.train_on_batch(X + c.rank, Y)),
        error_of(lambda: model.predict_on_batch(X[c.rank :])),
    ]
    return errors, int(model.optimizer.iterations)
