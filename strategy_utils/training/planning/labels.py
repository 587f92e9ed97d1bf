"""Which axes of an op's inputs and outputs correspond, written with labels as in `einsum`.

An op can be divided along any label. An output that lacks the label is then a sum over it. An axis
with no label, or the label None, must be whole.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from strategy_utils.training.planning import sizes
from strategy_utils.training.planning.placements import Fact

Labels = Sequence[Hashable]


class ShapeArgument(NamedTuple):
    """An input whose entries are the sizes of these axes."""

    labels: Labels


class Axes(NamedTuple):
    """Inputs that are left out have no labels. An output of None does not depend on the rows."""

    inputs: Sequence[Labels | ShapeArgument]
    outputs: Sequence[Labels | None]


class NotKnown(Exception):
    """A rank or a value that the rule needs is not known while tracing."""


def rank_of(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise NotKnown
    return tensor.shape.rank


def numbers_of(fact: Fact) -> list[int]:
    if (found := sizes.integers(fact.value)) is None:
        raise NotKnown
    return found


def sizes_of(fact: Fact) -> list[sizes.Size]:
    if (found := sizes.entries(fact.value)) is None:
        raise NotKnown
    return found


def all_but(rank: int, axes: Sequence[int]) -> list[int | None]:
    used = {axis % rank for axis in axes} if rank else ()
    return [None if axis in used else axis for axis in range(rank)]
