"""Ops that reduce some axes of their input, or act along them."""

import math

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.collectives import in_own_slot
from strategy_utils.partition.placements import REPLICATE, Length, Partial, Shard
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.rules.labels import ANY_RANK, Axes, all_but, along_a_label, labelled
from strategy_utils.partition.rules.registry import Node, NotKnown, rule


def _along_reduced_axes(node: Node) -> OpPlan | None:
    kept = all_but(node.rank(0), node.numbers(1))
    result = kept if node.op.get_attr("keep_dims") else [axis for axis in kept if axis is not None]
    return along_a_label(node, Axes([range(node.rank(0))], [result]))


@rule("Sum")
def total(node: Node) -> OpPlan | None:
    """A sum over a sharded axis is the sum of the replicas' sums."""
    return _along_reduced_axes(node)


@labelled("L2Loss")
def sum_of_squares(node: Node) -> Axes:
    """An L2 loss is a sum over every axis."""
    return Axes([ANY_RANK], [()])


@rule("Mean")
def mean(node: Node) -> OpPlan | None:
    """A mean over a sharded axis is the sum of the replicas' means, each times its share."""
    plan = _along_reduced_axes(node)
    if not plan or not isinstance(plan.outputs[0], Partial):
        return plan

    def lower(local: LocalOp) -> list[tf.Tensor]:
        (local_mean,) = local.copy()  # The mean of no rows is NaN, and stays so.
        return [local_mean * local.rows(plan.outputs[0]).fraction(local_mean.dtype)]

    # A mean of integers is rounded, and a small share of a small mean is less than float16 holds.
    dtype = node.op.outputs[0].dtype
    is_exact = dtype.is_floating and dtype != tf.float16
    return OpPlan(plan.inputs, plan.outputs, lower) if is_exact else None


@rule("Max Min Prod All Any")
def extreme(node: Node) -> OpPlan | None:
    """Each replica's maximum, say, is sent to all, which take the maximum of those."""
    plan, kind, dtype = _along_reduced_axes(node), node.op.type, node.op.outputs[0].dtype
    if not plan or not isinstance(partial := plan.outputs[0], Partial):
        return plan
    if kind in ("Max", "Min"):
        low, high = (-math.inf, math.inf) if dtype.is_floating else (dtype.min, dtype.max)
        neutral = low if kind == "Max" else high
    else:
        neutral = {"Prod": 1, "All": True, "Any": False}[kind]

    def lower(local: LocalOp) -> list[tf.Tensor]:
        result = local.rows(partial).if_any(local.copy()[0], tf.constant(neutral, dtype))
        return [in_own_slot(local.mesh.group, result)]

    reduce = getattr(tf, f"reduce_{kind.lower()}")
    return OpPlan(plan.inputs, [Partial(partial.division, lambda slots: reduce(slots, 0))], lower)


@rule("Sum")
def gradient_of_broadcast(node: Node) -> OpPlan | None:
    """A broadcast's gradient sums the axes where an operand turns out to have size 1.

    If the sharded axis is among them, the result is a partial sum. If the operand's size there is
    a multiple of the rows, it is 1 only if one replica has all there is.
    """
    shard, summed, op = node.shard(0), node.infos[1].value, node.op
    if not isinstance(summed, sizes.BroadcastAxes):
        return None
    is_reshaped = all(user.type == "Reshape" for user in op.outputs[0].consumers())
    if not op.get_attr("keep_dims") and not is_reshaped:
        return None
    size = (
        summed.operand_shape[shard.axis] if shard.axis < len(summed.operand_shape) else shard.length
    )
    if size == 1:
        return OpPlan([shard, REPLICATE], [Partial(shard.division)])
    if not op.get_attr("keep_dims") and op.outputs[0].shape.rank is not None:
        return None
    if isinstance(size, Length) and size.division is shard.division:
        if shard.blocks > 1 and (not size.factor or size.factor % shard.blocks):
            return None
        result = Shard(shard.axis, size, shard.blocks)
    elif isinstance(size, int):
        result = shard
    else:
        return None
    keeping_axes = tf.compat.v1.AttrValue(b=True)  # A reshape takes the values in either form.
    return OpPlan([shard, REPLICATE], [result], lambda local: local.copy(keep_dims=keeping_axes))


@labelled("ArgMax ArgMin")
def place_of_extreme(node: Node) -> Axes:
    """An argmax or argmin looks along one axis, for each index of the others."""
    kept = all_but(node.rank(0), node.numbers(1))
    return Axes([kept], [[axis for axis in kept if axis is not None]])


@labelled("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def along_named_axes(node: Node) -> Axes:
    """A scan, reversal or roll acts along the named axes, for each index of the others."""
    labels = all_but(node.rank(0), node.numbers(-1))
    return Axes([labels], [labels])


_LAST_AXES = {
    1: "Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB",
    2: """FFT2D IFFT2D RFFT2D IRFFT2D MatrixBandPart MatrixInverse Cholesky MatrixDeterminant
        LogMatrixDeterminant MatrixDiagPartV3 MatrixSolve Qr Svd SelfAdjointEigV2""",
    3: "AdjustContrastv2 AdjustHue AdjustSaturation",
}
_COUNTS = {name: count for count, names in _LAST_AXES.items() for name in names.split()}


@labelled(_COUNTS)
def on_last_axes(node: Node) -> Axes:
    """The op acts on its last few axes, for each index of those before them."""
    op = node.op
    kept = range(node.rank(0) - _COUNTS[op.type])
    lacks_vectors = (op.type == "Svd" and not op.get_attr("compute_uv")) or (
        op.type == "SelfAdjointEigV2" and not op.get_attr("compute_v")
    )
    others = [None if lacks_vectors else kept] * (len(op.outputs) - 1)
    return Axes([kept] * (2 if op.type == "MatrixSolve" else 1), [kept, *others])


@labelled("DenseBincount")
def counts_in_each_row(node: Node) -> Axes:
    """A bincount of a matrix counts in each row by itself. Empty weights stand for none."""
    if node.rank(0) != 2:
        raise NotKnown
    has_weights = node.rank(2) == 2 and 0 not in node.shape(2)
    return Axes([[0], (), [0] if has_weights else ()], [[0]])
