"""Programs that a review found to give other numbers than one device, or to crash."""

import pytest
import tensorflow as tf
from tensorflow import raw_ops as raw

from tests.partition.simulation import Simulation, numbers, with_gradients

X = numbers(4, 3)


def rows_of(x):
    return tf.shape(x)[0]


def twice(step, start):
    return tf.while_loop(lambda i, _: i < 2, lambda i, z: (i + 1, step(z)), (0, start))[1]


def axis_from_a_product_that_wraps(x):
    return tf.cumsum(x, tf.constant(2**16) * 2**16 % 3)


def axis_from_a_cast_that_wraps(x):
    return tf.cumsum(x, tf.cast(tf.constant(2**32, tf.int64), tf.int32) % 3)


def index_beyond_64_bits(x):
    return x, tf.gather([1, 2], tf.constant(2**62, tf.int64) * 4)


def axis_from_a_slice_with_spare_mask_bits(x):
    return tf.cumsum(x, tf.strided_slice([1, 0], [1], [2], [1], begin_mask=2)[0])


def axis_from_an_unset_element(x):
    scalar = {"element_shape": tf.zeros([0], tf.int32), "element_dtype": tf.int32}
    items = raw.TensorListReserve(num_elements=1, **scalar)
    items = raw.TensorListPushBack(input_handle=items, tensor=1)
    return tf.cumsum(x, raw.TensorListGetItem(input_handle=items, index=0, **scalar))


def empty_index(x):
    return x[()]


def scattered_strings(x):
    ids = tf.cast(x[:, :1] > 0, tf.int32)
    return tf.scatter_nd(ids, tf.as_string(x[:, 1]), [2])


def comparison_of_shapes_that_do_not_fit(x):
    return x[:, 0] == tf.reshape(x, [-1]), x != x[:, :2], x[:, 0] == tf.zeros([7])


def terms_that_overflow_16_bits(x):
    terms = tf.zeros_like(x[:, 0]) + tf.constant([1e5, 1e5, -1e5, -1e5])
    return twice(lambda z: z + tf.cast(tf.reduce_sum(terms), tf.float16), tf.zeros([], tf.float16))


def empty_matrix_of_weights(x):
    return raw.DenseBincount(input=tf.cast(x > 0, tf.int32), size=2, weights=tf.zeros([1, 0]))


def reshaped_variants(x):
    splits = [tf.range(rows_of(x) + 1)]
    rows = raw.RaggedTensorToVariant(rt_nested_splits=splits, rt_dense_values=x, batched_input=True)
    return tf.shape(tf.reshape(rows, [rows_of(x), -1]))


def segments_like_a_gathers_gradient(x, hide_rank=False):
    ids = tf.cast(x > 0, tf.int32)
    ids = tf.compat.v1.placeholder_with_default(ids, None) if hide_rank else ids
    picked = tf.gather(x, ids, batch_dims=1)
    places = ids + tf.reshape(3 * tf.range(rows_of(x)), [-1, 1])
    places = tf.reshape(places, [rows_of(x), 3])
    return tf.math.unsorted_segment_sum(picked, places, 3 * rows_of(x))


def such_segments_of_unknown_rank(x):
    return segments_like_a_gathers_gradient(x, hide_rank=True)


def gradient_of_reading_a_whole_list(x):
    def function(x):
        return tf.TensorArray(tf.float32, 2).unstack(numbers(2, 4, 3) * x[0]).read(0) * x

    return with_gradients(function, [x])


def list_of_fixed_rows(x):
    return tf.TensorArray(tf.float32, 1, element_shape=X.shape).write(0, x)


def such_a_list_in_a_loop(x):
    return twice(lambda z: z + tf.reduce_sum(list_of_fixed_rows(x).read(0)), 0.0)


def such_a_list_in_a_branch(x):
    return tf.cond(x[0, 0] < 9, lambda: tf.reduce_sum(list_of_fixed_rows(x).stack()), lambda: 0.0)


@pytest.mark.parametrize(("static", "replicas"), [(False, 3), (True, 2)])
@pytest.mark.parametrize(
    "function",
    [
        axis_from_a_product_that_wraps,
        axis_from_a_cast_that_wraps,
        index_beyond_64_bits,
        axis_from_a_slice_with_spare_mask_bits,
        axis_from_an_unset_element,
        empty_index,
        scattered_strings,
        comparison_of_shapes_that_do_not_fit,
        terms_that_overflow_16_bits,
        empty_matrix_of_weights,
        reshaped_variants,
        segments_like_a_gathers_gradient,
        such_segments_of_unknown_rank,
        gradient_of_reading_a_whole_list,
        such_a_list_in_a_loop,
        such_a_list_in_a_branch,
    ],
)
def test_a_suspect_equals_one_device(function, static, replicas):
    Simulation(function, [X], 1, static).assert_agrees([X], replicas)


def test_a_comparison_of_shapes_that_fit_gathers_nothing():
    assert not Simulation(lambda x: (x == 0, x != x[:, :1]), [X], 1, static=False).gathers()
