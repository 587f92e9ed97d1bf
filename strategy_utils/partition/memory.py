"""Estimating the memory that a replica needs for a plan whose shapes are static."""

import collections
import itertools

import tensorflow as tf

from strategy_utils.partition.passes import Passes
from strategy_utils.partition.placements import Shard
from strategy_utils.partition.plan import Plan
from strategy_utils.partition.program import CONTROL_FLOW, LOOPS, bodies_of

# Their output shares its memory with their first input, or with a variable or the graph.
_VIEWS = frozenset({
    "Identity", "StopGradient", "PreventGradient", "Reshape", "ExpandDims", "Squeeze",
    "EnsureShape", "ReadVariableOp", "Const",
})  # fmt: skip
_ONLY_SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank"})


class UnknownMemory(Exception):
    """The graph does not show how much memory a step needs. The message is the cause."""


def peak_bytes(plan: Plan, own: float, at_once: float, passes: Passes | None) -> float:
    """Returns the most bytes that a replica's tensors hold at once. Variables are not counted.

    The ops are taken to run in the order of the trace.

    Args:
        own, at_once: The fractions of the batch's rows that it has, and that a micro-batch has.
    """
    ops, whole = list(plan.ops), _whole_bytes(list(plan.ops))
    last_use = {id(x): len(ops) for x in plan.program.outputs}
    for place, op in reversed(list(enumerate(ops))):
        until = last_use.get(id(op.outputs[0]), place) if op.type in _VIEWS else place
        for tensor in op.inputs if op.type not in _ONLY_SHAPES else ():
            last_use[id(tensor)] = max(last_use.get(id(tensor), 0), until)
    changes: dict[int, float] = collections.defaultdict(float)
    for place, op in enumerate(ops):
        share = at_once if passes and passes.repeats(op) else own
        for tensor in op.outputs if op.type not in _VIEWS else ():
            is_cut = (
                isinstance(plan.info(tensor).placement, Shard) and not plan.ops[op].cuts_outputs
            )
            size = whole[id(tensor)] * (share if is_cut else 1)
            changes[place] += size
            changes[last_use.get(id(tensor), place) + 1] -= size
    exchanged = {id(x.tensor): x.tensor for x in plan.exchanges() if id(x.tensor) in whole}
    for key, tensor in exchanged.items():
        is_shard = isinstance(plan.info(tensor).placement, Shard)
        if is_shard or passes:  # Its whole, or its sum over the micro-batches.
            changes[0] += whole[key] * (is_shard * (own < 1) + bool(passes))
    return max(itertools.accumulate(changes[place] for place in range(len(ops) + 1)))


def _whole_bytes(ops: list[tf.Operation]) -> dict[int, float]:
    """Returns each output's size. One that depends on the data is taken for its largest input's."""
    found: dict[int, float] = {}
    for op in ops:
        largest = max((found.get(id(x), _static_bytes(x) or 0) for x in op.inputs), default=0)
        for tensor in op.outputs:
            found[id(tensor)] = largest if (size := _static_bytes(tensor)) is None else size
        if op.type in CONTROL_FLOW and (
            containers := [x for x in op.outputs if x.dtype == tf.variant]
        ):
            kept = _kept_for_gradient(op) / len(containers)
            found.update({id(x): kept for x in containers})
    return found


def _static_bytes(tensor: tf.Tensor) -> int | None:
    if tensor.dtype in (tf.variant, tf.resource, tf.string):
        return 0
    count = tensor.shape.num_elements()
    return None if count is None else count * tensor.dtype.size


def _kept_for_gradient(op: tf.Operation) -> float:
    """Returns the bytes that a branch or a loop puts into its lists and optionals."""
    kept = 0.0
    for body in bodies_of(op):
        ops = body.graph.get_operations()
        whole = _whole_bytes(ops)
        writes = (
            x
            for x in ops
            if x.type in ("TensorListPushBack", "TensorListSetItem", "OptionalFromValue")
        )
        values = (x.inputs[-1] for x in writes)
        kept = max(kept, sum(whole.get(id(x), 0) for x in values if x.op.type != "ReadVariableOp"))
    if op.type not in LOOPS or not kept:
        return kept
    iterations = tf.get_static_value(op.inputs[1])  # `maximum_iterations`
    if iterations is None or iterations < 0:
        raise UnknownMemory(f"the loop {op.name!r} has no fixed length")
    return kept * int(iterations)
