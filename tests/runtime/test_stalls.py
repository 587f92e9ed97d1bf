import sys

import pytest

from tests.harness import run

PROGRAM = """
import sys, time
import numpy as np, tensorflow as tf
import strategy_utils as su

def wait_in(place, x):
    if place == sys.argv[1]:
        time.sleep(60)
    return x

class Layer(tf.keras.layers.Dense):
    def call(self, x):
        return super().call(wait_in("tracing", x) if "step" in x.graph.name else x)

with su.strategy_scope(su.get_strategy("one_device", stall_timeout=3)):
    model = tf.keras.Sequential([tf.keras.Input((1,)), Layer(1)])
    model.compile("sgd", "mse")
slow = tf.keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: wait_in("a callback", None))
model.fit(np.ones((2, 1)), np.ones((2, 1)), callbacks=[slow], verbose=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["tracing", "a callback"])
def test_a_stall_while_tracing_says_so_and_does_not_blame_the_input(place):
    output = run([sys.executable, "-c", PROGRAM, place], code=1)
    assert "past --stall_timeout=3" in output
    assert ("the step is being traced" in output) == (place == "tracing")
    assert ("slow input" in output) == (place != "tracing")
