"""Where the sharded axis goes in a reshape."""

import functools
import math

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import REPLICATE, Length, LocalSize, Shard, is_divided
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.row_range import checked
from strategy_utils.partition.rules.registry import Node, NotKnown, rule, touches_container


@rule("Reshape")
def reshape_shard(node: Node) -> OpPlan | None:
    """In memory, a shard is the same fraction of each of some equal runs of values.

    The runs are the blocks, times the indices of the axes before them. Any new axis serves whose
    blocks make as many runs, if each block is a multiple of the rows.
    """
    shard, target = node.shard(0), _target(node)
    options = []
    for axis in range(len(target)):
        blocks = _blocks_of_new_axis(node, shard, target, axis)
        if blocks and (length := _length_of_new_axis(node, shard, target, axis, blocks)):
            options.append(Shard(axis, length, blocks))
    if not options or 0 in target:  # Beside a 0, a -1 would stand for the replica's own rows.
        return None
    result = min(options, key=lambda option: option.blocks)
    plan = OpPlan([shard, LocalSize(result.axis, shard.division)], [result])
    unknown = [x for x in target if not (isinstance(x, int) or sizes.are_equal(x, result.length))]
    if len(unknown) > 1 and not (shard.length.factor and result.length.factor):
        plan.lowering = functools.partial(_copy_if_rows_cancel, shard.axis, result.axis)
    return plan


def _copy_if_rows_cancel(old_axis: int, new_axis: int, local: LocalOp) -> list[tf.Tensor]:
    """Runs a reshape. Beside a 0, a -1 is found from the sizes that are not 0, on either side."""
    (x, shape), (result,) = local.inputs, local.copy()
    cancel = (tf.shape(x)[old_axis] > 0) == (tf.shape(result)[new_axis] > 0)
    holds = cancel | tf.reduce_all(shape != 0) | tf.reduce_all(shape != -1)
    message = f"{local.op.name} has a size of -1 beside one of 0. Give that size instead of -1."
    return [checked(result, holds, message)]


@rule("Reshape")
def reshape_to_rows(node: Node) -> OpPlan | None:
    """A whole tensor that is given the batch's rows is cut, which is exact for any dense one.

    If its shape stays as it is, the shard that its users want is that of its input.
    """
    target, shape = _target(node), node.op.inputs[0].shape
    if is_divided(node.placement(0)) or touches_container(node.op):
        return None
    if node.wanted and shape.is_fully_defined() and node.op.outputs[0].shape == shape:
        return OpPlan([node.wanted, REPLICATE], [node.wanted], lambda x: [tf.identity(x.inputs[0])])
    if not target or not isinstance(target[0], Length):
        return None
    return OpPlan([REPLICATE, REPLICATE], [Shard(0, target[0])], cuts_outputs=True)


def _target(node: Node) -> list[sizes.Size]:
    static, given = node.op.outputs[0].shape, sizes.entries(node.infos[1].value)
    if given is None and static.rank is None:
        raise NotKnown
    if given is None:
        return static.as_list()
    return [
        size if isinstance(size, Length) or (isinstance(size, int) and size >= 0) else known
        for size, known in zip(given, static.with_rank(len(given)), strict=True)
    ]


def _blocks_of_new_axis(
    node: Node, shard: Shard, target: list[sizes.Size], axis: int
) -> int | None:
    """Returns the number of blocks with which the new axis has as many runs as the old one."""
    shape = sizes.shape_of(node.op.inputs[0], node.infos[0])
    if shape is None and shard.axis:
        return None
    old, new = sizes.product((shape or [])[: shard.axis]), sizes.product(target[:axis])
    if isinstance(old, int) and isinstance(new, int):
        return old * shard.blocks // new if new and old * shard.blocks % new == 0 else None
    lines_up = shape is not None and len(shape) - shard.axis == len(target) - axis
    return shard.blocks if lines_up and _undoes_broadcast(node) else None


def _undoes_broadcast(node: Node) -> bool:
    """Tells whether the op only drops the leading axes that a broadcast's gradient has summed."""
    summed, shape = node.op.inputs[0].op, node.op.inputs[1]
    if summed.type != "Sum" or (axes := summed.inputs[1]).op.type != "BroadcastGradientArgs":
        return False
    return axes.op.inputs[axes.value_index] is shape


def _length_of_new_axis(
    node: Node, shard: Shard, target: list[sizes.Size], axis: int, blocks: int
) -> Length | None:
    """Returns the new axis's length, if each block is known to be a multiple of the rows."""
    tensor, division, size = node.op.inputs[0], shard.division, target[axis]
    length = sizes.as_length(size, division)
    if length and (blocks == 1 or (length.factor and length.factor % blocks == 0)):
        return length
    after = sizes.product(target[axis + 1 :])
    if tensor.shape.rank is not None and isinstance(after, int) and after:
        in_block = shard.length.factor and shard.length.factor // shard.blocks
        factors = [in_block, *tensor.shape[shard.axis + 1 :]]
        known = math.prod(factor for factor in factors if factor is not None)
        if known % after == 0:
            return Length(division, None if None in factors else blocks * known // after)
    if (shard.axis, axis, blocks) == (0, 0, 1) and _keeps_only_last_axis(node):
        return Length(division, shard.length.factor if tensor.shape.rank == 2 else None)
    if isinstance(size, int) and division.multiple and size % (division.multiple * blocks) == 0:
        return Length(division, None)
    return None


def _keeps_only_last_axis(node: Node) -> bool:
    """Tells whether the target is `[-1, tf.shape(x)[-1]]`, as it is for a softmax's logits."""
    tensor, joined = node.op.inputs[0], node.op.inputs[1].op
    if joined.type != "ConcatV2" or len(joined.inputs) != 3 or (tensor.shape.rank or 0) < 2:
        return False
    first, last = joined.inputs[0], joined.inputs[1].op
    if last.type != "Slice" or (shape := last.inputs[0].op).type != "Shape":
        return False
    numbers = [sizes.integers(node.plan.info(x).value) for x in (first, *last.inputs[1:])]
    return shape.inputs[0] is tensor and numbers == [[-1], [tensor.shape.rank - 1], [1]]
