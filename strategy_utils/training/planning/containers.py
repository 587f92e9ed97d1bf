"""Tensor lists and optionals, in which loops and branches keep values for their gradients.

A container has the placement and the value of its elements.
"""

import tensorflow as tf

from strategy_utils.training.planning import sizes
from strategy_utils.training.planning.placements import (
    EMPTY,
    GATHERED,
    WHOLE,
    Choice,
    Fact,
    How,
    Length,
    OwnSize,
    Rows,
    Summand,
    Value,
    Wanted,
)

_MAKING = ("EmptyTensorList", "TensorListReserve")
_WRITING = ("TensorListPushBack", "TensorListSetItem")
_READING = ("TensorListGetItem", "TensorListPopBack")
_STACKING = ("TensorListStack", "TensorListGather")


def choose(op: tf.Operation, facts: list[Fact]) -> Choice | None:
    kind, held = op.type, facts[0].placement if facts else EMPTY
    rest: list[Wanted] = [WHOLE] * (len(facts) - 2)
    if kind in _MAKING:
        for axis, size in enumerate(sizes.entries(facts[0].value) or ()):
            if isinstance(size, Length):
                return Choice([OwnSize(axis, size.division), WHOLE], [Rows(axis, size)])
        return Choice([WHOLE, WHOLE], [EMPTY], How.EMPTY_LIST)
    if kind == "OptionalNone":
        return Choice([], [EMPTY])
    if kind in _WRITING:
        if held is EMPTY:
            held = facts[-1].placement
            held = GATHERED if isinstance(held, Summand) else held
        return Choice([None, *rest, held], [held])
    if kind == "OptionalFromValue" and len(facts) == 1:
        held = GATHERED if isinstance(held, Summand) else held
        return Choice([held], [held])
    if kind in ("Identity", "ZerosLike", "AddN") and op.outputs[0].dtype == tf.variant:
        held = next((fact.placement for fact in facts if fact.placement is not EMPTY), EMPTY)
        return Choice([held] * len(facts), [held])
    if not isinstance(held, Rows):
        return None
    own_size = OwnSize(held.axis, held.division)
    if kind in _READING:
        return Choice([None, *rest, own_size], [held] * len(op.outputs))
    if kind in _STACKING:
        return Choice([None, *rest, own_size], [held.on(held.axis + 1)])
    if kind == "TensorListFromTensor" and held.axis:
        inner = held.on(held.axis - 1)
        return Choice([held, OwnSize(inner.axis, held.division)], [inner])
    if kind == "OptionalGetValue":
        return Choice([None], [held], How.LOOSE_SHAPE)
    if kind == "TensorListResize":
        return Choice([None, WHOLE], [held])
    if kind == "TensorListElementShape":
        return Choice([None], [WHOLE], How.SHAPE)
    if kind in ("TensorListLength", "OptionalHasValue"):
        return Choice([None], [WHOLE])
    return None


def values_of(op: tf.Operation, facts: list[Fact]) -> list[Value] | None:
    """As `sizes.values_of`, for the ops of containers. None for any other."""
    if op.type in ("TensorListPushBack", "OptionalFromValue"):
        is_first = len(facts) == 1 or facts[0].placement is EMPTY
        agrees = is_first or sizes.are_equal(facts[0].value, facts[-1].value)
        return [facts[-1].value if agrees else None]
    if op.type in ("TensorListPopBack", "OptionalGetValue", "Identity") and _holds_one(op):
        return [facts[0].value] * len(op.outputs)
    return None


def _holds_one(op: tf.Operation) -> bool:
    is_several = op.type == "OptionalGetValue" and len(op.outputs) > 1
    return op.inputs[0].dtype == tf.variant and not is_several
