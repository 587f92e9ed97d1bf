"""Cases that run `train`'s pipeline."""

import dataclasses
import json
from unittest import mock

import numpy as np
import polars as pl
import tensorflow as tf
from tensorflow.python.framework import kernels

import strategy_utils as su
from strategy_utils import ranking
from strategy_utils.ranking.commands import pipeline
from strategy_utils.ranking.data import read_lists
from strategy_utils.ranking.features.encoder import Encoder, FeatureSet
from strategy_utils.ranking.model import lookups
from strategy_utils.ranking.model.compiling import build_model
from strategy_utils.ranking.model.list_batches import ListBatches, synthetic_lists
from strategy_utils.ranking.model.metrics import RankingMetrics
from strategy_utils.ranking.settings import Settings
from tests.programs.common import error_of, keras, layers

EVERY_FLAG = Settings(
    num_features=6,
    convert_labels_to_binary=True,
    list_size=12,
    use_log1p=False,
    hidden_layer_dims=(8, 4),
    dropout=0.2,
    use_batch_norm=True,
    batch_norm_moment=0.5,
    loss="pairwise_logistic_loss",
    optimizer="sgd",
    learning_rate=0.1,
    train_batch_size=29,  # Leaves a last batch of one list.
    valid_batch_size=9,
    num_epochs=3,
    num_train_steps=26,
    num_valid_steps=2,
    steps_per_execution=5,
    checkpoint_steps=7,
    best_metric="mrr",
    eval_device="CPU",
    seed=3,
)


def every_flag(c):
    settings = dataclasses.replace(EVERY_FLAG, model_dir=str(c.folder))
    report = pipeline.train(settings, c.strategy)
    assert json.loads((c.folder / "metrics.json").read_text()) == report
    model = tf.saved_model.load(str(c.folder / "export/latest_model"))
    changed = dataclasses.replace(settings, dropout=0.5, num_features=7)
    return {
        "report": report,
        "weights": np.concatenate([v.numpy().ravel() for pair in model.layers for v in pair]),
        "last checkpoint": max(path.name for path in c.folder.glob("checkpoints/*")),
        "refusal": error_of(lambda: pipeline.train(changed, c.strategy)),
    }


def trained_weights(c, static=False, xla=False, lists=None, **changes):
    settings = dataclasses.replace(EVERY_FLAG, num_train_steps=None, train_batch_size=8, **changes)
    lists = lists or synthetic_lists(32, 0, 6)
    model = build_model(settings, lists, c.strategy, static)
    model.jit_compile = xla
    history = su.fit(model, ListBatches(lists, settings, True, static), epochs=3, verbose=0)
    state = {tf.as_dtype(v.dtype).name for metric in model.metrics for v in metric.variables}
    assert not static or state == {"float32"}, state  # A TPU cannot all-reduce wider types.
    return np.concatenate(
        [array.ravel() for pair in model.inference_weights() for array in pair]
    ), history.history["loss"]


def padding_and_xla(c):
    return trained_weights(c), trained_weights(c, static=True, xla=True)


def stock_layers(c):
    """Scores, gradients and moving statistics: ours, and Keras's layers' on the bare documents."""
    settings = dataclasses.replace(EVERY_FLAG, dropout=0.0)
    lists = synthetic_lists(29, 0, 6)
    model = build_model(settings, lists, None)
    source = ListBatches(lists, settings, True)
    inputs, _ = next(iter(source.open(0, 0)))
    count = int(tf.math.count_nonzero(inputs["valid"]))
    assert len(inputs["rows"].values) > count
    stock = keras.Sequential([keras.Input((6,))])
    for size in settings.hidden_layer_dims:
        stock.add(layers.Dense(size, use_bias=False))
        stock.add(layers.BatchNormalization(momentum=settings.batch_norm_moment))
        stock.add(layers.ReLU())
    stock.add(layers.Dense(1))
    *hidden, last = model.blocks
    weights = [w for b in hidden for w in (b.kernel, b.gain, b.bias, b.mean, b.variance)]
    weights += [last.kernel, last.bias]
    stock.set_weights([weight.numpy() for weight in weights])

    def step(score, weights):
        with tf.GradientTape() as tape:
            scores = score()
            loss = tf.reduce_mean(tf.sin(scores + np.arange(count)))
        gradients = tape.gradient(loss, [weight for weight in weights if weight.trainable])
        return [tensor.numpy() for tensor in (scores, *gradients, *weights)]

    return (
        step(lambda: model(inputs, training=True)[inputs["valid"]], weights),
        step(lambda: stock(inputs["rows"].values[:count], training=True)[:, 0], stock.weights),
    )


