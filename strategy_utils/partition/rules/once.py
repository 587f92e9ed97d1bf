"""Effects that happen once in a process: Python, prints, summaries and writes to a table."""

import tensorflow as tf

from strategy_utils.partition import collectives
from strategy_utils.partition.effects import SHARED_STATE, effects_of
from strategy_utils.partition.placements import GATHERED, REPLICATE
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.rules.registry import Node


def is_shared_state(node: Node, handle: tf.Tensor) -> bool:
    """Tells whether a handle is that of a resource which the process has once, and writes."""
    return node.plan.info(handle).value is SHARED_STATE


def has_shared_effect(node: Node) -> bool:
    """Tells whether the op, or one in its functions, uses state that the process has once."""
    return any(
        effect.is_outside_tensorflow or any(is_shared_state(node, x) for x in effect.handles)
        for effect in effects_of(node.op)
    )


def once_in_process(node: Node) -> OpPlan:
    """One replica of each process runs the op whole, and all take the outputs of replica 0.

    So the effect is one device's, and Python that gives each process other numbers does no harm.
    """
    op = node.op
    sent = [x for x in op.outputs if id(x) in node.plan.liveness.used and x.dtype != tf.resource]

    def lower(local: LocalOp) -> list[tf.Tensor]:
        outputs = _if_leading(local)
        for traced in op.outputs:
            index = traced.value_index
            if traced.dtype == tf.resource:  # A loop hands its resources on.
                outputs[index] = local.inputs[index]
            elif any(traced is x for x in sent):
                group, value = local.mesh.group, outputs[index]
                outputs[index] = collectives.broadcast(group, value, traced.dtype, traced.shape)
        return outputs

    outputs = [GATHERED] * len(op.outputs)
    return OpPlan([REPLICATE] * len(op.inputs), outputs, lower, communicates=bool(sent))


def is_unshared_observer(node: Node, earlier: set[tf.Operation]) -> bool:
    """Tells whether the op only serves a print or a summary, and takes no part in any exchange."""
    if node.op not in node.plan.liveness.observers:
        return False
    follows_one = any(x.op in earlier for x in node.op.inputs)
    return follows_one or not node.scope.shares_observers or has_shared_effect(node)


def on_leading_replica(node: Node) -> OpPlan:
    """One replica of each process runs the op whole, and no other needs its outputs."""
    inputs, outputs = [REPLICATE] * len(node.infos), [REPLICATE] * len(node.op.outputs)
    return OpPlan(inputs, outputs, _if_leading, equals_whole=False, rule=on_leading_replica)


def _if_leading(local: LocalOp) -> list[tf.Tensor]:
    return list(local.copy()) if local.mesh.leads_process else [None] * len(local.op.outputs)
