"""A sample for each rule: a small function in which the rule divides each of its types of op.

A sample's parameters name its inputs. Those in `BATCH` are sharded, and come first. It is run with
its gradients, and must gather nothing unless it says so.
"""

import collections
import functools
import inspect
import types
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import raw_ops as raw

from strategy_utils import partition
from strategy_utils.partition.rules import (
    RULES,
    blocks,
    containers,
    control_flow,
    diagonals,
    draws,
    elementwise,
    indexing,
    layout,
    marked,
    networks,
    once,
    partials,
    products,
    reductions,
    reshapes,
    row_numbers,
    shapes,
)
from tests.partition.simulation import numbers

BATCH = {
    "x": lambda rows: numbers(rows, 3),
    "y": lambda rows: numbers(rows, 3, seed=1),
    "steps": lambda rows: numbers(rows, 3, 6),
    "image": lambda rows: numbers(rows, 6, 6, 3),
    "volume": lambda rows: numbers(rows, 3, 3, 3, 1),
    "ids": lambda rows: np.random.default_rng(rows).integers(0, 3, rows).astype("int32"),
    "text": lambda rows: np.array([[f" {i}", "1" * (i + 1)] for i in range(rows)], object),
}
WEIGHTS = {"w": numbers(3, 3, seed=2), "kernel": numbers(2, 2, 3, 3, seed=3)}
SEED = (1, 2)


class Sample(NamedTuple):
    rule: object
    function: object
    placement: str
    gradients: bool
    gathers: bool
    equals_one_device: bool
    has_cpu_kernel: bool
    needs_unknown_rows: bool

    def inputs(self, rows):
        state()  # It cannot be made in a trace.
        names = inspect.signature(self.function).parameters
        return [BATCH[name](rows) if name in BATCH else WEIGHTS[name] for name in names]

    @property
    def sharded(self):
        return sum(name in BATCH for name in inspect.signature(self.function).parameters)


SAMPLES = {}


def sample(
    rule,
    placement="Shard(0)",
    gradients=True,
    gathers=False,
    equals_one_device=True,
    has_cpu_kernel=True,
    needs_unknown_rows=False,
):
    """Registers a sample whose outputs have one placement, such as "Partial" or "Shard(0) in 2"."""

    def register(function):
        options = (gradients, gathers, equals_one_device, has_cpu_kernel, needs_unknown_rows)
        SAMPLES[function.__name__] = Sample(rule, function, placement, *options)

    return register


def op_types(rule):
    return {op_type for op_type, rules in RULES.items() if rule in rules}


def each(names, *inputs, **attributes):
    """Calls raw ops whose first arguments are these inputs."""
    results = []
    for name in names.split() if isinstance(names, str) else sorted(names):
        function = getattr(raw, name)
        given = dict(zip(inspect.signature(function).parameters, inputs, strict=False))
        results.append(function(**given, **attributes))
    return results


def stacked(tensors):
    """Stacks the tensors of one type and shape, since each output costs a gather of its own."""
    alike = collections.defaultdict(list)
    for tensor in tf.nest.flatten(tensors):
        alike[tensor.dtype, str(tensor.shape)].append(tensor)
    return [tf.stack(group, -1) for group in alike.values()]


@functools.cache
def state():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [5, 6]), -1)
    return types.SimpleNamespace(table=table, matrix=tf.Variable(WEIGHTS["w"]))


def rows_of(x):
    """Returns a size as Keras does: as a Python number if it is static."""
    return x.shape[0] or tf.shape(x)[0]


def complex_of(x):
    return tf.complex(x, x * x)


# Elementwise.

SPECIAL_UNARY = {
    "Angle ComplexAbs Conj Imag Real": lambda x, ids, text: [complex_of(x)],
    "Invert PopulationCount": lambda x, ids, text: [ids],
    "LogicalNot": lambda x, ids, text: [x > 0],
    "StringLength StringLower StringStrip StringToNumber StringUpper": lambda x, ids, text: [text],
    "StringToHashBucket StringToHashBucketFast": lambda x, ids, text: [text, 7],
    "StringToHashBucketStrong": lambda x, ids, text: [text, 7, [1, 2]],
    "StaticRegexFullMatch": lambda x, ids, text: [text, "1+"],
    "StaticRegexReplace": lambda x, ids, text: [text, "1", "one"],
    "Bucketize": lambda x, ids, text: [x, [0.0]],
    "Cast": lambda x, ids, text: [x, tf.int64],
    "CheckNumerics CheckNumericsV2": lambda x, ids, text: [x, "not finite"],
}


