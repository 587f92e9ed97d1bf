"""Following small integers through a graph, to know which sizes come from the number of rows.

A value is an array of objects. Each is a Python integer, a `Length`, or if it is unknown, a
`Symbol` or None.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.partition.placements import Division, Length, Shard, TensorInfo, Value


@dataclasses.dataclass(frozen=True)
class Symbol:
    """An unknown scalar, named by its tensor's id. It tells which `cond` a gradient belongs to."""

    tensor: int


Size = int | Length | Symbol | None
_MOST_ENTRIES = 32
_LARGEST_FACTOR = 1 << 22  # A larger one could overflow with a few hundred rows.
_TYPES = (tf.int32, tf.int64, tf.bool)


@dataclasses.dataclass(frozen=True)
class BroadcastAxes:
    """The axes along which a tensor was broadcast: those where `own` is 1, or may be.

    `own` begins at the first axis of the result. Later axes than it has are not among them.
    """

    own: tuple[Size, ...]


def shape_of(tensor: tf.Tensor, info: TensorInfo) -> list[Size] | None:
    """Returns the whole tensor's shape, if its rank is known."""
    if tensor.shape.rank is None:
        return None
    shape = tensor.shape.as_list()
    if isinstance(info.placement, Shard) and info.placement.axis < len(shape):
        shape[info.placement.axis] = info.placement.length
    return shape


def entries(value: Value) -> list[Size] | None:
    """Returns a value as a flat list."""
    return list(value.flat) if isinstance(value, np.ndarray) else None


def integers(value: Value) -> list[int] | None:
    """Returns a value as a flat list, if every entry is a known number."""
    result: Any = entries(value)
    return result if result is not None and all(isinstance(x, int) for x in result) else None


