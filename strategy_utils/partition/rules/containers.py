"""Tensor lists and optionals, in which loops and branches keep values for their gradients.

A container has the placement and the value of its elements. It cannot be resharded.
"""

import dataclasses
import functools
import itertools

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import (
    EMPTY,
    GATHERED,
    REPLICATE,
    ByBranch,
    CannotDivide,
    Length,
    LocalSize,
    Partial,
    Placement,
    Shard,
    TensorInfo,
    Wanted,
    are_equal_values,
    common_placement,
    is_divided,
    same_cut,
)
from strategy_utils.partition.plan import LocalOp, OpPlan, Plan
from strategy_utils.partition.program import CONTROL_FLOW, LOOPS, arguments_of, bodies_of
from strategy_utils.partition.row_range import at_least_one
from strategy_utils.partition.rules.labels import ANY_RANK
from strategy_utils.partition.rules.registry import Node, NotKnown, rule
from strategy_utils.partition.rules.shapes import whole_shape

_Attribute = tf.compat.v1.AttrValue
# A new list that one of these reads stays whole, since they need the shape that it states.
_READERS = [f"TensorList{x}" for x in ("GetItem", "Gather", "Stack", "ConcatV2", "ElementShape")]
# What a gradient does with a list's stated shape: it makes another list, or keeps it for that.
_TAKERS = "EmptyTensorList TensorListReserve TensorListSplit TensorListPushBack OptionalFromValue"


@dataclasses.dataclass(frozen=True)
class _Unset:
    """The value of a new container. Any elements read as zeros, of the shape that it states."""

    shape: tuple[sizes.Size, ...] = (None,) * len(ANY_RANK)
    has_elements: bool = True


def in_place_of(empty: TensorInfo, filled: TensorInfo, is_written: bool = False) -> TensorInfo:
    """Returns what is true of a container that a branch or a loop may have left as `empty`.

    Only a write to it shows that a size which it states, and which is unknown, is the shard's.
    """
    held, unset = filled.placement, empty.value or _Unset()
    if isinstance(held, Shard) and held.axis < len(unset.shape):
        size = unset.shape[held.axis]
        if _stays_fixed(size, held) or not (is_written or isinstance(size, int)):
            raise CannotDivide("a list that may fix its number of rows takes a divided one's place")
    return filled if empty == filled or not unset.has_elements else TensorInfo(held)


def shows_element_shape(graph: tf.Graph) -> bool:
    """Tells whether a list's stated shape, which dividing alters, is used as no gradient does."""
    ops = graph.get_operations()
    shapes = [op.outputs[0] for op in ops if op.type == "TensorListElementShape"]
    if any(user.type not in _TAKERS.split() for x in shapes for user in x.consumers()):
        return True
    bodies = (body for op in ops if op.type in CONTROL_FLOW for body in bodies_of(op))
    return any(shows_element_shape(body.graph) for body in bodies)


def _stays_fixed(size: sizes.Size, held: Shard) -> bool:
    """Tells whether `new_list` would not leave this size of a list's elements open."""
    multiple = held.division.multiple or held.division.rows
    return isinstance(size, int) and size >= 0 and (not multiple or size % multiple > 0)


def _shard_in(node: Node) -> Shard:
    """Returns the placement of the first input, if that is a container of shards."""
    if not isinstance(shard := node.placement(0), Shard):
        raise NotKnown
    return shard


def _as_element(placement: Placement) -> Placement:
    return GATHERED if isinstance(placement, Partial) else placement


def _require_open_size(node: Node, element: tf.Tensor, held: Placement) -> None:
    """Refuses to divide a list whose elements' stated size `new_list` would not leave open.

    `new_list` knows the sizes of all shards but those that only a branch or a loop has.
    """
    if not isinstance(held, Shard) or node.scope.always_runs or not element.shape.rank:
        return
    if _stays_fixed(element.shape[held.axis], held):
        raise CannotDivide(f"{node.op.name} uses a list that fixes the number of rows")


def _shard_as_read(node: Node, held: Shard) -> Shard:
    """Returns an element's placement. An unset one has the shape that the reader states."""
    stated = sizes.entries(node.infos[-1].value) or [None] * (held.axis + 1)
    size = stated[held.axis] if held.axis < len(stated) else -1
    if size == -1 or sizes.are_equal(size, held.length):
        return held
    if held.blocks > 1:
        raise CannotDivide(f"{node.op.name} may read an element that has not the list's blocks")
    return held.with_factor(None)


