"""Where the rows go in a reshape."""

import math

import tensorflow as tf

from strategy_utils.training.planning import sizes
from strategy_utils.training.planning.placements import (
    WHOLE,
    Choice,
    Fact,
    How,
    Length,
    OwnSize,
    Rows,
    is_divided,
)


def choose(op: tf.Operation, facts: list[Fact]) -> Choice | None:
    """The rows stay apart if as many values come before them, and the new axis is a `Length`."""
    held, target = facts[0].placement, _target(op, facts[1])
    if target is None:
        return None
    if not is_divided(held):
        if target and isinstance(target[0], Length):
            return Choice([WHOLE, WHOLE], [Rows(0, target[0])], How.WHOLE_THEN_CUT)
        return None
    if not isinstance(held, Rows):
        return None
    shape = sizes.shape_of(op.inputs[0], facts[0])
    for axis in range(len(target)):
        length = _length(op.inputs[0], held, target, axis)
        keeps_blocks = held.blocks == 1 or (length == held.length and held.length.factor)
        if length and keeps_blocks and _begin_alike(op, shape, held.axis, target, axis):
            return Choice([held, OwnSize(axis, held.division)], [Rows(axis, length, held.blocks)])
    return None


def between_space_and_batch(op: tf.Operation, facts: list[Fact]) -> Choice | None:
    """A dilated convolution has one block of the first axis for each offset in the image."""
    held, offsets = facts[0].placement, sizes.integers(facts[1].value)
    if not isinstance(held, Rows) or held.axis or not held.length.factor or not offsets:
        return None
    count, factor = math.prod(offsets), held.length.factor
    if op.type == "SpaceToBatchND":
        rows = Rows(0, Length(held.division, factor * count), held.blocks * count)
    elif held.blocks % count == 0:
        rows = Rows(0, Length(held.division, factor // count), held.blocks // count)
    else:
        return None
    return Choice([held, WHOLE, WHOLE], [rows])


def _target(op: tf.Operation, argument: Fact) -> list[sizes.Size] | None:
    static, given = op.outputs[0].shape, sizes.entries(argument.value)
    if given is None:
        return None if static.rank is None else static.as_list()
    return [
        size if isinstance(size, Length) or (isinstance(size, int) and size >= 0) else known
        for size, known in zip(given, static.with_rank(len(given)), strict=True)
    ]


def _begin_alike(
    op: tf.Operation,
    shape: list[sizes.Size] | None,
    old: int,
    new_shape: list[sizes.Size],
    new: int,
) -> bool:
    if old == new == 0:
        return True
    if shape is None:
        return False
    before = sizes.product(shape[:old]), sizes.product(new_shape[:new])
    if all(isinstance(count, int) for count in before):
        return before[0] == before[1]
    # The gradient of a broadcast, whose reshape only drops leading axes of size 1.
    summed = op.inputs[0].op
    is_broadcast = summed.type == "Sum" and summed.inputs[1].op.type == "BroadcastGradientArgs"
    return is_broadcast and len(shape) - old == len(new_shape) - new


def _length(tensor: tf.Tensor, held: Rows, target: list[sizes.Size], axis: int) -> Length | None:
    """That of the new axis, if it is a multiple of the number of rows."""
    size, division = target[axis], held.division
    if isinstance(size, Length):
        return size if size.division is division else None
    after = sizes.product(target[axis + 1 :])
    if tensor.shape.rank is not None and isinstance(after, int) and after:
        factors = [held.length.factor, *tensor.shape[held.axis + 1 :]]
        known = math.prod(factor for factor in factors if factor is not None)
        if known % after == 0:
            return Length(division, None if None in factors else known // after)
    if isinstance(size, int) and division.multiple and size % division.multiple == 0:
        return Length(division, None)
    return None
