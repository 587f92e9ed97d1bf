"""Ratings from user and item tables that no task holds whole, with plain `model.fit` on Keras 3.

strategy-utils launch --workers 2 -- python examples/recommender.py
strategy-utils launch --workers 2 --ps 2 -- python examples/recommender.py --ratings=ratings.csv
"""

import keras
import numpy as np
import polars
from absl import app, flags

import strategy_utils as su

su.define_flags()
RATINGS = flags.DEFINE_string("ratings", None, "A CSV of user_id, movie_id and rating.")
EPOCHS = flags.DEFINE_integer("epochs", 4, "Passes over the data.")


def read_ratings(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of ids and their ratings. Without --ratings they are synthetic."""
    if RATINGS.value:
        table = polars.read_csv(RATINGS.value, columns=["user_id", "movie_id", "rating"])
        return table["user_id", "movie_id"].to_numpy(), table["rating"].to_numpy()
    pairs = random.integers(300, size=(40_000, 2))
    tastes, traits = random.normal(size=(2, 300, 2))
    return pairs, 3 + (tastes[pairs[:, 0]] * traits[pairs[:, 1]]).sum(axis=1) / 2**0.5


def build_model(users: int, items: int, mean: float) -> keras.Model:
    pairs = keras.Input((2,), dtype="int64")
    user = su.ShardedEmbedding(users, 8)(pairs[:, 0])
    item = su.ShardedEmbedding(items, 8)(pairs[:, 1])
    biases = user[:, :1] + item[:, :1]
    match = keras.ops.sum(user[:, 1:] * item[:, 1:], axis=1, keepdims=True)
    return keras.Model(pairs, mean + biases + match)


def main(_: list[str]) -> None:
    strategy = su.get_strategy_from_flags()  # Before any TensorFlow op.
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    pairs, ratings = read_ratings(random)
    test, train = np.split(random.permutation(len(pairs)), [len(pairs) // 10])

    with su.strategy_scope(strategy):
        model = build_model(*(pairs.max(axis=0) + 1).tolist(), float(ratings[train].mean()))
        model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(pairs[train], ratings[train], batch_size=1024, epochs=EPOCHS.value, verbose=2)

    error = model.evaluate(pairs[test], ratings[test], batch_size=1024, verbose=0)
    if su.is_chief(strategy):
        print(f"test RMSE: {error**0.5:.3f}")


if __name__ == "__main__":
    app.run(main)
