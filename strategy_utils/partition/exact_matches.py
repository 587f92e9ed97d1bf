"""Finding the ops that may meet one number twice: in a shard, and in what was chosen from it.

The gradient of a maximum looks for it among its inputs, and a threshold may be one of the values
that it is compared with. Computed again, those values could differ in their last bit, since
TensorFlow and XLA fuse each graph in a way of its own.
"""

import tensorflow as tf

from strategy_utils.partition.placements import Shard, needs_exchange
from strategy_utils.partition.plan import Plan

# Each number in their outputs is one of those in their inputs, perhaps with another sign or type.
_COPYING = frozenset({
    "Max", "Min", "Maximum", "Minimum", "TopKV2", "NthElement", "Unique", "Select", "SelectV2",
    "GatherV2", "GatherNd", "Slice", "StridedSlice", "Split", "SplitV", "Unpack", "ConcatV2",
    "Reshape", "ExpandDims", "Squeeze", "Transpose", "ReverseV2", "Roll", "BroadcastTo", "Tile",
    "Identity", "StopGradient", "PreventGradient", "EnsureShape", "Neg", "Abs", "Cast",
    "Pack", "DiagPart", "MatrixDiagPartV3",
})  # fmt: skip


def shards_beside_their_copies(plan: Plan) -> set[tuple[tf.Operation, int]]:
    """Returns each op that takes both a shard and values copied from it, with that shard's id."""
    origins: dict[int, frozenset[int]] = {}
    matches = set()
    for op, op_plan in plan.ops.items():
        shards, wholes = [], frozenset[int]()
        for tensor, wanted in zip(op.inputs, op_plan.inputs, strict=True):
            held = plan.info(tensor).placement
            of_tensor = origins.setdefault(id(tensor), frozenset([id(tensor)]))
            if not tensor.dtype.is_floating:
                continue
            if isinstance(held, Shard) and not needs_exchange(held, wanted):
                shards.append(tensor)
            else:
                wholes |= of_tensor
        matches |= {(op, id(x)) for x in shards if origins[id(x)] & wholes}
        if op.type in _COPYING:
            copied = wholes.union(*(origins[id(x)] for x in shards))
            origins.update({id(x): copied | {id(x)} for x in op.outputs})
    return matches
