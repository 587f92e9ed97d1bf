"""What BatchNorm over the whole batch costs: MobileNetV2 beside itself with `per_replica`.

strategy-utils launch --workers 2 -- python -m benchmarks.batch_norm [PIXELS]
"""

import statistics
import sys
import time

import keras
import numpy as np

import strategy_utils as su
from benchmarks.tiny import or_tiny

BATCH, STEPS, ROUNDS = or_tiny((32, 3, 4), (2, 1, 1))


def step_seconds(model, images):
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: ends.append(time.perf_counter())
    )
    labels = np.arange(len(images)) % 10
    model.fit(images, labels, batch_size=BATCH, callbacks=[clock], shuffle=False, verbose=0)
    return np.diff(ends).tolist()


def mobile_net(pixels):
    return keras.applications.MobileNetV2((pixels, pixels, 3), weights=None)


def one_layer(pixels):
    layers = keras.layers
    stack = [layers.BatchNormalization(), layers.GlobalAveragePooling2D(), layers.Dense(10)]
    return keras.Sequential([keras.Input((pixels, pixels, 3)), *stack])


def main(pixels=224):
    strategy, models = su.get_strategy("auto"), {}
    for name in ("whole batch", "per_replica"):
        with su.strategy_scope(strategy):
            models[name] = or_tiny(mobile_net, one_layer)(pixels)
            models[name].compile("adam", "sparse_categorical_crossentropy")
    su.per_replica(models["per_replica"])
    images = np.random.default_rng(0).random((BATCH * (STEPS + 1), pixels, pixels, 3), "float32")
    seconds = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            seconds[name] += step_seconds(model, images)
    whole, own = (statistics.median(times) * 1000 for times in seconds.values())
    if su.is_chief(strategy):
        print(f"Whole batch {whole:.0f} ms, per_replica {own:.0f} ms: {whole / own:.2f} times")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
