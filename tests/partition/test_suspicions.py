"""Programs that a review found to give other numbers than one device, or to crash."""

import functools

import numpy as np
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
    items = raw.TensorListReserve(num_elements=1, **scalars())
    items = raw.TensorListPushBack(input_handle=items, tensor=1)
    return tf.cumsum(x, raw.TensorListGetItem(input_handle=items, index=0, **scalars()))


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


def rows_plus_an_empty_shards_length(x):
    none = raw.Shape(input=tf.reshape(x[:, :0], [-1]))[0]
    return tf.concat([x, 2 * x], 0)[raw.Shape(input=x)[0] + none :]


def loop_that_starts_from_twice_the_rows(x):
    items = twice(lambda items: items.write(0, x), tf.TensorArray(tf.float32, 1))
    start = tf.compat.v1.placeholder_with_default(tf.sort(tf.concat([x, x], 0), 0), [None, 3])
    shapes = tf.TensorShape([]), start.shape
    return tf.while_loop(
        lambda n, _: n < 1, lambda n, z: (n + rows_of(z), items.read(0)), (0, start), shapes
    )[0]


def axis_from_stitched_matrices(x):
    column = tf.dynamic_stitch([[0, 1]], [[[0], [1]]])
    return tf.cumsum(x, tf.reshape(tf.concat([column, column], -1), [4])[1])


def scalars():
    return {"element_shape": tf.zeros([0], tf.int32), "element_dtype": tf.int32}


def list_of_a_one():
    empty = raw.EmptyTensorList(max_num_elements=-1, **scalars())
    return raw.TensorListPushBack(input_handle=empty, tensor=1)


def along_first_item(items, x):
    return tf.cumsum(x, raw.TensorListGetItem(input_handle=items, index=0, **scalars()))


def axis_from_a_gap_in_a_list(x):
    items = raw.TensorListSetItem(
        input_handle=list_of_a_one(), index=2, item=1, resize_if_index_out_of_bounds=True
    )
    return tf.cumsum(x, raw.TensorListGetItem(input_handle=items, index=1, **scalars()))


def axis_that_a_branch_leaves_unset(x):
    unset = raw.TensorListReserve(num_elements=1, **scalars())
    return along_first_item(*tf.cond(x[0, 0] > 9, lambda: (list_of_a_one(), x), lambda: (unset, x)))


def axis_that_a_loop_leaves_unset(x):
    start = raw.TensorListReserve(num_elements=1, **scalars()), x
    is_never = x[0, 0] > 9
    return along_first_item(
        *tf.while_loop(lambda *_: is_never, lambda _, z: (list_of_a_one(), 2 * z), start)
    )


def unset_element_of_another_size(x):
    items = tf.cond(
        x[0, 0] > 9,
        lambda: raw.TensorListFromTensor(tensor=x[None], element_shape=[-1, 3]),
        lambda: raw.TensorListReserve(num_elements=1, element_shape=[7, 3], element_dtype=x.dtype),
    )
    item = raw.TensorListGetItem(
        input_handle=items, index=0, element_shape=[-1, 3], element_dtype=x.dtype
    )
    return tf.reduce_sum(item + 1)


def unset_element_of_twice_the_rows(x):
    items = raw.TensorListReserve(num_elements=2, element_shape=[-1, 3], element_dtype=x.dtype)
    items = raw.TensorListSetItem(input_handle=items, index=0, item=x)
    stated = {"element_shape": [2 * rows_of(x), 3], "element_dtype": x.dtype}
    return rows_of(raw.TensorListGetItem(input_handle=items, index=1, **stated))


def terms_that_cancel_in_64_bits(x):
    terms = tf.cast(0 * x[:, 0], tf.float64) + tf.constant([1e9, 1, -1e9, 1], tf.float64)
    return twice(lambda z: z + tf.cast(tf.reduce_sum(terms), tf.float32), 0.0)


def scaled_terms_that_overflow_16_bits(x):
    terms = tf.cast(0 * x[:, 0] + tf.constant([1e4, 1e4, -1e4, -1e4]), tf.float16)
    return twice(lambda z: z + tf.reduce_sum(terms) * 8, tf.zeros([], tf.float16))