@sample(elementwise.unary, gradients=False)
def unary(x, ids, text):
    plain = op_types(elementwise.unary) - set(" ".join(SPECIAL_UNARY).split())
    special = [each(names, *inputs(x, ids, text)) for names, inputs in SPECIAL_UNARY.items()]
    return stacked([each(plain, tf.sigmoid(x)), special])


@sample(elementwise.unary)
def activations(x):
    return each("Elu Relu Sigmoid Softplus Tanh Square", x)


@sample(elementwise.of_one_shape, gradients=False)
def of_one_shape(x, y):
    return stacked([each(op_types(elementwise.of_one_shape) - {"AddN"}, x, y), tf.add_n([x, y])])


@sample(elementwise.broadcast_against_each_other, gradients=False)
def binary(x, ids, text, w):
    x, w = tf.sigmoid(x), tf.sigmoid(w[0])
    on_integers = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"
    others = f"{on_integers} LogicalAnd LogicalOr Betainc ClipByValue SelectV2 StringJoin Polygamma"
    results = (
        each(op_types(elementwise.broadcast_against_each_other) - set(others.split()), x, w),
        each(on_integers, ids, 1),
        each("LogicalAnd LogicalOr", x > 0.5, w > 0.5),
        each("Betainc ClipByValue", x, x / 2, x),
        tf.math.polygamma(1.0, x),
        tf.where(x > 0.5, x, w),
        tf.strings.join([text, "!"]),
    )
    return stacked(results)


@sample(elementwise.broadcast_against_each_other)
def broadcast_weights(x, steps, w):
    return x * w[0], steps * x[:, :, None] + w[:, :1], x / (1 + w[:1] ** 2)


@sample(elementwise.select)
def select(x, y):
    return raw.Select(condition=x[:, 0] > 0, x=x, y=y)


@sample(elementwise.bitcast)
def bitcast(x):
    return tf.bitcast(x, tf.int32), tf.bitcast(tf.bitcast(x, tf.uint8), tf.int32)


@sample(elementwise.table_lookup)
def table_lookup(ids):
    return state().table.lookup(ids)


@sample(elementwise.stating_its_shape)
def stating_its_shape(x):
    return tf.ensure_shape(x, x.shape), tf.compat.v1.placeholder_with_default(x, x.shape)


@sample(elementwise.identities)
def identities(x, y):
    return tf.identity_n([x, y])


@sample(elementwise.assertion)
def assertion(x):
    check = raw.Assert(condition=tf.reduce_max(x) < 99, data=[tf.strings.format("{}", x), x])
    with tf.control_dependencies([check]):
        return x + 1


# Reductions.


@sample(reductions.total, "Partial")
def total(steps):
    return tf.reduce_sum(steps), tf.reduce_sum(steps, [0, 2], keepdims=True)


@sample(reductions.total, "Shard(0)")
def total_of_other_axes(steps):
    return tf.reduce_sum(steps, 1), tf.reduce_sum(tf.transpose(steps), [0, -2])


@sample(reductions.sum_of_squares, "Partial")
def sum_of_squares(x):
    return tf.nn.l2_loss(x)


@sample(reductions.mean, "Partial")
def mean(steps):
    return tf.reduce_mean(steps), tf.reduce_mean(tf.reduce_mean(steps, 1), 0)


@sample(reductions.extreme, "Partial")
def extremes(x):
    return tf.reduce_max(x), tf.reduce_min(x, 0), tf.reduce_all(x > -1, 0), tf.reduce_any(x > 1)


@sample(reductions.extreme, "Partial", gradients=False)
def product(x, ids):
    return tf.reduce_prod(x, 0), tf.reduce_max(ids)


@sample(reductions.gradient_of_broadcast, needs_unknown_rows=True)
def gradient_of_broadcast(x, steps, w):
    return steps * x[:, :, None] * w[:, :1]


@sample(reductions.place_of_extreme)
def place_of_extreme(x):
    return tf.argmax(x, 1), tf.argmin(tf.transpose(x), 0)


@sample(reductions.along_named_axes)
def along_named_axes(x):
    scans = tf.cumsum(x, 1), tf.math.cumprod(x, -1), tf.math.cumulative_logsumexp(x, 1)
    return scans, tf.reverse(x, [1]), tf.roll(x, 1, 1)


