"""Computes confidence intervals for a mean over queries."""

import functools
import math

import numpy as np
import tensorflow as tf

CONFIDENCE = 0.95


def mean_with_interval(
    values: np.ndarray, lowest: float = -1.0, weights: np.ndarray | None = None
) -> dict[str, float | None]:
    """Returns the mean of values from `lowest` to 1 and, if there are several, its t interval.

    A weighted mean is a ratio, whose error comes from the delta method.
    """
    mean, count = float(np.average(values.astype(np.float64), weights=weights)), len(values)
    if weights is not None:
        values = (values - mean) * weights / weights.mean()
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    margin = _critical_value(count - 1) * float(values.std(ddof=1, dtype=np.float64)) / count**0.5
    return {"mean": mean, "low": max(mean - margin, lowest), "high": min(mean + margin, 1.0)}


@functools.cache
def _critical_value(freedom: int) -> float:
    """Finds the t with P(|T| < t) = CONFIDENCE, by bisection on I(t^2 / (n + t^2); 1/2, n/2)."""
    low, high = 0.0, 100.0
    while not math.isclose(low, high):
        t = (low + high) / 2
        covered = tf.math.betainc(*np.array([0.5, freedom / 2, t * t / (freedom + t * t)]))
        low, high = (t, high) if covered < CONFIDENCE else (low, t)
    return low
