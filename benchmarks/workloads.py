"""Times our `fit`, Keras's and a bare loop on one model, in turns, under the flags' strategy.

`speed.py` runs this. All get the same model, cached batches, metrics and threads. The first
epoch, which traces, is not timed.
"""

import functools
import json
import statistics
import time

import numpy as np
import tensorflow as tf
from absl import app, flags

import strategy_utils as su
from benchmarks.tiny import or_tiny
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.model.compiling import build_model
from strategy_utils.ranking.model.list_batches import ListBatches
from strategy_utils.ranking.model.metrics import RankingMetrics
from strategy_utils.ranking.settings import Settings

su.define_flags()
MODELS = flags.DEFINE_list(
    "models", or_tiny(["dense", "ranker", "conv"], ["ranker"]), "What to train."
)
ROUNDS = flags.DEFINE_integer("rounds", or_tiny(15, 1), "Timed epochs of each loop.")
OUTPUT = flags.DEFINE_string("output", None, "JSON: milliseconds a step.", required=True)

keras, layers = tf.keras, tf.keras.layers
STEPS = {"dense": 500, "ranker": 100, "conv": 50}


def own_loss(y, logits):
    labels = tf.cast(tf.reshape(y, [-1]), tf.int64)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


class OwnStep(keras.Sequential):
    """It logs what the stock step does: the mean loss and the compiled metrics."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            logits = self(x, training=True)
            loss = self.compute_loss(x, y, logits)
        self.descend(tape, loss)
        return self.compute_metrics(x, y, logits, None)

    def descend(self, tape, loss):
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


class StepWithoutMetrics(OwnStep):
    """Under tf-keras it needs one all-reduce, and logs the first replica's part of the loss."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(own_loss(y, self(x, training=True)))
        self.descend(tape, loss)
        return {"loss": loss}


KINDS = {"custom step": OwnStep, "custom step without metrics": StepWithoutMetrics}


def ranking_lists(count):
    """Lists of 10 to 200 documents with 136 features."""
    random = np.random.default_rng(0)
    sizes = random.integers(10, 201, count)
    features = random.lognormal(size=(sizes.sum(), 136))
    return Lists.from_arrays(features, np.digitize(features[:, :4].sum(1), [6, 8, 10, 14]), sizes)


def build(name, strategy, steps_per_execution=1, jit_compile=False):
    """A compiled model, and its endless dataset."""
    options = {"steps_per_execution": steps_per_execution, "jit_compile": jit_compile}
    if name == "ranker":
        lists = ranking_lists(or_tiny(128, 32))
        lists = lists.map_features(Scaling.of(lists, log1p=True))
        settings = Settings(hidden_layer_dims=(64, 32, 16), train_batch_size=32)
        model = build_model(settings, lists, strategy, static=jit_compile)
        with su.strategy_scope(strategy):
            model.compile("adam", model.loss, metrics=[RankingMetrics()], **options)
        source = ListBatches(lists, settings, True, jit_compile)
        batches = [tf.data.Dataset.from_tensors(batch) for batch in source.open(0, 0)]
        return model, functools.reduce(tf.data.Dataset.concatenate, batches).cache().repeat()
    shape, size = ((32,), 128) if name != "conv" else ((28, 28, 1), 64)
    with su.strategy_scope(strategy):
        if name != "conv":
            hidden = [layers.Dense(64, "relu") for _ in range(3)]
        else:
            hidden = [layers.Conv2D(n, 3, 2, activation="relu") for n in (16, 32)]
            hidden.append(layers.Flatten())
        model = KINDS.get(name, keras.Sequential)([keras.Input(shape), *hidden, layers.Dense(10)])
        stock_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        loss = own_loss if name == "custom loss" else stock_loss
        model.compile("adam", loss, metrics=["accuracy"], **options)
    random = np.random.default_rng(0)
    data = (
        random.normal(size=(4, size, *shape)).astype("float32"),
        random.integers(0, 10, (4, size)),
    )
    return model, tf.data.Dataset.from_tensor_slices(data).cache().repeat()


def timed_fit(fit, model, dataset, steps, as_function=False):
    """A function that runs one epoch and returns its seconds."""
    marks = []

    def mark(epoch, logs):
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    dataset = dataset.with_options(options)

    def run():
        x = (lambda context: dataset) if as_function else dataset
        fit(model, x, steps_per_epoch=steps, verbose=0, callbacks=[clock])
        return marks[-1] - marks[-2]

    return run


def timed_floor(model, dataset, steps, jit_compile):
    """Gradient and update in a graph loop: no metrics, callbacks or checkpoints."""
    loss, weights = keras.losses.get(model.loss), model.trainable_weights
    model.optimizer.build(weights)
    iterator = iter(dataset)

    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        model.optimizer.apply_gradients(zip(tape.gradient(value, weights), weights, strict=True))

    step = tf.function(step, jit_compile=True) if jit_compile else step

    @tf.function
    def loop():
        for _ in tf.range(steps):
            step(*next(iterator))

    def run():
        start = time.perf_counter()
        loop()
        return time.perf_counter() - start

    return run


def compare(name, strategy):
    steps = or_tiny(STEPS[name] if strategy is None else 50, 2)
    loops = {}
    for xla in or_tiny((False, True) if strategy is None else (False,), (False,)):
        suffix = " xla" * xla
        loops["ours" + suffix] = timed_fit(su.fit, *build(name, strategy, 1, xla), steps)
        if isinstance(strategy, tf.distribute.ParameterServerStrategy):
            loops["input function"] = timed_fit(su.fit, *build(name, strategy), steps, True)
        for grouped in or_tiny((1, 10, 50) if strategy is None else (1, 25), (1,)):
            if grouped > 1 or not xla:
                model, dataset = build(name, strategy, grouped, xla)
                loops[f"keras {grouped}{suffix}"] = timed_fit(
                    keras.Model.fit, model, dataset, steps
                )
        if strategy is None:
            loops["floor" + suffix] = timed_floor(*build(name, None, 1, xla), steps, xla)
    rounds = [{key: run() for key, run in loops.items()} for _ in range(ROUNDS.value + 1)][1:]
    return {key: statistics.median(r[key] for r in rounds) / steps * 1000 for key in loops}


def main(_):
    strategy = su.get_strategy_from_flags()
    results = {name: compare(name, strategy) for name in MODELS.value}
    with su.output_path(OUTPUT.value, strategy) as path, open(path, "w") as file:
        json.dump(results, file, indent=2)


if __name__ == "__main__":
    app.run(main)
