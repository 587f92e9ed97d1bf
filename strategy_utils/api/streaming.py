"""The public `predict_batches`, which streams predictions."""

from collections.abc import Iterator

import numpy as np

from strategy_utils._compat.types import Model, Nest
from strategy_utils._patches import adoption
from strategy_utils.data.arguments import DataArguments
from strategy_utils.training.predict import stream_predictions


def predict_batches(
    model: Model, x: Nest, batch_size: int | None = None
) -> Iterator[tuple[np.ndarray, Nest]]:
    """Yields `(rows, outputs)` for this task's share of each batch, for data of any size.

    Every task calls it, and reads it to its end. No output is kept, or sent to another task, so
    each task should write its own. A batch of which this task has no row is left out.

    Args:
      model: A model of Keras 2 or Keras 3, with one row of each output for each example.
      x: As for `fit`.
      batch_size: The global batch size, for arrays.

    Yields:
      The positions of the rows in `x`, and what `predict` would return for them. For an input
      function the positions are those in this task's own data.

    >>> import tensorflow as tf
    >>> layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    >>> model = tf.keras.Sequential([layer])
    >>> for rows, outputs in predict_batches(model, tf.constant([[1.0], [2.0], [3.0]]), 2):
    ...     print(rows.tolist(), outputs.tolist())
    [0, 1] [[1.0], [2.0]]
    [2] [[3.0]]
    """
    adoption.adopt(model)
    return stream_predictions(model, DataArguments(x, batch_size=batch_size))
