"""Every class in `keras.layers`, `losses`, `metrics` and `optimizers`, in a few models.

Each class has a branch of its own, with weights of its own, so a difference names it.
"""

import contextlib
import importlib

import numpy as np
import tensorflow as tf

from tests.partition.quick_tracing import quick_tracing, unoptimised
from tests.programs.common import error_of, keras, layers

# Two replicas share the batches of 5, 5 and 1 unevenly, and the static ones of 4 and 4 evenly.
ROWS, BATCH, STATIC_BATCH = 11, 5, 4
SEQUENCE, IMAGE, VOLUME, PHOTO = (4, 2), (4, 4, 2), (2, 2, 2, 2), (8, 8, 3)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}
UNIT = {"value_range": (0, 1)}


def use(shape, *arguments, inputs=1, prepare=None, **options):
    """A branch that gives the layer `inputs` tensors of this shape, after `prepare`."""

    def branch(kind, x):
        given = [layers.Reshape(shape)(layers.Dense(int(np.prod(shape)), "sigmoid")(x))]
        given += [keras.ops.square(given[0])] * (inputs - 1)
        made = [each() if callable(each) else each for each in arguments]
        return (prepare or (lambda layer, *x: layer(*x)))(kind(*made, **options), *given)

    return branch


def as_list(layer, *x):
    return layer(list(x))


def ids(x):
    return keras.ops.cast(x * 5, "int32")


def on_ids(layer, *x):
    return keras.ops.cast(layer(ids(x[0]) if len(x) == 1 else tuple(map(ids, x))), "float32")


def on_words(layer, x):
    """Texts of different lengths, so that a replica's own would be narrower than the batch's."""
    texts = ["a", "b a", "c", "a b c c", "b"]
    words = layers.Lambda(lambda x: tf.gather(texts, x), (1,), dtype="string", autocast=False)
    words.compute_output_spec = lambda x, **_: keras.KerasTensor(x.shape, "string")
    return layers.GlobalAveragePooling1D()(layers.Embedding(6, 2)(layer(words(ids(x)))))


