"""Estimating the memory that a replica needs for a plan whose shapes are static."""

import collections
import itertools
import math

import tensorflow as tf

from strategy_utils.partition.passes import Passes
from strategy_utils.partition.placements import Placement, Shard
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


def peak_bytes(
    plan: Plan, replica_share: float, micro_batch_share: float, passes: Passes | None
) -> float:
    """Returns the most bytes that a replica's tensors hold at once. Variables are not counted.

    The ops are taken to run in the order of the trace.

    Args:
        replica_share, micro_batch_share: The fraction of the batch's rows that each has.
    """
    ops, whole = list(plan.ops), _whole_bytes(list(plan.ops))
    last_use = {id(x): len(ops) for x in plan.program.outputs}
    for place, op in reversed(list(enumerate(ops))):
        until = last_use.get(id(op.outputs[0]), place) if op.type in _VIEWS else place
        for tensor in op.inputs if op.type not in _ONLY_SHAPES else ():
            last_use[id(tensor)] = max(last_use.get(id(tensor), 0), until)
    changes: dict[int, float] = collections.defaultdict(float)
    for place, op in enumerate(ops):
        share = micro_batch_share if passes and passes.work.repeats(op) else replica_share
        for tensor in op.outputs if op.type not in _VIEWS else ():
            is_cut = (
                isinstance(plan.info(tensor).placement, Shard) and not plan.ops[op].cuts_outputs
            )
            size = whole[id(tensor)] * (share if is_cut else 1)
            changes[place] += size
            changes[last_use.get(id(tensor), place) + 1] -= size
    for exchange in plan.exchanges() if replica_share < 1 else ():
        is_gathered = isinstance(exchange.placement, Shard)
        changes[0] += whole.get(id(exchange.tensor), 0) * is_gathered
    for tensor in (x for each in passes.passes for x in each.results) if passes else ():
        is_joined = isinstance(plan.info(tensor).placement, Shard)  # Its parts, and then itself.
        changes[0] += whole[id(tensor)] * (2 * replica_share if is_joined else 1)
    return max(itertools.accumulate(changes[place] for place in range(len(ops) + 1)))


def _whole_bytes(ops: list[tf.Operation]) -> dict[int, float]:
    """Returns each output's bytes, or a bound on them where its shape depends on the data."""
    values: dict[int, float] = {}
    open_sizes: dict[int, float] = {}  # A bound on each size that a tensor's shape leaves open.
    size_in_bytes: dict[int, float] = {}
    for op in ops:
        given = [values.get(id(x), x.shape.num_elements() or 0) for x in op.inputs]
        bound = max((open_sizes[id(x)] for x in op.inputs if id(x) in open_sizes), default=None)
        if bound is None:  # A mask picks among its inputs' values. Text may hold any number.
            is_text = any(x.dtype == tf.string for x in op.inputs)
            bound = math.inf if is_text else max(given, default=0)
        for tensor in op.outputs:
            count = tensor.shape.num_elements()
            if count is None:
                known = math.prod(filter(None, tensor.shape)) if tensor.shape.rank else 1
                is_same = op.type in _VIEWS or not tensor.shape.rank
                count = max(given[:1] if op.type in _VIEWS else given, default=0)
                open_sizes[id(tensor)] = count / known if op.type == "Reshape" else bound
                count = count if is_same else known * bound ** tensor.shape.as_list().count(None)
            values[id(tensor)] = count
            size_in_bytes[id(tensor)] = _bytes_of(tensor, count)
        containers = [x for x in op.outputs if x.dtype == tf.variant]
        if op.type in CONTROL_FLOW and containers:
            kept = _kept_for_gradient(op) / len(containers)
            size_in_bytes.update({id(x): kept for x in containers})
    return size_in_bytes


def estimated_bytes(tensor: tf.Tensor, placement: Placement, rows: int, unknown_size: int) -> int:
    """Returns a whole tensor's bytes for a batch of `rows`, with any other open size assumed."""
    if tensor.shape.rank is None:
        return int(_bytes_of(tensor, rows))
    shape = [unknown_size if size is None else size for size in tensor.shape]
    if isinstance(placement, Shard) and tensor.shape[placement.axis :][:1].as_list() == [None]:
        shape[placement.axis] = rows * (placement.length.factor or 1)
    return int(_bytes_of(tensor, math.prod(shape)))


def _bytes_of(tensor: tf.Tensor, count: float) -> float:
    """Returns the bytes of `count` of a tensor's values. A string counts as one byte."""
    if tensor.dtype.is_floating and count == math.inf:
        raise UnknownMemory(f"the size of {tensor.op.name!r} depends on text")
    if count == math.inf or tensor.dtype in (tf.variant, tf.resource):
        return 0
    return count if tensor.dtype == tf.string else count * tensor.dtype.size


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
    return kept * _iterations(op)


def _iterations(loop: tf.Operation) -> int:
    """Returns a loop's `maximum_iterations`, or else the length of the sequence that it reads."""
    most = tf.get_static_value(loop.inputs[1])
    sequences = [x.op.inputs[0] for x in loop.inputs if x.op.type == "TensorListFromTensor"]
    lengths = [x.shape[0] for x in sequences] if most is None or most < 0 else [int(most)]
    if not lengths or None in lengths:
        raise UnknownMemory(f"the loop {loop.name!r} has no fixed length")
    return max(lengths)
