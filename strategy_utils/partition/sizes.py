"""Arithmetic on sizes that may be multiples of the number of rows.

A size is a Python integer, a `Length`, or if it is unknown, a `Symbol` or None. The value of a
small integer tensor is an array of sizes.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.partition.placements import Division, Length, Shard, TensorInfo, Value


@dataclasses.dataclass(frozen=True)
class Symbol:
    """An unknown scalar, named by its tensor's id so as to match a `cond` with its gradient."""

    tensor: int


Size = int | Length | Symbol | None


@dataclasses.dataclass(frozen=True)
class BroadcastAxes:
    """The axes along which an operand was broadcast: those where its size is 1, or may be.

    Attributes:
        operand_shape: Its sizes from the result's first axis on. Any later axis was not broadcast.
    """

    operand_shape: tuple[Size, ...]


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
    """Returns the product of two sizes. It is a multiple of the rows if either is."""
    if isinstance(second, Length) and not isinstance(first, Length):
        first, second = second, first
    if not isinstance(first, Length):
        return on_numbers(operator.mul)(first, second)
    if not isinstance(second, int):
        return Length(first.division, None)
    return Length(first.division, first.factor and first.factor * second) if second > 0 else None


def plus(first: Size, second: Size) -> Size:
    if first == 0 or second == 0:
        return second if first == 0 else first
    if isinstance(first, Length) and first.factor and (other := as_length(second, first.division)):
        return Length(first.division, None if other.factor is None else first.factor + other.factor)
    return on_numbers(operator.add)(first, second)


def minus(first: Size, second: Size) -> Size:
    if second == 0 or are_equal(first, second):
        return first if second == 0 else 0
    return on_numbers(operator.sub)(first, second)


def product(sizes: list[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = times(result, size)
    return result


def quotient(first: Size, second: Size) -> Size:
    """Returns `first // second`, if that is known."""
    if (
        isinstance(first, Length)
        and isinstance(second, Length)
        and first.division is second.division
    ):
        return quotient(first.factor, second.factor)
    if isinstance(first, Length) and first.factor and isinstance(second, int) and second > 0:
        return None if first.factor % second else Length(first.division, first.factor // second)
    return on_numbers(operator.floordiv)(first, second) if second else None


def on_numbers(function: Callable[..., Any]) -> Callable[..., Size]:
    """Returns a form of the function that gives None unless every size is a known number."""
    return lambda *x: int(function(*x)) if all(isinstance(each, int) for each in x) else None


def broadcast(first: Size, second: Size) -> Size:
    """Returns the size to which two sizes broadcast."""
    if first == 1 or second == 1 or are_equal(first, second):
        return second if first == 1 else first
    lengths = [size for size in (first, second) if isinstance(size, Length)]
    return Length(lengths[0].division, None) if lengths else None  # One row would broadcast.


def as_number(size: Size) -> int | None:
    """Returns a size as a Python number, if the trace fixes it."""
    if isinstance(size, Length):
        return size.factor and size.division.rows and size.factor * size.division.rows
    return size if isinstance(size, int) else None
