"""Two towers with in-batch negatives, on Keras 3. Each query competes with the whole batch.

The loss is written as for one device. It compares every query with every replica's items.

python examples/retrieval.py --strategy=mirrored --num_cpu_devices=2
strategy-utils launch --workers 2 -- python examples/retrieval.py
"""

import keras
import numpy as np
from absl import app
from keras import ops

import strategy_utils as su

USERS, ITEMS, WIDTH = 300, 200, 16
su.define_flags()


class TwoTowers(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.users = keras.layers.Embedding(USERS, WIDTH)
        self.items = keras.layers.Embedding(ITEMS, WIDTH)

    def call(self, pairs):
        return self.users(pairs[:, 0]), self.items(pairs[:, 1])

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        queries, candidates = y_pred
        logits = ops.matmul(queries, ops.transpose(candidates))
        own = ops.arange(ops.shape(logits)[0])
        return ops.mean(ops.sparse_categorical_crossentropy(own, logits, from_logits=True))


def main(_: list[str]) -> None:
    strategy = su.get_strategy_from_flags()  # Before any TensorFlow op.
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    users = random.integers(USERS, size=9000)
    items = users % 20 * 10 + random.integers(10, size=len(users))  # Each user likes one shelf.
    train, test = np.split(np.stack([users, items], axis=1), [8000])

    with su.strategy_scope(strategy):
        model = TwoTowers()
        model(train[:1])
        model.compile(keras.optimizers.Adam(0.02))
    model.fit(train, batch_size=256, epochs=4, shuffle=False, verbose=2)

    user_table, item_table = model.get_weights()
    best = np.argsort(-user_table[test[:, 0]] @ item_table.T)[:, :10]
    if su.is_chief(strategy):
        print(f"recall at 10: {(best == test[:, 1:]).any(axis=1).mean():.3f}")


if __name__ == "__main__":
    app.run(main)
