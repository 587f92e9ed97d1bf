"""keras-hub's tasks, with their preprocessors, on tiny backbones that are made here."""

import grain
import keras_hub
import numpy as np
import tensorflow as tf

from tests.programs.common import error_of, keras, same_start
from tests.programs.inputs import X, Y, counted

models = keras_hub.models
LABELS = np.arange(11) % 2
TEXTS = [
    ("good film" if label else "bad film") + " good" * (n % 3) for n, label in enumerate(LABELS)
]
QUIET = {"epochs": 2, "shuffle": False, "verbose": 0}


def bert():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    backbone = models.BertBackbone(8, 1, 1, 4, 4, dropout=0.0, max_sequence_length=6)
    return backbone, models.BertTokenizer(vocabulary=vocabulary)


def compile_classifier(model):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    same_start(model).compile(keras.optimizers.SGD(0.1), loss, metrics=["acc"])


def outcome(model, history, *more):
    assert all(len(values) == 2 for values in history.history.values())
    results = [history.history, model.get_weights(), *more]
    return {"results": results, "ours": "strategy_utils_cache" in vars(model)}


def image_classifier(c):
    pixels = np.random.default_rng(0).integers(0, 80, (11, 8, 8, 3))
    images = (pixels + 170 * LABELS[:, None, None, None]).astype("float32")
    with c.scope():
        inputs = keras.Input((8, 8, 3))
        backbone = models.Backbone(inputs=inputs, outputs=keras.layers.Conv2D(4, 3)(inputs))
        scaling = keras_hub.layers.ImageConverter(image_size=(8, 8), scale=1 / 255)
        preprocessor = models.ImageClassifierPreprocessor(scaling)
        model = models.ImageClassifier(backbone, num_classes=2, preprocessor=preprocessor)
    compile_classifier(model)
    history = model.fit(images, LABELS, 4, validation_data=(images, LABELS), **QUIET)
    return outcome(model, history, model.evaluate(images, LABELS, verbose=0))


def text_classifier(c):
    """Its backbone is made before the scope."""
    backbone, tokenizer = bert()
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    with c.scope():
        model = models.BertTextClassifier(backbone, 2, preprocessor=preprocessor, dropout=0.0)
    compile_classifier(model)
    history = model.fit(TEXTS, LABELS, 4, validation_data=(TEXTS, LABELS), **QUIET)
    return outcome(model, history, model.predict(TEXTS, verbose=0))


def masked_language_model(c):
    """Every word is masked, so that each process draws the same masks."""
    masking = {"mask_selection_rate": 1.0, "mask_token_rate": 1.0, "random_token_rate": 0.0}
    with c.scope():
        backbone, tokenizer = bert()
        preprocessor = models.BertMaskedLMPreprocessor(
            tokenizer, sequence_length=6, mask_selection_length=4, **masking
        )
        model = same_start(models.BertMaskedLM(backbone, preprocessor=preprocessor))
        model.compile(keras.optimizers.SGD(0.1))
    data = tf.data.Dataset.from_tensor_slices(TEXTS).batch(4)
    return outcome(model, model.fit(data, validation_data=data, **QUIET))


def causal_language_model(c):
    """With LoRA, which is enabled after the scope."""
    pieces = ["<|endoftext|>", "Ġ", "go", *"abdfgilmo"]
    tokenizer = models.GPT2Tokenizer({piece: n for n, piece in enumerate(pieces)}, ["g o"])
    with c.scope():
        backbone = models.GPT2Backbone(len(pieces), 1, 1, 4, 4, 0.0, max_sequence_length=12)
        preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=12)
        model = same_start(models.GPT2CausalLM(backbone, preprocessor=preprocessor))
    backbone.enable_lora(2, target_layer_names=["query", "value"])
    assert sum("lora" in weight.path for weight in model.trainable_weights) == 4
    same_start(model).compile(keras.optimizers.SGD(0.5), sampler="greedy")
    history = model.fit(TEXTS, batch_size=4, validation_data=(TEXTS[:3],), **QUIET)
    return {**outcome(model, history), "text": model.generate(["good", "bad"], max_length=10)}


def large_language_model(c):
    """Its activations take about 250 MB."""
    tokens = np.random.default_rng(0).integers(1, 2000, (64, 129))
    is_real = np.arange(128) < np.arange(65, 129)[:, None]
    with c.scope():
        keras.utils.set_random_seed(0)
        backbone = models.GPT2Backbone(2000, 2, 4, 32, 128, 0.1, max_sequence_length=128)
        model = models.GPT2CausalLM(backbone, preprocessor=None)
        model.compile(keras.optimizers.SGD(0.1))
    x = {"token_ids": tokens[:, :-1], "padding_mask": is_real}
    return outcome(model, model.fit(x, tokens[:, 1:], 64, sample_weight=is_real, **QUIET))


def running_out(c):
    return error_of(lambda: large_language_model(c))


def random_masks(c):
    """With the preprocessor's defaults and no seed, so that each worker masks other words."""
    with c.scope():
        backbone, tokenizer = bert()
        preprocessor = models.BertMaskedLMPreprocessor(tokenizer, sequence_length=6)
        model = models.BertMaskedLM(backbone, preprocessor=preprocessor)
        model.compile(keras.optimizers.SGD(0.1))
    data = tf.data.Dataset.from_tensor_slices(TEXTS * 4).shuffle(44).batch(4)
    model.fit(data, epochs=2, verbose=0)
    return int(model.optimizer.iterations), model.get_weights()


def grain_from_an_input_function(c):
    """Returns how often each example was trained on in each epoch."""
    rows = grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(seed=1)

    def function(context):
        return rows[context.input_pipeline_id :: context.num_input_pipelines].batch(5)

    return counted(c, function)["counts"]
