"""What holds for whole programs: the fuzzer's, comparing, failing loudly, and the exchanges."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils import partition
from strategy_utils.partition import RowRange
from strategy_utils.partition.rules import RULES, elementwise
from tests.harness import KERAS_3, program, run
from tests.partition import fuzzer
from tests.partition.samples import SAMPLES
from tests.partition.seeds import fuzzer_seeds
from tests.partition.simulation import Simulation, numbers, with_gradients

X = numbers(5, 4)


def simulated(function, x=X, static=False):
    return Simulation(lambda x: with_gradients(function, [x]), [x], 1, static)


@pytest.mark.parametrize("seed", fuzzer_seeds(quick=4, in_ci=30, exhaustive=60))
def test_a_generated_program_equals_one_device(seed):
    kind, detail = fuzzer.verdict(fuzzer.generate(seed), replicas=2 + seed % 2)
    assert kind == "agreed", detail


@pytest.mark.skipif(not KERAS_3, reason="it uses model.fit")
@pytest.mark.slow
def test_generated_programs_equal_one_device_through_fit_with_xla():
    assert "{'agreed': 6}" in run([*program("fuzzed"), 0, 6, "--num_cpu_devices=2"])


def beyond_32_bits(x):
    rows = tf.shape(x, tf.int64)[0]
    return tf.strided_slice(
        tf.concat([x, -x], 0), [rows, 0], [2 * rows, 2**63 - 1], np.ones(2, "int64")
    )


@pytest.mark.parametrize("static", [False, True])
def test_a_limit_beyond_32_bits_and_the_sign_of_a_sum_of_zeros_stay(static):
    Simulation(beyond_32_bits, [X], 1, static).assert_agrees([X], 2)
    negated = Simulation(lambda x: 1 / -tf.reduce_sum(0 * tf.abs(x), 0), [X[:2]], 1, static)
    negated.assert_agrees([X[:2]], 3)


def list_of_two_sizes(x):
    items = tf.TensorArray(tf.float32, 2, infer_shape=False, element_shape=[None, 4])
    return x * tf.reduce_sum(items.write(0, x).write(1, tf.ones([7, 4])).read(1))


def negative_zero(x):
    return tf.atan2(tf.reverse(-tf.nn.relu(x[:, 0]), [0]), -1.0)


def mean_of_nothing(x):
    return tf.reduce_mean(tf.stop_gradient(tf.boolean_mask(x, x[:, 0] > 9)) @ tf.ones([4, 2]))


def named_like_a_gradient(x):
    with tf.name_scope("gradient_tape"):
        ids = tf.cast(x[:, 0] > 0, "int32") + 1
    return tf.gather(x, ids)


def named_like_a_mark(x):
    def _stacked_moments(x, axes):
        return x * 2

    return tf.function(_stacked_moments)(x, tf.constant([0]))


def branches_that_keep_other_placements(x):
    def inner():
        return tf.cond(~yes, lambda: tf.sin(x * 2) * x, lambda: tf.sin(tf.reverse(x, [0]) * 2) * x)

    yes = tf.reduce_sum(x * x) > 0
    return tf.cond(yes, inner, lambda: x)


def one_function_on_some_rows_and_on_none(x):
    total = tf.function(lambda z: tf.reduce_sum(tf.tanh(z @ numbers(4, 4)), 0))
    places = tf.range(tf.shape(x)[0])
    return x + sum(total(x[chosen]) for chosen in (places < 3, places > 2, places < 0))


def branches_of_two_lengths(x):
    fixed = tf.stop_gradient(x)
    z = tf.cond(x[0, 0] > 9, lambda: fixed, lambda: tf.repeat(fixed, 2, 0))
    return x + tf.reduce_sum(z, 0) / tf.cast(tf.shape(z)[0], "float32")


def sizes_that_differ_between_two_calls(x):
    pooled = tf.function(lambda z, k: tf.reduce_max(tf.reshape(z, [tf.shape(z)[0], -1, k]), [1, 2]))
    pairs = tf.where([True, False], tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] // 2, 2]), 0.0)
    return tf.reshape(pairs, [-1, 4]) + sum(pooled(x, tf.constant(k))[:, None] for k in (2, 4))


def gradient_of_reading_a_list(x):
    return tf.TensorArray(tf.float32, 2).write(0, x).write(1, x * x).read(1)


def batch_gather_along_the_rows(x):
    return tf.gather(x[:, 0][None], tf.cast(x[:, 1] > 0, tf.int32)[None], batch_dims=1)


def dataset_within_the_step(x):
    return x * tf.cast(tf.data.Dataset.range(3).reduce(np.int64(0), tf.add), tf.float32)


def one_vector_of_labels(x):
    labels = tf.nn.softmax(X[0])
    return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=tf.stop_gradient(x), labels=labels)[0]


def division_by_zero_in_a_loop(x):
    add = lambda i, total: (i + 1, total + tf.reduce_sum(tf.stop_gradient(x), 0) / (0 * X[0]))  # noqa: E731
    return tf.tanh(tf.while_loop(lambda i, _: i < 2, add, (0, tf.zeros([4])))[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        gradient_of_reading_a_list,
        batch_gather_along_the_rows,
        dataset_within_the_step,
        one_vector_of_labels,
        division_by_zero_in_a_loop,
        one_function_on_some_rows_and_on_none,
        branches_of_two_lengths,
        sizes_that_differ_between_two_calls,
        list_of_two_sizes,
        negative_zero,
        mean_of_nothing,
        named_like_a_gradient,
        named_like_a_mark,
        branches_that_keep_other_placements,
    ],
)
def test_a_rare_program_equals_one_device(function):
    for static in (False, True):
        simulated(function, static=static).assert_agrees([X], 2)


def test_a_last_batch_of_one_row_may_be_broadcast():
    simulation = simulated(lambda x: tf.reduce_mean(x * numbers(5, 4, seed=1), 0))
    for rows in (5, 1):
        simulation.assert_agrees([X[:rows]], 2)


def test_one_row_may_be_broadcast_against_two_blocks():
    simulated(lambda x: tf.concat([x, x * x], 0) * x).assert_agrees([X[:1]], 2)


def test_a_loops_start_of_unknown_size_may_be_one_row():
    def function(x):
        one = tf.cast(tf.reduce_max(x) > -9, tf.int32)
        return tf.scan(tf.add, tf.stack([x, x]), tf.constant(X)[:one])

    Simulation(function, [X], 1, static=False).assert_agrees([X], 2)


def test_a_branch_that_is_not_taken_need_not_fit():
    simulation = simulated(lambda x: tf.cond(tf.shape(x)[0] == 5, lambda: x + X, lambda: x))
    for rows in (4, 5):
        simulation.assert_agrees([X[:rows]], 2)


@pytest.mark.parametrize("static", [False, True])
def test_a_gather_is_named_with_its_bytes(static):
    def function(x):
        return tf.reduce_sum(tf.cumsum(tf.reshape(x, [-1]), name="running"))

    ((size, op),) = Simulation(function, [X], 1, static).partitioned.gathers(rows=5)
    assert (size, op.name) == (X.nbytes, "running")


def test_a_cut_that_does_not_fit_fails():
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be divided as the rows are"):
        RowRange.of(4, 0, 2).cut(tf.zeros([7]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be divided as the rows are"):
        Simulation(lambda x: tf.concat([x, tf.ones([7, 1])], 1), [X], 1, static=False).run([X], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["last_token", "branch_in_a_loop", "moments", "dropout_of_two_views"]
)
def test_comparing_each_op_passes_where_the_rules_are_right(name):
    sample = SAMPLES[name]
    inputs = sample.inputs(5)
    simulation = Simulation(
        lambda *x: with_gradients(sample.function, x), inputs, sample.sharded, False
    )
    simulation.assert_agrees(inputs, 2, tolerance=1e-5)


def test_comparing_each_op_names_the_first_whose_rule_is_wrong():
    with mock.patch.dict(RULES, Cumsum=[elementwise.unary], Softmax=[elementwise.unary]):
        simulation = simulated(lambda x: tf.cumsum(tf.cumsum(tf.sin(x), name="first")))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"first in first \(Cumsum\)"):
            simulation.run([X], 2, tolerance=1e-5)


@pytest.mark.parametrize(
    ("actual", "expected", "gap"),
    [
        ([1.0, 4.1], [1.0, 4.0], 0.025),
        ([np.nan, np.inf], [np.nan, np.inf], 0),
        ([0.0], [np.nan], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([1, 2], [1, 3], np.inf),
        (["a"], ["a"], 0),
    ],
)
def test_a_difference_is_a_fraction_of_the_largest_value(actual, expected, gap):
    found = partition.difference(tf.constant(actual), tf.constant(expected))
    assert float(found) == pytest.approx(gap, abs=1e-6)


def test_what_the_next_layer_waits_for_travels_without_the_weights_gradients():
    def function(x, *weights):
        for weight in weights:
            x = x @ weight
            x = tf.tanh(x - tf.reduce_mean(x, 0))
        return tf.reduce_sum(x**3)

    inputs = [numbers(4, 3), numbers(3, 5), numbers(5, 7)]
    simulation = Simulation(lambda *x: with_gradients(function, x)[1][1:], inputs, 1, True)
    simulation.assert_agrees(inputs, 2)
    assert [size for _, size in simulation.collectives] == [5, 7, 1, 7, 5, 3 * 5 + 5 * 7]


@pytest.mark.parametrize(
    ("function", "is_row_wise"),
    [
        (lambda x: tf.reshape(tf.nn.softmax(x), [tf.shape(x)[0], 2, 2]), True),
        (lambda x: x + tf.random.uniform([tf.shape(x)[0], 1]), True),
        (lambda x: tf.nn.experimental.stateless_dropout(x, 0.5, (1, 2)), True),
        (lambda x: x + tf.random.uniform([]), False),
        (lambda x: x / tf.cast(tf.shape(x)[0], "float32"), False),
        (lambda x: x + tf.cast(tf.range(tf.shape(x)[0]), "float32")[:, None], False),
        (lambda x: x - tf.reduce_mean(x, 0), False),
        (lambda x: (x + x[::-1]) / 2, False),
        (lambda x: tf.concat([x, x], 0), False),
        (lambda x: tf.numpy_function(np.sin, [x], x.dtype), False),
    ],
)
def test_only_a_function_that_treats_each_row_by_itself_keeps_rows_apart(function, is_row_wise):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None, 4]))
    assert partition.keeps_rows_apart(traced) == is_row_wise
