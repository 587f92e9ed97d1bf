"""Following small integers through a graph, to know which sizes come from the number of rows.

A value is an array of objects. Each is a Python integer, a `Length`, or None if it is unknown.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.training.planning.placements import Fact, Length, Rows, Value

Size = int | Length | None
_MOST_ENTRIES = 32
_TYPES = (tf.int32, tf.int64, tf.bool)


@dataclasses.dataclass(frozen=True)
class BroadcastAxes:
    """The axes along which a tensor was broadcast: those where `own` is 1, or may be.

    `own` begins at the first axis of the result. Later axes than it has are not among them.
    """

    own: tuple[Size, ...]


def shape_of(tensor: tf.Tensor, fact: Fact) -> list[Size] | None:
    """The whole tensor's shape, if its rank is known."""
    if tensor.shape.rank is None:
        return None
    shape = tensor.shape.as_list()
    if isinstance(fact.placement, Rows) and fact.placement.axis < len(shape):
        shape[fact.placement.axis] = fact.placement.length
    return shape


def entries(value: Value) -> list[Size] | None:
    """A value as a flat list."""
    return list(value.flat) if isinstance(value, np.ndarray) else None


def integers(value: Value) -> list[int] | None:
    """The same, if every entry is a known number."""
    found: Any = entries(value)
    return found if found is not None and all(isinstance(x, int) for x in found) else None


def are_equal(first: Value, second: Value) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.shape == second.shape and entries(first) == entries(second)
    return type(first) is type(second) and first == second


def times(first: Size, second: Size) -> Size:
    if isinstance(second, Length) and not isinstance(first, Length):
        first, second = second, first
    if isinstance(first, Length):
        if isinstance(second, int) and second < 1:
            return None
        is_known = isinstance(second, int) and first.factor is not None
        return Length(first.division, first.factor * second if is_known else None)  # type: ignore[operator]
    return None if first is None or second is None else first * second  # type: ignore[operator]


def product(sizes: list[Size]) -> Size:
    found: Size = 1
    for size in sizes:
        found = times(found, size)
    return found


def _quotient(first: Size, second: Size) -> Size:
    if isinstance(first, Length) and first.factor and isinstance(second, int) and second > 0:
        return None if first.factor % second else Length(first.division, first.factor // second)
    return _on_numbers(operator.floordiv)(first, second) if second else None


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Size]:
    return lambda *x: int(function(*x)) if all(isinstance(each, int) for each in x) else None


def _broadcast(first: Size, second: Size) -> Size:
    if first == 1 or isinstance(second, Length):
        return second
    return first if second in (1, first) or isinstance(first, Length) else None


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Mul": times,
    "FloorDiv": _quotient,
    "FloorMod": lambda x, y: _on_numbers(operator.mod)(x, y) if y else None,
    "Add": _on_numbers(operator.add),
    "AddV2": _on_numbers(operator.add),
    "Sub": _on_numbers(operator.sub),
    "Neg": _on_numbers(operator.neg),
    "Maximum": _on_numbers(max),
    "Minimum": _on_numbers(min),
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
    if op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        return None
    if op.get_attr("shrink_axis_mask"):
        return x[begin]
    begin, end = (
        None if op.get_attr(mask) else limit
        for mask, limit in (("begin_mask", begin), ("end_mask", end))
    )
    return x[begin:end:stride]


def _slice(op: tf.Operation, x: np.ndarray, begin: np.ndarray, size: np.ndarray) -> Value:
    limits = zip(_indices(begin), _indices(size), strict=True)
    return x[tuple(slice(first, None if count < 0 else first + count) for first, count in limits)]


def _stitched(op: tf.Operation, *inputs: np.ndarray) -> list[Size]:
    half = len(inputs) // 2
    found: dict[int, Size] = {}
    for places, values in zip(inputs[:half], inputs[half:], strict=True):
        found.update(zip(_indices(places).flat, values.flat, strict=True))
    return [found.get(place) for place in range(max(found) + 1)]


def _broadcast_shape(op: tf.Operation, *shapes: np.ndarray) -> list[Size]:
    rank = max(map(len, shapes))
    return list(map(_broadcast, *([1] * (rank - len(shape)) + list(shape) for shape in shapes)))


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


def values_of(op: tf.Operation, facts: list[Fact]) -> list[Value]:
    """The value of each of the op's outputs, or None."""
    if not op.outputs or op.outputs[0].dtype not in _TYPES:
        return [None] * len(op.outputs)
    try:
        found = _evaluated(op, facts)
    except (
        TypeError,
        ValueError,
        IndexError,
        AttributeError,
    ):  # An entry that the op needs is unknown.
        found = []
    return [*map(_as_value, found), *[None] * (len(op.outputs) - len(found))]


def _evaluated(op: tf.Operation, facts: list[Fact]) -> list[Value]:
    kind, given = op.type, [fact.value for fact in facts]
    if kind == "Const":
        is_small = op.outputs[0].shape.num_elements() <= _MOST_ENTRIES
        return [tf.make_ndarray(op.get_attr("value")).astype(int).tolist()] if is_small else []
    if kind in ("Shape", "ShapeN"):
        return list(map(shape_of, op.inputs, facts))
    if kind == "Rank":
        return [op.inputs[0].shape.rank]
    if kind == "Size":
        shape = shape_of(op.inputs[0], facts[0])
        return [] if shape is None else [product(shape)]
    if kind == "TensorListElementShape" and isinstance(rows := facts[0].placement, Rows):
        rank = op.outputs[0].shape.num_elements() or rows.axis + 1
        return [[rows.length if axis == rows.axis else None for axis in range(rank)]]
    if kind == "BroadcastGradientArgs":
        rank = max(map(len, given))
        return [BroadcastAxes((*[1] * (rank - len(shape)), *shape)) for shape in given]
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
        rank, joined = len(given[1]), int(_indices(given[0]))
        return [[None if axis == joined % rank else 0 for axis in range(rank)]] * len(op.outputs)
    if kind == "Cast" and op.outputs[0].dtype == tf.bool:
        return []
    if kind in _ELEMENTWISE:
        return [np.frompyfunc(_ELEMENTWISE[kind], len(given), 1)(*given)]
    return [_REARRANGING[kind](op, *given)] if kind in _REARRANGING else []


def unknown(tensor: tf.Tensor) -> np.ndarray | None:
    """The value of a tensor of which only the shape is known."""
    count = tensor.shape.num_elements() if tensor.dtype in _TYPES else None
    return None if count is None or count > _MOST_ENTRIES else np.full(tensor.shape, None)


def forgotten(value: Value) -> Value:
    """As many entries, all unknown."""
    return np.full(value.shape, None) if isinstance(value, np.ndarray) else None


def _as_value(found: Any) -> Value:
    if found is None or isinstance(found, BroadcastAxes):
        return found
    array = np.array(found, object)
    return array if array.size <= _MOST_ENTRIES else None