def as_length(size: Size, division: Division) -> Length | None:
    """Returns the size in terms of the division's rows, if it is known to be a multiple of them."""
    if isinstance(size, Length):
        return size if size.division is division else None
    if isinstance(size, int) and size >= 0 and division.rows and size % division.rows == 0:
        return Length(division, size // division.rows)
    return None


def are_equal(first: Size, second: Size) -> bool:
    """Tells whether two sizes are known to be equal."""
    if isinstance(second, Length) and not isinstance(first, Length):
        first, second = second, first
    if isinstance(first, Length):
        return first.factor is not None and first == as_length(second, first.division)
    return isinstance(first, int) and first == second


def times(first: Size, second: Size) -> Size:
    if isinstance(second, Length) and not isinstance(first, Length):
        first, second = second, first
    if not isinstance(first, Length):
        return _on_numbers(operator.mul)(first, second)
    if not isinstance(second, int):
        return Length(first.division, None)
    return Length(first.division, first.factor and first.factor * second) if second > 0 else None


def _plus(first: Size, second: Size) -> Size:
    if first == 0 or second == 0:
        return second if first == 0 else first
    if isinstance(first, Length) and first.factor and (other := as_length(second, first.division)):
        return Length(first.division, None if other.factor is None else first.factor + other.factor)
    return _on_numbers(operator.add)(first, second)


def _minus(first: Size, second: Size) -> Size:
    if second == 0 or are_equal(first, second):
        return first if second == 0 else 0
    return _on_numbers(operator.sub)(first, second)


def product(sizes: list[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = times(result, size)
    return result


def quotient(first: Size, second: Size) -> Size:
    if (
        isinstance(first, Length)
        and isinstance(second, Length)
        and first.division is second.division
    ):
        return quotient(first.factor, second.factor)
    if isinstance(first, Length) and first.factor and isinstance(second, int) and second > 0:
        return None if first.factor % second else Length(first.division, first.factor // second)
    return _on_numbers(operator.floordiv)(first, second) if second else None


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Size]:
    return lambda *x: int(function(*x)) if all(isinstance(each, int) for each in x) else None


def _broadcast(first: Size, second: Size) -> Size:
    if first == 1 or second == 1 or are_equal(first, second):
        return second if first == 1 else first
    lengths = [size for size in (first, second) if isinstance(size, Length)]
    return Length(lengths[0].division, None) if lengths else None  # One row would broadcast.


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Mul": times,
    "FloorDiv": quotient,
    "FloorMod": lambda x, y: _on_numbers(operator.mod)(x, y) if y else None,
    "Add": _plus,
    "AddV2": _plus,
    "Sub": _minus,
    "Neg": _on_numbers(operator.neg),
    "Maximum": _on_numbers(max),
    "Minimum": lambda x, y: x if are_equal(x, y) else _on_numbers(min)(x, y),
    "Less": _on_numbers(operator.lt),
    "GreaterEqual": _on_numbers(operator.ge),
    "Equal": _on_numbers(operator.eq),
    "SelectV2": lambda chosen, x, y: (x if chosen else y) if isinstance(chosen, int) else None,
    "ZerosLike": lambda _: 0,
    "OnesLike": lambda _: 1,
}


def _indices(value: np.ndarray) -> np.ndarray:
    """Raises `TypeError` unless every entry is known."""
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


def _stitched(op: tf.Operation, *inputs: np.ndarray) -> Value:
    half = len(inputs) // 2
    result: dict[int, Size] = {}
    for places, values in zip(inputs[:half], inputs[half:], strict=True):
        result.update(zip(_indices(places).flat, values.flat, strict=True))
    stitched = [result.get(place) for place in range(max(result) + 1)]
    return stitched if inputs[0].shape == inputs[half].shape else None  # Else it is no vector.


def _broadcast_shape(op: tf.Operation, *shapes: np.ndarray) -> list[Size]:
    rank = max(map(len, shapes))
    return list(map(_broadcast, *([1] * (rank - len(shape)) + list(shape) for shape in shapes)))


def _broadcast_axes(*shapes: np.ndarray) -> list[Value]:
    """Returns the axes along which each of two operands is broadcast."""
    numbers = [[_as_number(size) for size in shape] for shape in shapes]
    if None in numbers[0] or None in numbers[1]:
        rank = max(map(len, shapes))
        return [BroadcastAxes((*[1] * (rank - len(shape)), *shape)) for shape in shapes]
    with tf.init_scope(), tf.device("/device:CPU:0"):
        first, second = (tf.constant(shape, tf.int64) for shape in numbers)
        axes = tf.raw_ops.BroadcastGradientArgs(s0=first, s1=second)
    return [each.numpy().tolist() for each in axes]


def _as_number(size: Size) -> int | None:
    if isinstance(size, Length):
        return size.factor and size.division.rows and size.factor * size.division.rows
    return size if isinstance(size, int) else None


def _offsets(axis: np.ndarray, *shapes: np.ndarray) -> list[list[Size]]:
    """Returns where each of several tensors begins once they are concatenated."""
    rank = len(shapes[0])
    joined = int(_indices(axis)) % rank
    starts = itertools.accumulate([0, *(shape[joined] for shape in shapes[:-1])], _plus)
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
    "GatherV2": lambda op, x, places, axis: x[_indices(places)] if x.ndim == 1 else None,
    "Transpose": lambda op, x, order: x.transpose(_indices(order)),
    "Fill": lambda op, shape, x: np.broadcast_to(x, np.minimum(_indices(shape), _MOST_ENTRIES + 1)),
    "Range": lambda op, *x: range(*map(_indices, x))[: _MOST_ENTRIES + 1],
    "DynamicStitch": _stitched,
    "InvertPermutation": lambda op, x: np.argsort(_indices(x)).tolist(),
    "ListDiff": lambda op, x, y: [each for each in _indices(x).tolist() if each not in _indices(y)],
    "BroadcastArgs": _broadcast_shape,
    "Prod": lambda op, x, axes: (
        product(list(x)) if x.ndim == axes.size == 1 and not op.get_attr("keep_dims") else None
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
        return list(map(shape_of, op.inputs, infos))
    if kind == "Rank":
        return [op.inputs[0].shape.rank]
    if kind == "Size":
        shape = shape_of(op.inputs[0], infos[0])
        return [] if shape is None else [product(shape)]
    if kind == "TensorListElementShape" and isinstance(rows := infos[0].placement, Shard):
        rank = op.outputs[0].shape.num_elements() or rows.axis + 1
        return [[rows.length if axis == rows.axis else None for axis in range(rank)]]
    if kind == "BroadcastGradientArgs":
        return _broadcast_axes(*given)
    if kind == "AddV2" and isinstance(given[1], BroadcastAxes):  # As in `einsum`'s gradient.
        (offset,) = _indices(given[0]).flat
        return [BroadcastAxes((*[2] * offset, *given[1].own))] if offset >= 0 else []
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


def unknown(tensor: tf.Tensor) -> np.ndarray | None:
    """Returns the value of a tensor of which only the shape is known."""
    count = tensor.shape.num_elements() if tensor.dtype in _TYPES else None
    if count is None or count > _MOST_ENTRIES:
        return None
    return np.full(tensor.shape, None if tensor.shape.rank else Symbol(id(tensor)))


def forgotten(value: Value) -> Value:
    """Returns a value with as many entries, all unknown."""
    return np.full(value.shape, None) if isinstance(value, np.ndarray) else None


def _as_value(result: Any, tensor: tf.Tensor) -> Value:
    if result is None or isinstance(result, BroadcastAxes):
        return result
    array = np.array(result, object)
    if array.size > _MOST_ENTRIES:
        return None
    kept = [_unless_it_overflows(size, tensor.dtype) for size in array.flat]
    array = np.array(kept, object).reshape(array.shape)
    return None if array.ndim == 0 and array.item() is None else array


def _unless_it_overflows(size: Size, dtype: tf.DType) -> Size:
    """Python's integers do not wrap round, so one that the tensor's type cannot hold is unknown.

    For an unknown number of rows, it notes in their division how many the type allows.
    """
    if not dtype.is_integer:
        return size
    if (number := _as_number(size)) is not None:
        return size if dtype.min <= number <= dtype.max else None
    if isinstance(size, Length) and size.factor:
        if size.factor > _LARGEST_FACTOR:
            return Length(size.division, None)
        size.division.most_rows = min(size.division.most_rows, dtype.max // size.factor)
    return size
