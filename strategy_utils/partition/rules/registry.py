"""What a rule is given, and the table of the rules for each type of op."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import (
    Placement,
    Shard,
    TensorInfo,
)
from strategy_utils.partition.plan import OpPlan, Plan
from strategy_utils.partition.program import Program


class NotKnown(Exception):
    """A rule does not apply, because a rank or a value that it needs is unknown while tracing."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """Says where in the step a program is.

    Attributes:
        always_runs: False in a branch or a loop.
        divides: False where every op is to get whole inputs.
        shares_observers: Whether every task has the same prints and summaries.
    """

    always_runs: bool = True
    in_loop: bool = False
    divides: bool = True
    shares_observers: bool = True


class Planning(Protocol):
    """The methods of the planner that rules may call."""

    divides_lists: bool

    def bodies_of(self, op: tf.Operation) -> list[Program]: ...

    def plan(self, program: Program, given: Sequence[TensorInfo], scope: Scope) -> Plan: ...


class Node:
    """An op that is being planned. Its methods take the number of an input.

    Attributes:
        infos: What is known of each input.
        generated: The ids of the shards that come from no data, such as a dropout mask.
        wanted: If given, all uses of the op's one output would take this shard of it.
    """

    def __init__(
        self, op: tf.Operation, plan: Plan, planner: Planning, scope: Scope, generated: set[int]
    ) -> None:
        self.op, self.plan, self.planner, self.scope = op, plan, planner, scope
        self.infos, self.generated = list(map(plan.info, op.inputs)), generated
        self.wanted: Shard | None = None

    def placement(self, index: int) -> Placement:
        return self.infos[index].placement

    def shard(self, index: int) -> Shard:
        """Returns the input's placement, if it is a dense tensor of which each has a shard."""
        placement = self.placement(index)
        if not isinstance(placement, Shard) or self.op.inputs[index].dtype == tf.variant:
            raise NotKnown
        return placement

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    def shape(self, index: int) -> list[sizes.Size]:
        """Returns the shape of the whole input."""
        return _known(sizes.shape_of(self.op.inputs[index], self.infos[index]))

    def sizes(self, index: int) -> list[sizes.Size]:
        """Returns the entries of a small integer input, as far as they are known."""
        return _known(sizes.entries(self.infos[index].value))

    def numbers(self, index: int) -> list[int]:
        """Returns the entries of a small integer input, all of which must be known."""
        return _known(sizes.integers(self.infos[index].value))


Rule = Callable[[Node], OpPlan | None]
RULES: dict[str, list[Rule]] = collections.defaultdict(list)


def rule(op_types: str | Iterable[str]) -> Callable[[Rule], Rule]:
    """Registers a rule for the types of op, which may be given as the words of one string."""

    def register(function: Rule) -> Rule:
        for op_type in op_types.split() if isinstance(op_types, str) else op_types:
            RULES[op_type].append(function)
        return function

    return register


def touches_container(op: tf.Operation) -> bool:
    """Tells whether the op takes or gives a list or an optional."""
    return any(x.dtype == tf.variant for x in (*op.inputs, *op.outputs))


def _known(value: list | None) -> list:
    if value is None:
        raise NotKnown
    return value
