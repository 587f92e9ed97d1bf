"""Losses and metrics against TF-Ranking, scikit-learn and their definitions."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sk

from strategy_utils import UsageError
from strategy_utils.ranking.model import losses
from strategy_utils.ranking.model.losses import LOSSES, get_loss
from strategy_utils.ranking.model.metrics import (
    RankingMetrics,
    list_weights,
    measure,
    measure_lists,
)
from tests.harness import HAS_TF_RANKING, needs_tf_ranking

pytestmark = pytest.mark.stack
SIZES = [1, 2, 7, 13, 5]


def lists(distinct=False, length=16):
    """Padded labels and scores. The last list has nothing relevant, and padding scores wildly."""
    random = np.random.default_rng(0)
    labels, scores = np.full((5, length), -1, "float32"), np.full((5, length), 1e4, "float32")
    for row, size in enumerate(SIZES):
        labels[row, :size] = (
            random.permutation(size) if distinct else random.integers(0, 4, size) * (row < 4)
        )
        scores[row, :size] = random.normal(size=size)
    return labels, scores


def with_gradient(function, labels, scores):
    scores = tf.constant(scores)
    with tf.GradientTape() as tape:
        tape.watch(scores)
        value = function(tf.constant(labels), scores)
    return value.numpy(), tf.convert_to_tensor(tape.gradient(value, scores)).numpy()


def assert_equal_on_each_list(key, reference):
    labels, scores = lists(distinct=key == "list_mle_loss")
    values, gradients = with_gradient(get_loss(key), labels, scores)
    for row, size in enumerate(SIZES):
        value, gradient = with_gradient(
            reference, labels[row : row + 1, :size], scores[row : row + 1, :size]
        )
        np.testing.assert_allclose(values[row], value, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(gradients[row], np.pad(gradient[0], (0, 16 - size)), atol=1e-5)


@needs_tf_ranking
@pytest.mark.parametrize(
    "key", [*LOSSES, "approx_mrr_loss", "pairwise_mse_loss", "unique_softmax_loss"]
)
def test_value_and_gradient_equal_tf_rankings_on_the_unpadded_list(key):
    import tensorflow_ranking as tfr

    assert_equal_on_each_list(key, tfr.keras.losses.get(key))


@needs_tf_ranking
def test_every_key_of_tf_ranking_works_in_a_graph():
    import tensorflow_ranking as tfr

    spec = [tf.TensorSpec([None, None])] * 2
    for key in tfr.keras.losses.RankingLossKey.all_keys():
        values, gradients = with_gradient(tf.function(get_loss(key), spec), *lists())
        assert values.shape == (5,), key
        assert np.isfinite(gradients).all(), key
        weighted = get_loss(key)(*map(tf.constant, lists()), tf.ones([5, 16]))
        assert np.isfinite(weighted).all(), key


@needs_tf_ranking
@pytest.mark.parametrize("key", [*LOSSES, "approx_mrr_loss", "pairwise_mse_loss"])
def test_weights_act_as_in_tf_ranking(key):
    import tensorflow_ranking as tfr

    labels, scores = lists(distinct=key == "list_mle_loss")
    weights = np.random.default_rng(1).uniform(0, 3, labels.shape).astype("float32")
    ours = get_loss(key)(*map(tf.constant, (labels, scores, weights)))
    for row, size in enumerate(SIZES):
        parts = (tf.constant(part[row : row + 1, :size]) for part in (labels, scores, weights))
        np.testing.assert_allclose(ours[row], tfr.keras.losses.get(key)(*parts), 1e-5, 1e-5)


@pytest.mark.parametrize("key", ["pairwise_logistic_loss", "approx_ndcg_loss"])
def test_pairs_taken_in_blocks_give_the_same_value_and_gradient(key, monkeypatch):
    monkeypatch.setattr(losses, "PAIRS_AT_ONCE", 10)
    monkeypatch.setattr(losses, "_BLOCK", 5)
    in_blocks = tf.function(get_loss(key, in_blocks=True), [tf.TensorSpec([None, None])] * 2)
    both = (with_gradient(function, *lists()) for function in (in_blocks, get_loss(key)))
    for ours, whole in zip(*both, strict=True):
        np.testing.assert_allclose(ours, whole, atol=1e-5)


@pytest.mark.parametrize("key", LOSSES)
def test_padding_changes_no_loss(key):
    values, gradients = with_gradient(get_loss(key), *lists())
    assert np.isfinite(values).all()
    assert np.abs(gradients[1:4]).sum(1).all()  # A loss that is constant would pass the rest.
    assert_equal_on_each_list(key, LOSSES[key])


@pytest.mark.skipif(HAS_TF_RANKING, reason="tensorflow-ranking is installed")
def test_a_key_that_needs_tf_ranking_says_so():
    with pytest.raises(UsageError, match="needs tensorflow-ranking"):
        get_loss("approx_mrr_loss")


def test_metrics_equal_scikit_learns():
    labels, scores = lists()
    ours = tf.nest.map_structure(np.array, measure(tf.constant(labels), tf.constant(scores)))
    for row, size in list(enumerate(SIZES))[1:4]:
        y, s = labels[row, :size], scores[row, :size]
        for k in (1, 5, 10):
            assert ours[f"ndcg_{k}"][row] == pytest.approx(
                sk.ndcg_score([2**y - 1], [s], k=k), abs=1e-6
            )
        assert ours["map"][row] == pytest.approx(sk.average_precision_score(y >= 1, s), abs=1e-6)
        assert ours["mrr"][row] == pytest.approx(1 / (s >= s[y >= 1].max()).sum())
    assert [float(values[4]) for values in ours.values()] == [0] * 5


def test_tied_scores_give_the_mean_over_every_order():
    labels = np.float32([[0, 2, 0, 1, 1, 0], [1, 0, 3, 0, 0, -1], [0, 0, 0, 1, 0, 1]])
    scores = np.float32([[1, 1, 1, 0, 0, 0], [2, 2, 2, 2, 2, 2], [3, 3, 1, 1, 1, 0]])
    ours = measure(tf.constant(labels), tf.constant(scores))
    nudges = np.float32(list(itertools.permutations(range(6)))) / 10
    for row, (y, s) in enumerate(zip(labels, scores, strict=True)):
        for name, values in measure(tf.constant([y] * 720), tf.constant(s + nudges)).items():
            assert float(ours[name][row]) == pytest.approx(np.mean(values, dtype=float), abs=1e-6)
        theirs = sk.ndcg_score([2 ** y[y >= 0] - 1], [s[y >= 0]], k=5)
        assert float(ours["ndcg_5"][row]) == pytest.approx(theirs, abs=1e-6)


@needs_tf_ranking
def test_metrics_equal_tf_rankings():
    from tensorflow_ranking.python.keras import metrics as tfr

    theirs = {f"ndcg_{k}": tfr.NDCGMetric(topn=k) for k in (1, 5, 10)}
    theirs |= {"mrr": tfr.MRRMetric(), "map": tfr.MeanAveragePrecisionMetric()}
    ours = RankingMetrics()
    ours.update_state(*map(tf.constant, lists()))
    for name, metric in theirs.items():
        assert float(ours.result()[name]) == pytest.approx(float(metric(*lists())), abs=1e-6)


def weighted_means(labels, scores, weights):
    flat = [part[labels >= 0] for part in (labels, scores, weights)]
    values = measure_lists(*flat[:2], np.array(SIZES), flat[2])
    return {
        name: np.average(own, weights=list_weights(name, flat[0], np.array(SIZES), flat[2]))
        for name, own in values.items()
    }


@needs_tf_ranking
def test_weighted_metrics_equal_tf_rankings():
    from tensorflow_ranking.python.keras import metrics as tfr

    labels, scores = lists()
    weights = np.random.default_rng(1).integers(0, 5, labels.shape).astype("float32") * (
        labels >= 0
    )
    theirs = {f"ndcg_{k}": tfr.NDCGMetric(topn=k) for k in (1, 5, 10)}
    theirs |= {"mrr": tfr.MRRMetric(), "map": tfr.MeanAveragePrecisionMetric()}
    expected = {name: float(own(labels, scores, weights)) for name, own in theirs.items()}
    assert weighted_means(labels, scores, weights) == pytest.approx(expected, abs=1e-6)


def test_weighted_ties_give_the_mean_over_every_order():
    labels, scores, weights = np.float32([[0, 2, 1, 1, 0], [1, 1, 1, 0, 0], [1, 0.5, 3, 2, 1]])
    ours = measure(*(tf.constant([part]) for part in (labels, scores, weights)))
    nudged = scores + np.float32(list(itertools.permutations(range(5)))) / 10
    every = measure(tf.constant([labels] * 120), tf.constant(nudged), tf.constant([weights] * 120))
    for name, values in every.items():
        assert float(ours[name][0]) == pytest.approx(np.mean(values, dtype=float), abs=1e-6)