@sample(reductions.on_last_axes, gradients=False)
def on_last_axes(x, steps, image):
    square = tf.matmul(steps, steps, transpose_b=True) + tf.eye(3)
    return (
        each("Softmax LogSoftmax RGBToHSV HSVToRGB", tf.sigmoid(x)),
        tf.math.top_k(x, 2),
        each("FFT IFFT FFT2D IFFT2D", complex_of(steps)),
        tf.signal.irfft(tf.signal.rfft(steps)),
        tf.signal.irfft2d(tf.signal.rfft2d(steps)),
        each("MatrixInverse Cholesky MatrixDeterminant LogMatrixDeterminant Qr Svd", square),
        each("SelfAdjointEigV2", square),
        tf.linalg.band_part(square, 1, 0),
        tf.linalg.diag_part(square),
        tf.linalg.solve(square, steps),
        each("AdjustContrastv2 AdjustHue AdjustSaturation", tf.sigmoid(image), 0.3),
    )


@sample(reductions.counts_in_each_row)
def counts_in_each_row(x):
    return raw.DenseBincount(input=tf.cast(x > 0, tf.int32), size=2, weights=tf.stop_gradient(x))


# Products.


@sample(products.matrix_product)
def matrix_products(x, steps, w):
    wide = raw.BatchMatMulV3(x=steps, y=steps, Tout=tf.float32, adj_y=True)
    return x @ w, tf.matmul(tf.transpose(x), w, True, True), tf.matmul(w, steps), wide


@sample(products.matrix_product, "Partial")
def product_over_the_rows(x, y):
    return tf.matmul(x, y, transpose_a=True)


@sample(products.matrix_product, gathers=True)
def every_row_against_every_other(x, y):
    return tf.matmul(x, y, transpose_b=True)


@sample(products.einsum, "Shard(1)")
def einsum(x, steps, w):
    return tf.einsum("btd,ts->sbd", steps, w), tf.einsum("...t,ts->s...", x, w)


# Networks.

POOLING = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
POOLING_3D = {"ksize": [1, 2, 2, 2, 1], "strides": [1] * 5, "padding": "VALID"}


@sample(networks.by_example)
def convolutions(image, volume, kernel):
    return (
        each("Conv2D DepthwiseConv2dNative", image, kernel, [1] * 4, "SAME"),
        tf.nn.conv3d(volume, kernel[..., None, None][:, :, :2, 0], [1] * 5, "SAME"),
        each("AvgPool MaxPool", image, **POOLING),
        each("AvgPool3D MaxPool3D", volume, **POOLING_3D),
        tf.nn.lrn(image),
        tf.nn.depth_to_space(tf.nn.space_to_depth(image, 2), 2),
    )


@sample(networks.by_example)
def resizing(image):
    resized = each("ResizeBicubic ResizeBilinear ResizeNearestNeighbor", image, [3, 9])
    return resized, tf.image.resize(image, [3, 3], antialias=True)


@sample(networks.by_example)
def cross_entropies(x, y, ids):
    dense = raw.SoftmaxCrossEntropyWithLogits(features=x, labels=tf.nn.softmax(y))[0]
    return dense, tf.nn.sparse_softmax_cross_entropy_with_logits(ids, x)


@sample(networks.by_example, gradients=False)
def others_by_example(x, y, image, volume, ids, kernel):
    pooled, pooled_3d = each("MaxPool", image, **POOLING), each("MaxPool3D", volume, **POOLING_3D)
    shift = [[1.0, 0, 1, 0, 1, 0, 0, 0]]
    return (
        raw.Conv(input=image, filter=kernel, strides=[1] * 4, padding="SAME"),
        each("Dilation2D", image, kernel[..., 0], [1] * 4, [1] * 4, "SAME"),
        each("ExtractImagePatches", image, [1, 2, 2, 1], [1] * 4, [1] * 4, "VALID"),
        each("ExtractVolumePatches", volume, [1, 2, 2, 2, 1], [1] * 5, "VALID"),
        each("MaxPoolWithArgmax", image, **POOLING),
        each("MaxPoolGradGrad", image, *pooled, image, **POOLING),
        each("MaxPool3DGradGrad", volume, *pooled_3d, volume, **POOLING_3D),
        each("ResizeArea", image, [3, 3]),
        each("LowerBound UpperBound", tf.sort(x), y),
        each("InTopKV2", x, ids, 2),
        each("ImageProjectiveTransformV3", image, shift, [6, 6], 0.0, "NEAREST"),
    )