def sum_times_infinity(x):
    return twice(lambda z: z + tf.reduce_sum(x, 0) * float("inf"), tf.zeros([3]))


def axis_from_rows_that_wrap(x):
    return tf.cumsum(x, rows_of(x) * 2**30 // rows_of(x) // 2**30)


def untaken_branch_that_does_not_fit(x):
    def product():
        return tf.reshape(x, [rows_of(x), -1]) @ tf.ones([4, 3])

    return tf.cond(x[0, 0] > 9, product, lambda: x) if x.shape[0] is None else x


def untaken_reshape_that_does_not_fit(x):
    def halves():
        return tf.reshape(x, [rows_of(x), 2, -1])[:, 0]

    return tf.cond(x[0, 0] > 9, halves, lambda: x) if x.shape[0] is None else x


def unwritten_list_as_long_as_the_batch(x):
    items = raw.TensorListReserve(num_elements=2, element_shape=[4, 8], element_dtype=x.dtype)
    item = raw.TensorListGetItem(
        input_handle=items, index=0, element_shape=-1, element_dtype=x.dtype
    )
    return x, item, raw.TensorListElementShape(input_handle=items, shape_type=tf.int32)


def shape_of_a_list_of_shards(x):
    items = raw.TensorListReserve(num_elements=2, element_shape=[4, 12], element_dtype=x.dtype)
    items = raw.TensorListSetItem(input_handle=items, index=0, item=tf.tile(x, [1, 4]))
    return raw.TensorListElementShape(input_handle=items, shape_type=tf.int32)


def reshape_of_no_rows(x):
    none = tf.boolean_mask(x, x[:, 0] > 9) @ tf.ones([3, 6])
    return tf.reduce_sum(tf.reshape(none, [2 * rows_of(none), -1]), 0)


def keys_along_the_batch(x):
    keys = tf.cast(tf.transpose(x) > 0, tf.int64)
    return table_of_vectors().lookup(keys)


@functools.cache
def table_of_vectors():
    with tf.init_scope():
        table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, [-1] * 4, [-2] * 4)
        table.insert((X.T > 0).astype("int64")[:1], [5])
    return table


def segments_of_other_rows(x):
    ids = tf.cast(x[:, :1] > 0, tf.int32)
    places = tf.reshape(ids + tf.reshape(tf.zeros_like(ids), [-1, 1]), [-1])
    return tf.math.unsorted_segment_sum(tf.gather(x, ids, batch_dims=1)[:, 0], places, tf.size(x))


def axis_from_a_rank_that_a_loop_changes(x):
    def step(i, shape, z):
        return i + 1, shape[:1] * 3, tf.cumsum(z, tf.rank(tf.reshape(x, shape)) - 1)

    shapes = tuple(map(tf.TensorShape, ([], [None], x.shape)))
    return tf.while_loop(lambda i, *_: i < 2, step, (0, tf.shape(x), 2 * x), shapes)[2]


def axis_from_a_resized_list_in_a_branch(x):
    empty = raw.EmptyTensorList(max_num_elements=-1, **scalars())
    unset = raw.TensorListResize(input_handle=empty, size=1)
    return along_first_item(*tf.cond(x[0, 0] > 9, lambda: (list_of_a_one(), x), lambda: (unset, x)))


def axis_from_a_zeroed_list_in_a_branch(x):
    unset = raw.ZerosLike(x=raw.TensorListReserve(num_elements=1, **scalars()))
    return along_first_item(*tf.cond(x[0, 0] > 9, lambda: (list_of_a_one(), x), lambda: (unset, x)))


def unwritten_lists_that_a_loop_swaps(x):
    lists = [tf.TensorArray(tf.float32, 1, element_shape=[size]) for size in (2, None)]
    return tf.while_loop(
        lambda i, *_: i < 2, lambda i, a, b, z: (i + 1, b, a, 2 * z), (0, *lists, x)
    )[3]


def reshape_of_no_columns(x):
    return tf.reshape(x[:, :0], [0, -1])


