"""Dividing a call, a branch or a loop, by dividing the functions that it runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.training import marks
from strategy_utils.training.planning import op_kinds, rules, sizes
from strategy_utils.training.planning.graph_plan import GraphPlan
from strategy_utils.training.planning.placements import (
    EMPTY,
    GATHERED,
    WHOLE,
    ByBranch,
    CannotDivide,
    Choice,
    Fact,
    How,
    Length,
    Placement,
    Rows,
    Summand,
    Value,
    Wanted,
    are_alike,
    is_divided,
    same_cut,
    static_length,
)


class Planner(Protocol):
    """The `Analysis` that this is part of."""

    keeps_cudnn: bool

    def plan(
        self,
        graph: tf.Graph,
        inputs: Sequence[tf.Tensor],
        given: Sequence[Fact],
        outputs: Sequence[tf.Tensor],
        within: How,
    ) -> GraphPlan: ...


def choose(
    op: tf.Operation, facts: list[Fact], within: How, analysis: Planner
) -> tuple[Choice | None, list[Value] | None]:
    """The choice, unless the op must run whole, and its outputs' values if they are known."""
    if own_rows := marks.own_rows_of(op):
        return rules.on_own_rows(op, own_rows, facts), None
    if mark := marks.mark_of(op):
        return rules.marked(op, mark, facts), None
    is_call, functions = op.type in op_kinds.CALLS, graphs.functions_of(op)
    has_work = is_call and any(fact.placement is GATHERED for fact in facts)
    if not has_work and not any(is_divided(fact.placement) for fact in facts):
        return None, None
    count = len(facts) - 1 if op.type in op_kinds.BRANCHES else len(facts)
    if not functions or any(len(f.inputs) != count for f in functions):
        return None, None
    if op.type in op_kinds.LOOPS:
        return _loop(op, functions, facts, analysis)
    wanted: list[Wanted] = [WHOLE if _is_unfinished(fact) else None for fact in facts]
    given = [Fact(GATHERED) if _is_unfinished(fact) else fact for fact in facts]
    if is_call:
        return _call(op, functions[0], wanted, given, within, analysis)
    within = How.LOOP if within is How.LOOP else How.BRANCH
    bodies = []
    for number, branch in enumerate(functions):
        own = [_in_branch(fact, number) for fact in given[1:]]
        bodies.append(
            analysis.plan(branch, branch.inputs, own, branch.outputs[: len(op.outputs)], within)
        )
    of_branches = zip(*(body.found() for body in bodies), strict=True)
    found = list(map(_common, op.outputs, of_branches))
    for body in bodies:
        body.require([None if isinstance(f.placement, ByBranch) else f.placement for f in found])
    choice = Choice([WHOLE, *wanted[1:]], [fact.placement for fact in found], How.BRANCH, bodies)
    return choice, [fact.value for fact in found]


def _call(
    op: tf.Operation,
    function: tf.Graph,
    wanted: list[Wanted],
    given: list[Fact],
    within: How,
    analysis: Planner,
) -> tuple[Choice | None, list[Value] | None]:
    how = How.CALL
    if graphs.needs_xla(op):  # As Keras's grouped convolutions do.
        how, within = How.COMPILED_CALL, How.LOOP if within is How.LOOP else How.BRANCH
    body = analysis.plan(
        function, function.inputs, given, function.outputs[: len(op.outputs)], within
    )
    found = [Fact(GATHERED) if _is_unfinished(fact) else fact for fact in body.found()]
    body.require([fact.placement for fact in found])
    draws = any(each.type in op_kinds.DRAWS for each, _ in body.operations())
    if how is How.COMPILED_CALL and (draws or any(body.exchanges())):
        return None, None
    if analysis.keeps_cudnn and graphs.has_other_implementations(op):
        # TensorFlow may swap it for cuDNN's, so it runs as it is, on this replica's rows.
        fixed = map(static_length, op.inputs, (fact.placement for fact in given))
        if any(body.exchanges()) or any(fixed) or body.cuts():
            raise CannotDivide(f"{op.name} takes only whole batches")
        how = How.COPY
    choice = Choice(wanted, [fact.placement for fact in found], how, [body])
    return choice, [fact.value for fact in found]


