"""What holds for whole programs in micro-batches: their values, their passes and their work."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.partition.replay import Replay
from tests.partition import fuzzer
from tests.partition.seeds import fuzzer_seeds
from tests.partition.simulation import Simulation, numbers

X, WEIGHTS = numbers(7, 4), [numbers(4, 4, seed=seed) for seed in (1, 2)]


def in_micro_batches(loss_of, static=False):
    """Returns a simulation of a loss of two towers' outputs, and of their weights' gradients."""

    def step(x, *weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            towers = [
                tf.tanh(tf.matmul(tf.tanh(tf.matmul(x, w, name="tower")), w)) for w in weights
            ]
            loss = loss_of(x, *towers)
        return [loss, *tape.gradient(loss, weights)]

    return Simulation(step, [X, *WEIGHTS], 1, static, micro_batch_size=2)


def mean(x, a, b):
    return tf.reduce_mean(a * b)


def masked_mean(x, a, b):
    mask = tf.cast(x > 0, tf.float32)
    return tf.reduce_sum(a * b * mask) / tf.reduce_sum(mask)


def checked_mean(x, a, b):
    with tf.control_dependencies([tf.debugging.assert_less(a, 2.0)]):
        return mean(x, a, b)


def in_batch_negatives(x, a, b):
    logits = tf.matmul(a, b, transpose_b=True)
    return tf.reduce_mean(tf.reduce_logsumexp(logits, 1) - tf.reduce_sum(a * b, 1))


def with_dense_labels(x, a, b):
    logits = tf.matmul(a, b, transpose_b=True)
    return tf.reduce_sum(tf.nn.softmax_cross_entropy_with_logits(tf.eye(tf.shape(a)[0]), logits))


def two_views(x, a, b):
    return in_batch_negatives(x, *tf.split(a + b, 2, 1))


@pytest.mark.parametrize("static", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    ("loss", "towers_in_each_pass"),
    [
        (mean, [2]),
        (masked_mean, [0, 2]),
        (checked_mean, [2]),
        (in_batch_negatives, [1, 1, 2]),
        (with_dense_labels, [1, 1, 2]),
        (two_views, [2, 0, 2]),
    ],
)
def test_a_pass_computes_only_what_it_needs(loss, towers_in_each_pass, static):
    simulation = in_micro_batches(loss, static)
    passes = simulation.partitioned.passes.passes
    assert [sum(op.name.startswith("tower") for op in x.ops) for x in passes] == towers_in_each_pass
    assert all(size <= 7 * 4 * 4 for size, _ in simulation.partitioned.held_at_once(7, 7))
    for replicas in (1, 2):
        simulation.assert_agrees([X, *WEIGHTS], replicas)


def largest(x, a, b):
    return tf.reduce_max(tf.reduce_max(a, 1)) + tf.reduce_min(b)


def three_largest(x, a, b):
    threshold = tf.stop_gradient(tf.math.top_k(tf.reshape(a, [-1]), 3).values[-1])
    return tf.reduce_sum(tf.where(a - threshold >= 0, a * b, 0.0))


def negatives_of_pooled_towers(x, a, b):
    return in_batch_negatives(x, *(tf.reduce_max(tower, 1, keepdims=True) for tower in (a, b)))


@pytest.mark.parametrize("loss", [largest, three_largest, negatives_of_pooled_towers])
def test_no_result_rests_on_two_passes_rounding_alike(loss):
    graphs, run_op = [], Replay.run_op

    def rounding_down(self, plan, op, given, waits):
        outputs, made = run_op(self, plan, op, given, waits)
        if op.type == "Tanh":
            graphs.extend({outputs[0].local.graph} - set(graphs))
            outputs[0].local -= 3e-7 * len(graphs)
        return outputs, made

    with mock.patch.object(Replay, "run_op", rounding_down):
        in_micro_batches(loss).assert_agrees([X, *WEIGHTS], 1)
    assert len(graphs) > 1


@pytest.mark.parametrize(
    "check",
    [
        lambda x: tf.debugging.assert_less(x, 1.0, "too large"),
        lambda x: tf.debugging.check_numerics(tf.exp(999 * x), "too large"),
    ],
)
def test_a_failed_check_comes_before_the_update(check):
    total = tf.Variable(0.0)

    def step(x):
        with tf.control_dependencies([check(x)]):
            first = total.assign_add(tf.reduce_sum(x))
        return tf.reduce_sum(tf.sin(x * first))  # So the update is between two passes.

    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        Simulation(step, [X], 1, False, micro_batch_size=2).run([X], 1)
    assert total.numpy() == 0


@pytest.mark.parametrize("static", [False, True])
def test_work_on_noise_of_a_fixed_size_is_cut_too(static):
    def step(x, w):
        fake = tf.matmul(tf.random.stateless_normal([6, 4], [1, 2]) * 2, w, name="generator")
        return tf.reduce_mean(tf.tanh(fake)) - tf.reduce_mean(x)

    simulation = Simulation(step, [X, WEIGHTS[0]], 1, static, micro_batch_size=2)
    assert "generator" in [op.name for op in simulation.partitioned.passes.passes[-1].ops]
    simulation.assert_agrees([X, WEIGHTS[0]], 2)


def masked_words(x):
    rows = tf.boolean_mask(x, x[:, 0] > 0)
    return tf.reduce_sum(tf.matmul(rows, tf.ones([4, 1000])))


def largest_word(x):
    words = tf.matmul(x, tf.ones([4, 1000]))
    return tf.reduce_sum(tf.cast(words == tf.reduce_max(words), tf.float32))


def words_in_a_loop(x):
    """Fills a list in a loop that has no maximum_iterations."""
    columns = tf.TensorArray(tf.float32, 4).unstack(tf.transpose(x))

    def add(i, words):
        return i + 1, words.write(i, columns.read(i)[:, None] * tf.ones([1, 250]))

    words = tf.while_loop(lambda i, _: i < 4, add, (0, tf.TensorArray(tf.float32, 4)))[1]
    return tf.reduce_sum(words.read(0))


@pytest.mark.parametrize(
    ("step", "size"), [(masked_words, None), (largest_word, 1), (words_in_a_loop, None)]
)
def test_the_estimate_counts_what_the_data_selects_and_what_passes_and_loops_keep(step, size):
    partitioned = Simulation(step, [X], 1, True, micro_batch_size=1).partitioned
    assert 7 * 4000 <= partitioned.peak_bytes(7, size) <= 5 * 7 * 4000


@pytest.mark.parametrize(
    ("step", "op_type", "size"),
    [
        (lambda x: x * tf.random.stateless_truncated_normal(tf.shape(x), [1, 2]), "Trunc", 16_000),
        (lambda x: tf.nn.softmax(tf.matmul(x, x, transpose_b=True), 0), "Softmax", 4_000_000),
        (lambda x: tf.sort(tf.reshape(tf.tile(x, [1, 8]), [-1, 4]), 0), "TopK", 128_000),
    ],
)
def test_what_has_all_rows_at_once_is_named_with_its_bytes(step, op_type, size):
    simulation = Simulation(lambda x: tf.reduce_sum(step(x)), [X], 1, False, micro_batch_size=2)
    largest, op = max(simulation.partitioned.held_at_once(1000, 1000), key=lambda held: held[0])
    assert (largest, op_type in op.type) == (size, True), op.type
    simulation.assert_agrees([X], 2)


def test_a_batch_without_rows_has_one_micro_batch():
    simulation = Simulation(lambda x: [tf.reduce_sum(x), 2 * x], [X], 1, False, micro_batch_size=2)
    simulation.assert_agrees([np.zeros((0, 4), "float32")], 2)


@pytest.mark.parametrize("seed", fuzzer_seeds(quick=2, in_ci=12, exhaustive=24))
def test_a_generated_program_equals_one_device(seed):
    kind, detail = fuzzer.verdict(fuzzer.generate(seed), **fuzzer.settings_of(seed, True))
    assert kind == "agreed", detail