def draw_of_unknown_rank(x):
    axes = raw.ListDiff(x=[0, 1], y=[1]).out
    return tf.random.stateless_normal(tf.gather(tf.shape(x), axes), [1, 2])


def convolution_with_no_batch_axis(x):
    image, kernel = x[:, :, None], tf.ones([2, 2, 1, 1])
    return raw.Conv(input=image, filter=kernel, strides=[1] * 4, padding="SAME", batch_dims=0)


def reserved(shape):
    return raw.TensorListReserve(num_elements=2, element_shape=shape, element_dtype=tf.float32)


def with_first(items, x):
    return raw.TensorListSetItem(input_handle=items, index=0, item=x)


def item_of(items, index=0, shape=-1):
    return raw.TensorListGetItem(
        input_handle=items, index=index, element_shape=shape, element_dtype=tf.float32
    )


def list_whose_shape_is_found_as_it_runs(x):
    return item_of(with_first(reserved(tf.shape(tf.cumsum(x))), x))


def shape_of_a_list_before_it_is_written(x):
    items = reserved([4, 3])
    shape = raw.TensorListElementShape(input_handle=items, shape_type=tf.int32)
    return shape, item_of(with_first(items, x))


def list_that_is_read_before_it_is_written(x):
    items = reserved([4, 3])
    return item_of(with_first(items, x + item_of(items)))


def list_that_is_joined_before_it_is_written(x):
    items = tf.TensorArray(tf.float32, 2, element_shape=[4, 3])
    return items.concat(), items.write(0, x).stack()


def unset_element_of_unknown_rank(x):
    shape = tf.compat.v1.placeholder_with_default(tf.stack([2 * rows_of(x), 3]), [None])
    return rows_of(item_of(with_first(reserved([-1, 3]), x), 1, shape))


def unset_element_under_xla(x):
    def function(x):
        items = tf.TensorArray(tf.float32, 2, element_shape=[4, 3])
        return twice(lambda items: items.write(0, items.read(0) + x), items).stack()

    return tf.function(function, jit_compile=True)(x)


def untaken_narrow_gather_of_other_rows(x):
    return tf.cond(x[0, 0] > 9, lambda: tf.ensure_shape(x, [7, 3]), lambda: tf.ones([7, 3]))


def untaken_wide_gather_of_other_rows(x):
    def total():
        return tf.reduce_sum(tf.cumsum(tf.concat([x, tf.ones([7, 14])], 1)))

    return tf.cond(x[0, 0] > 9, total, lambda: 0.0)


def hidden(number):
    return tf.compat.v1.placeholder_with_default(number, [])


def stated_shape(items):
    return raw.TensorListElementShape(input_handle=items, shape_type=tf.int32)


def shape_of_a_copied_list(x):
    items = reserved([4, 3])
    return stated_shape(tf.identity(items)), item_of(with_first(items, x))


def shape_of_a_list_in_a_branch(x):
    items = reserved([4, 3])
    shape = tf.cond(hidden(True), lambda: stated_shape(items), lambda: tf.constant([0, 0]))
    return shape, item_of(with_first(items, x))


def shape_of_a_list_as_an_element(x):
    shape = stated_shape(with_first(reserved([4, 3]), x))
    return tf.TensorArray(tf.int32, 1).write(0, shape).read(0)


def unset_element_in_the_shape_of_another_list(x):
    shape = stated_shape(with_first(reserved([-1, 3]), x))
    longer = tf.reshape(tf.stack([x, x], 1), [-1, 3])
    return tf.reduce_sum(item_of(with_first(reserved([-1, 3]), longer), 1, shape) + 1)


def instead_of_shards(items, x):
    def shards():
        return raw.TensorListFromTensor(tensor=x[None], element_shape=[-1, 3])

    return tf.cond(x[0, 0] > 9, shards, lambda: items)


def unset_element_whose_size_is_found_as_it_runs(x):
    return tf.reduce_sum(item_of(instead_of_shards(reserved([hidden(7), 3]), x)) + 1)


def unset_element_of_a_zeroed_list(x):
    return tf.reduce_sum(item_of(instead_of_shards(raw.ZerosLike(x=reserved([7, 3])), x)) + 1)


