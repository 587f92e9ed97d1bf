"""For each kind of op, the labels of its axes: see `labels.py`."""

from collections.abc import Callable, Hashable

import tensorflow as tf

from strategy_utils.training.planning import indexing, op_kinds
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

_ANY_RANK = range(16)


def axes_of(op: tf.Operation, facts: list[Fact]) -> Axes | None:
    """None if the op is not known to keep any axis apart."""
    rule = _RULES.get(op.type)
    try:
        return rule(op, facts) if rule else None
    except NotKnown:
        return None


def _from_the_end(rank: int) -> range:
    """Labels that line up as in broadcasting."""
    return range(-rank, 0)


def _unary(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([_ANY_RANK], [_ANY_RANK])


def _elementwise(op: tf.Operation, facts: list[Fact]) -> Axes:
    ranks = list(map(rank_of, op.inputs))
    return Axes(list(map(_from_the_end, ranks)), [_from_the_end(max(ranks))])


def _bitcast(op: tf.Operation, facts: list[Fact]) -> Axes:
    """Between types of different sizes, it adds or drops a last axis."""
    kept = range(min(rank_of(op.inputs[0]), rank_of(op.outputs[0])))
    return Axes([kept], [kept])


def _bincount(op: tf.Operation, facts: list[Fact]) -> Axes:
    if rank_of(op.inputs[0]) != 2:
        raise NotKnown
    return Axes([[0], (), [0] if rank_of(op.inputs[2]) == 2 else ()], [[0]])


def _cudnn(op: tf.Operation, facts: list[Fact]) -> Axes:
    """Sequences and states have the examples on the same axis. A GRU has scalars for one state."""
    rows: list[int | None] = [None, 0] if op.get_attr("time_major") else [0]
    cell = rows if op.get_attr("rnn_mode") == b"lstm" else None
    given = [rows, rows, cell or (), (), [0]]
    if op.type == "CudnnRNNV3":
        return Axes(given, [rows, rows, cell, None, None])
    return Axes([*given, *[rows, rows, cell or ()] * 2], [rows, rows, cell, ()])


def _reverse_sequence(op: tf.Operation, facts: list[Fact]) -> Axes:
    axis = op.get_attr("batch_dim")
    labels = [*[None] * axis, axis]
    return Axes([labels, [axis]], [labels])


def _select(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([range(rank_of(op.inputs[0])), _ANY_RANK, _ANY_RANK], [_ANY_RANK])


def _table_lookup(op: tf.Operation, facts: list[Fact]) -> Axes:
    if rank_of(op.inputs[2]):  # The default, which may have a value for each key.
        raise NotKnown
    return Axes([(), _ANY_RANK], [_ANY_RANK])


def _on_last_axes(op: tf.Operation, facts: list[Fact]) -> Axes:
    kept = range(rank_of(op.inputs[0]) - op_kinds.ON_LAST_AXES[op.type])
    return Axes([kept] * (2 if op.type == "MatrixSolve" else 1), [kept] * len(op.outputs))


def _by_first_axis(op: tf.Operation, facts: list[Fact]) -> Axes:
    if op.type in op_kinds.NORMALISING and op.get_attr("is_training"):
        raise NotKnown
    if op.type == "MaxPoolWithArgmax" and op.get_attr("include_batch_in_index"):
        raise NotKnown
    if "Pool" in op.type and op.get_attr("ksize")[0] != 1:
        raise NotKnown
    inputs, outputs = (op_kinds.BY_FIRST_AXIS | op_kinds.NORMALISING)[op.type].split(":")
    if inputs[0] == "s" and len(sizes_of(facts[0])) < 4:  # It may give the image's size alone.
        raise NotKnown
    given = {"r": [0], "s": ShapeArgument([0]), ".": ()}
    made = {"r": [0], "+": (), ".": None}
    return Axes([given[letter] for letter in inputs], [made[letter] for letter in outputs])  # type: ignore[misc]


def _channel(op: tf.Operation) -> int:
    return 1 if op.get_attr("data_format") == b"NCHW" else -1


def _bias_add(op: tf.Operation, facts: list[Fact]) -> Axes:
    labels = all_but(rank_of(op.inputs[0]), [_channel(op)])
    return Axes([labels], [labels])


def _bias_gradient(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([all_but(rank_of(op.inputs[0]), [_channel(op)])], [()])


def _matrix_product(op: tf.Operation, facts: list[Fact]) -> Axes:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    inputs = [
        [*_from_the_end(rank_of(x) - 2), *(reversed(own) if op.get_attr(flag) else own)]
        for x, own, flag in zip(op.inputs, ("ik", "kj"), flags, strict=True)
    ]
    return Axes(inputs, [[*_from_the_end(max(map(len, inputs)) - 2), *"ij"]])


def _einsum(op: tf.Operation, facts: list[Fact]) -> Axes:
    def labels(term: str, extra: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        found = [*before, *_from_the_end(extra), *after]
        if len(set(found)) < len(found):  # A diagonal.
            raise NotKnown
        return found

    given, result = op.get_attr("equation").decode().split("->")
    terms = given.split(",")
    extras = [rank_of(x) - len(t.replace("...", "")) for x, t in zip(op.inputs, terms, strict=True)]
    return Axes(list(map(labels, terms, extras)), [labels(result, max(extras))])


def _reduction(op: tf.Operation, facts: list[Fact]) -> Axes:
    rank = rank_of(op.inputs[0])
    kept = all_but(rank, numbers_of(facts[1]))
    keeps_axes = op.type in op_kinds.REDUCTIONS and op.get_attr("keep_dims")
    result = kept if keeps_axes else [axis for axis in kept if axis is not None]
    return Axes([range(rank) if op.type in op_kinds.REDUCTIONS else kept], [result])


def _along_axes(op: tf.Operation, facts: list[Fact]) -> Axes:
    """Its last input names the axes that it acts on."""
    labels = all_but(rank_of(op.inputs[0]), numbers_of(facts[-1]))
    return Axes([labels] * (len(op.inputs) - 1 if op.type == "ConcatV2" else 1), [labels])


def _split(op: tf.Operation, facts: list[Fact]) -> Axes:
    if op.type == "Split":
        labels = all_but(rank_of(op.inputs[1]), numbers_of(facts[0]))
        return Axes([(), labels], [labels] * len(op.outputs))
    labels = all_but(rank_of(op.inputs[0]), numbers_of(facts[2]))
    return Axes([labels], [labels] * len(op.outputs))


def _with_new_axis(rank: int, axis: int) -> list[int | None]:
    labels: list[int | None] = list(range(rank))
    labels.insert(axis % (rank + 1), None)
    return labels


def _new_axis(op: tf.Operation, facts: list[Fact]) -> Axes:
    rank = rank_of(op.inputs[0])
    axis = numbers_of(facts[1])[0] if op.type == "ExpandDims" else op.get_attr("axis")
    count = len(op.inputs) if op.type == "Pack" else 1
    return Axes([range(rank)] * count, [_with_new_axis(rank, axis)])


def _fewer_axes(op: tf.Operation, facts: list[Fact]) -> Axes:
    dropped = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    if not dropped:  # Every axis of size 1, which a replica's rows may be.
        raise NotKnown
    labels = all_but(rank_of(op.inputs[0]), dropped)
    return Axes([labels], [[axis for axis in labels if axis is not None]] * len(op.outputs))


def _transpose(op: tf.Operation, facts: list[Fact]) -> Axes:
    order = numbers_of(facts[1])
    return Axes([range(len(order))], [[axis % len(order) for axis in order]])


def _pad(op: tf.Operation, facts: list[Fact]) -> Axes:
    amounts = sizes_of(facts[1])
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    labels = [axis if pair == (0, 0) else None for axis, pair in enumerate(pairs)]
    return Axes([labels], [labels])


def _tile(op: tf.Operation, facts: list[Fact]) -> Axes:
    counts, shape = sizes_of(facts[1]), op.inputs[0].shape.with_rank(len(sizes_of(facts[1])))
    kept = [axis if count == 1 else None for axis, count in enumerate(counts)]
    made = [
        axis if shape[axis] == 1 and isinstance(count, Length) else None
        for axis, count in enumerate(counts)
    ]
    return Axes([kept, ShapeArgument(made)], [range(len(counts))])


def _fill(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([ShapeArgument(_ANY_RANK)], [_ANY_RANK])


def _broadcast_to(op: tf.Operation, facts: list[Fact]) -> Axes:
    labels = _from_the_end(len(sizes_of(facts[1])))
    return Axes([_from_the_end(rank_of(op.inputs[0])), ShapeArgument(labels)], [labels])


_RULES: dict[str, Callable[[tf.Operation, list[Fact]], Axes]] = {
    **dict.fromkeys(op_kinds.UNARY | {"EnsureShape", "PlaceholderWithDefault"}, _unary),
    **dict.fromkeys(op_kinds.ELEMENTWISE, _elementwise),
    **dict.fromkeys(op_kinds.ON_LAST_AXES, _on_last_axes),
    **dict.fromkeys(op_kinds.BY_FIRST_AXIS | op_kinds.NORMALISING, _by_first_axis),
    **dict.fromkeys(op_kinds.REDUCTIONS | {"ArgMax", "ArgMin"}, _reduction),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matrix_product),
    **dict.fromkeys(("ConcatV2", "ReverseV2", "Roll"), _along_axes),
    **dict.fromkeys(("Cumsum", "Cumprod", "CumulativeLogsumexp"), _along_axes),
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("ExpandDims", "Pack", "OneHot"), _new_axis),
    **dict.fromkeys(("Squeeze", "Unpack"), _fewer_axes),
    **dict.fromkeys(("Transpose", "ConjugateTranspose"), _transpose),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad", "MirrorPadGrad"), _pad),
    **dict.fromkeys(("StridedSlice", "StridedSliceGrad"), indexing.of_strided_slice),
    **dict.fromkeys(("GatherV2", "ResourceGather"), indexing.of_gather),
    **dict.fromkeys(("UnsortedSegmentSum", "ScatterNd"), indexing.of_sum_into_segments),
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_gradient,
    "Bitcast": _bitcast,
    "BroadcastTo": _broadcast_to,
    "DenseBincount": _bincount,
    "Einsum": _einsum,
    "Fill": _fill,
    "GatherNd": indexing.of_gather_nd,
    "L2Loss": lambda op, facts: Axes([_ANY_RANK], [()]),
    "LookupTableFindV2": _table_lookup,
    "CudnnRNNV3": _cudnn,
    "CudnnRNNBackpropV3": _cudnn,
    "ReverseSequence": _reverse_sequence,
    "Select": _select,
    "Slice": indexing.of_slice,
    "Tile": _tile,
}
