"""Computes statistics of the numeric columns in one pass."""

from collections.abc import Iterable

import numpy as np

_LARGEST_WHOLE_FLOAT32 = 2**24
_FEWEST_STEPS = 10_000  # Between a column's lowest and highest value, for float32 to be enough.


class ColumnStatistics:
    """Summarises numeric columns. Each attribute but `rows` has a value for each column.

    Attributes:
      missing: How many rows have no value.
      low, high: Its extremes, or NaN if it has no value.
      is_whole: Whether every row has a whole number.
      shares_gaps: Whether it is missing in just the rows in which the column before it is.
    """

    def __init__(self, chunks: Iterable[np.ndarray], width: int) -> None:
        self.rows = 0
        self.missing, self._large = np.zeros((2, width), np.int64)
        self.low, self.high = np.full((2, width), np.nan)
        self.is_whole, self._is_float32 = np.ones((2, width), bool)
        self.shares_gaps = np.arange(width) > 0
        for chunk in chunks:
            gaps = np.isnan(chunk)
            self.rows += len(chunk)
            self.missing += gaps.sum(0)
            self.shares_gaps[1:] &= (gaps[:, 1:] == gaps[:, :-1]).all(0)
            self.low = np.fmin(self.low, np.fmin.reduce(chunk))
            self.high = np.fmax(self.high, np.fmax.reduce(chunk))
            self.is_whole &= (chunk == np.rint(chunk)).all(0)
            self._is_float32 &= (gaps | (chunk == chunk.astype(np.float32))).all(0)
            self._large += (np.abs(chunk) > _LARGEST_WHOLE_FLOAT32).sum(0)

    @property
    def needs_float64(self) -> np.ndarray:
        """Returns for each column whether float32 would lose digits that matter, as of a time."""
        is_mostly_large = 2 * self._large > self.rows - self.missing
        step = np.spacing(np.fmax(np.abs(self.low), np.abs(self.high)).astype(np.float32))
        spread = self.high - self.low
        is_coarse = (spread > 0) & (spread < _FEWEST_STEPS * step.astype(np.float64))
        return ~self._is_float32 & (is_mostly_large | is_coarse)