def _loop(
    op: tf.Operation, functions: list[tf.Graph], facts: list[Fact], analysis: Planner
) -> tuple[Choice | None, list[Value] | None]:
    """A loop variable keeps one placement, so the body is placed until none changes."""
    condition, body = functions
    is_fixed = list(map(graphs.is_passed_through, body.inputs, body.outputs))
    carried = [Fact(GATHERED) if isinstance(f.placement, Summand) else f for f in facts]
    made_whole: set[int] = set()
    fills_lists = False  # The elements decide what a list holds, once they have settled.
    while True:
        plans = [analysis.plan(f, f.inputs, carried, f.outputs, How.LOOP) for f in functions]
        exchanged = {id(tensor) for plan in plans for tensor, _, _ in plan.exchanges()}
        before = list(carried)
        for place, (old, new) in enumerate(zip(before, plans[1].found(), strict=True)):
            tensor = op.inputs[place]
            if is_fixed[place]:  # It is gathered once, rather than in every pass.
                if {id(body.inputs[place]), id(condition.inputs[place])} & exchanged:
                    carried[place] = Fact(GATHERED)
            elif old.placement is EMPTY:
                carried[place] = new if fills_lists else old
            elif tensor.dtype != tf.variant and not are_alike(old.placement, new.placement):
                takes_it = not is_divided(old.placement) and place not in made_whole
                if takes_it and _can_start_as(tensor, new.placement):
                    carried[place] = Fact(new.placement)
                else:
                    carried[place] = Fact(GATHERED)
                    made_whole.add(place)
            elif same_cut(old.placement, new.placement):
                carried[place] = Fact(_joined(old.placement, new.placement))
            elif not sizes.are_equal(old.value, new.value):
                carried[place] = Fact(old.placement)
        if all(map(_are_same, before, carried)):
            if fills_lists:
                break
            fills_lists = True
    placements = [fact.placement for fact in carried]
    plans[0].require([WHOLE])
    plans[1].require(placements)
    if any(any(plan.exchanges()) for plan in plans):
        # TensorFlow matches collectives by their loop's name too, and each replica's has another.
        return None, None
    return Choice(list(placements), placements, How.LOOP, plans), [f.value for f in carried]


def _is_unfinished(fact: Fact) -> bool:
    return isinstance(fact.placement, Summand) and not fact.placement.is_linear


def _are_same(first: Fact, second: Fact) -> bool:
    return first.placement == second.placement and sizes.are_equal(first.value, second.value)


def _can_start_as(initial: tf.Tensor, placement: Placement) -> bool:
    if isinstance(placement, Rows):
        return bool(initial.shape.rank) and initial.shape[placement.axis] not in (0, 1)
    return isinstance(placement, Summand) and placement.is_linear


def _in_branch(fact: Fact, number: int) -> Fact:
    return fact.placement.facts[number] if isinstance(fact.placement, ByBranch) else fact


def _joined(first: Placement, second: Placement) -> Placement:
    """Of two that are alike. Rows may have other factors."""
    if isinstance(first, Rows) and first != second:
        return dataclasses.replace(first, length=Length(first.division, None))
    return first


def _common(output: tf.Tensor, facts: Sequence[Fact]) -> Fact:
    """Of one output of each branch."""
    filled = [fact for fact in facts if fact.placement is not EMPTY] or facts
    first = filled[0]
    if all(_are_same(first, fact) for fact in filled) and not _is_unfinished(first):
        return first
    if output.dtype == tf.variant and any(
        op.type == "OptionalFromValue" for op in _producers(output)
    ):
        return Fact(ByBranch(tuple(facts)))
    if _is_unfinished(first) or not all(are_alike(first.placement, f.placement) for f in filled):
        return Fact(GATHERED)
    return Fact(functools.reduce(_joined, (fact.placement for fact in filled)))


def _producers(output: tf.Tensor) -> list[tf.Operation]:
    """The op that makes an output of a branching op, in each branch."""
    return [graph.outputs[output.value_index].op for graph in graphs.functions_of(output.op)]
