"""Following small integers through a graph, to know which of them come from the number of rows."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import Length, Shard, TensorInfo, Value
from strategy_utils.partition.sizes import BroadcastAxes, Size, Symbol

_MOST_ENTRIES = 32
_LARGEST_FACTOR = 1 << 22  # A larger one could overflow with a few hundred rows.
_TYPES = (tf.int32, tf.int64, tf.bool)

_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Mul": sizes.times,
    "FloorDiv": sizes.quotient,
    "FloorMod": lambda x, y: sizes.on_numbers(operator.mod)(x, y) if y else None,
    "Add": sizes.plus,
    "AddV2": sizes.plus,
    "Sub": sizes.minus,
    "Neg": sizes.on_numbers(operator.neg),
    "Maximum": sizes.on_numbers(max),
    "Minimum": lambda x, y: x if sizes.are_equal(x, y) else sizes.on_numbers(min)(x, y),
    "Less": sizes.on_numbers(operator.lt),
    "GreaterEqual": sizes.on_numbers(operator.ge),
    "Equal": sizes.on_numbers(operator.eq),
    "SelectV2": lambda chosen, x, y: (x if chosen else y) if isinstance(chosen, int) else None,
    "ZerosLike": lambda _: 0,
    "OnesLike": lambda _: 1,
}


def _indices(value: np.ndarray) -> np.ndarray:
    """Returns a value as integers, or raises `TypeError` unless every entry is known."""
    return value.astype(np.int64)


def _strided_slice(op: tf.Operation, x: np.ndarray, *limits: np.ndarray) -> Value:
    (begin,), (end,), (stride,) = map(_indices, limits)

    def has(mask: str) -> bool:
        return bool(op.get_attr(f"{mask}_mask") & 1)

    if has("ellipsis") or has("new_axis"):
        return None
    if has("shrink_axis"):
        return x[begin]
    return x[None if has("begin") else begin : None if has("end") else end : stride]


def _slice(op: tf.Operation, x: np.ndarray, begin: np.ndarray, size: np.ndarray) -> Value:
    limits = zip(_indices(begin), _indices(size), strict=True)
    return x[tuple(slice(first, None if count < 0 else first + count) for first, count in limits)]


def _gathered(op: tf.Operation, x: np.ndarray, places: np.ndarray, axis: np.ndarray) -> Value:
    """Unlike NumPy, TensorFlow does not count a negative index from the end."""
    return x[_indices(places)] if x.ndim == 1 and (_indices(places) >= 0).all() else None


def _stitched(op: tf.Operation, *inputs: np.ndarray) -> Value:
    half = len(inputs) // 2
    result: dict[int, Size] = {}
    for places, values in zip(inputs[:half], inputs[half:], strict=True):
        result.update(zip(_indices(places).flat, values.flat, strict=True))
    stitched = [result.get(place) for place in range(max(result) + 1)]
    return stitched if inputs[0].shape == inputs[half].shape else None  # Else it is no vector.


def _broadcast_shape(op: tf.Operation, *shapes: np.ndarray) -> list[Size]:
    rank = max(map(len, shapes))
    return list(
        map(sizes.broadcast, *([1] * (rank - len(shape)) + list(shape) for shape in shapes))
    )


def _broadcast_axes(*shapes: np.ndarray) -> list[Value]:
    """Returns the axes along which each of two operands is broadcast."""
    numbers = [[sizes.as_number(size) for size in shape] for shape in shapes]
    if None in numbers[0] or None in numbers[1]:
        rank = max(map(len, shapes))
        return [BroadcastAxes((*[1] * (rank - len(shape)), *shape)) for shape in shapes]
    with tf.init_scope(), tf.device("/device:CPU:0"):
        first, second = (tf.constant(shape, tf.int64) for shape in numbers)
        axes = tf.raw_ops.BroadcastGradientArgs(s0=first, s1=second)
    return [each.numpy().tolist() for each in axes]


def _offsets(axis: np.ndarray, *shapes: np.ndarray) -> list[list[Size]]:
    """Returns where each of several tensors begins once they are concatenated."""
    rank = len(shapes[0])
    joined = int(_indices(axis)) % rank
    starts = itertools.accumulate([0, *(shape[joined] for shape in shapes[:-1])], sizes.plus)
    return [[start if place == joined else 0 for place in range(rank)] for start in starts]


def _reshaped(op: tf.Operation, x: np.ndarray, *_: Any) -> Value:
    return x.reshape(op.outputs[0].shape.as_list())


_REARRANGING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "Cast", "StopGradient", "EnsureShape"), lambda op, x: x),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), _reshaped),
    "Pack": lambda op, *x: np.stack(x, op.get_attr("axis")),
    "ConcatV2": lambda op, *x: np.concatenate(x[:-1], int(_indices(x[-1]))),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gathered,
    "Transpose": lambda op, x, order: x.transpose(_indices(order)),
    "Fill": lambda op, shape, x: np.broadcast_to(x, np.minimum(_indices(shape), _MOST_ENTRIES + 1)),
    "Range": lambda op, *x: range(*map(_indices, x))[: _MOST_ENTRIES + 1],
    "DynamicStitch": _stitched,
    "InvertPermutation": lambda op, x: np.argsort(_indices(x)).tolist(),
    "ListDiff": lambda op, x, y: [each for each in _indices(x).tolist() if each not in _indices(y)],
    "BroadcastArgs": _broadcast_shape,
    "Prod": lambda op, x, axes: (
        sizes.product(list(x))
        if x.ndim == axes.size == 1 and not op.get_attr("keep_dims")
        else None
    ),
}


def values_of(op: tf.Operation, infos: list[TensorInfo]) -> list[Value]:
    """Returns the value of each of the op's outputs, or None."""
    if not op.outputs or op.outputs[0].dtype not in _TYPES:
        return [None] * len(op.outputs)
    try:
        result = _evaluated(op, infos)
    except (TypeError, ValueError, IndexError, AttributeError, tf.errors.InvalidArgumentError):
        result = []  # An entry that the op needs is unknown.
    return [*map(_as_value, result, op.outputs), *[None] * (len(op.outputs) - len(result))]


