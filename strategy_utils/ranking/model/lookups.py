"""Defines the ranker's embeddings of categories and words, and its position bias."""

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Count, Layer
from strategy_utils.embedding.layer import ShardedEmbedding
from strategy_utils.ranking.limits import LAST_POSITION

WIDTH = 16
SHARDED_FROM = 50_000  # Rows. Below that, updating all of them costs less than a step's layers.
POSITION_SCALE = 10.0  # The bias must learn faster than the network, which would absorb it.


def mean_pool(vectors: tf.Tensor, bags: tf.Tensor, rows: Count, columns: int) -> tf.Tensor:
    """Returns the mean vector of each cell, [rows, columns * WIDTH].

    Args:
      vectors: [tokens, WIDTH].
      bags: For each token, its row * `columns` + its column, or -1 for padding.
    """
    sums, sizes = (
        tf.math.unsorted_segment_sum(part, bags, rows * columns)
        for part in (vectors, tf.ones_like(vectors[:, :1]))
    )
    return tf.reshape(sums / tf.maximum(sizes, 1.0), [-1, columns * WIDTH])


def embedding_table(rows: int, static: bool) -> Layer:
    """Returns a layer from ids to vectors, which start at zero so that unseen ids add nothing."""
    if rows < SHARDED_FROM or static:
        return _Table((rows, WIDTH))
    layer = ShardedEmbedding(rows, WIDTH, embeddings_initializer="zeros")
    layer.build((None,))
    return layer


def position_bias() -> Layer:
    """Returns a layer that maps a document's shown position to an offset for its score."""
    return _Table((LAST_POSITION + 1,), POSITION_SCALE)


class _Table(tf.keras.layers.Layer):
    """Looks rows up with a dense gradient, as Keras squares a sparse one before summing repeats.

    Checkpoints hold the name of this class.
    """

    def __init__(self, shape: tuple[int, ...], scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale
        self.values = self.add_weight(name="values", shape=shape, initializer="zeros")
        self.built = True

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(self.values) * self.scale, ids)

    def get_weights(self) -> list[np.ndarray]:
        return [tf.convert_to_tensor(self.values).numpy()]

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self.values.assign(weights[0])
