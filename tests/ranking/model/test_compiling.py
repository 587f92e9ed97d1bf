"""The batch size and the learning rate follow the number of lists."""

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.model.compiling import build_model
from strategy_utils.ranking.model.list_batches import ListBatches
from strategy_utils.ranking.settings import Settings

pytestmark = pytest.mark.stack


@pytest.mark.parametrize(
    ("queries", "flags", "steps", "shares"),
    [
        (160, {}, 10, {499: 1, 500: 1 / 2, 1000: 1 / 3}),
        (16_000, {}, 1000, {499: 1, 500: 1 / 2}),
        (32_000, {}, 1000, {499: 1, 500: 1 / 2}),
        (192_000, {}, 3000, {999: 1, 1000: 1 / 2, 3000: 1 / 4}),
        (32_000, {"train_batch_size": 16, "decay_learning_rate": False}, 2000, {9000: 1}),
    ],
)
def test_the_steps_of_a_pass_and_the_rate_at_each(queries, flags, steps, shares):
    lists = Lists.from_arrays(np.ones((queries, 1)), np.ones(queries), np.ones(queries))
    settings = Settings(optimizer="sgd", learning_rate=0.1, **flags)
    assert ListBatches(lists, settings, training=True).length == steps
    optimizer = build_model(settings, lists, None).optimizer
    weight = tf.keras.layers.Layer().add_weight(name="weight", shape=(1,))
    for step, share in shares.items():
        optimizer.iterations.assign(step)
        weight.assign([0.0])
        optimizer.apply_gradients([(tf.ones(1), weight)])
        assert -weight.numpy()[0] == pytest.approx(0.1 * share)