@sample(networks.bias)
def bias(x, image, w):
    return tf.nn.bias_add(x, w[0]), tf.nn.bias_add(image[:, :3], w[1], "NCHW")


@sample(networks.fused_normalisation)
def with_stored_statistics(image, w):
    return tf.compat.v1.nn.fused_batch_norm(
        image, w[0], w[2], w[1], 1 + w[1] ** 2, is_training=False
    )[0]


@sample(networks.fused_normalisation, "Shard(1)")
def as_layer_normalisation(x):
    ones, channels = tf.ones([rows_of(x)]), tf.reshape(x, [1, rows_of(x), 3, 1])
    return tf.compat.v1.nn.fused_batch_norm(channels, ones, 0 * ones, data_format="NCHW")[0]


@sample(networks.fake_quantisation)
def fake_quantisation(x, steps, w):
    low, high = -0.5 - tf.sigmoid(w[0]), 0.5 + tf.sigmoid(w[1])  # Some entries lie outside.
    channels_last = tf.transpose(steps, [0, 2, 1])
    return (
        tf.quantization.fake_quant_with_min_max_vars(x, low[0], high[0]),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(x, low, high),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(channels_last, low, high),
    )


@sample(networks.cudnn, has_cpu_kernel=False)
def cudnn(steps, ids, w):
    state = steps[:, :1, :2]
    options = {"params": w[0], "sequence_lengths": ids, "time_major": False}
    return raw.CudnnRNNV3(input=steps, input_h=state, input_c=state, **options)[0]


@sample(networks.reverse_sequence)
def reverse_sequence(steps, ids):
    return tf.reverse_sequence(steps, ids, 1, 0)


@sample(networks.suppression_of_boxes, gradients=False)
def suppression_of_boxes(image):
    corners, scores = tf.sigmoid(image[:, :, :3, :2]) / 2, tf.sigmoid(image[:, :, 3])
    boxes = tf.concat([corners, corners + 0.4], -1)  # Six for each of three classes. Some overlap.
    suppress = functools.partial(tf.image.combined_non_max_suppression, score_threshold=0.5)
    return (
        tuple(suppress(boxes, scores, 3, 8)),
        tuple(suppress(boxes[:, :, :1], scores, 2, 8, pad_per_class=True)),
    )


# Layout.


@sample(layout.concatenate)
def concatenate(x, y):
    return tf.concat([x, y, x[:, :1]], -1)


@sample(layout.split)
def split(steps):
    return tf.split(steps, 2, 2), tf.split(steps, [1, 2], 1)


@sample(layout.new_axis, "Shard(1)")
def new_axis(x, y, ids):
    return tf.expand_dims(x, 0), tf.stack([x, y]), tf.one_hot(ids, 3, axis=0)


@sample(layout.fewer_axes)
def fewer_axes(x):
    return tf.squeeze(x[None], 0), tf.unstack(x, axis=1)


@sample(layout.transpose, "Shard(2)")
def transpose(steps):
    return tf.transpose(steps, [2, 1, 0]), tf.transpose(complex_of(steps), conjugate=True)


@sample(layout.pad)
def pad(x):
    amounts = [[0, 0], [1, 2]]
    return tf.pad(x, amounts), tf.pad(x, amounts, constant_values=2), tf.pad(x, amounts, "REFLECT")


@sample(layout.tile, gradients=False)
def tile(x, w):
    return tf.tile(x, [1, 2]), x * tf.tile(w[:1], [rows_of(x), 1])


@sample(layout.fill)
def fill(x, w):
    return x * tf.fill([rows_of(x), 3], w[0, 0])


@sample(layout.broadcast_to)
def broadcast_to(x, w):
    return tf.broadcast_to(x[:, :1], [rows_of(x), 3]), x * tf.broadcast_to(w[0], [rows_of(x), 3])


# Blocks and reshapes.


@sample(blocks.join_blocks, "Shard(0) in 3")
def join_blocks(x, y, w):
    return tf.concat([tf.concat([x, y], 0) @ w, x], 0)


@sample(blocks.repeat_blocks, "Shard(0) in 2", gradients=False)
def repeat_blocks(x):
    return tf.tile(x, [2, 2])


