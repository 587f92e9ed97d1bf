"""Rules that only say which axes of an op's inputs and outputs correspond, as `einsum` does.

An op can be divided along any label: it must treat each index of a labelled axis by itself. An
output that lacks the label is then a sum over it. An axis with the label None must be whole.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import (
    REPLICATE,
    Length,
    LocalSize,
    Partial,
    Placement,
    Shard,
    Wanted,
    same_cut,
)
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.row_range import checked, size_of
from strategy_utils.partition.rules.registry import Node, Rule, rule, touches_container

Labels = Sequence[Hashable]
ANY_RANK = range(32)


class Broadcasting(NamedTuple):
    """The label of an axis along which an input of size 1 is repeated."""

    from_the_end: int


class ShapeArgument(NamedTuple):
    """An input whose entries are the sizes of these axes."""

    labels: Labels


class Axes(NamedTuple):
    """An op's labels, with one list for each input and one for each output.

    Inputs that are left out have none. An output of None is scratch data of the kernel's own.
    """

    inputs: Sequence[Labels | ShapeArgument]
    outputs: Sequence[Labels | None]


def broadcasting(rank: int) -> list[Broadcasting]:
    """Returns labels that line up from the last axis."""
    return [Broadcasting(rank - axis) for axis in range(rank)]


def all_but(rank: int, axes: Sequence[int]) -> list[int | None]:
    """Returns a label for each axis but these, which may count from the end."""
    used = {axis % rank for axis in axes} if rank else ()
    return [None if axis in used else axis for axis in range(rank)]


def labelled(op_types: str | Iterable[str]) -> Callable[[Callable[[Node], Axes]], Rule]:
    """Registers a function that returns an op's `Axes` as the rule for these types of op."""

    def register(axes_of: Callable[[Node], Axes]) -> Rule:
        @functools.wraps(axes_of)
        def divide(node: Node) -> OpPlan | None:
            return along_a_label(node, axes_of(node))

        return rule(op_types)(divide)

    return register


def along_a_label(node: Node, axes: Axes) -> OpPlan | None:
    """Returns the plan that leaves the largest sharded input where it is."""
    given = [*axes.inputs, *[()] * (len(node.infos) - len(axes.inputs))]
    choice = None if touches_container(node.op) else _choose_label(node, given, axes)
    if choice is None:
        return None
    label, shard = choice
    shard = _with_output_length(node, given, label, shard)

    def wanted(tensor: tf.Tensor, labels: Labels | ShapeArgument) -> Wanted:
        if isinstance(labels, ShapeArgument):
            has_label = label in labels.labels
            return LocalSize(labels.labels.index(label), shard.division) if has_label else REPLICATE
        if label not in labels:
            return REPLICATE
        cut = shard.on(labels.index(label))
        if not isinstance(label, Broadcasting) or same_cut(node.plan.info(tensor).placement, cut):
            return cut
        size = tensor.shape[cut.axis]
        return REPLICATE if size == 1 else Shard(cut.axis, cut.length, cut.blocks, size is None)

    def placed(labels: Labels | None) -> Placement:
        if labels is None:
            return REPLICATE
        return shard.on(labels.index(label)) if label in labels else Partial(shard.division)

    opaque = [index for index, labels in enumerate(axes.outputs) if labels is None]
    inputs = list(map(wanted, node.op.inputs, given))
    plan = OpPlan(inputs, list(map(placed, axes.outputs)), opaque=opaque)
    if isinstance(label, Broadcasting) and not _are_known_to_fit(node, inputs):
        plan.lowering = functools.partial(_copy_if_sizes_broadcast, shard, inputs)
    return plan


def _are_known_to_fit(node: Node, inputs: list[Wanted]) -> bool:
    """Tells whether the axes that are cut are known to have one size."""
    lengths = [
        node.shape(index)[cut.axis] if isinstance(cut, Shard) else node.sizes(index)[cut.index]
        for index, cut in enumerate(inputs)
        if isinstance(cut, (Shard, LocalSize))
    ]
    return all(sizes.are_equal(*pair) for pair in itertools.pairwise(lengths))