def unset_element_of_a_resized_list(x):
    items = raw.TensorListResize(input_handle=reserved([7, 3]), size=3)
    return tf.reduce_sum(item_of(instead_of_shards(items, x)) + 1)


def stack_of_no_elements_of_another_size(x):
    items = raw.EmptyTensorList(element_shape=[7, 3], max_num_elements=-1, element_dtype=x.dtype)
    items = instead_of_shards(items, x)
    return raw.TensorListStack(input_handle=items, element_shape=-1, element_dtype=x.dtype)


def unset_element_without_the_lists_blocks(x):
    return item_of(with_first(reserved([-1, 3]), tf.concat([x, x], 0)), 1, [3 * rows_of(x), 3])


def along_last_of(count, x, z):
    shape = tf.concat([[-1], tf.ones([count], tf.int32)], 0)
    return tf.cumsum(z, tf.rank(tf.reshape(x, shape)) - 1)


def axis_from_a_flag_that_a_loop_changes(x):
    def step(state):
        return tf.constant(False), along_last_of(tf.cast(state[0], tf.int32), x, state[1])

    return twice(step, (True, 2 * x))[1]


def axis_from_rows_that_a_loop_doubles(x):
    def step(i, y, z):
        longer = tf.reshape(tf.stack([y, y], 1), [-1, 3])
        return i + 1, longer, along_last_of(2 - rows_of(y) // rows_of(x), x, z)

    shapes = tuple(map(tf.TensorShape, ([], [None, 3], x.shape)))
    return tf.while_loop(lambda i, *_: i < 2, step, (0, x, 2 * x), shapes)[2]


def no_columns_beside_a_size_that_is_left_out(x):
    return tf.reshape(tf.stack([x, x], -1)[:, : hidden(0)], [rows_of(x), hidden(0), -1])


def gathered_float8(x):
    small = (tf.cast(y, tf.dtypes.experimental.float8_e4m3fn) for y in (x, tf.tile(x, [1, 8])))
    return [tf.cast(raw.PreventGradient(input=y), tf.float32) for y in small]


def sums_with_nine_axes(x):
    y = tf.reshape(x, [-1, *[1] * 8, 3])
    chosen = tf.cond(x[0, 0] < 9, lambda: tf.ones(y.shape[1:]), lambda: tf.reduce_sum(y, 0))
    return tf.reduce_sum(y, 0), tf.reduce_max(y, 0), chosen


def ids_in_the_bits_of_floats(x):
    ids = tf.cast(1000 * tf.abs(x), tf.int32)
    pairs = (ids, tf.float32), (tf.tile(tf.cast(ids, tf.int16), [1, 40]) + 0x7C01, tf.float16)
    return [tf.bitcast(raw.PreventGradient(input=tf.bitcast(y, z)), y.dtype) for y, z in pairs]


def optional_of(x, is_shard):
    def holding(value):
        return lambda: raw.OptionalFromValue(components=[value])

    return tf.cond(is_shard, holding(tf.reduce_sum(x, 0)[None] + x), holding(tf.ones([4, 3])))


def sum_of(optional):
    shapes = {"output_types": [tf.float32], "output_shapes": [[None, 3]]}
    return tf.reduce_sum(raw.OptionalGetValue(optional=optional, **shapes)[0])


def optional_of_a_cond_that_a_switch_reads(x):
    chosen = x[0, 0] < 9
    optional = optional_of(x, chosen)
    branches = [lambda: sum_of(optional), lambda: 2 * sum_of(optional)]
    return tf.switch_case(tf.cast(chosen, tf.int32), branches)


def optional_of_the_pass_before(x):
    def step(i, optional, total):
        is_first = i == 0
        total += tf.cond(is_first, lambda: 0.0, lambda: sum_of(optional))
        return i + 1, optional_of(x, is_first), total

    return tf.while_loop(lambda i, *_: i < 2, step, (0, raw.OptionalNone(), 0.0))[2]


@pytest.mark.parametrize(
    ("static", "replicas"), [(False, 3), pytest.param(True, 2, marks=pytest.mark.slow)]
)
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
        rows_plus_an_empty_shards_length,
        loop_that_starts_from_twice_the_rows,
        axis_from_stitched_matrices,
        axis_from_a_gap_in_a_list,
        axis_that_a_branch_leaves_unset,
        axis_that_a_loop_leaves_unset,
        unset_element_of_another_size,
        unset_element_of_twice_the_rows,
        terms_that_cancel_in_64_bits,
        scaled_terms_that_overflow_16_bits,
        sum_times_infinity,
        axis_from_rows_that_wrap,
        untaken_branch_that_does_not_fit,
        untaken_reshape_that_does_not_fit,
        unwritten_list_as_long_as_the_batch,
        shape_of_a_list_of_shards,
        reshape_of_no_rows,
        keys_along_the_batch,
        segments_of_other_rows,
        axis_from_a_rank_that_a_loop_changes,
        axis_from_a_resized_list_in_a_branch,
        axis_from_a_zeroed_list_in_a_branch,
        unwritten_lists_that_a_loop_swaps,
        draw_of_unknown_rank,
        convolution_with_no_batch_axis,
        list_whose_shape_is_found_as_it_runs,
        list_that_is_read_before_it_is_written,
        unset_element_of_unknown_rank,
        unset_element_in_the_shape_of_another_list,
        unset_element_whose_size_is_found_as_it_runs,
        unset_element_of_a_zeroed_list,
        unset_element_of_a_resized_list,
        stack_of_no_elements_of_another_size,
        unset_element_without_the_lists_blocks,
        axis_from_a_flag_that_a_loop_changes,
        axis_from_rows_that_a_loop_doubles,
        no_columns_beside_a_size_that_is_left_out,
        gathered_float8,
        sums_with_nine_axes,
        ids_in_the_bits_of_floats,
        optional_of_a_cond_that_a_switch_reads,
        optional_of_the_pass_before,
    ],
)
def test_a_suspect_equals_one_device(function, static, replicas):
    Simulation(function, [X], 1, static).assert_agrees([X], replicas)


