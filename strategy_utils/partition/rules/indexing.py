"""Slices, gathers and scatters."""

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import REPLICATE, LocalSize
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.row_range import checked, size_of
from strategy_utils.partition.rules import row_numbers  # noqa: F401  Its rules come first.
from strategy_utils.partition.rules.labels import (
    Axes,
    ShapeArgument,
    all_but,
    labelled,
)
from strategy_utils.partition.rules.registry import Node, NotKnown, rule

# Sums into more segments than this cost more to exchange than the rows that they come from.
_MOST_SEGMENT_VALUES = 1 << 16


@labelled("Slice")
def slice_of_other_axes(node: Node) -> Axes:
    """An axis is kept if the slice is known to take all of it."""
    static = node.op.inputs[0].shape
    limits = enumerate(zip(node.shape(0), node.sizes(1), node.sizes(2), strict=True))
    labels = [
        axis
        if begin == 0 and (size == -1 or any(sizes.are_equal(size, x) for x in (old, static[axis])))
        else None
        for axis, (old, begin, size) in limits
    ]
    return Axes([labels, (), ShapeArgument(labels)], [labels])


@rule("Slice")
def gradient_of_concatenation(node: Node) -> OpPlan | None:
    """A slice that undoes a concatenation takes all of each other axis, which is checked."""
    shard, offsets = node.shard(0), node.op.inputs[1].op
    if offsets.type != "ConcatOffset":
        return None
    joined = sizes.integers(node.plan.info(offsets.inputs[0]).value)
    if joined is None or joined[0] % node.rank(0) == shard.axis:
        return None

    def lower(local: LocalOp) -> list[tf.Tensor]:
        x, begin, size = local.inputs
        takes_all = tf.equal(tf.cast(size[shard.axis], tf.int32), size_of(x, shard.axis))
        size = checked(size, takes_all, f"{local.op.name} must take all rows, and takes", size)
        return local.copy([x, begin, size])

    return OpPlan([shard, REPLICATE, LocalSize(shard.axis, shard.division)], [shard], lower)


@labelled("StridedSlice StridedSliceGrad")
def strided_slice(node: Node) -> Axes:
    """An axis is kept if all of it is taken, as by `:` or `...`."""
    op, is_gradient = node.op, node.op.type == "StridedSliceGrad"
    rank = len(node.sizes(0)) if is_gradient else node.rank(0)
    begins, strides = node.sizes(1), node.sizes(3)

    def has(mask: str, place: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> place & 1)

    places = range(len(strides))
    named = sum(not has("ellipsis", place) and not has("new_axis", place) for place in places)
    whole: list[int | None] = []
    sliced: list[int | None] = []
    for place in places:
        if has("ellipsis", place):
            skipped = range(len(whole), len(whole) + rank - named)
            whole, sliced = [*whole, *skipped], [*sliced, *skipped]
        elif has("new_axis", place):
            sliced.append(None)
        elif has("shrink_axis", place):
            whole.append(None)
        else:
            from_start = has("begin", place) or begins[place] == 0
            is_kept = from_start and has("end", place) and strides[place] == 1
            sliced.append(len(whole) if is_kept else None)
            whole.append(sliced[-1])
    rest = range(len(whole), rank)
    whole, sliced = [*whole, *rest], [*sliced, *rest]
    if is_gradient:
        return Axes([ShapeArgument(whole), (), (), (), sliced], [whole])
    return Axes([whole], [sliced])


@labelled("GatherV2 ResourceGather")
def gather(node: Node) -> Axes:
    """Each index is looked up by itself, for each index of the table's other axes."""
    rank, shared = node.rank(1), node.op.get_attr("batch_dims")
    if node.op.type == "ResourceGather":
        if shared:
            raise NotKnown
        return Axes([(), range(rank)], [range(rank)])
    shared += rank if shared < 0 else 0
    axis = node.numbers(2)[0] % node.rank(0)
    of_indices = [("index", place) for place in range(shared, rank)]
    table = all_but(node.rank(0), [axis])
    result = [*table[:axis], *of_indices, *table[axis + 1 :]]
    return Axes([table, [*range(shared), *of_indices]], [result])


@labelled("GatherNd")
def gather_nd(node: Node) -> Axes:
    """Each vector of indices is looked up by itself, in the whole table."""
    kept = range(node.rank(1) - 1)
    return Axes([(), kept], [kept])


@labelled("UnsortedSegmentSum ScatterNd")
def sum_into_segments(node: Node) -> Axes:
    """Each slice is added to its segment by itself, and entry by entry."""
    op, is_scatter = node.op, node.op.type == "ScatterNd"
    count, rank = (
        op.outputs[0].shape.num_elements(),
        node.rank(0) - 1 if is_scatter else node.rank(1),
    )
    is_small = count is not None and count <= _MOST_SEGMENT_VALUES
    has_numbers = op.outputs[0].dtype not in (tf.string, tf.bool)  # No others make partial sums.
    summed = range(rank) if is_small and has_numbers else [None] * rank
    if is_scatter:
        return Axes([summed, summed], [()])
    in_slice = range(rank, node.rank(0))
    return Axes([[*summed, *in_slice], summed], [[None, *in_slice]])
