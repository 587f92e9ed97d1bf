"""Placing every tensor of a traced step, in its branches, loops and functions too."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.training import marks
from strategy_utils.training.planning import containers, op_kinds, rules, sizes
from strategy_utils.training.planning.placements import (
    EMPTY,
    GATHERED,
    WHOLE,
    CannotDivide,
    Choice,
    Division,
    Fact,
    How,
    Length,
    Placement,
    Rows,
    Summand,
    Wanted,
    is_divided,
    needs_exchange,
    on_whole_inputs,
    same_cut,
)

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_LOOPS = ("While", "StatelessWhile")


@dataclasses.dataclass
class GraphPlan:
    """How one graph is divided.

    Attributes:
        results: The placement that each output is brought into.
        choices: For each op that must run, in an order in which they can.
        observers: Those of the ops that lead only to prints and summaries.
    """

    graph: tf.Graph
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    results: list[Wanted] = dataclasses.field(default_factory=list)
    choices: dict[tf.Operation, Choice] = dataclasses.field(default_factory=dict)
    observers: set[tf.Operation] = dataclasses.field(default_factory=set)
    facts: dict[int, Fact] = dataclasses.field(default_factory=dict)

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

    def operations(self) -> Iterator[tuple[tf.Operation, Choice]]:
        """Every op, with those in the functions that are divided."""
        for op, choice in self.choices.items():
            yield op, choice
            for body in choice.bodies:
                yield from body.operations()

    def require(self, results: Sequence[Wanted]) -> None:
        self.results = list(results)
        for tensor, wanted in zip(self.outputs, results, strict=True):
            _check(tensor, self.fact(tensor).placement, wanted)


class Analysis:
    """For one step, whose batch is cut by `batch`."""

    def __init__(self, batch: Division) -> None:
        self.batch = batch
        self._divisions: dict[int, Division] = {}
        self._sharpened: set[int] = set()

    def plan(
        self,
        graph: tf.Graph,
        inputs: Sequence[tf.Tensor],
        given: Sequence[Fact],
        outputs: Sequence[tf.Tensor],
        within: How = How.CALL,
    ) -> GraphPlan:
        """`within` is LOOP anywhere in a loop, or else BRANCH in a branch."""
        plan = GraphPlan(graph, inputs, outputs, [None] * len(outputs))
        for tensor, fact in zip(inputs, given, strict=True):
            plan.note(tensor, fact)
        effects = [
            op for op in graph.get_operations() if graphs.is_stateful(op) or marks.is_whole(op)
        ]
        needed = _leading_to([*(x.op for x in outputs), *(e for e in effects if not _observes(e))])
        live = _leading_to(effects) | needed
        plan.observers = live - needed
        placeholders = {tensor.op for tensor in inputs}
        for op in _in_order([op for op in graph.get_operations() if op in live]):
            if op not in placeholders:
                self._place(op, plan, within)
        return plan

    def _place(self, op: tf.Operation, plan: GraphPlan, within: How) -> None:
        facts = list(map(plan.fact, op.inputs))
        choice, values = None, None
        if op.type in (*_CALLS, *_BRANCHES, *_LOOPS):
            choice, values = self._control_flow(op, facts, within)
        else:
            if within is not How.LOOP:  # There the values are not final.
                self._sharpen_shapes(op, facts)
            choice = rules.choose(op, facts, self.batch, in_loop=within is How.LOOP)
            if choice is None and within is How.CALL:
                choice = self._divided_again(op, facts)
        choice = plan.choices[op] = choice or on_whole_inputs(op, facts)
        if op.type == "IdentityN":
            values = [fact.value for fact in facts]
        values = values or containers.values_of(op, facts) or sizes.values_of(op, facts)
        for tensor, fact, wanted in zip(op.inputs, facts, choice.inputs, strict=True):
            _check(tensor, fact.placement, wanted)
        for tensor, placement, value in zip(op.outputs, choice.outputs, values, strict=True):
            plan.note(tensor, Fact(placement, value))
            always_runs = within is How.CALL and op not in plan.observers
            if always_runs and (size := _static_length(tensor, placement)):
                division = placement.division  # type: ignore[union-attr]
                division.multiple = math.gcd(size, division.multiple or size)

    def _sharpen_shapes(self, op: tf.Operation, facts: list[Fact]) -> None:
        """We may know a reshape's sizes where TensorFlow does not, and then those that follow."""
        if not any(isinstance(fact.placement, Rows) for fact in facts):
            return
        if op.type == "Reshape" and (target := sizes.entries(facts[1].value)):
            shapes = [[size if isinstance(size, int) and size >= 0 else None for size in target]]
        elif any(id(x) in self._sharpened for x in op.inputs):
            constants = [f.value.tolist() if sizes.integers(f.value) else None for f in facts]
            shapes = graphs.inferred_shapes(op, constants)
        else:
            return
        for tensor, shape in zip(op.outputs, shapes, strict=True):
            if not tensor.shape.is_subtype_of(tf.TensorShape(shape)):
                tensor.set_shape(shape)
                self._sharpened.add(id(tensor))

    def _divided_again(self, op: tf.Operation, facts: list[Fact]) -> Choice | None:
        """After a layer that needed every row, costly work is divided anew."""
        if op.type not in op_kinds.COSTLY | op_kinds.LOOKUPS or "gradient" in op.name:
            return None
        place = 1 if op.type in op_kinds.LOOKUPS else 0
        tensor = op.inputs[place]
        if facts[place].placement is not GATHERED or (tensor.shape.rank or 0) < 2:
            return None
        size, multiple = tensor.shape[0], self.batch.multiple
        if size is not None and not (multiple and size % multiple == 0):
            return None
        division = self._divisions.setdefault(id(tensor), Division(of=tensor))
        divided = [*facts[:place], Fact(Rows(0, Length(division))), *facts[place + 1 :]]
        return rules.choose(op, divided, self.batch, in_loop=False)

    # Branches, loops and calls.

    def _control_flow(
        self, op: tf.Operation, facts: list[Fact], within: How
    ) -> tuple[Choice | None, list[object] | None]:
        if mark := marks.mark_of(op):
            return rules.marked(op, mark, facts), None
        is_call, functions = op.type in _CALLS, graphs.functions_of(op)
        has_work = is_call and any(fact.placement is GATHERED for fact in facts)
        if not has_work and not any(is_divided(fact.placement) for fact in facts):
            return None, None
        count = len(facts) - 1 if op.type in _BRANCHES else len(facts)
        if not functions or any(len(f.inputs) != count for f in functions):
            return None, None
        if op.type in _LOOPS:
            return self._loop(op, functions, facts)
        wanted: list[Wanted] = [WHOLE if _is_unfinished(fact) else None for fact in facts]
        given = [Fact(GATHERED) if _is_unfinished(fact) else fact for fact in facts]
        if not is_call:
            wanted[0], given = WHOLE, given[1:]
            within = How.LOOP if within is How.LOOP else How.BRANCH
        bodies = [
            self.plan(f, f.inputs, given, f.outputs[: len(op.outputs)], within) for f in functions
        ]
        found = [_common(each) for each in zip(*(body.found() for body in bodies), strict=True)]
        for body in bodies:
            body.require([fact.placement for fact in found])
        how = How.CALL if is_call else How.BRANCH
        if is_call and graphs.has_other_implementations(op):
            # TensorFlow may swap it for cuDNN's, so it runs as it is, on this replica's rows.
            fixed = map(_static_length, op.inputs, (fact.placement for fact in facts))
            if any(bodies[0].exchanges()) or any(fixed):
                raise CannotDivide(f"{op.name} takes only whole batches")
            how = How.COPY
        choice = Choice(wanted, [fact.placement for fact in found], how, bodies)
        return choice, [fact.value for fact in found]

    def _loop(
        self, op: tf.Operation, functions: list[tf.Graph], facts: list[Fact]
    ) -> tuple[Choice, list[object]]:
        """A loop variable keeps one placement, so the body is placed until none changes."""
        condition, body = functions
        is_fixed = list(map(graphs.is_passed_through, body.inputs, body.outputs))
        carried = [Fact(GATHERED) if isinstance(f.placement, Summand) else f for f in facts]
        made_whole: set[int] = set()
        fills_lists = False  # The elements decide what a list holds, once they have settled.
        while True:
            plans = [self.plan(f, f.inputs, carried, f.outputs, How.LOOP) for f in functions]
            exchanged = {id(tensor) for plan in plans for tensor, _, _ in plan.exchanges()}
            before = list(carried)
            for place, (old, new) in enumerate(zip(before, plans[1].found(), strict=True)):
                tensor = op.inputs[place]
                if is_fixed[place]:  # It is gathered once, rather than in every pass.
                    if {id(body.inputs[place]), id(condition.inputs[place])} & exchanged:
                        carried[place] = Fact(GATHERED)
                elif old.placement is EMPTY:
                    carried[place] = new if fills_lists else old
                elif tensor.dtype != tf.variant and not _are_alike(old.placement, new.placement):
                    takes_it = not is_divided(old.placement) and place not in made_whole
                    if takes_it and _can_start_as(tensor, new.placement):
                        carried[place] = Fact(new.placement)
                    else:
                        carried[place] = Fact(GATHERED)
                        made_whole.add(place)
                elif not sizes.are_equal(old.value, new.value):
                    carried[place] = Fact(old.placement)
            if all(map(_are_same, before, carried)):
                if fills_lists:
                    break
                fills_lists = True
        placements = [fact.placement for fact in carried]
        plans[0].require([WHOLE])
        plans[1].require(placements)
        return Choice(list(placements), placements, How.LOOP, plans), [f.value for f in carried]