@pytest.mark.parametrize(
    "function",
    [
        reshape_of_no_columns,
        shape_of_a_list_before_it_is_written,
        list_that_is_joined_before_it_is_written,
        unset_element_under_xla,
        shape_of_a_copied_list,
        shape_of_a_list_in_a_branch,
        shape_of_a_list_as_an_element,
    ],
)
def test_a_suspect_with_fixed_rows_equals_one_device(function):
    Simulation(function, [X], 1, static=True).assert_agrees([X], 2)


def scattered_booleans(x):
    return tf.scatter_nd(tf.cast(x[:, :1] > 0, tf.int32), x[:, 1] > 0, [2])


def constant_of_no_rows(x):
    return tf.cast(x > 0, tf.int32)[:, None] + tf.constant([], tf.int32, [0, 3])


def entries_by_row_number(x):
    return tf.gather_nd(x, tf.stack([tf.range(rows_of(x)), tf.argmax(x, 1, tf.int32)], 1))


@pytest.mark.parametrize(("static", "replicas"), [(True, 2), (False, [3, 1]), (False, [4, 0])])
@pytest.mark.parametrize(
    "function", [scattered_booleans, constant_of_no_rows, entries_by_row_number]
)
def test_a_suspect_equals_one_device_in_micro_batches(function, static, replicas):
    Simulation(function, [X], 1, static, micro_batch_size=1).assert_agrees([X], replicas)


def test_a_small_mean_in_16_bits_does_not_vanish_in_micro_batches():
    x = np.full([256], 4e-6, "float16")
    simulation = Simulation(tf.reduce_mean, [x], 1, static=True, micro_batch_size=1)
    for (mean,) in simulation.run([x], 2):
        assert float(mean) == pytest.approx(4e-6, rel=0.05)


def fractional_pooling(x):
    image = tf.zeros_like(x)[:, :1, None, None] + numbers(1, 30, 30, 1)
    return tf.nn.fractional_max_pool(image, [1, 1.5, 1.5, 1])[0]


