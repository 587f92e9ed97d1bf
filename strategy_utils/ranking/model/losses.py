"""Defines ranking losses, under TF-Ranking's names.

Each takes labels, scores and optionally weights of shape [lists, length], and returns one value for
each list. A negative label marks padding. The value is TF-Ranking's on that list alone, without its
padding.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from strategy_utils.errors import UsageError, unknown_choice

Loss = Callable[..., tf.Tensor]
# From some documents' labels and scores, and all of their lists': a sum over each one's pairs.
PairSums = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]

PAIRS_AT_ONCE = 1 << 26
_BLOCK = 128  # Documents, each paired with all others, when a batch has more pairs than that.
_LOWEST = -1e30  # Its exponential is 0, and differences with it stay finite.
_TEMPERATURE = 0.1  # TF-Ranking's, for approximate NDCG.
_ONLY_IN_TF_RANKING = (
    "approx_mrr_loss",
    "calibrated_softmax_loss",
    "coupled_rankdistil_loss",
    "gumbel_approx_ndcg_loss",
    "ordinal_loss",
    "pairwise_mse_loss",
    "unique_softmax_loss",
    "yeti_logistic_loss",
)


# These take memory in the square of the list length. Ours can work in blocks.
QUADRATIC = (
    "approx_mrr_loss",
    "approx_ndcg_loss",
    "gumbel_approx_ndcg_loss",
    "pairwise_hinge_loss",
    "pairwise_logistic_loss",
    "pairwise_mse_loss",
    "pairwise_soft_zero_one_loss",
    "unique_softmax_loss",
    "yeti_logistic_loss",
)


def labels_and_weights(y_true: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Splits a target of [lists, length, 2] into labels and weights. One of rank 2 has none."""
    return (y_true[:, :, 0], y_true[:, :, 1]) if y_true.shape.rank == 3 else (y_true, None)


