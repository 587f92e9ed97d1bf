"""Ops that give a tensor's shape. They give the whole tensor's, as on one device."""

import functools

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils.partition import sizes
from strategy_utils.partition.mesh import with_entry
from strategy_utils.partition.placements import REPLICATE, Placement, Shard, needs_combining
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.rules.registry import Node, rule


@rule("Shape ShapeN Size Rank")
def shape(node: Node) -> OpPlan:
    """A replica's tensor has the whole one's shape, but for a sharded axis, which is scaled up."""
    op = node.op
    wanted = [REPLICATE if needs_combining(info.placement) else None for info in node.infos]

    def lower(local: LocalOp) -> list[tf.Tensor]:
        results = []
        for x, info, traced in zip(local.inputs, node.infos, op.outputs, strict=True):
            held, known = info.placement, sizes.entries(node.plan.info(traced).value)
            result = (tf.size if op.type == "Size" else tf.shape)(x, out_type=traced.dtype)
            if isinstance(held, Shard) and x.dtype != tf.variant and op.type == "Size":
                rows = local.rows(held)
                count = tf.cast(tf.maximum(rows.local_count, 1), result.dtype)
                result = result // count * tf.cast(rows.total, result.dtype)
            elif x.dtype != tf.variant:
                result = whole_shape(local, result, known, held)
            results.append(result)
        return results

    has_shard = op.type != "Rank" and any(isinstance(x.placement, Shard) for x in node.infos)
    return OpPlan(wanted, [REPLICATE] * len(op.outputs), lower if has_shard else LocalOp.copy)


def whole_shape(
    local: LocalOp, shape: tf.Tensor, known: list[sizes.Size] | None, placement: Placement
) -> tf.Tensor:
    """Returns the shape of a whole tensor, given that of what the replica holds."""
    if not isinstance(placement, Shard):
        return shape
    return with_entry(
        shape, known, placement.axis, functools.partial(_whole_size, local, placement)
    )


def _whole_size(local: LocalOp, shard: Shard, size: Count) -> Count:
    rows = local.rows(shard)
    if shard.length.factor:
        return rows.total * shard.length.factor
    return tf.minimum(size, 0) + rows.per_row(tf.maximum(size, 0)) * rows.total  # It may be -1.