class Preprocessing(layers.Layer):
    """For a layer that need not have a gradient."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x, training=False):
        return self.layer(keras.ops.stop_gradient(x), training=training)


def without_gradient(layer, x):
    return Preprocessing(layer)(x)


def in_rnn(cell, x):
    return layers.RNN(cell, return_sequences=True)(x)


def each_rank(*names, arguments=(), **options):
    return {
        name.format(rank): use(shape, *arguments, **options)
        for name in names
        for rank, shape in BY_RANK.items()
    }


def photo(*arguments, **options):
    return use(PHOTO, *arguments, prepare=without_gradient, **options)


def gru_cells():
    return [layers.GRUCell(2), layers.SimpleRNNCell(2)]


LAYERS = {
    "core": {
        **dict.fromkeys(["ELU", "LeakyReLU", "PReLU", "ReLU", "Identity", "Flatten"], use(IMAGE)),
        "Activation": use(IMAGE, "gelu"),
        "Softmax": use((3,), axis=-2),  # Over the examples.
        "Dense": use(SEQUENCE, 2),
        "TernaryDense": use((4,), 2),
        "EinsumDense": use(SEQUENCE, "abc,cd->abd", (4, 3), bias_axes="d"),
        "Embedding": use((3,), 6, 2, prepare=on_ids),
        "ReversibleEmbedding": use((3,), 6, 2, prepare=lambda f, x: f(f(ids(x)), reverse=True)),
        "Lambda": use((3,), lambda: lambda x: x - keras.ops.max(x, axis=0)),
        "Masking": use(SEQUENCE),
        "ActivityRegularization": use((3,), l1=0.01, l2=0.01),
        "Permute": use(IMAGE, (3, 1, 2)),
        "RepeatVector": use((3,), 2),
        "Reshape": use(IMAGE, (-1, 8)),
        "TimeDistributed": use(SEQUENCE, lambda: layers.Dense(2)),
    },
    "random": {
        **dict.fromkeys(["Dropout", "AlphaDropout", "GaussianDropout"], use((5,), 0.4)),
        "GaussianNoise": use(SEQUENCE, 0.5),
        **each_rank("SpatialDropout{}", arguments=[0.4]),
    },
    "normalising": {
        "BatchNormalization": use(IMAGE, momentum=0.5),
        "GroupNormalization": use(IMAGE, 2),
        **dict.fromkeys(["LayerNormalization", "RMSNormalization", "UnitNormalization"], use((4,))),
        "SpectralNormalization": use((4,), lambda: layers.Dense(2)),
        "Normalization": use((2,), mean=0.5, variance=2.0),
    },
    "merging": {
        **dict.fromkeys(
            ["Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"],
            use(SEQUENCE, inputs=2, prepare=as_list),
        ),
        "Dot": use(SEQUENCE, 1, inputs=2, prepare=as_list),
    },
    "attention": {
        "Attention": use(SEQUENCE, inputs=2, prepare=as_list, dropout=0.3, use_scale=True),
        "AdditiveAttention": use(SEQUENCE, inputs=2, prepare=as_list),
        "MultiHeadAttention": use(
            SEQUENCE, 2, 2, inputs=2, dropout=0.3, prepare=lambda f, *x: f(*x, use_causal_mask=True)
        ),
        "GroupedQueryAttention": use(SEQUENCE, 2, 2, 1, inputs=2),
    },
    "convolution": {
        **each_rank("Conv{}", "Conv{}Transpose", arguments=[2, 2]),
        "DepthwiseConv1D": use(SEQUENCE, 2),
        "DepthwiseConv2D": use(IMAGE, 2),
        "SeparableConv1D": use(SEQUENCE, 2, 2),
        "SeparableConv2D": use(IMAGE, 2, 2, dilation_rate=2),
        **each_rank("UpSampling{}", "ZeroPadding{}"),
        "Cropping1D": use(SEQUENCE),
        "Cropping2D": use(IMAGE, 1),
        "Cropping3D": use(VOLUME, ((0, 1), (0, 0), (1, 0))),
    },
    "pooling": {
        **each_rank("AveragePooling{}", "MaxPooling{}", arguments=[2]),
        **each_rank("AdaptiveAveragePooling{}", "AdaptiveMaxPooling{}", arguments=[2]),
        **each_rank("GlobalAveragePooling{}", "GlobalMaxPooling{}"),
    },
    "recurrent": {
        "SimpleRNN": use(SEQUENCE, 2),
        "GRU": use(SEQUENCE, 2, dropout=0.3, recurrent_dropout=0.3, return_sequences=True),
        "LSTM": use(
            (4,), 2, prepare=lambda f, x: f(layers.Embedding(6, 2, mask_zero=True)(ids(x)))
        ),
    },
    "more_recurrent": {
        "Bidirectional": use(SEQUENCE, lambda: layers.SimpleRNN(2, return_sequences=True)),
        "RNN": use(SEQUENCE, lambda: layers.SimpleRNNCell(2), unroll=True),
        **dict.fromkeys(["SimpleRNNCell", "GRUCell", "LSTMCell"], use(SEQUENCE, 2, prepare=in_rnn)),
        "StackedRNNCells": use(SEQUENCE, gru_cells, prepare=in_rnn),
    },
    "convolutional_recurrent": {
        f"ConvLSTM{rank}": use((2, *shape), 1, 2) for rank, shape in BY_RANK.items()
    },
    "encoding": {
        "CategoryEncoding": use((3,), 6, "count", prepare=on_ids),
        "Discretization": use((3,), [0.4, 0.5], prepare=lambda f, x: 1.0 * f(x)),
        "Hashing": use((3,), 4, prepare=on_ids),
        "HashedCrossing": use((1,), 4, inputs=2, prepare=on_ids),
        "IntegerLookup": use((3,), vocabulary=[2, 3], prepare=on_ids),
        "StringLookup": use((1,), vocabulary=["a", "b"], prepare=on_words),
        "TextVectorization": use((1,), vocabulary=["a", "b", "c"], prepare=on_words),
        "MelSpectrogram": use(
            (32,), 8, 4, num_mel_bins=3, prepare=lambda f, x: f(keras.ops.stop_gradient(x))
        ),
        "STFTSpectrogram": use((32, 1), "magnitude", 8, 4),
        "Rescaling": use((3,), 2.0),
        "Pipeline": use((3,), lambda: [layers.Rescaling(2.0), layers.GaussianNoise(0.1)]),
    },
    "geometry": {
        **dict.fromkeys(["CenterCrop", "Resizing"], photo(5, 6)),
        # It crops only in training, so the layers after it must be built for that.
        "RandomCrop": use(PHOTO, 5, 6, prepare=lambda f, x: Preprocessing(f)(x, training=True)),
        "RandomFlip": photo(),
        "RandomRotation": photo(0.2),
        "RandomShear": photo(0.2, 0.2),
        "RandomTranslation": photo(0.2, 0.2),
        "RandomZoom": photo(0.2),
        **dict.fromkeys(["CutMix", "MixUp", "Mosaic", "RandomPerspective"], photo()),
        "RandomErasing": photo(**UNIT),
        "MaxNumBoundingBoxes": photo(2),
    },
    "colour": {
        **dict.fromkeys(
            ["RandomBrightness", "RandomColorDegeneration", "RandomContrast", "RandomHue"],
            photo(0.3, **UNIT),
        ),
        **dict.fromkeys(
            ["RandomSaturation", "RandomSharpness", "RandomInvert"], photo(0.6, **UNIT)
        ),
        **dict.fromkeys(["AutoContrast", "Equalization", "RandomGaussianBlur"], photo(**UNIT)),
        "RandomColorJitter": photo(**UNIT, brightness_factor=0.2, hue_factor=0.2),
        "RandomGrayscale": photo(),
        "RandomPosterization": photo(3, **UNIT),
        "Solarization": photo(0.1, 0.3, **UNIT),
        "ContrastLimitedAdaptiveHistogramEqualization": photo(**UNIT, tile_grid_size=(2, 2)),
    },
    # Each of these two holds a dozen other layers.
    "policies": {
        "AugMix": photo(**UNIT, num_chains=1, chain_depth=1, all_ops=False),
        "RandAugment": photo(**UNIT, num_ops=1),
    },
    "elastic": {"RandomElasticTransform": photo(**UNIT)},
}

# Classes that do nothing by themselves, or that need another back end or a stored model.
NOT_SWEPT = {
    *("Layer", "InputLayer", "InputSpec", "Wrapper", "Loss", "Metric", "Optimizer", "OptimizerMap"),
    *("FlaxLayer", "JaxLayer", "TorchModuleWrapper", "TFSMLayer"),
}

_random = np.random.default_rng(0)
X = _random.normal(size=(ROWS, 4)).astype("float32")
CLASSES = _random.integers(0, 3, ROWS)
LABELS = {
    "one_hot": np.eye(3, dtype="float32")[CLASSES],
    "classes": CLASSES,
    "sequences": _random.integers(1, 3, (ROWS, 2)),
}


def with_one_hot_labels(names):
    return {name: ({}, "one_hot") for name in names.split()}


# For each class: its arguments, and the labels that it takes.
LOSSES = {
    **with_one_hot_labels("""
            BinaryCrossentropy BinaryFocalCrossentropy CategoricalCrossentropy CategoricalHinge
            CategoricalFocalCrossentropy CosineSimilarity Dice Hinge Huber KLDivergence LogCosh
            MeanAbsoluteError MeanSquaredError MeanSquaredLogarithmicError Poisson SquaredHinge
            Tversky
        """),
    "MeanAbsolutePercentageError": ({}, "shifted"),
    "CategoricalGeneralizedCrossEntropy": ({}, "classes"),
    "SparseCategoricalCrossentropy": ({"ignore_class": 0}, "classes"),
    "SparseCategoricalFocalCrossentropy": ({}, "classes"),
    "Circle": ({"gamma": 2.0}, "classes"),
    "CTC": ({}, "sequences"),
}
LABELS["shifted"] = LABELS["one_hot"] + 50

METRICS = {
    **with_one_hot_labels("""
            Accuracy BinaryAccuracy CategoricalAccuracy AUC FalseNegatives FalsePositives Precision
            Recall TrueNegatives TruePositives F1Score FBetaScore CategoricalHinge Hinge
            SquaredHinge
            BinaryIoU BinaryCrossentropy CategoricalCrossentropy KLDivergence Poisson R2Score
            CosineSimilarity LogCoshError MeanAbsoluteError MeanSquaredError RootMeanSquaredError
            MeanSquaredLogarithmicError ConcordanceCorrelation PearsonCorrelation
        """),
    "MeanAbsolutePercentageError": ({}, "shifted"),
    "TopKCategoricalAccuracy": ({"k": 2}, "one_hot"),
    "SparseTopKCategoricalAccuracy": ({"k": 2}, "classes"),
    "SparseCategoricalAccuracy": ({}, "classes"),
    "SparseCategoricalCrossentropy": ({}, "classes"),
    "PrecisionAtRecall": ({"recall": 0.5}, "one_hot"),
    "RecallAtPrecision": ({"precision": 0.3}, "one_hot"),
    "SensitivityAtSpecificity": ({"specificity": 0.5}, "one_hot"),
    "SpecificityAtSensitivity": ({"sensitivity": 0.5}, "one_hot"),
    "IoU": ({"num_classes": 3, "target_class_ids": [1], "sparse_y_pred": False}, "classes"),
    "MeanIoU": ({"num_classes": 3, "sparse_y_pred": False}, "classes"),
    "OneHotIoU": ({"num_classes": 3, "target_class_ids": [0, 2]}, "one_hot"),
    "OneHotMeanIoU": ({"num_classes": 3}, "one_hot"),
    "MeanMetricWrapper": ({"fn": lambda y, p: tf.reduce_max(y * p)}, "one_hot"),
    "Mean": ({}, None),
    "Sum": ({}, None),
}

# A large epsilon keeps them from magnifying the rounding of a sum.
STEADY = {"learning_rate": 0.05, "epsilon": 1e-2}
OPTIMIZERS = {
    **dict.fromkeys(["Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "Lamb", "Nadam"], STEADY),
    **dict.fromkeys(["RMSprop", "ScheduleFreeAdamW", "Muon"], STEADY),
    **{name: {"learning_rate": 0.05} for name in ("Adafactor", "Ftrl", "Lion", "SGD")},
    "LossScaleOptimizer": {"inner_optimizer": lambda: keras.optimizers.SGD(0.05)},
    "MultiOptimizer": {
        "optimizer_map": lambda: keras.optimizers.OptimizerMap(
            keras.optimizers.SGD(0.05), {".*bias": keras.optimizers.Adam(**STEADY)}
        )
    },
}


def unswept(c):
    """Returns the groups' names, and for each module the classes that the tables above lack."""
    swept = {
        "layers": {name for group in LAYERS.values() for name in group},
        "losses": set(LOSSES),
        "metrics": set(METRICS),
        "optimizers": set(OPTIMIZERS),
    }
    found = {"groups": list(GROUPS)}
    for module, names in swept.items():
        classes = {
            x
            for x in vars(importlib.import_module(f"keras.{module}")).values()
            if isinstance(x, type)
        }
        found[module] = len(classes), {x.__name__ for x in classes} - names - NOT_SWEPT
    return found


