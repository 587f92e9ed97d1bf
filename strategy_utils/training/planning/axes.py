"""Which axes of an op's inputs and outputs correspond, written with labels as in `einsum`.

An op can be divided along any label. An output that lacks the label is then a sum over it. An axis
with no label, or the label None, must be whole.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from strategy_utils.training.planning import op_kinds, sizes
from strategy_utils.training.planning.placements import Fact, Length

Labels = Sequence[Hashable]
_ANY_RANK = range(16)
# Sums into more segments than this cost more to exchange than the rows that they come from.
_MOST_SEGMENT_VALUES = 1 << 16


class ShapeArgument(NamedTuple):
    """An input whose entries are the sizes of these axes."""

    labels: Labels


class Axes(NamedTuple):
    """Inputs that are left out have no labels. An output of None does not depend on the rows."""

    inputs: Sequence[Labels | ShapeArgument]
    outputs: Sequence[Labels | None]


class _Unknown(Exception):
    """A rank or a value that the rule needs is not known while tracing."""


def axes_of(op: tf.Operation, facts: list[Fact]) -> Axes | None:
    """None if the op is not known to keep any axis apart."""
    rule = _RULES.get(op.type)
    try:
        return rule(op, facts) if rule else None
    except _Unknown:
        return None


def _rank(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise _Unknown
    return tensor.shape.rank


def _numbers(fact: Fact) -> list[int]:
    if (found := sizes.integers(fact.value)) is None:
        raise _Unknown
    return found


def _sizes(fact: Fact) -> list[sizes.Size]:
    if (found := sizes.entries(fact.value)) is None:
        raise _Unknown
    return found


def _all_but(rank: int, axes: Sequence[int]) -> list[int | None]:
    used = {axis % rank for axis in axes} if rank else ()
    return [None if axis in used else axis for axis in range(rank)]


def _from_the_end(rank: int) -> range:
    """Labels that line up as in broadcasting."""
    return range(-rank, 0)


def _unary(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([_ANY_RANK], [_ANY_RANK])


def _elementwise(op: tf.Operation, facts: list[Fact]) -> Axes:
    ranks = list(map(_rank, op.inputs))
    return Axes(list(map(_from_the_end, ranks)), [_from_the_end(max(ranks))])


def _bitcast(op: tf.Operation, facts: list[Fact]) -> Axes:
    """Between types of different sizes, it adds or drops a last axis."""
    kept = range(min(_rank(op.inputs[0]), _rank(op.outputs[0])))
    return Axes([kept], [kept])


def _bincount(op: tf.Operation, facts: list[Fact]) -> Axes:
    if _rank(op.inputs[0]) != 2:
        raise _Unknown
    return Axes([[0], (), [0] if _rank(op.inputs[2]) == 2 else ()], [[0]])


def _select(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([range(_rank(op.inputs[0])), _ANY_RANK, _ANY_RANK], [_ANY_RANK])


def _table_lookup(op: tf.Operation, facts: list[Fact]) -> Axes:
    if _rank(op.inputs[2]):  # The default, which may have a value for each key.
        raise _Unknown
    return Axes([(), _ANY_RANK], [_ANY_RANK])


def _on_last_axes(op: tf.Operation, facts: list[Fact]) -> Axes:
    kept = range(_rank(op.inputs[0]) - op_kinds.ON_LAST_AXES[op.type])
    return Axes([kept] * (2 if op.type == "MatrixSolve" else 1), [kept] * len(op.outputs))


def _by_first_axis(op: tf.Operation, facts: list[Fact]) -> Axes:
    if op.type in op_kinds.NORMALISING and op.get_attr("is_training"):
        raise _Unknown
    if op.type == "MaxPoolWithArgmax" and op.get_attr("include_batch_in_index"):
        raise _Unknown
    if "Pool" in op.type and op.get_attr("ksize")[0] != 1:
        raise _Unknown
    inputs, outputs = (op_kinds.BY_FIRST_AXIS | op_kinds.NORMALISING)[op.type].split(":")
    if inputs[0] == "s" and len(_sizes(facts[0])) < 4:  # It may give the image's size alone.
        raise _Unknown
    given = {"r": [0], "s": ShapeArgument([0]), ".": ()}
    made = {"r": [0], "+": (), ".": None}
    return Axes([given[letter] for letter in inputs], [made[letter] for letter in outputs])  # type: ignore[misc]


def _channel(op: tf.Operation) -> int:
    return 1 if op.get_attr("data_format") == b"NCHW" else -1


def _bias_add(op: tf.Operation, facts: list[Fact]) -> Axes:
    labels = _all_but(_rank(op.inputs[0]), [_channel(op)])
    return Axes([labels], [labels])


def _bias_gradient(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([_all_but(_rank(op.inputs[0]), [_channel(op)])], [()])


def _matrix_product(op: tf.Operation, facts: list[Fact]) -> Axes:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    inputs = [
        [*_from_the_end(_rank(x) - 2), *(reversed(own) if op.get_attr(flag) else own)]
        for x, own, flag in zip(op.inputs, ("ik", "kj"), flags, strict=True)
    ]
    return Axes(inputs, [[*_from_the_end(max(map(len, inputs)) - 2), *"ij"]])


def _einsum(op: tf.Operation, facts: list[Fact]) -> Axes:
    def labels(term: str, extra: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        found = [*before, *_from_the_end(extra), *after]
        if len(set(found)) < len(found):  # A diagonal.
            raise _Unknown
        return found

    given, result = op.get_attr("equation").decode().split("->")
    terms = given.split(",")
    extras = [_rank(x) - len(t.replace("...", "")) for x, t in zip(op.inputs, terms, strict=True)]
    return Axes(list(map(labels, terms, extras)), [labels(result, max(extras))])


def _reduction(op: tf.Operation, facts: list[Fact]) -> Axes:
    rank = _rank(op.inputs[0])
    kept = _all_but(rank, _numbers(facts[1]))
    keeps_axes = op.type in op_kinds.REDUCTIONS and op.get_attr("keep_dims")
    result = kept if keeps_axes else [axis for axis in kept if axis is not None]
    return Axes([range(rank) if op.type in op_kinds.REDUCTIONS else kept], [result])


def _along_axes(op: tf.Operation, facts: list[Fact]) -> Axes:
    """Its last input names the axes that it acts on."""
    labels = _all_but(_rank(op.inputs[0]), _numbers(facts[-1]))
    return Axes([labels] * (len(op.inputs) - 1 if op.type == "ConcatV2" else 1), [labels])


def _split(op: tf.Operation, facts: list[Fact]) -> Axes:
    if op.type == "Split":
        labels = _all_but(_rank(op.inputs[1]), _numbers(facts[0]))
        return Axes([(), labels], [labels] * len(op.outputs))
    labels = _all_but(_rank(op.inputs[0]), _numbers(facts[2]))
    return Axes([labels], [labels] * len(op.outputs))


def _with_new_axis(rank: int, axis: int) -> list[int | None]:
    labels: list[int | None] = list(range(rank))
    labels.insert(axis % (rank + 1), None)
    return labels


def _new_axis(op: tf.Operation, facts: list[Fact]) -> Axes:
    rank = _rank(op.inputs[0])
    axis = _numbers(facts[1])[0] if op.type == "ExpandDims" else op.get_attr("axis")
    count = len(op.inputs) if op.type == "Pack" else 1
    return Axes([range(rank)] * count, [_with_new_axis(rank, axis)])


def _fewer_axes(op: tf.Operation, facts: list[Fact]) -> Axes:
    dropped = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    if not dropped:  # Every axis of size 1, which a replica's rows may be.
        raise _Unknown
    labels = _all_but(_rank(op.inputs[0]), dropped)
    return Axes([labels], [[axis for axis in labels if axis is not None]] * len(op.outputs))


def _transpose(op: tf.Operation, facts: list[Fact]) -> Axes:
    order = _numbers(facts[1])
    return Axes([range(len(order))], [[axis % len(order) for axis in order]])


def _pad(op: tf.Operation, facts: list[Fact]) -> Axes:
    amounts = _sizes(facts[1])
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    labels = [axis if pair == (0, 0) else None for axis, pair in enumerate(pairs)]
    return Axes([labels], [labels])


def _tile(op: tf.Operation, facts: list[Fact]) -> Axes:
    counts, shape = _sizes(facts[1]), op.inputs[0].shape.with_rank(len(_sizes(facts[1])))
    kept = [axis if count == 1 else None for axis, count in enumerate(counts)]
    made = [
        axis if shape[axis] == 1 and isinstance(count, Length) else None
        for axis, count in enumerate(counts)
    ]
    return Axes([kept, ShapeArgument(made)], [range(len(counts))])


def _fill(op: tf.Operation, facts: list[Fact]) -> Axes:
    return Axes([ShapeArgument(_ANY_RANK)], [_ANY_RANK])


def _broadcast_to(op: tf.Operation, facts: list[Fact]) -> Axes:
    labels = _from_the_end(len(_sizes(facts[1])))
    return Axes([_from_the_end(_rank(op.inputs[0])), ShapeArgument(labels)], [labels])


def _slice(op: tf.Operation, facts: list[Fact]) -> Axes:
    shape = sizes.shape_of(op.inputs[0], facts[0]) or []
    labels = [
        axis if begin == 0 and (size == -1 or (size == whole and _is_known(size))) else None
        for axis, (begin, size, whole) in enumerate(
            zip(_sizes(facts[1]), _sizes(facts[2]), shape, strict=False)
        )
    ]
    return Axes([labels, (), ShapeArgument(labels)], [labels])


def _is_known(size: sizes.Size) -> bool:
    return size.factor is not None if isinstance(size, Length) else size is not None


def _strided_slice(op: tf.Operation, facts: list[Fact]) -> Axes:
    """An axis is kept if all of it is taken, as by `:` or `...`."""
    is_gradient = op.type == "StridedSliceGrad"
    rank = len(_sizes(facts[0])) if is_gradient else _rank(op.inputs[0])
    begins, strides = _sizes(facts[1]), _sizes(facts[3])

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


def _gather(op: tf.Operation, facts: list[Fact]) -> Axes:
    rank, shared = _rank(op.inputs[1]), op.get_attr("batch_dims")
    if op.type == "ResourceGather":
        if shared:
            raise _Unknown
        return Axes([(), range(rank)], [range(rank)])
    shared += rank if shared < 0 else 0
    table_rank = _rank(op.inputs[0])
    axis = _numbers(facts[2])[0] % table_rank
    own = [("index", place) for place in range(shared, rank)]
    table = _all_but(table_rank, [axis])
    return Axes([table, [*range(shared), *own]], [[*table[:axis], *own, *table[axis + 1 :]]])


def _gather_nd(op: tf.Operation, facts: list[Fact]) -> Axes:
    kept = range(_rank(op.inputs[1]) - 1)
    return Axes([(), kept], [kept])


def _sum_into_segments(op: tf.Operation, facts: list[Fact]) -> Axes:
    count = op.outputs[0].shape.num_elements()
    if count is None or count > _MOST_SEGMENT_VALUES:
        raise _Unknown
    if op.type == "ScatterNd":
        return Axes([range(_rank(op.inputs[0]) - 1)] * 2, [()])
    return Axes([range(_rank(op.inputs[1]))] * 2, [()])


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
    **dict.fromkeys(("StridedSlice", "StridedSliceGrad"), _strided_slice),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(("UnsortedSegmentSum", "ScatterNd"), _sum_into_segments),
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_gradient,
    "Bitcast": _bitcast,
    "BroadcastTo": _broadcast_to,
    "DenseBincount": _bincount,
    "Einsum": _einsum,
    "Fill": _fill,
    "GatherNd": _gather_nd,
    "L2Loss": lambda op, facts: Axes([_ANY_RANK], [()]),
    "LookupTableFindV2": _table_lookup,
    "Select": _select,
    "Slice": _slice,
    "Tile": _tile,
}
