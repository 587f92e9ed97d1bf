"""The rules. Each says how some ops are divided, given how their inputs are held.

Every rule is exact by itself. Where none applies the op gets whole inputs, so an op that is new to
us is slow at worst. Importing a module registers its rules, and an op's rules are tried in turn.
"""

from strategy_utils.partition.effects import STATEFUL_DRAWS
from strategy_utils.partition.marks import mark_of
from strategy_utils.partition.plan import OpPlan
from strategy_utils.partition.program import CONTROL_FLOW
from strategy_utils.partition.rules import (  # noqa: F401
    blocks,
    containers,
    control_flow,
    diagonals,
    elementwise,
    indexing,
    layout,
    networks,
    once,
    partials,
    products,
    reductions,
    reshapes,
    shapes,
)
from strategy_utils.partition.rules.draws import STATELESS_DRAWS, copy_with_repeatable_mask
from strategy_utils.partition.rules.marked import (
    moments,
    on_each_replica,
    on_local_rows,
    whole,
    whole_slices,
)
from strategy_utils.partition.rules.once import is_unshared_observer, on_leading_replica
from strategy_utils.partition.rules.registry import RULES, Node, NotKnown, Scope, touches_container

__all__ = [
    "RULES",
    "STATELESS_DRAWS",
    "Node",
    "Scope",
    "choose",
    "copy_with_repeatable_mask",
    "is_unshared_observer",
    "moments",
    "on_each_replica",
    "on_leading_replica",
    "on_local_rows",
    "whole",
    "whole_slices",
]


def choose(node: Node) -> OpPlan | None:
    """Returns the plan of the first rule that applies, or None if the op must run whole."""
    op = node.op
    if mark := mark_of(op):
        candidates = [mark.rule]
    elif op.type in CONTROL_FLOW:
        candidates = RULES[op.type]
    elif once.has_shared_effect(node):
        # A draw without seeds differs between the replicas, which does no harm to its shards.
        is_divisible = op.type in STATEFUL_DRAWS and node.scope.divides
        dividing = RULES.get(op.type, []) if is_divisible else []
        candidates = [*dividing, once.once_in_process]
    elif not node.scope.divides or (touches_container(op) and not node.planner.divides_lists):
        candidates = []
    else:
        candidates = RULES.get(op.type, [])
    for rule in candidates:
        try:
            op_plan = rule(node)
        except NotKnown:
            continue
        if op_plan:
            op_plan.rule = rule
            return op_plan
    return None
