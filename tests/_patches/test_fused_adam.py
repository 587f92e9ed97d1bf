import contextlib

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils._patches.fused_adam import fused_adam
from tests.harness import KERAS_3

pytestmark = pytest.mark.skipif(not KERAS_3, reason="Only Keras 3's Adam is fused.")
keras = tf.keras


class Halving(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


def trained(optimizer, is_fused):
    """Returns the variables after some steps, and how many updates were fused."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(5, 3), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    optimizer.build(model.trainable_weights)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(tf.constant([[0, 1, 1, 3]]))))
        with fused_adam(model, [optimizer]) if is_fused else contextlib.nullcontext():
            optimizer.apply(tape.gradient(loss, model.trainable_weights))

    for _ in range(6):
        step()
    graph = step.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    variables = [np.ravel(each) for each in (*model.weights, *optimizer.variables)]
    return np.concatenate(variables), sum(node.op == "ResourceApplyAdam" for node in nodes)


@pytest.mark.parametrize(
    ("make", "fused_updates"),
    [
        (lambda: keras.optimizers.Adam(0.01), 2),
        (lambda: keras.optimizers.AdamW(0.01, 0.1, 0.8, 0.98, global_clipnorm=0.1), 3),
        (lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 6)), 2),
        (lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=2, use_ema=True), 3),
        (lambda: keras.optimizers.Adam(0.01, beta_2=0.99999), 0),
        (lambda: keras.optimizers.Adam(0.01, amsgrad=True), 0),
        (lambda: Halving(0.01), 0),
    ],
    ids=["plain", "decay", "schedule", "accumulation", "rounded_beta", "amsgrad", "subclass"],
)
def test_dense_updates_are_fused_where_that_gives_stocks_result(make, fused_updates):
    """The embedding's gradient is sparse, unless clipping or accumulating has made it dense."""
    (variables, count), (stock, _) = trained(make(), True), trained(make(), False)
    assert count == fused_updates
    np.testing.assert_allclose(variables, stock, rtol=2e-5, atol=5e-7)


def test_the_kernels_rounding_of_beta_does_not_lengthen_the_updates():
    """Uncorrected, each of these updates is 6e-6 too long."""

    def moved(is_fused):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model, optimizer = keras.Sequential([keras.Input((1,)), dense]), keras.optimizers.Adam(1.0)
        optimizer.build(model.trainable_weights)
        with fused_adam(model, [optimizer]) if is_fused else contextlib.nullcontext():
            for _ in range(6):
                optimizer.apply([tf.constant([[0.3]])])
        return model.get_weights()[0]

    np.testing.assert_allclose(moved(True), moved(False), rtol=1e-6)
