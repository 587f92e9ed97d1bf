"""The fuzzer's programs through `model.fit`, with XLA, against stock Keras on one device.

python -m tests.programs.fuzzed 0 200 --num_cpu_devices=2
"""

import collections
import contextlib
import faulthandler
import gc
import logging
import sys

import numpy as np
import tensorflow as tf
from absl import app

import strategy_utils as su
from tests.partition import fuzzer
from tests.partition.quick_tracing import quick_tracing, unoptimised
from tests.programs.common import keras


class Fuzzed(keras.Model):
    def __init__(self, program):
        super().__init__()
        self.program, self.built = lambda: program, True
        for values in fuzzer.WEIGHTS:
            self.add_weight(shape=values.shape, initializer=keras.initializers.Constant(values))

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.program().loss(
                fuzzer.State(*map(tf.convert_to_tensor, self.weights)), *data
            )
        pairs = zip(tape.gradient(loss, self.weights), self.weights, strict=True)
        self.optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        return {"own": loss}


def trained(program, strategy, jit_compile):
    with su.strategy_scope(strategy) if strategy else contextlib.nullcontext():
        model = Fuzzed(program)
        model.compile(keras.optimizers.SGD(0.1), jit_compile=jit_compile)
    examples = tuple(map(np.concatenate, zip(*program.batches(), strict=True)))
    data = tf.data.Dataset.from_tensor_slices(examples).batch(program.rows[0], program.is_static)
    history = model.fit(data, epochs=2, shuffle=False, verbose=0).history
    return np.concatenate([*map(np.ravel, model.get_weights()), history["own"]])


def verdict(program, strategy):
    """The reference has no XLA, which would draw other numbers."""
    try:
        with unoptimised():
            expected = trained(program, None, False)
        assert np.isfinite(expected).all()
    except Exception as error:
        return "invalid", repr(error)[:200]
    try:
        actual = trained(program, strategy, True)
    except Exception as error:
        try:
            trained(program, None, True)
        except Exception:
            return "invalid", "Stock Keras cannot compile it."
        return "crashed", f"{type(error).__name__}: {' '.join(str(error).split())[-900:]}"
    is_close = np.allclose(actual, expected, 2e-3, 2e-3)
    return ("agreed", "") if is_close else ("wrong", f"off by {np.abs(actual - expected).max()}")


def main(argv):
    strategy, counts = su.get_strategy_from_flags(), collections.Counter()
    logging.disable(logging.WARNING)
    for seed in range(int(argv[1]), int(argv[2])):
        faulthandler.dump_traceback_later(120, exit=True)
        program = fuzzer.generate(seed)
        kind, detail = verdict(program, strategy)
        counts[kind] += 1
        print(seed, kind, *([] if kind == "agreed" else [program, detail]), flush=True)
    print(dict(counts))
    sys.exit(bool(counts["wrong"] + counts["crashed"]) or counts["invalid"] > counts["agreed"])


if __name__ == "__main__":
    gc.freeze()  # Or every collection goes through all of TensorFlow's modules.
    gc.set_threshold(200_000, 2, 2)
    su.define_flags()
    with quick_tracing():
        app.run(main)
