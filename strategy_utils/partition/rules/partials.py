"""Ops that run on partial sums, so that one exchange serves all that is added up."""

from collections.abc import Sequence

from strategy_utils.partition.placements import REPLICATE, is_divided, is_linear_partial
from strategy_utils.partition.plan import OpPlan
from strategy_utils.partition.rules.registry import Node, rule, touches_container


def _linear_in(node: Node, places: Sequence[int]) -> OpPlan | None:
    held = [node.placement(place) for place in places]
    partial = next(filter(is_linear_partial, held), None)
    if partial is None or touches_container(node.op):
        return None
    # In a loop, a whole term is what the sum starts from, and one replica takes it.
    if not all(x == partial or (node.scope.in_loop and not is_divided(x)) for x in held):
        return None
    return OpPlan(
        [partial if i in places else REPLICATE for i in range(len(node.infos))], [partial]
    )


@rule("Identity Reshape Transpose Squeeze ExpandDims Neg Sum")
def linear_in_first_input(node: Node) -> OpPlan | None:
    """The op of a sum is the sum of the op of each term."""
    return _linear_in(node, [0])


@rule("Add AddV2 AddN Pack ConcatV2")
def linear_in_all_inputs(node: Node) -> OpPlan | None:
    """The op of several sums is the sum of the op of each replica's terms."""
    return _linear_in(node, range(len(node.infos) - (node.op.type == "ConcatV2")))


@rule("StridedSliceGrad Pad Cast BroadcastTo")
def linear_in_a_loop(node: Node) -> OpPlan | None:
    """A linear op that makes more values runs on partial sums only to keep a loop divided.

    A cast that rounds is not linear: terms that cancel may overflow, or lose more than their sum.
    """
    op, given, result = node.op, node.op.inputs[0].dtype, node.op.outputs[0].dtype
    keeps_terms = given.is_floating and result.is_floating and result.size > given.size
    if not node.scope.in_loop or (op.type == "Cast" and not keeps_terms):
        return None
    return _linear_in(node, [4 if op.type == "StridedSliceGrad" else 0])


@rule("ZerosLike OnesLike")
def like_a_partial_sum(node: Node) -> OpPlan | None:
    """Each term of a partial sum has the shape of the sum."""
    return OpPlan([None], [REPLICATE]) if is_linear_partial(node.placement(0)) else None
