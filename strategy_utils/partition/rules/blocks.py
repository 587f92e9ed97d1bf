"""Joining shards along their sharded axis, and taking them apart again.

A replica joins what it has. The result is a shard in several blocks, as when two views of a batch
go through one encoder. A cut between two blocks is the same cut on every replica.
"""

import math

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import REPLICATE, Length, LocalSize, Shard, Wanted
from strategy_utils.partition.plan import OpPlan
from strategy_utils.partition.rules.registry import Node, NotKnown, rule


def _block_factor(shard: Shard) -> int:
    """Returns the entries for each row in one block."""
    if not shard.length.factor or shard.length.factor % shard.blocks:
        raise NotKnown
    return shard.length.factor // shard.blocks


def _blocks_in(size: sizes.Size, shard: Shard) -> int:
    """Returns how many of the shard's blocks make up the size, which must be a whole number."""
    length = Length(shard.division, 0) if size == 0 else sizes.as_length(size, shard.division)
    if length is None or length.factor is None or length.factor % _block_factor(shard):
        raise NotKnown
    return length.factor // _block_factor(shard)


def _with_blocks(shard: Shard, count: int) -> Shard:
    if count < 1:
        raise NotKnown
    return Shard(shard.axis, Length(shard.division, _block_factor(shard) * count), count)


@rule("ConcatV2")
def join_blocks(node: Node) -> OpPlan | None:
    """Each input is a whole number of blocks of one size, so the output's blocks are theirs."""
    count = len(node.infos) - 1
    axis = node.numbers(-1)[0] % node.rank(0)
    shards = [x.placement for x in node.infos if isinstance(x.placement, Shard)]
    if not shards or any(shard.axis != axis for shard in shards):
        return None
    parts = [
        _with_blocks(shards[0], _blocks_in(node.shape(i)[axis], shards[0])) for i in range(count)
    ]
    return OpPlan([*parts, REPLICATE], [_with_blocks(shards[0], sum(x.blocks for x in parts))])


@rule("Tile")
def repeat_blocks(node: Node) -> OpPlan | None:
    """Repeating the sharded axis repeats its blocks."""
    shard = node.shard(0)
    count = node.sizes(1)[shard.axis]
    if not isinstance(count, int) or count < 2:
        return None
    return OpPlan([shard, REPLICATE], [_with_blocks(shard, shard.blocks * count)])


@rule("Split")
def split_between_blocks(node: Node) -> OpPlan | None:
    """Each output is a whole number of blocks."""
    shard, count = node.shard(1), len(node.op.outputs)
    if node.numbers(0)[0] % node.rank(1) != shard.axis or shard.blocks % count:
        return None
    return OpPlan([REPLICATE, shard], [_with_blocks(shard, shard.blocks // count)] * count)


@rule("Slice")
def slice_between_blocks(node: Node) -> OpPlan | None:
    """The slice begins and ends between blocks, so each replica takes its share of both numbers."""
    shard = node.shard(0)
    begin, size = node.sizes(1)[shard.axis], node.sizes(2)[shard.axis]
    first = _blocks_in(begin, shard)
    count = shard.blocks - first if size == -1 else _blocks_in(size, shard)
    local = LocalSize(shard.axis, shard.division)
    return OpPlan([shard, local, local], [_with_blocks(shard, count)]) if shard.blocks > 1 else None


@rule("StridedSlice StridedSliceGrad")
def range_of_blocks(node: Node) -> OpPlan | None:
    """`x[a:b]` takes whole blocks of the first axis, and its gradient pads with whole blocks."""
    op, is_gradient = node.op, node.op.type == "StridedSliceGrad"
    shard = node.shard(4 if is_gradient else 0)

    def has(mask: str) -> bool:
        return bool(op.get_attr(f"{mask}_mask") & 1)

    if (
        shard.axis
        or any(map(has, ("ellipsis", "new_axis", "shrink_axis")))
        or node.sizes(3)[:1] != [1]
    ):
        return None
    whole = _with_blocks(shard, _blocks_in(node.sizes(0)[0], shard)) if is_gradient else shard
    first = 0 if has("begin") else _blocks_in(node.sizes(1)[0], shard)
    end = whole.blocks if has("end") else min(_blocks_in(node.sizes(2)[0], shard), whole.blocks)
    part, local = _with_blocks(shard, end - first), LocalSize(0, shard.division)
    limits: list[Wanted] = [REPLICATE if has(mask) else local for mask in ("begin", "end")]
    if part.blocks == whole.blocks and has("end"):
        return None
    if is_gradient:
        return OpPlan([local, *limits, REPLICATE, part], [whole])
    return OpPlan([whole, *limits, REPLICATE], [part])


@rule("SpaceToBatchND BatchToSpaceND")
def between_space_and_batch(node: Node) -> OpPlan | None:
    """A dilated convolution has one block of the first axis for each offset in the image."""
    shard, count = node.shard(0), math.prod(node.numbers(1))
    to_batch = node.op.type == "SpaceToBatchND"
    if shard.axis or (not to_batch and shard.blocks % count):
        return None
    blocks = shard.blocks * count if to_batch else shard.blocks // count
    return OpPlan([shard, REPLICATE, REPLICATE], [_with_blocks(shard, blocks)])