def train(c, model, labels, static):
    data = tf.data.Dataset.from_tensor_slices((X, labels))
    data = data.batch(STATIC_BATCH, drop_remainder=True) if static else data.batch(BATCH)
    return c.fit(model, data, shuffle=False).history


def of_layers(c, branches, static=False):
    keras.utils.set_random_seed(0)
    with c.scope():
        inputs, parts = keras.Input((4,)), {}
        for name, branch in branches.items():
            x = keras.Input((4,))
            y = layers.Flatten()(branch(getattr(layers, name), x))
            parts[name] = keras.Model(x, layers.Dense(1)(y), name=name)
        model = keras.Model(inputs, keras.ops.concatenate([f(inputs) for f in parts.values()], 1))
        model.compile(keras.optimizers.SGD(0.05 * len(parts)), "mse")
    history = train(c, model, X[:, :1], static)
    return {"history": history, **{name: part.get_weights() for name, part in parts.items()}}


def of_losses(c, losses, static=False):
    keras.utils.set_random_seed(0)
    with c.scope():
        inputs = keras.Input((4,))
        heads = {name: layers.Dense(12 if name == "CTC" else 3, "softmax") for name in losses}
        outputs = {name: head(inputs) for name, head in heads.items()}
        if "CTC" in outputs:
            outputs["CTC"] = layers.Reshape((4, 3))(outputs["CTC"])
        model = keras.Model(inputs, outputs)
        made = {name: getattr(keras.losses, name)(**given) for name, (given, _) in losses.items()}
        model.compile(keras.optimizers.SGD(0.1), made)
    history = train(c, model, {name: LABELS[kind] for name, (_, kind) in losses.items()}, static)
    return {"loss": history["loss"], **{name: head.get_weights() for name, head in heads.items()}}


