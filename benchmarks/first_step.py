"""A task's processor time from the call of `fit` to the end of its first step, beside stock's.

Run as `python -m benchmarks.first_step`. The transformer needs `make .venv/hub/installed`.
"""

import time

import numpy as np
from absl import app, flags

import strategy_utils as su
from benchmarks.processes import report, result_under
from benchmarks.tiny import or_tiny

su.define_flags()
MODELS = flags.DEFINE_list(
    "models", or_tiny(["network", "transformer"], ["dense"]), "What to time."
)
SETTINGS = flags.DEFINE_list(
    "settings",
    or_tiny(["One device", "2 workers", "4 devices", "8 devices"], ["2 devices"]),
    "Names from processes.py.",
)
TIMED = flags.DEFINE_string("timed", None, "Time this model here, under the flags' strategy.")
ROWS, CLASSES = 16, 10


def dense(keras):
    return keras.Sequential([keras.layers.Dense(CLASSES, "softmax")]), np.ones((ROWS, 2), "float32")


def network(keras):
    model = keras.applications.MobileNet((32, 32, 3), 0.25, weights=None, classes=CLASSES)
    return model, np.random.default_rng(0).random((ROWS, 32, 32, 3), "float32")


def transformer(keras):
    from keras_hub import models

    backbone = models.DistilBertBackbone(500, 6, 2, hidden_dim=32, intermediate_dim=64)
    model = models.DistilBertTextClassifier(backbone, CLASSES, activation="softmax")
    tokens = np.random.default_rng(0).integers(500, size=(ROWS, 16))
    return model, {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}


def time_first_step(build):
    strategy = su.get_strategy_from_flags()
    import keras
    import tensorflow as tf

    with su.strategy_scope(strategy):
        model, x = build(keras)
        model.compile(
            "adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False
        )
    data = tf.data.Dataset.from_tensor_slices((x, np.arange(ROWS) % CLASSES)).batch(ROWS)
    times = [time.process_time()]
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: times.append(time.process_time())
    )
    model.fit(data, callbacks=[clock], shuffle=False, verbose=0)
    if su.is_chief(strategy):
        report(times[1] - times[0])


def main(_):
    if TIMED.value:
        time_first_step(globals()[TIMED.value])
        return
    print(f"| Model | Stock Keras | {' | '.join(SETTINGS.value)} |")
    for name in MODELS.value:
        options = {"python": ".venv/hub/bin/python"} if name == "transformer" else {}
        stock, *ours = (
            result_under(setting, "benchmarks.first_step", f"--timed={name}", **options)
            for setting in ("Stock Keras", *SETTINGS.value)
        )
        cells = [f"{seconds:.1f} s ({seconds / stock:.2f})" for seconds in ours]
        print(f"| {name} | {stock:.1f} s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