@rule("EmptyTensorList TensorListReserve")
def new_list(node: Node) -> OpPlan | None:
    """A new list's unset elements read as zeros, so a shard of them is fewer zeros."""
    given = sizes.entries(node.infos[0].value)
    stated = _Unset().shape if given is None else tuple(given)
    for axis, size in enumerate(stated):
        if isinstance(size, Length):
            return OpPlan([LocalSize(axis, size.division), REPLICATE], [Shard(axis, size)])
    if any(user.type in _READERS for user in node.op.outputs[0].consumers()):
        return None

    def lower(local: LocalOp) -> list[tf.Tensor]:
        """Leaves open those sizes of the elements that will be a shard's."""
        (shape, count), axes = local.inputs, _axes_to_be_sharded(node.op.outputs[0], node.plan)
        known = sizes.integers(node.infos[0].value) if shape.shape.rank else None
        multiples = [x.multiple or x.rows for x in local.mesh.ranges if x.multiple or x.rows]
        if not axes or shape.shape.rank == 0:
            return local.copy()
        if known is not None:
            loose = [
                -1 if axis in axes and any(size % each == 0 for each in multiples) else size  # type: ignore[operator]
                for axis, size in enumerate(known)
            ]
            return local.copy([tf.constant(loose, shape.dtype), count])
        is_sharded = tf.constant([axis in axes for axis in ANY_RANK])[: tf.size(shape)]
        is_sharded = tf.reshape(is_sharded, tf.shape(shape))
        for rows in local.mesh.ranges.values():  # A gradient's list asks another for its shape.
            is_multiple = shape % tf.cast(at_least_one(rows.total), shape.dtype) == 0
            shape = tf.where(is_sharded & is_multiple, -tf.ones_like(shape), shape)
        return local.copy([shape, count])

    value = _Unset(stated, has_elements=node.op.type == "TensorListReserve")
    return OpPlan([REPLICATE, REPLICATE], [EMPTY], lower, values=[value])


def _axes_to_be_sharded(container: tf.Tensor, plan: Plan, is_inner: bool = False) -> set[int]:
    """Returns the axes along which later ops of a finished plan may fill a container with shards.

    Args:
        is_inner: The plan is a body's, and the caller follows the outputs of the op that runs it.
    """
    held = plan.info(container).placement
    if held != EMPTY:
        return {held.axis} if isinstance(held, Shard) else set(ANY_RANK if is_divided(held) else ())
    if not is_inner and any(container is x for x in plan.program.outputs):
        return set(ANY_RANK)
    axes: set[int] = set()
    for op in (op for op in container.consumers() if op in plan.ops):
        places = [place for place, x in enumerate(arguments_of(op)) if x is container]
        for body, place in itertools.product(plan.ops[op].bodies, places):
            axes |= _axes_to_be_sharded(body.program.inputs[place], body, is_inner=True)
        for output in op.outputs:
            if output.dtype == tf.variant and (
                op.type not in LOOPS or output.value_index in places
            ):
                axes |= _axes_to_be_sharded(output, plan, is_inner)
    return axes


@rule("OptionalNone")
def new_optional(node: Node) -> OpPlan:
    """A new optional holds nothing, on every replica."""
    return OpPlan([], [EMPTY], values=[_Unset((), has_elements=False)])


@rule("OptionalFromValue")
def wrap(node: Node) -> OpPlan | None:
    """The optional holds what the replica has."""
    held = _as_element(node.placement(0))
    return OpPlan([held], [held], values=[node.infos[0].value]) if len(node.infos) == 1 else None


@rule("TensorListPushBack TensorListSetItem")
def write(node: Node) -> OpPlan:
    """The first element decides a list's placement. A later one must be known to fit into it."""
    held, element, tensor = node.placement(0), node.placement(-1), node.op.inputs[-1]
    old, new = node.infos[0].value, node.infos[-1].value
    is_pushed = node.op.type == "TensorListPushBack"  # Setting an item may leave others unset.
    is_first = isinstance(old, _Unset) and not old.has_elements
    agrees = is_pushed and (is_first or are_equal_values(old, new))
    if held == EMPTY:
        held = in_place_of(node.infos[0], TensorInfo(_as_element(element)), True).placement
    elif same_cut(held, element):
        held = common_placement(held, element)
    elif isinstance(held, Shard) and tensor.dtype != tf.variant:
        size = tensor.shape[held.axis] if (tensor.shape.rank or 0) > held.axis else None
        if not sizes.are_equal(size, held.length):
            raise CannotDivide(f"{node.op.name} adds a tensor of another size to a divided list")
    _require_open_size(node, tensor, held)
    wanted: list[Wanted] = [None, *[REPLICATE] * (len(node.infos) - 2), held]
    return OpPlan(wanted, [held], values=[new if agrees else None])