def of_metrics(c, metrics, static=False):
    class Measured(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return keras.ops.mean((y["one_hot"] - y_pred) ** 2)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            for metric, (_, kind) in zip(self.measures, metrics.values(), strict=True):
                metric.update_state(*([y_pred] if kind is None else [y[kind], y_pred]))
            return self.get_metrics_result()

    keras.utils.set_random_seed(0)
    with c.scope():
        model = Measured([keras.Input((4,)), layers.Dense(3, "softmax")])
        model.measures = [
            getattr(keras.metrics, name)(name=name, **given) for name, (given, _) in metrics.items()
        ]
        model.compile(keras.optimizers.SGD(0.1))
    return {name: np.array(values) for name, values in train(c, model, LABELS, static).items()}


def of_optimizers(c, optimizers, static=False):
    """Each trains a table, whose gradient is sparse, and a dense layer."""

    class Several(keras.Model):
        def train_step(self, data):
            x, y = data
            for part, optimizer in zip(self.parts, self.optimizers, strict=True):
                with tf.GradientTape() as tape:
                    loss = optimizer.scale_loss(tf.reduce_mean((part(x) - y) ** 2))
                optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
            return {}

    def part():
        x = keras.Input((4,))
        looked_up = layers.Flatten()(layers.Embedding(6, 2)(ids(keras.ops.sigmoid(x))))
        return keras.Model(x, layers.Dense(2)(layers.Dense(3)(looked_up)))

    def made(name, given):
        given = {key: value() if callable(value) else value for key, value in given.items()}
        return getattr(keras.optimizers, name)(**given)

    keras.utils.set_random_seed(0)
    with c.scope():
        model = Several()
        model.parts = [part() for _ in optimizers]
        model.optimizers = [made(*pair) for pair in optimizers.items()]
        for each, optimizer in zip(model.parts, model.optimizers, strict=True):
            each.compile(optimizer)
            optimizer.build(each.trainable_weights)
        model.compile(None)
    train(c, model, X[:, :2], static)
    return {name: each.get_weights() for name, each in zip(optimizers, model.parts, strict=True)}


GROUPS = {
    **{name: (of_layers, group) for name, group in LAYERS.items()},
    "losses": (of_losses, LOSSES),
    "metrics": (of_metrics, METRICS),
    "optimizers": (of_optimizers, OPTIMIZERS),
}
# Grappler takes a third of a group's time, so it runs only on those with draws and exchanges.
WITH_GRAPPLER = ("random", "normalising", "attention")


def elastic(c):
    return error_of(lambda: of_layers(c, LAYERS["elastic"]))


def __getattr__(case):
    """A group's name is a case. With `static_` before it, every batch has as many rows."""
    name = case.removeprefix("static_")
    if name not in GROUPS:
        raise AttributeError(case)
    function, group = GROUPS[name]

    def run(c):
        is_optimised = case in WITH_GRAPPLER and not c.stock
        with quick_tracing(), contextlib.nullcontext() if is_optimised else unoptimised():
            return function(c, group, static=name != case)

    return run
