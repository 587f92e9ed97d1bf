"""The plan of one graph: what is known of each tensor, and what is chosen for each op."""

import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from strategy_utils.training.planning import sizes
from strategy_utils.training.planning.placements import (
    EMPTY,
    GATHERED,
    WHOLE,
    CannotDivide,
    Choice,
    Division,
    Fact,
    How,
    Placement,
    Rows,
    Wanted,
    are_alike,
    is_divided,
    needs_exchange,
)


@dataclasses.dataclass
class GraphPlan:
    """How one graph is divided.

    Attributes:
        results: The placement that each output is brought into.
        choices: For each op that must run, in an order in which they can.
        observers: Those of the ops that lead only to prints and summaries.
        divisions: By its id, each gathered tensor's, if it is divided again.
    """

    graph: tf.Graph
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    results: list[Wanted] = dataclasses.field(default_factory=list)
    choices: dict[tf.Operation, Choice] = dataclasses.field(default_factory=dict)
    observers: set[tf.Operation] = dataclasses.field(default_factory=set)
    facts: dict[int, Fact] = dataclasses.field(default_factory=dict)
    divisions: dict[int, Division] = dataclasses.field(default_factory=dict)

    def fact(self, tensor: tf.Tensor) -> Fact:
        return self.facts[id(tensor)]

    def note(self, tensor: tf.Tensor, fact: Fact) -> None:
        if is_divided(fact.placement):
            fact = Fact(fact.placement)
        elif fact.value is None:
            fact = Fact(fact.placement, sizes.unknown(tensor))
        self.facts[id(tensor)] = fact

    def found(self) -> list[Fact]:
        """What is known of the outputs, before they are brought into `results`."""
        return list(map(self.fact, self.outputs))

    def exchanged_here(self) -> dict[int, tuple[tf.Tensor, Placement, tf.Operation]]:
        """By its id, each tensor that is exchanged, how it is held, and the op that needs it."""
        uses = [
            (tensor, wanted, op)
            for op, choice in self.choices.items()
            if op not in self.observers
            for tensor, wanted in zip(op.inputs, choice.inputs, strict=True)
        ]
        uses += [(x, wanted, x.op) for x, wanted in zip(self.outputs, self.results, strict=True)]
        found: dict[int, tuple[tf.Tensor, Placement, tf.Operation]] = {}
        for tensor, wanted, op in uses:
            if needs_exchange(held := self.fact(tensor).placement, wanted):
                found.setdefault(id(tensor), (tensor, held, op))
        return found

    def exchanges(self) -> Iterator[tuple[tf.Tensor, Placement, tf.Operation]]:
        """The same, with those in the functions that it calls."""
        yield from self.exchanged_here().values()
        for op, choice in self.choices.items():
            if op not in self.observers:
                for body in choice.bodies:
                    yield from body.exchanges()

    def cuts(self) -> bool:
        """Whether any op in it takes the replica's rows of a tensor that is whole."""
        for op, choice in self.choices.items():
            for tensor, wanted in zip(op.inputs, choice.inputs, strict=True):
                held = self.fact(tensor).placement
                if isinstance(wanted, Rows) and held in (WHOLE, GATHERED):
                    return True
            if choice.how is How.WHOLE_THEN_CUT or any(body.cuts() for body in choice.bodies):
                return True
        return False

    def operations(self) -> Iterator[tuple[tf.Operation, Choice]]:
        """Every op, with those in the functions that are divided."""
        for op, choice in self.choices.items():
            yield op, choice
            for body in choice.bodies:
                yield from body.operations()

    def require(self, results: Sequence[Wanted]) -> None:
        self.results = list(results)
        for tensor, wanted in zip(self.outputs, results, strict=True):
            require_possible(tensor, self.fact(tensor).placement, wanted)


def require_possible(tensor: tf.Tensor, held: Placement, wanted: Wanted) -> None:
    if wanted is None or held is EMPTY:
        return
    if tensor.dtype == tf.variant and not are_alike(held, wanted):  # type: ignore[arg-type]
        raise CannotDivide(f"{tensor.op.name} holds a list that it needs whole")
    has_rows_first = isinstance(held, Rows) and held.axis == 0 and tensor.shape.rank
    if tensor.dtype == tf.string and needs_exchange(held, wanted) and not has_rows_first:
        raise CannotDivide(f"the strings of {tensor.op.name} cannot be gathered")