@sample(blocks.split_between_blocks)
def split_between_blocks(x, y, w):
    return tf.split(tf.concat([x, y], 0) @ w, 2)


@sample(blocks.slice_between_blocks)
def slice_between_blocks(x, y):
    both = tf.concat([x, y], 0) ** 2
    return tf.multiply(*tf.split(both, 2)), tf.stop_gradient(
        tf.slice(both, [rows_of(x), 1], [-1, 2])
    )


@sample(blocks.range_of_blocks)
def range_of_blocks(x, y, w):
    views, count = tf.concat([x, y, x * y], 0) @ w, rows_of(x)
    return views[:count], views[count : 2 * count, 1:], views[2 * count :]


@sample(blocks.between_space_and_batch)
def dilated_convolution(image):
    spread = tf.space_to_batch(image, [2, 2], [[0, 0], [0, 0]])
    return tf.batch_to_space(tf.cumsum(spread, 1), [2, 2], [[0, 0], [0, 0]])


@sample(reshapes.reshape_shard)
def reshape(steps):
    flat = tf.reshape(steps, [-1, 6])
    return flat, tf.reshape(flat, [rows_of(steps), 2, -1]), tf.reshape(steps, [-1])


@sample(reshapes.reshape_shard, "Shard(0) in 3")
def reshape_into_blocks(steps):
    return tf.reshape(tf.transpose(steps, [1, 0, 2]), [-1, 6])


@sample(reshapes.reshape_shard, "Shard(1)")
def reshape_out_of_blocks(x, y):
    return tf.reshape(tf.concat([x, y], 0), [2, -1, 3])


@sample(reshapes.reshape_to_rows, needs_unknown_rows=True)
def reshape_to_rows(x):
    return tf.reshape(tf.range(3 * rows_of(x)), [rows_of(x), 3])


# Indexing.


@sample(indexing.slice_of_other_axes)
def slice_of_other_axes(x, y):
    return tf.slice(x, [0, 1], [-1, 2]), tf.slice(y, [0, 0], [rows_of(x), 1])


@sample(indexing.gradient_of_concatenation, needs_unknown_rows=True)
def gradient_of_concatenation(steps):
    longer = tf.reshape(steps[:, : 1 + tf.size(steps) % 1], [-1, 2])
    return tf.concat([longer, longer], 1)


@sample(indexing.strided_slice)
def strided_slice(steps):
    return steps[:, 1], steps[..., ::2], steps[0:, None, -1:]


@sample(indexing.gather)
def gather(steps, ids, w):
    return tf.gather(w, ids), tf.gather(steps, [2, 0], axis=1), tf.gather(state().matrix, ids)


@sample(indexing.gather_nd)
def gather_nd(ids, w):
    return tf.gather_nd(w, tf.stack([ids, 2 - ids], 1))


@sample(indexing.sum_into_segments, "Partial")
def sum_into_segments(x, ids):
    return tf.math.unsorted_segment_sum(x, ids, 3), tf.scatter_nd(ids[:, None], x, [3, 3])


@sample(row_numbers.within_own_row)
def last_token(steps, ids):
    places = tf.range(rows_of(steps))
    return (
        tf.gather_nd(steps, tf.stack([places, ids], 1)),
        tf.gather_nd(steps, tf.cast(tf.concat([places[:, None], ids[:, None]], -1), tf.int64)),
        tf.gather_nd(steps, ids[:, None], batch_dims=1),
    )


@sample(row_numbers.gradient_of_batch_gather)
def take_along_axis(steps, ids):
    each_step = tf.tile(ids[:, None, None], [1, 3, 1])
    return tf.gather(steps, ids, batch_dims=1), tf.gather(steps, each_step, batch_dims=2)


# Shapes and partial sums.


@sample(shapes.shape, "Replicate", needs_unknown_rows=True)
def shape(x, steps):
    unranked = tf.compat.v1.placeholder_with_default(x, None)
    return tf.shape(x), tf.shape_n([tf.transpose(x), steps]), tf.size(steps), tf.rank(unranked)


@sample(partials.linear_in_first_input, "Partial")
def linear_in_first_input(steps):
    summed = tf.identity(-tf.reduce_sum(steps, 0))
    return tf.reduce_sum(
        tf.squeeze(tf.expand_dims(tf.transpose(tf.reshape(summed, [2, 9])), 0), 0), 1
    )