def _static_length(tensor: tf.Tensor, placement: Placement) -> int | None:
    """The size of the divided axis, if the trace has fixed it."""
    is_dense = isinstance(placement, Rows) and tensor.shape.rank
    return tensor.shape[placement.axis] if is_dense else None  # type: ignore[union-attr]


def _is_unfinished(fact: Fact) -> bool:
    return isinstance(fact.placement, Summand) and not fact.placement.is_linear


def _are_alike(first: Placement, second: Placement) -> bool:
    return first == second or same_cut(first, second) or not any(map(is_divided, (first, second)))


def _are_same(first: Fact, second: Fact) -> bool:
    return first.placement == second.placement and sizes.are_equal(first.value, second.value)


def _can_start_as(initial: tf.Tensor, placement: Placement) -> bool:
    if isinstance(placement, Rows):
        return bool(initial.shape.rank) and initial.shape[placement.axis] not in (0, 1)
    return isinstance(placement, Summand) and placement.is_linear


def _common(facts: Sequence[Fact]) -> Fact:
    """Of one output of each branch."""
    filled = [fact for fact in facts if fact.placement is not EMPTY] or facts
    first = filled[0]
    if _is_unfinished(first) or not all(_are_alike(first.placement, f.placement) for f in filled):
        return Fact(GATHERED)
    return (
        first
        if all(sizes.are_equal(first.value, f.value) for f in filled)
        else Fact(first.placement)
    )


