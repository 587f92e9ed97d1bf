"""Ops that write a matrix's main diagonal, as for the labels `tf.eye(rows)` of in-batch scores."""

import tensorflow as tf

from strategy_utils.partition.placements import REPLICATE, Shard
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.row_range import size_of
from strategy_utils.partition.rules.registry import Node, NotKnown, rule


def _rows_of(node: Node) -> Shard:
    """Returns the cut of the first input or of the output, if that is a plain one of its rows."""
    shard = node.wanted or node.shard(0)
    if shard.axis or shard.blocks > 1 or shard.length.factor != 1:
        raise NotKnown
    return shard


def _is_on_diagonal(local: LocalOp, shard: Shard, columns: tf.Tensor | int) -> tf.Tensor:
    rows = local.rows(shard)
    return tf.equal(rows.local_start + tf.range(rows.local_count)[:, None], tf.range(columns))


@rule("MatrixDiagV3")
def diagonal_matrix(node: Node) -> OpPlan | None:
    """Row `i` has entry `i` of the vector in column `i`, and the padding in all others."""
    shard = _rows_of(node)
    if node.rank(0) != 1 or [node.numbers(i) for i in (1, 2, 3)] != [[0], [-1], [-1]]:
        return None

    def lower(local: LocalOp) -> list[tf.Tensor]:
        is_on_diagonal = _is_on_diagonal(local, shard, local.rows(shard).total)
        return [tf.where(is_on_diagonal, local.inputs[0][:, None], local.inputs[4])]

    return OpPlan([shard, *[REPLICATE] * 4], [shard], lower)


@rule("MatrixSetDiagV3")
def with_diagonal(node: Node) -> OpPlan | None:
    """Row `i` gets entry `i` of the vector in column `i`, if the matrix has that column."""
    shard = _rows_of(node)
    if node.rank(0) != 2 or node.rank(1) != 1 or node.numbers(2) != [0]:
        return None

    by_row = node.placement(1) == shard

    def lower(local: LocalOp) -> list[tf.Tensor]:
        matrix, diagonal, _ = local.inputs
        columns = size_of(matrix, 1)
        spare = columns - size_of(diagonal, 0)
        entries = diagonal[:, None] if by_row else tf.pad(diagonal, [[0, spare]])
        return [tf.where(_is_on_diagonal(local, shard, columns), entries, matrix)]

    return OpPlan([shard, shard if by_row else REPLICATE, REPLICATE], [shard], lower)
