"""Turns numeric columns of any scale, with missing values, into the network's inputs."""

import dataclasses

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.schema import Json

_LIMIT = 10.0  # Standard deviations: one wild value must not decide a document's score.
# Where a column's range is below this share of its values, a logarithm would only lose digits.
_LINEAR_BELOW = 1e-6


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Standardises each column by the values that it had in training.

    A missing value becomes the mean, and so does a column that was constant.

    Attributes:
      logged: The columns that first become sign(x) log(1 + |x|).
      wide: The columns that keep float64. Others are rounded to float32, as a request has them.
      gaps: The columns that each get one more input, which is 1 where they are missing.
      mean, factor: For each column. Their type is that of the arithmetic.
      blank: What a missing value is taken for instead, if anything.
    """

    logged: tuple[int, ...]
    wide: tuple[int, ...]
    gaps: tuple[int, ...]
    mean: np.ndarray
    factor: np.ndarray
    blank: float | None = None

    @classmethod
    def of(cls, lists: Lists, log1p: bool) -> "Scaling":
        """Fits a scaling to every training document."""
        stats = lists.statistics
        is_flat = (stats.high > stats.low) & (
            stats.high - stats.low < _LINEAR_BELOW * np.abs(stats.high)
        )
        has_gaps = (stats.missing > 0) & (stats.missing < stats.rows) & ~stats.shares_gaps
        logged, wide, gaps = (
            tuple(lists.stored[chosen].tolist())
            for chosen in (~is_flat & log1p, stats.needs_float64, has_gaps)
        )
        return cls(logged, wide, gaps, *np.zeros((2, lists.schema.width))).fit_to(lists)

    @classmethod
    def from_json(cls, fields: Json, mean: np.ndarray, factor: np.ndarray) -> "Scaling":
        """Rebuilds a scaling from the result of `to_json`, and its two arrays."""
        logged, wide, gaps = (tuple(fields[name]) for name in ("logged", "wide", "gaps"))
        return cls(logged, wide, gaps, mean, factor, fields["blank"])

    def to_json(self) -> Json:
        """Returns every field but `mean` and `factor` as plain values."""
        return {name: getattr(self, name) for name in ("logged", "wide", "gaps", "blank")}

    def fit_to(self, lists: Lists) -> "Scaling":
        """Returns a copy with the mean and factor of `lists`, computed in one pass."""
        dtype, is_logged = self.mean.dtype, self._among(self.logged)
        origin = np.full(len(self.mean), np.nan)  # A value of each column keeps its variance exact.
        count, total, squares = np.zeros((3, len(self.mean)))
        for chunk in lists.chunks():
            raw = self.as_seen(chunk).numpy()
            values = np.where(is_logged, np.copysign(np.log1p(np.abs(raw)), raw), raw).astype(float)
            origin = np.where(np.isnan(origin), np.fmax.reduce(values), origin)
            values = np.where(gaps := np.isnan(values), 0, values - origin)
            count += (~gaps).sum(0)
            total += values.sum(0)
            squares += np.einsum("ij,ij->j", values, values)
        shift = total / np.maximum(count, 1)
        deviation = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
        factor = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-37)
        mean = np.nan_to_num(origin) + shift
        return dataclasses.replace(self, mean=mean.astype(dtype), factor=factor.astype(dtype))

    def as_seen(self, numbers: tf.Tensor) -> tf.Tensor:
        """Returns float64 [documents, columns], rounded and filled as the model takes them."""
        numbers = tf.convert_to_tensor(numbers, tf.float64)
        rounded = tf.cast(tf.cast(numbers, tf.float32), tf.float64)
        numbers = tf.cast(tf.where(self._among(self.wide), numbers, rounded), self.mean.dtype)
        if self.blank is None:
            return numbers
        return tf.where(tf.math.is_nan(numbers), tf.cast(self.blank, numbers.dtype), numbers)

    def indicators(self, numbers: tf.Tensor) -> tf.Tensor:
        """Returns an input for each column in `gaps`, which is 1 where its value is missing."""
        chosen = tf.gather(numbers, tf.constant(self.gaps, tf.int32), axis=1)
        return tf.cast(tf.math.is_nan(chosen), tf.float32)

    def __call__(self, numbers: tf.Tensor) -> tf.Tensor:
        """Returns the scaled inputs, as float32 [documents, columns + len(gaps)]."""
        values = self.as_seen(numbers)
        logarithms = tf.sign(values) * tf.math.log1p(tf.abs(values))
        scaled = (tf.where(self._among(self.logged), logarithms, values) - self.mean) * self.factor
        scaled = tf.cast(tf.clip_by_value(scaled, -_LIMIT, _LIMIT), tf.float32)
        present = tf.where(tf.math.is_nan(values), 0.0, scaled)
        return tf.concat([present, self.indicators(numbers)], 1)

    def _among(self, columns: tuple[int, ...]) -> np.ndarray:
        return np.isin(np.arange(len(self.mean)), columns)
