"""Computes the ranking metrics NDCG, MRR and MAP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.model.losses import labels_and_weights, relative_gains
from strategy_utils.ranking.settings import METRICS
from strategy_utils.training.declarations import per_example

_BATCH_CELLS = 1 << 20


def metrics_for(labels: np.ndarray) -> tuple[str, ...]:
    """Returns the metrics that suit these labels. MRR and MAP need whole grades."""
    if (labels == np.rint(labels)).all():
        return METRICS
    return tuple(name for name in METRICS if name.startswith("ndcg"))


def measure(
    labels: tf.Tensor, scores: tf.Tensor, weights: tf.Tensor | None = None
) -> dict[str, tf.Tensor]:
    """Computes each of `METRICS` for each list, from labels and scores of shape [lists, length].

    A negative label marks padding. A document is relevant from label 1 up, and a list with nothing
    relevant counts 0. Each value is the mean over every order of the documents with equal scores.
    `weights` multiply a document's gain, and its term in MAP.
    """
    length = tf.shape(labels)[1]
    descending, order = tf.math.top_k(tf.where(labels >= 0, scores, float("-inf")), length)
    ranked = tf.gather(labels, order, batch_dims=1)
    ranks, top = tf.range(1, length + 1, dtype=tf.float32), tf.minimum(length, 10)
    relevant = counted = tf.cast(ranked >= 1, tf.float32)
    if weights is None:  # Only the top's gains are needed, unless scores tie.
        best = tf.math.top_k(labels, top).values
        gains = relative_gains(tf.concat([ranked[:, :top], best], 1))
        weights = 1.0
    else:
        weights = tf.gather(weights, order, batch_dims=1)
        weighted, counted = relative_gains(ranked) * weights, relevant * weights
        gains = tf.concat([weighted[:, :top], tf.math.top_k(weighted, top).values], 1)

    def without_ties() -> tuple[tf.Tensor, ...]:
        return gains[:, :top], tf.reduce_max(relevant / ranks, 1), counted * tf.cumsum(relevant, 1)

    def with_ties() -> tuple[tf.Tensor, ...]:
        """Averages over the orders of each run of equal scores, from its bounds and its sums."""
        start, stop = (tf.searchsorted(-descending, -descending, s) for s in ("left", "right"))
        sums = tf.cumsum(tf.stack([relative_gains(ranked) * weights, relevant, counted], 2), 1)
        sums = tf.pad(sums, [[0, 0], [1, 0], [0, 0]])
        before = tf.gather(sums, start, batch_dims=1)
        gain, count, share = tf.unstack(tf.gather(sums, stop, batch_dims=1) - before, 3, axis=2)
        size, passed = tf.cast(stop - start, tf.float32), ranks - 1 - tf.cast(start, tf.float32)
        chance = tf.minimum(count / (size - passed), 1)  # Of a relevant one here, after none.
        is_first = chance * tf.math.cumprod(1 - chance, 1, exclusive=True)
        hits = before[:, :, 1] + 1 + passed * tf.math.divide_no_nan(count - 1, size - 1)
        return (gain / size)[:, :top], tf.reduce_sum(is_first / ranks, 1), share / size * hits

    # Both give the expected gains at the top, the reciprocal rank, and at each rank the number of
    # relevant documents so far if that one is relevant. The first takes half the time.
    is_tied = (descending[:, 1:] == descending[:, :-1]) & (ranked[:, 1:] >= 0)
    top_gains, reciprocal_rank, hits = tf.cond(tf.reduce_any(is_tied), with_ties, without_ties)
    discounts = 1 / tf.math.log1p(ranks[:top])
    top_gains, ideal = top_gains * discounts, gains[:, top:] * discounts
    values = {
        f"ndcg_{k}": tf.math.divide_no_nan(
            tf.reduce_sum(top_gains[:, :k], 1), tf.reduce_sum(ideal[:, :k], 1)
        )
        for k in (1, 5, 10)
    }
    values["mrr"] = reciprocal_rank
    values["map"] = tf.math.divide_no_nan(tf.reduce_sum(hits / ranks, 1), tf.reduce_sum(counted, 1))
    return values


def measure_lists(
    labels: np.ndarray, scores: np.ndarray, sizes: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Applies `measure` to lists that lie end to end, with scores of any precision.

    It gives the `metrics_for` these labels. As in TF-Ranking, a document of weight 0 is left out.
    """
    values = {name: np.empty(len(sizes)) for name in metrics_for(labels)}
    if weights is not None:
        labels, weights = np.where(weights > 0, labels, -1), weights / max(weights.max(), 1e-30)
    starts, by_size, done = np.cumsum(sizes) - sizes, np.argsort(-sizes), 0
    while done < len(sizes):
        places = np.arange(sizes[by_size[done]])
        queries = by_size[done : done + max(_BATCH_CELLS // len(places), 1)]
        valid = places < sizes[queries, None]
        documents = np.where(valid, starts[queries, None] + places, 0)
        keys = scores[documents]
        if keys.dtype != np.float32:  # Rounding would make ties.
            keys = np.unique(keys, return_inverse=True)[1].reshape(keys.shape).astype(np.float32)
        padded = np.where(valid, labels[documents], -1).astype(np.float32)
        batch_weights = None if weights is None else tf.constant(weights[documents], tf.float32)
        measured = measure(tf.constant(padded), tf.constant(keys), batch_weights)
        for name, per_list in values.items():
            per_list[queries] = measured[name]
        done += len(queries)
    return values


def list_weights(
    metric: str, labels: np.ndarray, sizes: np.ndarray, weights: np.ndarray | None
) -> np.ndarray | None:
    """Returns each list's weight in the mean of `metric`, from its relevant documents' weights.

    This follows TF-Ranking.

    A list with nothing relevant gets the mean of the others.
    """
    if weights is None:
        return None
    starts, labels = np.cumsum(sizes) - sizes, np.where(weights > 0, labels, 0).astype(float)
    relevance = 2**labels - 1 if metric.startswith("ndcg") else (labels >= 1).astype(float)
    total, weighted = (np.add.reduceat(part, starts) for part in (relevance, relevance * weights))
    per_list = weighted / np.where(total > 0, total, 1)
    typical = per_list[total > 0].mean() if total.any() else 1.0
    return np.where((total == 0) & (np.maximum.reduceat(weights, starts) > 0), typical, per_list)


def data_counts(lists: Lists) -> dict[str, int]:
    """Returns the numbers of queries and documents that a report gives beside its metrics."""
    without = int((np.maximum.reduceat(lists.labels, lists.starts) == 0).sum())
    return {
        "queries": len(lists),
        "queries_without_relevant": without,
        "documents": len(lists.labels),
    }


@per_example
class RankingMetrics(tf.keras.metrics.Metric):
    """Averages `measure` over lists. It is one metric, so that each list is sorted once.

    Its sums are float64, as ten million lists need, unless `dtype` says otherwise for a TPU.
    """

    def __init__(
        self,
        name: str = "ranking",
        dtype: str = "float64",
        reported: Sequence[str] = METRICS,
        **options: Any,
    ) -> None:
        super().__init__(name=name, **options)
        self._reported = " ".join(reported)  # Keras would track a list.
        self.sums = self.add_weight(  # The last is the number of lists.
            name="sums", shape=(len(METRICS) + 1,), initializer="zeros", dtype=dtype
        )

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: None = None
    ) -> None:
        values = measure(labels_and_weights(y_true)[0], y_pred)
        columns = [values[name] for name in METRICS] + [tf.ones_like(values["map"])]
        self.sums.assign_add(tf.reduce_sum(tf.cast(tf.stack(columns), self.sums.dtype), 1))

    def result(self) -> dict[str, tf.Tensor]:
        sums = tf.convert_to_tensor(self.sums)
        means = tf.unstack(tf.math.divide_no_nan(sums[:-1], sums[-1]))
        return {name: means[METRICS.index(name)] for name in self._reported.split()}

    def reset_state(self) -> None:
        self.sums.assign(tf.zeros(self.sums.shape, self.sums.dtype))