@sample(partials.linear_in_all_inputs, "Partial")
def linear_in_all_inputs(x, y):
    a, b = tf.reduce_sum(x, 0), tf.reduce_mean(y, 0)
    return a + b, raw.Add(x=a, y=b), tf.add_n([a, b]), tf.stack([a, b]), tf.concat([a, b], 0)


@sample(diagonals.diagonal_matrix, "Shard(0)", gradients=False)
def diagonal_matrix(x):
    return tf.linalg.diag(x[:, 0], padding_value=2.0)


@sample(diagonals.with_diagonal, "Shard(0)", gradients=False)
def with_diagonal(x):
    rows = tf.shape(x)[0]
    square = tf.eye(rows, rows + 0) * x[:, :1]
    return tf.linalg.set_diag(x, tf.range(tf.cast(tf.minimum(rows, 3), tf.float32))), square


@sample(partials.linear_in_a_loop, "Partial", gradients=False)
def linear_in_a_loop(x):
    def add(i, total):
        term = tf.cast(tf.reduce_sum(x, 0), tf.float64)
        term = raw.StridedSliceGrad(shape=[4], begin=[1], end=[4], strides=[1], dy=term)
        return i + 1, total + tf.broadcast_to(tf.pad(term, [[0, 1]]), [2, 5])

    return tf.while_loop(lambda i, _: i < 2, add, (0, tf.ones([2, 5], tf.float64)))[1]


@sample(partials.like_a_partial_sum, "Replicate")
def like_a_partial_sum(x):
    return each("ZerosLike OnesLike", tf.reduce_sum(x, 0))


# Draws.


@sample(draws.part_of_counted_draw)
def counted_draws(x):
    size = [rows_of(x), 3]
    wide = tf.random.stateless_uniform(size, SEED, dtype=tf.float64) + tf.cast(x, tf.float64)
    return (
        x + tf.random.stateless_uniform(size, SEED),
        x + tf.random.stateless_normal(size, SEED),
        wide,
    )


@sample(draws.part_of_counted_draw, "Shard(0) in 2")
def dropout_of_two_views(x, y):
    return tf.nn.experimental.stateless_dropout(tf.concat([x, y], 0), 0.5, SEED)


@sample(draws.cut_of_stateless_draw, "Shard(1)", gradients=False)
def other_stateless_draws(x):
    size, random = [3, rows_of(x)], tf.random
    drawn = (
        random.stateless_uniform(size, SEED),
        random.stateless_normal(size, SEED),
        random.stateless_truncated_normal(size, SEED),
        random.stateless_uniform(size, SEED, 0, 9, tf.int32),
        random.stateless_uniform(size, SEED, None, None, tf.int32),
        random.stateless_poisson(size, SEED, 2.0),
        random.stateless_gamma(size, SEED, 2.0),
        random.stateless_binomial(size, SEED, 5.0, 0.5),
    )
    return [tf.transpose(x) + tf.cast(each, tf.float32) for each in drawn]


@sample(draws.stateful_draw, equals_one_device=False)
def stateful_draws(x):
    size, seeds = [rows_of(x), 3], {"seed": 1, "seed2": 2}
    drawn = each("RandomUniform RandomStandardNormal TruncatedNormal", size, tf.float32, **seeds)
    drawn += each("RandomUniformInt", size, 0, 1000, **seeds)
    return [x + tf.cast(each, tf.float32) for each in drawn], tf.nn.dropout(x, 0.5, seed=1)


# Containers and control flow.


def recurrence(steps, w):
    def step(state, x):
        return tf.tanh(state @ w + x[:, :3])

    states = tf.scan(step, tf.transpose(steps, [1, 0, 2]), tf.zeros([rows_of(steps), 3]))
    return tf.transpose(states, [1, 0, 2])


for rule in (
    *(containers.new_list, containers.write, containers.read, containers.unstack),
    control_flow.loop,
):
    SAMPLES[f"recurrence_for_{rule.__name__}"] = Sample(
        rule, recurrence, "Shard(0)", True, False, True, True, False
    )


@sample(containers.stack, "Shard(1)", gradients=False)
def stacked_list(x, y):
    items = tf.TensorArray(tf.float32, 2).write(0, x).write(1, y)
    return items.stack(), items.gather([1])