def _evaluated(op: tf.Operation, infos: list[TensorInfo]) -> list[Value]:
    kind, given = op.type, [info.value for info in infos]
    if kind == "Const":
        is_small = op.outputs[0].shape.num_elements() <= _MOST_ENTRIES
        return [tf.make_ndarray(op.get_attr("value")).astype(int).tolist()] if is_small else []
    if kind in ("Shape", "ShapeN"):
        return list(map(sizes.shape_of, op.inputs, infos))
    if kind == "Rank":
        return [op.inputs[0].shape.rank]
    if kind == "Size":
        shape = sizes.shape_of(op.inputs[0], infos[0])
        return [] if shape is None else [sizes.product(shape)]
    if kind == "TensorListElementShape" and isinstance(rows := infos[0].placement, Shard):
        rank = op.outputs[0].shape.num_elements() or rows.axis + 1
        return [[rows.length if axis == rows.axis else None for axis in range(rank)]]
    if kind == "BroadcastGradientArgs":
        return _broadcast_axes(*given)
    if kind == "AddV2" and isinstance(given[1], BroadcastAxes):  # As in `einsum`'s gradient.
        (offset,) = _indices(given[0]).flat
        return [BroadcastAxes((*[2] * offset, *given[1].operand_shape))] if offset >= 0 else []
    if kind == "Identity":
        return given
    if not all(isinstance(value, np.ndarray) for value in given):
        return []
    if kind == "Unpack":
        return list(given[0]) if op.get_attr("axis") == 0 else []
    if kind == "ConcatOffset":
        return _offsets(*given)
    if kind == "Cast" and op.outputs[0].dtype == tf.bool:
        return []
    if kind in _ELEMENTWISE:
        return [np.frompyfunc(_ELEMENTWISE[kind], len(given), 1)(*given)]
    return [_REARRANGING[kind](op, *given)] if kind in _REARRANGING else []


def unknown_value(tensor: tf.Tensor) -> np.ndarray | None:
    """Returns the value of a tensor of which only the shape is known."""
    count = tensor.shape.num_elements() if tensor.dtype in _TYPES else None
    if count is None or count > _MOST_ENTRIES:
        return None
    return np.full(tensor.shape, None if tensor.shape.rank else Symbol(id(tensor)))


def _as_value(result: Any, tensor: tf.Tensor) -> Value:
    if result is None or isinstance(result, BroadcastAxes):
        return result
    array = np.array(result, object)
    if array.size > _MOST_ENTRIES or not tensor.shape.is_compatible_with(array.shape):
        return None
    kept = [_unless_it_overflows(size, tensor.dtype) for size in array.flat]
    array = np.array(kept, object).reshape(array.shape)
    return None if array.ndim == 0 and array.item() is None else array


def _unless_it_overflows(size: Size, dtype: tf.DType) -> Size:
    """Returns a size, or an unknown one if a tensor of that type would wrap it round.

    For an unknown number of rows, it notes in their division how many the type allows.
    """
    if not dtype.is_integer:
        return size
    if (number := sizes.as_number(size)) is not None:
        return size if dtype.min <= number <= dtype.max else None
    if isinstance(size, Length) and size.factor:
        if size.factor > _LARGEST_FACTOR:
            return Length(size.division, None)
        size.division.most_rows = min(size.division.most_rows, dtype.max // size.factor)
    return size