def _copy_if_sizes_broadcast(shard: Shard, inputs: list[Wanted], local: LocalOp) -> list[tf.Tensor]:
    """Runs the op if the whole sizes broadcast. A shard of one row would do so against any."""
    rows, whole_sizes = local.rows(shard), []
    if rows.is_even and rows.count > 1:
        return local.copy()
    for tensor, cut in zip(local.given, inputs, strict=True):
        if isinstance(cut, LocalSize):
            whole_sizes.append(tf.cast(tensor.whole[cut.index], tf.int32))  # type: ignore[index]
        elif isinstance(cut, Shard) and tensor.whole is not None:
            whole_sizes.append(size_of(tensor.whole, cut.axis))
        elif isinstance(cut, Shard):
            whole_sizes.append(rows.per_row(size_of(tensor.local, cut.axis)) * rows.total)
    first, *others = local.inputs
    message = f"Incompatible shapes in {local.op.name}. These sizes do not broadcast:"
    for a, b in itertools.combinations(whole_sizes, 2):
        first = checked(first, tf.equal(a, b) | tf.equal(a, 1) | tf.equal(b, 1), message, a, b)
    return local.copy([first, *others])


def _choose_label(
    node: Node, given: list[Labels | ShapeArgument], axes: Axes
) -> tuple[Hashable, Shard] | None:
    if node.wanted:
        labels = axes.outputs[0] or ()
        label = labels[node.wanted.axis] if node.wanted.axis < len(labels) else None
        is_given = any(label in (x.labels if isinstance(x, ShapeArgument) else x) for x in given)
        return (label, node.wanted) if label is not None and is_given else None
    options = []
    for tensor, info, labels in zip(node.op.inputs, node.infos, given, strict=True):
        if isinstance(labels, ShapeArgument):
            pairs = zip(labels.labels, sizes.entries(info.value) or (), strict=False)
            options += [((False, 0), x, Shard(0, n)) for x, n in pairs if isinstance(n, Length)]
        elif isinstance(shard := info.placement, Shard) and shard.axis < len(labels):
            weight = (id(tensor) not in node.generated, _rough_size(tensor))
            options.append((weight, labels[shard.axis], shard))
    options = [option for option in options if option[1] is not None]
    return max(options, key=lambda option: option[0])[1:] if options else None


def _with_output_length(
    node: Node, given: list[Labels | ShapeArgument], label: Hashable, shard: Shard
) -> Shard:
    """Returns the shard with the length that the label has in the output.

    If a division has just one row, that row may be broadcast against any number. The one replica
    that has it then has the whole result, which is a shard of an unknown factor.
    """
    others: list[sizes.Size] = []
    for index, labels in enumerate(given):
        if isinstance(labels, ShapeArgument) and label in labels.labels:
            entries = dict(
                zip(labels.labels, sizes.entries(node.infos[index].value) or (), strict=False)
            )
            length = sizes.as_length(entries.get(label), shard.division)
            if length and length.factor and isinstance(label, Broadcasting):
                return shard.with_factor(length.factor)
            others.append(entries.get(label))
        elif isinstance(label, Broadcasting) and label in labels:
            others.append(node.shape(index)[labels.index(label)])
    may_be_one = shard.length.factor == 1 and shard.division.rows in (None, 1)
    are_known = all(size == 1 or sizes.are_equal(size, shard.length) for size in others)
    is_unsure = isinstance(label, Broadcasting) and may_be_one and not are_known
    return shard.with_factor(None) if is_unsure else shard


def _rough_size(tensor: tf.Tensor) -> int:
    """Returns a size to compare by. One that is unknown, as that of the rows is, counts as 32."""
    return math.prod(size or 32 for size in tensor.shape) if tensor.shape.rank else 1
