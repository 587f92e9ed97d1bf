"""Showing that a function treats each row by itself, so that it may be run on any of them."""

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.effects import STATEFUL_DRAWS, effects_of
from strategy_utils.partition.partitioned import Partitioned
from strategy_utils.partition.placements import Length, LocalSize, Wanted
from strategy_utils.partition.plan import Plan
from strategy_utils.partition.rules import STATELESS_DRAWS

_DRAWS = {*STATEFUL_DRAWS, *STATELESS_DRAWS}
_MOVING = ("StridedSlice", "Pack", "ConcatV2", "Identity", "Unpack")


def keeps_rows_apart(function: tf.types.experimental.ConcreteFunction) -> bool:
    """Tells whether row `i` of each of a function's outputs depends on no input row but `i`.

    The function must be traced for an unknown number of rows. It may draw numbers for each row,
    and write variables that do not depend on the rows, such as a seed's.
    """
    graph = function.graph
    inputs = graph.inputs[: len(graph.inputs) - len(graph.captures)]
    if not all(x.shape.rank and x.shape[0] is None for x in inputs):
        return False
    partitioned = Partitioned(graph, inputs, graph.outputs, prefers_shards=True)
    plan = partitioned.plan
    if not partitioned.returns_shards or partitioned.required_rows:
        return False
    if plan.communicates() or plan.cuts_inputs():
        return False
    for op, op_plan in plan.all_ops():
        if op_plan.cuts_outputs and op.type not in _DRAWS:
            return False
        if any(x.is_outside_tensorflow and x.op.type not in _DRAWS for x in effects_of(op)):
            return False
    if any(op.type in _DRAWS for op in partitioned.operations(only_whole=True)):
        return False
    uses = ((each, *use) for each in plan.with_bodies() for use in each.uses())
    return not any(_computes_with_row_count(*use) for use in uses)


def _computes_with_row_count(
    plan: Plan, tensor: tf.Tensor, wanted: Wanted, op: tf.Operation
) -> bool:
    """Tells whether the number of rows is used as anything but the size of a sharded axis."""
    entries = sizes.entries(plan.info(tensor).value) or ()
    lengths = [index for index, size in enumerate(entries) if isinstance(size, Length)]
    if not lengths or (isinstance(wanted, LocalSize) and lengths == [wanted.index]):
        return False
    if op.type in _DRAWS:
        return len(lengths) > 1 or tensor is not op.inputs[0]
    is_followed = all(sizes.entries(plan.info(x).value) is not None for x in op.outputs)
    are_indices_known = op.type != "StridedSlice" or all(
        sizes.integers(plan.info(x).value) for x in op.inputs[1:]
    )
    return op is tensor.op or not (op.type in _MOVING and is_followed and are_indices_known)