def clicks(queries=33):
    """A table with every role. With batches of 8, the last has one list."""
    random = np.random.default_rng(0)
    qid = np.arange(queries).repeat(random.integers(2, 16, queries))
    item, word = random.integers(12, size=(2, len(qid)))
    columns = {
        "qid": qid,
        "label": item % 3 == 0,
        "x": random.normal(size=len(qid)),
        "w": random.uniform(0.5, 2, len(qid)),
        "position": np.arange(len(qid)) - np.searchsorted(qid, qid),
        "item": item,
        "query": [f"w{n % 12}" for n in qid],
        "title": [f"w{n} w0" * (n % 4) for n in word],
    }
    return pl.DataFrame(columns)


ROLES = {
    "weight_column": "w",
    "position_column": "position",
    "categorical_columns": ("item",),
    "text_columns": ("query", "title"),
}


def every_role(c, name="today", **flags):
    flags |= {"train_input_pattern": clicks(), "valid_input_pattern": clicks(9), **ROLES}
    flags |= {"hidden_layer_dims": [8], "train_batch_size": 8, "list_size": 12, "dropout": 0.1}
    flags |= {"strategy": c.strategy, "optimizer": "adagrad", "learning_rate": 0.2}
    report = ranking.train(model_dir=c.folder / name, num_epochs=3, **flags)
    return report, ranking.predict(c.folder / name, clicks())


def large_vocabulary(c):
    """Its embeddings are sharded, and are read for the export and written by `init_from`."""
    with mock.patch.object(lookups, "SHARDED_FROM", 1):
        every_role(c, export_best_model=False)
        return every_role(c, "tomorrow", init_from=c.folder / "today")


def encoded_clicks():
    lists = read_lists(clicks(32), **ROLES)
    return Encoder(FeatureSet.of(lists)).encode(lists)


def tables_padding_and_xla(c):
    lists = encoded_clicks()
    return trained_weights(c, lists=lists), trained_weights(c, True, True, lists)


def host_only_operations(c):
    """The operations of a step, with its gradient, that a GPU would leave to the CPU."""
    lists = encoded_clicks()
    model = build_model(EVERY_FLAG, lists, None)
    batches = ListBatches(lists, EVERY_FLAG, True).open(0, 0)
    metric = RankingMetrics()

    @tf.function(autograph=False)
    def step(inputs, target):
        with tf.GradientTape() as tape:
            scores = model(inputs, training=True)
            loss = model.loss(target, scores)
        metric.update_state(target, scores)
        return tape.gradient(loss, model.trainable_weights)

    def has_kernel(op, device):
        return any(
            kernel.device_type == device
            and all(
                op.node_def.attr[rule.name].type in rule.allowed_values.list.type
                for rule in kernel.constraint
                if rule.allowed_values.list.type
            )
            for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
        )

    operations = step.get_concrete_function(*batches.element_spec).graph.get_operations()
    return {
        "checked": {op.type for op in operations if has_kernel(op, "GPU")},
        "without": {
            (op.type, *(part.dtype.name for part in op.inputs))
            for op in operations
            if not (has_kernel(op, "GPU") or has_kernel(op, "DEFAULT"))
        },
        "inputs": {s.dtype.name for s in tf.nest.flatten(batches.element_spec, True)},
    }


def mixed_precision(c):
    return [trained_weights(c, mixed_precision=kind)[1] for kind in ("off", "on", "float16")]
