"""How the replicas hold a tensor of a step that was traced for one device."""

import dataclasses
import enum
from typing import Any, NamedTuple

import tensorflow as tf


class CannotDivide(Exception):
    """The step needs a tensor in a placement that it cannot be brought into."""


@dataclasses.dataclass(eq=False)
class Division:
    """One way of cutting some rows into a run for each replica. The batch has its own.

    Attributes:
        multiple: A number that the number of rows is known to divide.
        is_used: False for the batch's, if every replica is given all of the batch.
    """

    multiple: int | None = None
    is_used: bool = True


@dataclasses.dataclass(frozen=True)
class Length:
    """A size that is `factor` for each row of a division. The factor may be unknown."""

    division: Division
    factor: int | None = 1


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each replica has its run of one axis. For a list or an optional, of each element's.

    The axis may consist of several equal `blocks`, in each of which the replica has its run.
    """

    axis: int
    length: Length
    blocks: int = 1

    @property
    def division(self) -> Division:
        return self.length.division

    def on(self, axis: int) -> "Rows":
        """The same rows of another axis."""
        return dataclasses.replace(self, axis=axis)


@dataclasses.dataclass(frozen=True)
class Summand:
    """The tensor is the sum of what the replicas with rows have.

    Unless `is_linear`, it is some function of that sum, as a maximum is.
    """

    division: Division
    is_linear: bool = True


@dataclasses.dataclass(eq=False)
class ByBranch:
    """An optional in which each branch keeps something else for its gradient."""

    facts: tuple["Fact", ...]


class Same(enum.Enum):
    """Every replica has all of the tensor."""

    WHOLE = enum.auto()
    GATHERED = enum.auto()  # It comes from the batch, so work on it is worth dividing again.
    EMPTY = enum.auto()  # A list or an optional that holds nothing yet.


WHOLE, GATHERED, EMPTY = Same.WHOLE, Same.GATHERED, Same.EMPTY
Placement = Rows | Summand | ByBranch | Same


@dataclasses.dataclass(frozen=True)
class OwnSize:
    """For a shape argument: entry `index` becomes this replica's share of it."""

    index: int
    division: Division


Value = Any  # What `sizes.py` knows of a few small integers, or None.
Wanted = Placement | OwnSize | None  # None takes a tensor as it is.


class Fact(NamedTuple):
    """What is known of a tensor."""

    placement: Placement
    value: Value = None


class How(enum.Enum):
    """What a replica runs for an op: see `replay.py` and `local_ops.py` in `replicas/`."""

    COPY = enum.auto()  # The same op.
    WHOLE_THEN_CUT = enum.auto()  # The same op on whole inputs, of whose output it takes its rows.
    CALL = enum.auto()
    COMPILED_CALL = enum.auto()
    BRANCH = enum.auto()
    LOOP = enum.auto()
    IDENTITY = enum.auto()
    SHAPE = enum.auto()
    MEAN = enum.auto()
    EXTREME = enum.auto()
    KEEPING_AXES = enum.auto()
    LOOSE_SHAPE = enum.auto()
    EMPTY_LIST = enum.auto()
    OWN_PART_OF_DRAW = enum.auto()
    OWN_STREAM = enum.auto()
    OWN_SEGMENTS = enum.auto()
    OWN_CODE = enum.auto()
    FROM_ONE_REPLICA = enum.auto()
    MOMENTS = enum.auto()
    OWN_VALUES = enum.auto()


@dataclasses.dataclass
class Choice:
    """How an op is divided: the placement that each input is brought into, and each output's.

    Attributes:
        bodies: The plans of the functions that it calls.
    """

    inputs: list[Wanted]
    outputs: list[Placement]
    how: How = How.COPY
    bodies: list[Any] = dataclasses.field(default_factory=list)


def is_divided(placement: Placement) -> bool:
    return not isinstance(placement, Same)


def same_cut(first: Wanted, second: Wanted) -> bool:
    """Whether both are the same rows of the same axis."""
    if not isinstance(first, Rows) or not isinstance(second, Rows):
        return False
    return (
        first.division is second.division
        and first.axis == second.axis
        and first.blocks == second.blocks
    )


def needs_exchange(held: Placement, wanted: Wanted) -> bool:
    """Whether the replicas must communicate to bring a tensor from one into the other."""
    return is_divided(held) and wanted not in (None, held) and not same_cut(held, wanted)


def on_whole_inputs(op: tf.Operation, facts: list[Fact]) -> Choice:
    """The choice that is right for any op: every replica runs it as one device would."""
    is_of_batch = any(fact.placement not in (WHOLE, EMPTY) for fact in facts)
    return Choice([WHOLE] * len(facts), [GATHERED if is_of_batch else WHOLE] * len(op.outputs))


def are_alike(first: Placement, second: Placement) -> bool:
    return first == second or same_cut(first, second) or not any(map(is_divided, (first, second)))


def static_length(tensor: tf.Tensor, placement: Placement) -> int | None:
    """The size of the divided axis, if the trace has fixed it."""
    is_dense = isinstance(placement, Rows) and tensor.shape.rank
    return tensor.shape[placement.axis] if is_dense else None  # type: ignore[union-attr]