def _check(tensor: tf.Tensor, held: Placement, wanted: Wanted) -> None:
    if wanted is None or held is EMPTY:
        return
    if tensor.dtype == tf.variant and not _are_alike(held, wanted):  # type: ignore[arg-type]
        raise CannotDivide(f"{tensor.op.name} holds a list that it needs whole")
    has_rows_first = isinstance(held, Rows) and held.axis == 0 and tensor.shape.rank
    if tensor.dtype == tf.string and needs_exchange(held, wanted) and not has_rows_first:
        raise CannotDivide(f"the strings of {tensor.op.name} cannot be gathered")


def _observes(op: tf.Operation) -> bool:
    """Whether all that the op does beyond its outputs is to print or to write summaries."""
    if op.type in op_kinds.OBSERVERS:
        return True
    if op.type not in (*_CALLS, *_BRANCHES):
        return False
    inner = [each for function in graphs.functions_of(op) for each in function.get_operations()]
    effects = [each for each in inner if graphs.is_stateful(each) and each.type != "ReadVariableOp"]
    return bool(effects) and all(map(_observes, effects))


def _sources(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _leading_to(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    waiting, found = list(ops), set()
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += _sources(op)
    return found


def _in_order(ops: list[tf.Operation]) -> list[tf.Operation]:
    """As they were made, but for the inputs that a loop's gradient has added to it since."""
    ordered: dict[tf.Operation, None] = {}
    waiting = ops[::-1]
    while waiting:
        if missing := [source for source in _sources(waiting[-1]) if source not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