@sample(containers.resize, "Shard(1)", gradients=False)
def resized_list(steps):
    items = raw.TensorListFromTensor(tensor=tf.transpose(steps, [1, 0, 2]), element_shape=-1)
    fewer = raw.TensorListResize(input_handle=items, size=2)
    return raw.TensorListStack(input_handle=fewer, element_shape=-1, element_dtype=tf.float32)


@sample(containers.on_each_element, gradients=False)
def on_each_element(x):
    items = tf.TensorArray(tf.float32, 1).write(0, x).flow
    total = tf.add_n([tf.identity(items), raw.ZerosLike(x=items), items])
    return raw.TensorListGetItem(
        input_handle=total, index=0, element_shape=-1, element_dtype=tf.float32
    )


@sample(containers.count_elements, "Replicate")
def count_elements(x):
    return (
        tf.TensorArray(tf.float32, 1).write(0, x).size(),
        raw.OptionalHasValue(optional=raw.OptionalFromValue(components=[x])),
        raw.TensorListLength(input_handle=tf.TensorArray(tf.float32, 1).write(0, x).flow),
    )


@sample(containers.element_shape, gradients=False)
def element_shape(x):
    items = raw.TensorListFromTensor(tensor=x[None], element_shape=tf.shape(x))
    shape = raw.TensorListElementShape(input_handle=items, shape_type=tf.int32)
    unset = raw.TensorListReserve(element_shape=shape, num_elements=1, element_dtype=x.dtype)
    return x + raw.TensorListGetItem(
        input_handle=unset, index=0, element_shape=-1, element_dtype=x.dtype
    )


def two_ways(x, w):
    return tf.cond(w[0, 0] > 9, lambda: tf.tanh(x @ w) * x, lambda: tf.sin(w * w)[0] * tf.exp(x))


for rule in (containers.new_optional, containers.wrap, containers.unwrap):
    SAMPLES[f"two_ways_for_{rule.__name__}"] = Sample(
        rule, two_ways, "Shard(0)", True, False, True, True, False
    )


@sample(control_flow.branch)
def branches(x, w):
    def checked():
        return tf.debugging.check_numerics(x, "not finite") @ w

    number, ways = tf.cast(w[0, 0] > 9, tf.int32), [lambda: tf.tanh(x @ w), lambda: x]
    return (
        tf.cond(w[0, 0] > 9, *ways),
        tf.cond(tf.reduce_max(x) > 0, checked, lambda: x),
        tf.switch_case(number, ways),
        tf.switch_case(number, [checked, lambda: x]),
    )


@sample(control_flow.branch)
def branch_in_a_branch(x, w):
    def inner():
        return tf.cond(w[0, 0] > 9, lambda: tf.sin(x * 2) * x, lambda: tf.sin(w * w)[0] * tf.exp(x))

    return tf.cond(w[0, 0] < 9, inner, lambda: x)


@sample(control_flow.loop)
def branch_in_a_loop(x, w):
    def step(i, z):
        z = tf.debugging.check_numerics(z, "not finite")
        return i + 1, tf.cond(i % 2 == 0, lambda: tf.tanh(z @ w), lambda: z * w[0] * z)

    return tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]


@sample(control_flow.call)
def functions_for_xla(x, w):
    plain = tf.function(lambda x, w: tf.tanh(x @ w), jit_compile=True)
    return plain(x, w), tf.function(lambda x: x @ state().matrix, jit_compile=True)(x)


# Marks and effects.


@sample(marked.gathered_here, "Replicate", gradients=False)
def gathered_here(x, text):
    return partition.whole(x), partition.whole(tf.transpose(text)), partition.whole(complex_of(x))


@sample(marked.moments_of_shards, "Replicate")
def moments(steps):
    return partition.moments(steps + 100, [0, 1])


@sample(marked.as_if_alone, gradients=False, equals_one_device=False)
def on_each_replica(x, y):
    return partition.on_each_replica(tf.function(lambda x, y: x - tf.reduce_mean(y, 0)), x, y)


@sample(once.once_in_process, "Replicate", gathers=True, gradients=False)
def python(x, text):
    return (
        tf.numpy_function(lambda x: np.cumsum(x, 0), [x], tf.float32),
        tf.ensure_shape(tf.py_function(tf.reduce_sum, [x], tf.float32), []),
        tf.numpy_function(lambda text: text[::-1], [text], tf.string),
    )
