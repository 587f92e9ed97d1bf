"""Random ops whose first input is the shape of their output."""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.partition.effects import has_seeds
from strategy_utils.partition.mesh import with_entry
from strategy_utils.partition.placements import REPLICATE, Length, LocalSize, Shard, Wanted
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.rules.registry import Node, NotKnown, rule

_COUNTED = ("StatelessRandomUniformV2", "StatelessRandomNormalV2")
STATELESS_DRAWS = (
    *_COUNTED,
    *("StatelessTruncatedNormalV2", "StatelessRandomUniformIntV2", "StatelessRandomPoisson"),
    *("StatelessRandomUniformFullIntV2", "StatelessRandomGammaV3", "StatelessRandomBinomial"),
)
_MOST_BLOCKS = 8
_MANY = 1 << 12  # Values. A smaller mask is drawn once, and kept for every pass.


def _shard_of_draw(node: Node) -> Shard:
    lengths = (Shard(axis, x) for axis, x in enumerate(node.sizes(0)) if isinstance(x, Length))
    if shard := node.wanted or next(lengths, None):
        return shard
    raise NotKnown


@rule(_COUNTED)
def part_of_counted_draw(node: Node) -> OpPlan | None:
    """A replica draws only its shard, since Philox can start at any block of its stream."""
    shard = _shard_of_draw(node)
    if shard.axis or shard.blocks > _MOST_BLOCKS or not node.op.inputs[0].shape.is_fully_defined():
        return None
    wanted: list[Wanted] = [LocalSize(0, shard.division), REPLICATE, REPLICATE, REPLICATE]
    return OpPlan(wanted, [shard], functools.partial(_draw_from_counter, shard))


def _draw_from_counter(shard: Shard, local: LocalOp) -> list[tf.Tensor]:
    (shape, key, counter, algorithm), rows = local.inputs, local.rows(shard)
    if local.mesh.group.is_tpu:  # XLA lays a draw out otherwise, so each core takes another key.
        other = tf.bitcast(key, tf.int64) ^ tf.cast(local.mesh.group.index, tf.int64)
        return local.copy([shape, tf.bitcast(other, key.dtype), counter, algorithm])
    # Sizes stay in 32 bits, which a GPU keeps on the host, where a shape is needed.
    static = tf.get_static_value(shape)
    sizes = tf.unstack(tf.cast(shape, tf.int32)) if static is None else static.tolist()
    size = math.prod(sizes) // shard.blocks
    per_row, in_block = rows.per_row(size), 2 if local.op.outputs[0].dtype == tf.float64 else 4
    words = tf.bitcast(counter, tf.int64)[:2]  # A GPU would unstack them on the host.
    parts = []
    for block in range(shard.blocks):
        first_row = block * rows.total + rows.local_start
        offset = tf.cast(first_row, tf.int64) * tf.cast(per_row, tf.int64) // in_block
        moved = words + offset * [1, 0]
        carry = tf.cast((words < 0) & (moved >= 0), tf.int64)[:1]
        skipped = (first_row % in_block) * (per_row % in_block) % in_block
        counter = tf.bitcast(moved + carry * [0, 1], counter.dtype)
        (flat,) = local.copy([tf.cast([skipped + size], shape.dtype), key, counter, algorithm])
        parts.append(flat[skipped:])
    return [tf.reshape(tf.concat(parts, 0), shape)]


@rule(STATELESS_DRAWS)
def cut_of_stateless_draw(node: Node) -> OpPlan:
    """Each replica makes the draw that one device would, and takes its shard."""
    return OpPlan([REPLICATE] * len(node.infos), [_shard_of_draw(node)], cuts_outputs=True)


@rule("RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal")
def stateful_draw(node: Node) -> OpPlan:
    """The values are independent, so any stream may give a shard, as long as no two share theirs.

    The replicas have one seed, and each takes its shard of the same draw. For a mask, such as that
    of Keras 2's dropout, each has a stream of its own instead, which is less work.
    """
    shard, op = _shard_of_draw(node), node.op

    def lower(local: LocalOp) -> list[tf.Tensor]:
        (shape, *rest), rows, group = local.inputs, local.rows(shard), local.mesh.group
        if not _is_mask(op) and not group.is_tpu:
            return [rows.cut(local.copy()[0], shard.axis, shard.blocks)]
        shape = with_entry(shape, node.sizes(0), shard.axis, rows.local_size)
        if group.is_tpu or not has_seeds(op):  # Each replica has a stream of its own already.
            return local.copy([shape, *rest])
        seed = tf.compat.v1.AttrValue(i=op.get_attr("seed2") + (group.index << 32))
        return local.copy([shape, *rest], seed2=seed)

    return OpPlan([REPLICATE] * len(node.infos), [shard], lower)


def _is_mask(draw: tf.Operation) -> bool:
    return all(user.type == "GreaterEqual" for user in draw.outputs[0].consumers())


def copy_with_repeatable_mask(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Copies an op. A large mask's stateful draw becomes that of a key, from which it follows.

    So each pass can draw a micro-batch's part of it again, and the whole need not be kept.
    """
    is_large = op.type == "RandomUniform" and (op.outputs[0].shape.num_elements() or _MANY) >= _MANY
    if not is_large or not _is_mask(op):
        return graphs.copy_op(op, inputs)
    seeds = {name: op.get_attr(name) for name in ("seed", "seed2")}
    low, high = (tf.constant(x, tf.int64) for x in (0, tf.int64.max))
    key = tf.bitcast(
        tf.raw_ops.RandomUniformInt(shape=[1], minval=low, maxval=high, **seeds), tf.uint64
    )
    return tf.raw_ops.StatelessRandomUniformV2(
        shape=inputs[0],
        key=key,
        counter=tf.constant([0, 0], tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=op.outputs[0].dtype,
    ).op