@rule("TensorListGetItem TensorListPopBack")
def read(node: Node) -> OpPlan:
    """An element of a list is what the replica has put in."""
    held, op = node.placement(0), node.op
    _require_open_size(node, op.outputs[-1], held)
    is_sharded = isinstance(held, Shard) and op.outputs[-1].dtype != tf.variant
    shape = LocalSize(held.axis, held.division) if is_sharded else REPLICATE  # type: ignore[union-attr]
    element = REPLICATE if held == EMPTY and op.outputs[-1].dtype != tf.variant else held
    if is_sharded and isinstance(held, Shard):
        element = _shard_as_read(node, held)
    outputs = [held, element][-len(op.outputs) :]
    wanted: list[Wanted] = [None, *[REPLICATE] * (len(node.infos) - 2), shape]
    value = None if held == EMPTY else node.infos[0].value
    return OpPlan(wanted, outputs, values=[value] * len(outputs))


@rule("OptionalGetValue")
def unwrap(node: Node) -> OpPlan | None:
    """The value is what the replica has put in, and only the stated shape must become its own."""
    held, traced = node.placement(0), node.op.outputs[0]
    if len(node.op.outputs) > 1 or (isinstance(held, ByBranch) and traced.dtype != tf.variant):
        return None

    def lower(local: LocalOp) -> list[tf.Tensor]:
        shape = local.mesh.local_shape(traced, held).as_proto()
        return local.copy(output_shapes=_Attribute(list=_Attribute.ListValue(shape=[shape])))

    value = REPLICATE if held == EMPTY and traced.dtype != tf.variant else held
    return OpPlan([None], [value], lower, values=[node.infos[0].value])


@rule("Identity ZerosLike AddN")
def on_each_element(node: Node) -> OpPlan | None:
    """The op acts on each element of a container, entry by entry."""
    if node.op.outputs[0].dtype != tf.variant:
        return None
    filled = [info.placement for info in node.infos if info.placement != EMPTY] or [EMPTY]
    held = functools.reduce(common_placement, filled)
    stays_unset = held == EMPTY and all(info == node.infos[0] for info in node.infos)
    value = node.infos[0].value if node.op.type == "Identity" or stays_unset else None
    return OpPlan([held] * len(node.infos), [held], values=[value])


@rule("TensorListStack TensorListGather")
def stack(node: Node) -> OpPlan:
    """Stacking a list gives its elements a new first axis, and keeps their own."""
    shard = _shard_in(node)
    _require_open_size(node, node.op.outputs[0], shard.on(shard.axis + 1))
    wanted = [None, *[REPLICATE] * (len(node.infos) - 2), LocalSize(shard.axis, shard.division)]
    return OpPlan(wanted, [_shard_as_read(node, shard).on(shard.axis + 1)])


@rule("TensorListFromTensor")
def unstack(node: Node) -> OpPlan | None:
    """The elements of a list made from a tensor have every axis of it but the first."""
    shard = node.shard(0)
    if not shard.axis:
        return None
    return OpPlan([shard, LocalSize(shard.axis - 1, shard.division)], [shard.on(shard.axis - 1)])


@rule("TensorListResize")
def resize(node: Node) -> OpPlan:
    """Resizing a list leaves its elements as they are."""
    return OpPlan([None, REPLICATE], [node.placement(0)])


@rule("TensorListLength OptionalHasValue")
def count_elements(node: Node) -> OpPlan:
    """Every replica's container has the same number of elements."""
    return OpPlan([None], [REPLICATE])


@rule("TensorListElementShape")
def element_shape(node: Node) -> OpPlan:
    """The shape that a list of shards states may have been left open, which only lists accept."""
    shard = _shard_in(node)

    def lower(local: LocalOp) -> list[tf.Tensor]:
        return [whole_shape(local, local.copy()[0], None, shard)]

    return OpPlan([None], [REPLICATE], lower, equals_whole=False)