def softmax(labels: tf.Tensor, scores: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
    """Returns -sum_i w_i y_i log softmax(s)_i for each list."""
    valid = labels >= 0
    log_shares = tf.nn.log_softmax(tf.where(valid, scores, _LOWEST))
    return -tf.reduce_sum(tf.where(valid, _weigh(labels, weights) * log_shares, 0.0), axis=1)


def _pairwise(cost: Callable[[tf.Tensor], tf.Tensor]) -> Loss:
    """Returns the loss (1/n) sum of w_i cost(s_i - s_j) over the pairs with y_i > y_j."""

    def costs(y: tf.Tensor, s: tf.Tensor, labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        ordered = (y[:, :, None] > labels[:, None, :]) & (labels >= 0)[:, None, :]
        return tf.reduce_sum(tf.where(ordered, cost(s[:, :, None] - scores[:, None, :]), 0.0), 2)

    def loss(
        labels: tf.Tensor,
        scores: tf.Tensor,
        weights: tf.Tensor | None = None,
        in_blocks: bool = False,
    ) -> tf.Tensor:
        sums = _over_pairs(costs, labels, tf.where(labels >= 0, scores, 0.0), in_blocks)
        return _mean(_weigh(sums, weights), labels >= 0)

    return loss


def _pointwise(cost: Loss) -> Loss:
    """Returns the loss (1/n) sum_i w_i cost(y_i, s_i)."""
    return lambda labels, scores, weights=None: _mean(
        _weigh(cost(labels, tf.where(labels >= 0, scores, 0.0)), weights), labels >= 0
    )


def _over_pairs(sums: PairSums, labels: tf.Tensor, scores: tf.Tensor, in_blocks: bool) -> tf.Tensor:
    """Computes `sums` for every document, in blocks if need be. Padding must come last."""
    if not in_blocks:
        return sums(labels, scores, labels, scores)
    one_by_one = functools.partial(tf.map_fn, parallel_iterations=1, fn_output_signature=tf.float32)
    length = tf.shape(labels)[1]

    def one_list(pair: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        count = tf.math.count_nonzero(pair[0] >= 0, dtype=tf.int32)
        whole = [part[None, :count] for part in pair]
        blocks = tuple(
            tf.reshape(tf.pad(part, [[0, 0], [0, -count % _BLOCK]]), [-1, 1, _BLOCK])
            for part in whole
        )
        values = tf.reshape(one_by_one(lambda block: sums(*block, *whole), blocks), [-1])
        return tf.pad(values[:count], [[0, length - count]])

    return tf.cond(
        tf.size(labels) <= PAIRS_AT_ONCE // tf.maximum(length, 1),
        lambda: sums(labels, scores, labels, scores),
        lambda: one_by_one(one_list, (labels, scores)),
    )


def _weigh(values: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    return values if weights is None else values * weights


def _list_weights(labels: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor | None:
    """Returns each list's weight, sum_i w_i y_i / sum_i y_i."""
    if weights is None:
        return None
    labels = tf.maximum(labels, 0.0)
    return tf.math.divide_no_nan(tf.reduce_sum(weights * labels, 1), tf.reduce_sum(labels, 1))


def _mean(values: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    count = tf.reduce_sum(tf.cast(valid, values.dtype), axis=1)
    return tf.math.divide_no_nan(tf.reduce_sum(tf.where(valid, values, 0.0), axis=1), count)


def list_mle(labels: tf.Tensor, scores: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
    """Returns -log P(the labels' order) under Plackett-Luce. Ties keep their input order."""
    weights = _list_weights(labels, weights)
    labels, order = tf.math.top_k(labels, tf.shape(labels)[1])
    valid = labels >= 0
    # In float64 the sums neither underflow nor need a scan that XLA lacks.
    scores = tf.where(valid, tf.cast(tf.gather(scores, order, batch_dims=1), tf.float64), _LOWEST)
    scores -= tf.stop_gradient(tf.reduce_max(scores, axis=1, keepdims=True))
    remaining = tf.cumsum(tf.exp(scores), axis=1, reverse=True)
    terms = tf.math.log(tf.maximum(remaining, 1e-300)) - scores
    return _weigh(tf.cast(tf.reduce_sum(tf.where(valid, terms, 0.0), 1), tf.float32), weights)


def approx_ndcg(
    labels: tf.Tensor, scores: tf.Tensor, weights: tf.Tensor | None = None, in_blocks: bool = False
) -> tf.Tensor:
    """Returns -NDCG, with the smooth rank_i = 1/2 + sum_j sigmoid((s_j - s_i) / 0.1)."""

    def above(_: tf.Tensor, s: tf.Tensor, labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        chances = tf.sigmoid(scores[:, None, :] - s[:, :, None])
        return tf.reduce_sum(tf.where((labels >= 0)[:, None, :], chances, 0.0), axis=2)

    scores = tf.where(labels >= 0, scores, 0.0) / _TEMPERATURE
    ranks = 0.5 + _over_pairs(above, labels, scores, in_blocks)
    gains = relative_gains(labels)
    places = tf.range(1, tf.shape(labels)[1] + 1, dtype=tf.float32)
    ideal = tf.reduce_sum(tf.sort(gains, direction="DESCENDING") / tf.math.log1p(places), axis=1)
    ndcg = tf.math.divide_no_nan(tf.reduce_sum(gains / tf.math.log1p(ranks), axis=1), ideal)
    return _weigh(-ndcg, _list_weights(labels, weights))


def relative_gains(labels: tf.Tensor) -> tf.Tensor:
    """Returns 2^label - 1, scaled for each list so that no sum overflows. Padding gains 0."""
    labels = tf.maximum(labels, 0.0)
    top = tf.reduce_max(labels, axis=1, keepdims=True)
    return tf.where(labels > 0, 2.0 ** (labels - top) - 2.0**-top, 0.0)


LOSSES: dict[str, Loss] = {
    "softmax_loss": softmax,
    "pairwise_logistic_loss": _pairwise(lambda margin: tf.nn.softplus(-margin)),
    "pairwise_hinge_loss": _pairwise(lambda margin: tf.nn.relu(1 - margin)),
    "pairwise_soft_zero_one_loss": _pairwise(lambda margin: tf.sigmoid(-margin)),
    "list_mle_loss": list_mle,
    "approx_ndcg_loss": approx_ndcg,
    "sigmoid_cross_entropy_loss": _pointwise(tf.nn.sigmoid_cross_entropy_with_logits),
    "mean_squared_loss": _pointwise(tf.math.squared_difference),
}


def get_loss(key: str, in_blocks: bool = False) -> Loss:
    """Returns one of `LOSSES`, or any other of TF-Ranking's where that is installed.

    With `in_blocks`, one of `LOSSES` holds at most `PAIRS_AT_ONCE` pairs in memory.
    """
    if key in LOSSES:
        is_split = in_blocks and key in QUADRATIC
        return functools.partial(LOSSES[key], in_blocks=True) if is_split else LOSSES[key]
    if key not in _ONLY_IN_TF_RANKING:
        raise unknown_choice("--loss", key, [*LOSSES, *_ONLY_IN_TF_RANKING])
    try:
        import tensorflow_ranking as tfr
    except ImportError:
        raise UsageError(
            f'--loss={key} needs tensorflow-ranking (pip install ".[ranking]", on Python 3.11). '
            f"Without it: {', '.join(LOSSES)}."
        ) from None
    tfr_loss = tfr.keras.losses.get(key, reduction="none")

    def one_list(parts: tuple[tf.Tensor, ...]) -> tf.Tensor:
        labels, scores, *weights = (tf.boolean_mask(part, parts[0] >= 0)[None] for part in parts)
        scores = scores[..., None] if key == "ordinal_loss" else scores
        return tf.reduce_mean(tfr_loss(labels, scores, *weights))

    # List by list, because several of them depend on the amount of padding.
    return lambda *parts: tf.map_fn(
        one_list, tuple(p for p in parts if p is not None), fn_output_signature=tf.float32
    )