def noise_without_seeds(x):
    return x + raw.RandomUniform(shape=[3], dtype=x.dtype)


@pytest.mark.parametrize("micro_batch_size", [None, 1])
@pytest.mark.parametrize("function", [fractional_pooling, noise_without_seeds])
def test_a_draw_without_seeds_is_the_same_for_all_rows(function, micro_batch_size):
    x = np.zeros_like(X)
    (first,), (second,) = Simulation(function, [x], 1, True, micro_batch_size).run([x], 2)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first[0], first[3])


def test_two_masks_without_seeds_differ_on_every_replica():
    def mask(x):
        return raw.RandomUniform(shape=tf.shape(x), dtype=x.dtype) >= 0.5

    x = numbers(4, 64)
    first, second = Simulation(lambda x: (mask(x), mask(x)), [x], 1, static=False).run([x], 2)[0]
    assert np.any(np.not_equal(first, second), axis=1).all()


@pytest.mark.parametrize(("replicas", "micro_batch_size"), [(2, 1), ([4, 1], 2)])
def test_an_empty_micro_batch_takes_one_row_of_every_tensor(replicas, micro_batch_size):
    def offsets(lengths):
        return tf.gather(tf.range(20), tf.cumsum(lengths) - lengths)

    lengths = np.int32([1, 2, 3, 4, 5])
    Simulation(offsets, [lengths], 1, False, micro_batch_size).assert_agrees([lengths], replicas)


def test_a_negative_index_is_not_taken_from_the_end():
    def function(x):
        return tf.cast(x, tf.int32) * tf.gather([2, 3], tf.constant([-1]))

    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        Simulation(function, [X], 1, static=True, micro_batch_size=1).run([X], 2)


def test_the_plans_checks_are_made_under_xla_too():
    @tf.function(jit_compile=True)
    def function(x, ids):
        return with_gradients(lambda x: tf.gather(x, ids, batch_dims=1), [x])

    ids = np.zeros([4, 1], "int32")
    simulation = Simulation(function, [X, ids], 2, static=True)
    simulation.assert_agrees([X, ids], 2)
    assert not simulation.gathers()
    with pytest.raises(tf.errors.InvalidArgumentError, match="without jit_compile"):
        simulation.run([X, np.int32([[0], [3], [-1], [0]])], 2)


def test_a_comparison_of_shapes_that_fit_gathers_nothing():
    assert not Simulation(lambda x: (x == 0, x != x[:, :1]), [X], 1, static=False).gathers()


@pytest.mark.parametrize(
    "function",
    [
        untaken_branch_that_does_not_fit,
        untaken_reshape_that_does_not_fit,
        untaken_narrow_gather_of_other_rows,
        untaken_wide_gather_of_other_rows,
    ],
)
def test_an_untaken_branch_need_not_fit_where_a_replica_knows_its_rows(function):
    Simulation(function, [X], 1, static=False).assert_agrees([X], 2)


@pytest.mark.parametrize(
    ("function", "rows", "message"),
    [
        (lambda x: x[:, 0] + tf.ones([4]), 2, "Incompatible shapes"),
        (lambda x: x[:, 0] + tf.reshape(x, [-1]), 2, "Incompatible shapes"),
        (lambda x: tf.broadcast_to(x, [2 * rows_of(x), 3]), 2, "Incompatible shapes"),
        (lambda x: tf.cumsum(x, rows_of(x) * 2**22 // rows_of(x) // 2**22), 1024, "tf.int32"),
        (lambda x: tf.reshape(x, [3 * rows_of(x), -1]), 0, "empty batches"),
        (lambda x: tf.reshape(x[:, :0], [rows_of(x) * hidden(0), -1]), 4, "beside one of 0"),
        (
            lambda x: tf.reshape(
                tf.zeros([rows_of(x) * hidden(0), 8]), [rows_of(x), hidden(0), -1]
            ),
            4,
            "beside one of 0",
        ),
    ],
)
def test_rows_for_which_a_plan_does_not_hold_are_refused(function, rows, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        Simulation(function, [X], 1, static=False).run([numbers(rows, 3)], 2)
