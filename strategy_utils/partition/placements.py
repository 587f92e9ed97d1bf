"""The placements: how the replicas hold a tensor of a graph that was traced for one device.

The names are DTensor's. Take `x` of shape (4, 3), with the rows a, b, c and d, on two replicas:

    tensor                 placement      replica 0 holds     replica 1 holds
    x                      Shard(0)       a, b                c, d
    tf.transpose(x)        Shard(1)       columns a, b        columns c, d
    tf.concat([x, x], 0)   Shard(0), in   a, b, a, b          c, d, c, d
                           two blocks
    tf.reduce_sum(x, 0)    Partial        a + b               c + d
    tf.sort(x, 0)          Replicate      all of it           all of it
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


class CannotDivide(Exception):
    """The graph needs a tensor in a placement that it cannot be brought into."""


@dataclasses.dataclass(eq=False)
class Division:
    """One way of cutting some rows into a range for each replica. The batch has its own.

    Attributes:
        rows: The number of rows, if the trace has fixed it.
        multiple: A number that the number of rows must divide for the graph's shapes to hold.
        fewest_rows, most_rows: The limits within which the sizes that planning has worked out
            are true. They are checked as the step runs.
    """

    rows: int | None = None
    multiple: int | None = None
    fewest_rows: int = 0
    most_rows: int = tf.int32.max


@dataclasses.dataclass(frozen=True)
class Length:
    """A size that is `factor` times a division's number of rows. The factor may be unknown."""

    division: Division
    factor: int | None = 1


@dataclasses.dataclass(frozen=True)
class Shard:
    """Each replica has its range of one axis of the tensor, or of each of a list's elements.

    Attributes:
        blocks: The axis consists of so many equal blocks, and the replica has its range of each.
        or_broadcast: For an input that an op asks for: an axis of size 1 is left as it is.
    """

    axis: int
    length: Length
    blocks: int = 1
    or_broadcast: bool = False

    @property
    def division(self) -> Division:
        return self.length.division

    def on(self, axis: int) -> "Shard":
        """Returns this shard's cut, applied to another axis."""
        return Shard(axis, self.length, self.blocks)

    def with_factor(self, factor: int | None) -> "Shard":
        """Returns this shard's cut, for an axis that has another number of entries for each row."""
        return Shard(self.axis, Length(self.division, factor), self.blocks)


@dataclasses.dataclass(frozen=True)
class Partial:
    """The tensor is the sum of what the replicas with rows hold.

    Attributes:
        combine: If given, the tensor is this function of that sum, as a maximum is.
    """

    division: Division
    combine: Callable[[tf.Tensor], tf.Tensor] | None = None


@dataclasses.dataclass(frozen=True)
class Replicate:
    """Every replica has all of the tensor.

    Attributes:
        is_gathered: The tensor comes from the batch, so work on it is worth dividing again.
        is_drawn: The tensor comes from a draw, so work on it is worth dividing too.
        is_empty: The tensor is a list or an optional that holds nothing yet.
    """

    is_gathered: bool = False
    is_drawn: bool = False
    is_empty: bool = False


REPLICATE, GATHERED, EMPTY = Replicate(), Replicate(is_gathered=True), Replicate(is_empty=True)
DRAWN = Replicate(is_drawn=True)


@dataclasses.dataclass(frozen=True)
class Selector:
    """What chooses one of `count` branches: a scalar, of which `value` is what is known.

    A condition of 1 chooses the first branch, and an index of 1 the second.
    """

    value: Any
    is_condition: bool
    count: int


@dataclasses.dataclass(frozen=True)
class ByBranch:
    """An optional in which each branch of a `cond` keeps something else for its gradient."""

    selector: Selector
    contents: tuple["TensorInfo", ...]


@dataclasses.dataclass(frozen=True)
class LocalSize:
    """A shape argument whose entry `index` becomes the replica's share of that size."""

    index: int
    division: Division


Placement = Shard | Partial | Replicate | ByBranch
Wanted = Placement | LocalSize | None  # None takes a tensor as it is.
Value = Any  # What `constant_folding.py` knows of a few small integers, or None.


@dataclasses.dataclass(frozen=True, eq=False)
class TensorInfo:
    """A tensor's placement, and what is known of its value."""

    placement: Placement
    value: Value = None

    def __eq__(self, other: Any) -> bool:
        return self.placement == other.placement and are_equal_values(self.value, other.value)


def are_equal_values(first: Value, second: Value) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.shape == second.shape and list(first.flat) == list(second.flat)
    return type(first) is type(second) and first == second


def is_divided(placement: Wanted) -> bool:
    return isinstance(placement, (Shard, Partial, ByBranch))


def is_linear_partial(placement: Wanted) -> bool:
    return isinstance(placement, Partial) and placement.combine is None


def needs_combining(placement: Wanted) -> bool:
    """Tells whether a replica's tensor has not even the shape of the real one."""
    return isinstance(placement, Partial) and placement.combine is not None


def same_cut(first: Wanted, second: Wanted) -> bool:
    """Tells whether two placements are shards of the same axis, by the same division."""
    if not isinstance(first, Shard) or not isinstance(second, Shard):
        return False
    return first.with_factor(None) == second.with_factor(None)


def are_alike(first: Wanted, second: Wanted) -> bool:
    """Tells whether a replica holds the same values in either placement."""
    return first == second or same_cut(first, second) or not any(map(is_divided, (first, second)))


def needs_exchange(held: Placement, wanted: Wanted) -> bool:
    """Tells whether the replicas must communicate to bring a tensor into the wanted placement."""
    return is_divided(held) and wanted is not None and not are_alike(held, wanted)


def common_placement(first: Placement, second: Placement) -> Placement:
    """Returns a placement that is true of two placements that are alike."""
    return first.with_factor(None) if isinstance(first, Shard) and first != second else first
