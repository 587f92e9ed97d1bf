"""The labels of the axes of slices, gathers and scatters."""

import tensorflow as tf

from strategy_utils.training.planning import sizes
from strategy_utils.training.planning.labels import (
    Axes,
    NotKnown,
    ShapeArgument,
    all_but,
    numbers_of,
    rank_of,
    sizes_of,
)
from strategy_utils.training.planning.placements import Fact, Length

# Sums into more segments than this cost more to exchange than the rows that they come from.
_MOST_SEGMENT_VALUES = 1 << 16


def of_slice(op: tf.Operation, facts: list[Fact]) -> Axes:
    shape = sizes.shape_of(op.inputs[0], facts[0]) or []
    undoes_concat = op.inputs[1].op.type == "ConcatOffset"  # It takes all of each other axis.

    def takes_all(axis: int, size: sizes.Size) -> bool:
        is_same = size in (shape[axis], op.inputs[0].shape[axis]) and _is_known(size)
        return undoes_concat or size == -1 or is_same

    limits = zip(range(len(shape)), sizes_of(facts[1]), sizes_of(facts[2]), strict=False)
    labels = [
        axis if begin == 0 and takes_all(axis, size) else None for axis, begin, size in limits
    ]
    return Axes([labels, (), ShapeArgument(labels)], [labels])


def _is_known(size: sizes.Size) -> bool:
    return size.factor is not None if isinstance(size, Length) else size is not None


def of_strided_slice(op: tf.Operation, facts: list[Fact]) -> Axes:
    """An axis is kept if all of it is taken, as by `:` or `...`."""
    is_gradient = op.type == "StridedSliceGrad"
    rank = len(sizes_of(facts[0])) if is_gradient else rank_of(op.inputs[0])
    begins, strides = sizes_of(facts[1]), sizes_of(facts[3])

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


def of_gather(op: tf.Operation, facts: list[Fact]) -> Axes:
    rank, shared = rank_of(op.inputs[1]), op.get_attr("batch_dims")
    if op.type == "ResourceGather":
        if shared:
            raise NotKnown
        return Axes([(), range(rank)], [range(rank)])
    shared += rank if shared < 0 else 0
    table_rank = rank_of(op.inputs[0])
    axis = numbers_of(facts[2])[0] % table_rank
    own = [("index", place) for place in range(shared, rank)]
    table = all_but(table_rank, [axis])
    return Axes([table, [*range(shared), *own]], [[*table[:axis], *own, *table[axis + 1 :]]])


def of_gather_nd(op: tf.Operation, facts: list[Fact]) -> Axes:
    kept = range(rank_of(op.inputs[1]) - 1)
    return Axes([(), kept], [kept])


def of_sum_into_segments(op: tf.Operation, facts: list[Fact]) -> Axes:
    count = op.outputs[0].shape.num_elements()
    if count is None or count > _MOST_SEGMENT_VALUES:
        raise NotKnown
    if op.type == "ScatterNd":
        return Axes([range(rank_of(op.inputs[0]) - 1)] * 2, [()])
    return Axes([range(rank_of(op.inputs[1]))] * 2, [()])
