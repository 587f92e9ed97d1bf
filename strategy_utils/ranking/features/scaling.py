"""Standardising the numeric inputs."""

import dataclasses

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.data import Lists

_LIMIT = 10.0  # Standard deviations: one wild value must not decide a document's score.


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Makes features of any scale comparable. A feature that is constant in training becomes 0."""

    log1p: bool
    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, lists: Lists, log1p: bool) -> "Scaling":
        """From every training document, in one pass."""
        origin, total, squares = None, 0.0, 0.0
        for chunk in lists.chunks():
            values = (np.copysign(np.log1p(np.abs(chunk)), chunk) if log1p else chunk).astype(float)
            origin = values[0].copy() if origin is None else origin  # Keeps the variance exact.
            values -= origin
            total, squares = total + values.sum(0), squares + np.einsum("ij,ij->j", values, values)
        shift = np.asarray(total) / len(lists.labels)
        deviation = np.sqrt(np.maximum(squares / len(lists.labels) - shift**2, 0))
        factor = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-37)
        return cls(log1p, (origin + shift).astype(np.float32), factor.astype(np.float32))

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        if self.log1p:
            features = tf.sign(features) * tf.math.log1p(tf.abs(features))
        return tf.clip_by_value((features - self.mean) * self.factor, -_LIMIT, _LIMIT)
