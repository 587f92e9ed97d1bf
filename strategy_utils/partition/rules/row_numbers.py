"""Gathers and scatters whose indices hold the number of their own row, as in last-token pooling.

A replica subtracts the number of its first row, and then needs only its own shard.
"""

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import LocalSize, Shard, same_cut
from strategy_utils.partition.plan import LocalOp, OpPlan, Plan
from strategy_utils.partition.row_range import checked, size_of
from strategy_utils.partition.rules.registry import Node, rule


@rule("GatherNd ScatterNd")
def within_own_row(node: Node) -> OpPlan | None:
    """The indices are a matrix whose first column is `tf.range(rows)`, so row `i` uses row `i`."""
    is_gather = node.op.type == "GatherNd"
    place = 1 if is_gather else 0
    indices, rows = node.op.inputs[place], (node.shape(0) if is_gather else node.sizes(2))[0]
    shards = [x.placement for x in node.infos if isinstance(x.placement, Shard)]
    if not shards or shards[0].axis or shards[0].blocks > 1 or node.rank(place) != 2:
        return None
    shard = shards[0]
    lengths = (rows, node.shape(place)[0], _first_column_counts_to(indices, node.plan))
    if not all(sizes.are_equal(length, shard.length) for length in lengths):
        return None

    def lower(local: LocalOp) -> list[tf.Tensor]:
        inputs = list(local.inputs)
        others = size_of(inputs[place], 1) - 1
        inputs[place] -= tf.pad(inputs[place][:1, :1], [[0, 0], [0, others]])
        return local.copy(inputs)

    shape = [] if is_gather else [LocalSize(0, shard.division)]
    return OpPlan([shard, shard, *shape], [shard], lower)


def _first_column_counts_to(matrix: tf.Tensor, plan: Plan) -> sizes.Size:
    """Returns `n` if the matrix's first column is known to be `tf.range(n)`."""
    op = matrix.op
    if _is_copy(op):
        return _first_column_counts_to(op.inputs[0], plan)
    if op.type == "Pack" and op.get_attr("axis") in (1, -1):
        return _counts_to(op.inputs[0], plan)
    is_joined = op.type == "ConcatV2" and _numbers(op.inputs[-1], plan) in ([1], [-1])
    return _counts_to(op.inputs[0], plan) if is_joined and op.inputs[0].shape[1:] == [1] else None


def _counts_to(tensor: tf.Tensor, plan: Plan) -> sizes.Size:
    """Returns `n` if the tensor's values, should there be `n`, are known to be `tf.range(n)`."""
    op = tensor.op
    if op.type == "Range":
        start, limit, step = (sizes.entries(plan.info(x).value) or [None] for x in op.inputs)
        return limit[0] if (start, step) == ([0], [1]) else None
    keeps_order = (
        op.type in ("Reshape", "ExpandDims", "Squeeze", "Tile")
        or (op.type == "Mul" and _are_ones(op.inputs[1], plan))  # As in `tf.meshgrid`.
        or (op.type == "Pack" and len(op.inputs) == 1)
        or (op.type == "Transpose" and tensor.shape.rank == 2 and 1 in tensor.shape.as_list())
        or (op.type == "StridedSlice" and _only_adds_axes(op, plan))
    )
    return _counts_to(op.inputs[0], plan) if keeps_order or _is_copy(op) else None


def _is_copy(op: tf.Operation) -> bool:
    is_wide_cast = op.type == "Cast" and op.outputs[0].dtype in (tf.int32, tf.int64)
    return is_wide_cast or op.type == "Identity"


def _only_adds_axes(op: tf.Operation, plan: Plan) -> bool:
    """Tells whether a slice is like `x[:, None]`."""
    strides = _numbers(op.inputs[3], plan) or [0]
    takes_all = (
        op.get_attr("begin_mask") & op.get_attr("end_mask") & ~op.get_attr("shrink_axis_mask")
    )
    harmless = takes_all | op.get_attr("new_axis_mask") | op.get_attr("ellipsis_mask")
    return set(strides) == {1} and harmless == 2 ** len(strides) - 1


def _are_ones(tensor: tf.Tensor, plan: Plan) -> bool:
    if tensor.op.type == "Fill":
        return _numbers(tensor.op.inputs[1], plan) == [1]
    return tensor.op.type == "Const" and bool((tf.get_static_value(tensor) == 1).all())


def _numbers(tensor: tf.Tensor, plan: Plan) -> list[int] | None:
    return sizes.integers(plan.info(tensor).value)


@rule("UnsortedSegmentSum")
def gradient_of_batch_gather(node: Node) -> OpPlan | None:
    """In a batched gather's gradient, each index has the offset of its own row added to it.

    A replica checks as it runs that nothing but zeros is meant for another's rows.
    """
    shard, ids = node.shard(1), node.op.inputs[1]
    segments = sizes.as_length(node.sizes(2)[0], shard.division)
    if shard.axis or shard.blocks > 1 or not segments or not _has_row_offsets(ids):
        return None
    if node.rank(1) != 1 or not same_cut(node.plan.info(ids.op.inputs[0]).placement, shard):
        return None

    def lower(local: LocalOp) -> list[tf.Tensor]:
        (values, ids, count), rows = local.inputs, local.rows(shard)
        first = rows.per_row(tf.cast(count, tf.int32)) * rows.local_start
        ids -= tf.cast(first, ids.dtype)
        is_inside = (ids >= 0) & (ids < tf.cast(count, ids.dtype))
        is_zero = tf.reduce_all(values == 0, tf.range(1, tf.rank(values)))
        message = (
            f"{local.op.name} adds values to the segments of other rows. If it is the gradient of "
            "a gather with batch_dims, keep that gather's indices in range. If it is a segment sum "
            "of your own, pass its ids through tf.identity."
        )
        ids = checked(tf.where(is_inside, ids, -1), tf.reduce_all(is_inside | is_zero), message)
        return local.copy([values, ids, count])

    return OpPlan([shard, shard, LocalSize(0, shard.division)], [Shard(0, segments)], lower)


def _has_row_offsets(ids: tf.Tensor) -> bool:
    """Tells whether the ids are those of a gather with `batch_dims`, plus an offset for each."""
    if ids.op.type != "Reshape":
        return False
    indices, added = ids.op.inputs[0], 0
    while indices.op.type == "AddV2" and _is_scaled_range(indices.op.inputs[1]):
        indices, added = indices.op.inputs[0], added + 1
        gathers = (op for op in indices.consumers() if op.type == "GatherV2")
        from_the_end = added - (indices.shape.rank or 0)
        if any(op.get_attr("batch_dims") in (added, from_the_end) for op in gathers):
            return True
    return False


def _is_scaled_range(offsets: tf.Tensor) -> bool:
    """Tells whether the tensor is `tf.reshape(tf.range(...) * size, ...)`."""
    scaled = offsets.op.inputs[0].op if offsets.op.type == "Reshape" else None
    return scaled is not None and scaled.type == "Mul" and scaled.inputs[0].op.type == "Range"
