"""Ops that rearrange, join, pad or repeat values, and keep the axes that they do not name."""

from strategy_utils.partition.rules.labels import (
    ANY_RANK,
    Axes,
    ShapeArgument,
    all_but,
    broadcasting,
    labelled,
)
from strategy_utils.partition.rules.registry import Node, NotKnown


@labelled("ConcatV2")
def concatenate(node: Node) -> Axes:
    """Every axis but the joined one is the same in all inputs."""
    labels = all_but(node.rank(0), node.numbers(-1))
    return Axes([labels] * (len(node.infos) - 1), [labels])


@labelled("Split SplitV")
def split(node: Node) -> Axes:
    """Every axis but the split one is the same in all outputs."""
    value, axis = (1, 0) if node.op.type == "Split" else (0, 2)
    labels = all_but(node.rank(value), node.numbers(axis))
    return Axes([*[()] * value, labels], [labels] * len(node.op.outputs))


@labelled("ExpandDims Pack OneHot")
def new_axis(node: Node) -> Axes:
    """The output has the axes of the input, and one more."""
    op, rank = node.op, node.rank(0)
    axis = node.numbers(1)[0] if op.type == "ExpandDims" else op.get_attr("axis")
    labels: list[int | None] = list(range(rank))
    labels.insert(axis % (rank + 1), None)
    return Axes([range(rank)] * (len(op.inputs) if op.type == "Pack" else 1), [labels])


@labelled("Squeeze Unpack")
def fewer_axes(node: Node) -> Axes:
    """The outputs have the axes of the input, but for those that the op names."""
    op = node.op
    dropped = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    if not dropped:  # Every axis of size 1, which a replica's rows may be.
        raise NotKnown
    labels = all_but(node.rank(0), dropped)
    return Axes([labels], [[axis for axis in labels if axis is not None]] * len(op.outputs))


@labelled("Transpose ConjugateTranspose")
def transpose(node: Node) -> Axes:
    """The output has the axes of the input, in another order."""
    order = node.numbers(1)
    return Axes([range(len(order))], [[axis % len(order) for axis in order]])


@labelled("Pad PadV2 MirrorPad MirrorPadGrad")
def pad(node: Node) -> Axes:
    """An axis that gets no padding is kept."""
    amounts = node.sizes(1)
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    labels = [axis if pair == (0, 0) else None for axis, pair in enumerate(pairs)]
    return Axes([labels], [labels])


@labelled("Tile")
def tile(node: Node) -> Axes:
    """An axis that is not repeated is kept. One of size 1 is repeated as often as a shard needs."""
    counts = node.sizes(1)
    shape = node.op.inputs[0].shape.with_rank(len(counts))
    kept = [axis if count == 1 else None for axis, count in enumerate(counts)]
    made = [axis if shape[axis] == 1 and count != 1 else None for axis, count in enumerate(counts)]
    return Axes([kept, ShapeArgument(made)], [range(len(counts))])


@labelled("Fill")
def fill(node: Node) -> Axes:
    """All entries are the same, so a shard is a smaller fill."""
    return Axes([ShapeArgument(ANY_RANK)], [ANY_RANK])


@labelled("BroadcastTo")
def broadcast_to(node: Node) -> Axes:
    """Each axis of the input is kept, or has size 1 and is repeated as often as a shard needs."""
    labels = broadcasting(len(node.sizes(1)))
    return Axes([broadcasting(node.rank(0)), ShapeArgument(labels)], [labels])
