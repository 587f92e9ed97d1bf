"""Ordering a graph's ops so that the replicas exchange as seldom as they can."""

from collections.abc import Hashable

import tensorflow as tf

from strategy_utils.training import marks
from strategy_utils.training.planning.graph_plan import GraphPlan
from strategy_utils.training.planning.placements import needs_exchange


def in_rounds(plan: GraphPlan) -> list[list[tf.Operation]]:
    """An op is in the first round that has its inputs. Exchanges come between the rounds.

    So a loss and its metrics are summed together with the gradients, which do not need them.
    """
    rounds: list[list[tf.Operation]] = [[]]
    numbers: dict[Hashable, int] = {}  # Of each op, and of the last op on each piece of state.
    for op, choice in plan.choices.items():
        if op in plan.observers:
            continue
        state = _state_of(op)
        earliest = [numbers.get(each, 0) for each in (*op.control_inputs, *state)]
        for tensor, wanted in zip(op.inputs, choice.inputs, strict=True):
            waits = needs_exchange(plan.fact(tensor).placement, wanted)
            earliest.append(numbers.get(tensor.op, 0) + (1 if waits else 0))
        # What leads to a collective of the step's own may differ between the replicas.
        if op.type.startswith("Collective") or marks.own_rows_of(op):
            earliest.append(len(rounds) - 1)
        number = max(earliest, default=0)
        numbers.update(dict.fromkeys((op, *state), number))
        if number == len(rounds):
            rounds.append([])
        rounds[number].append(op)
    return rounds


def _state_of(op: tf.Operation) -> list[Hashable]:
    """Ops that share any of these keep their order."""
    handles: list[Hashable] = [x.name for x in op.inputs if x.dtype == tf.resource]
    return [*handles, "Python"] if "PyFunc" in op.type else handles
