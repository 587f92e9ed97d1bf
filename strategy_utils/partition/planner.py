"""Placing every tensor of a program, by asking the rules about each op in turn."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.partition import constant_folding, rules, sizes
from strategy_utils.partition.effects import STATEFUL_DRAWS
from strategy_utils.partition.liveness import Liveness
from strategy_utils.partition.marks import mark_of
from strategy_utils.partition.placements import (
    DRAWN,
    EMPTY,
    GATHERED,
    REPLICATE,
    Division,
    Length,
    Replicate,
    Shard,
    TensorInfo,
    Wanted,
    same_cut,
)
from strategy_utils.partition.plan import OpPlan, Plan, require_possible
from strategy_utils.partition.program import (
    CONTROL_FLOW,
    COSTLY,
    Program,
    bodies_of,
    inlined,
    origin_of,
)
from strategy_utils.partition.rules import Node, Scope


@dataclasses.dataclass
class Planner:
    """Plans one step, whose batch is cut by `batch`.

    Attributes:
        batch: None if every replica is given all of the batch.
        keeps_cudnn: Whether Keras 2's RNNs stay the functions that TensorFlow swaps for cuDNN's.
        divides_lists: Whether lists and optionals may hold shards.
    """

    batch: Division | None
    keeps_cudnn: bool = True
    divides_lists: bool = True
    _bodies: dict[tf.Operation, list[Program]] = dataclasses.field(default_factory=dict)
    _sharpened: set[int] = dataclasses.field(default_factory=set)

    def is_inlined(self, call: tf.Operation) -> bool:
        """Tells whether a call is replaced by its function's ops."""
        is_cudnn = self.keeps_cudnn and graphs.has_other_implementations(call)
        return not (is_cudnn or mark_of(call) or graphs.needs_xla(call))

    def bodies_of(self, op: tf.Operation) -> list[Program]:
        """Returns the functions that an op runs, in copies that belong to that op alone."""
        if op not in self._bodies:
            self._bodies[op] = [inlined(body, self.is_inlined) for body in bodies_of(op)]
        return self._bodies[op]

    def plan(
        self,
        program: Program,
        given: Sequence[TensorInfo],
        scope: Scope,
        results: Sequence[Wanted] | None = None,
    ) -> Plan:
        """Returns the plan for inputs that are held as `given`."""
        plan = Plan(program, Liveness(program), results or [None] * len(program.outputs))
        for tensor, info in zip(program.inputs, given, strict=True):
            plan.set_info(tensor, info)
        generated: set[int] = set()
        unshared: set[tf.Operation] = set()
        for op in plan.liveness.ops:
            node = Node(op, plan, self, scope, generated)
            self._sharpen_shapes(node)
            if rules.is_unshared_observer(node, unshared):
                unshared.add(op)
                self._adopt(node, rules.on_leading_replica(node))
            else:
                self._adopt(node, rules.choose(node) or self._divided_again(node) or _whole(node))
        self._sink_cuts(plan, scope, generated, unshared)
        return plan

    def _adopt(self, node: Node, op_plan: OpPlan) -> None:
        """Records an op's plan, and the placements and values of its outputs."""
        op, plan = node.op, node.plan
        plan.ops[op] = op_plan
        infos = list(map(plan.info, op.inputs))
        for tensor, info, wanted in zip(op.inputs, infos, op_plan.inputs, strict=True):
            require_possible(tensor, info.placement, wanted)
        values = op_plan.values or constant_folding.values_of(op, infos)
        is_generated = not op_plan.bodies and all(
            id(x) in node.generated or isinstance(info.placement, Replicate)
            for x, info, wanted in zip(op.inputs, infos, op_plan.inputs, strict=True)
            if isinstance(wanted, Shard) or (wanted is None and isinstance(info.placement, Shard))
        )
        for tensor, placement, value in zip(op.outputs, op_plan.outputs, values, strict=True):
            if tensor.dtype == tf.resource and (origin := origin_of(tensor)) is not tensor:
                value = plan.info(origin).value
            if isinstance(placement, Shard):
                placement = self._with_static_size(node, tensor, placement)
                if is_generated and not plan.divisions.keys() & map(id, op.inputs):
                    node.generated.add(id(tensor))
            plan.set_info(tensor, TensorInfo(placement, value))

    def _with_static_size(self, node: Node, tensor: tf.Tensor, shard: Shard) -> Shard:
        """Returns the shard with the length that its traced size gives, and notes that size."""
        size, division = tensor.shape[shard.axis] if tensor.shape.rank else None, shard.division
        if size and node.scope.always_runs and node.op not in node.plan.liveness.observers:
            division.multiple = math.gcd(size, division.multiple or size)
        length = sizes.as_length(size, division)
        return shard.with_factor(length.factor) if length else shard

    def _sharpen_shapes(self, node: Node) -> None:
        """Sets the sizes of a reshape that TensorFlow does not know, and those that follow."""
        op, infos = node.op, node.infos
        if not any(isinstance(x.placement, Shard) for x in infos) or op.type in CONTROL_FLOW:
            return
        if node.scope.in_loop:  # A shape stays set, and what is known may be true of one pass only.
            return
        values = [x.value for x in infos]
        if op.type == "Reshape" and (target := sizes.entries(values[1])):
            target = self._resolved(target, sizes.shape_of(op.inputs[0], infos[0]))
            shapes = [[size if isinstance(size, int) and size >= 0 else None for size in target]]
        elif any(id(x) in self._sharpened for x in op.inputs):
            constants = [
                value.tolist() if x.dtype.is_integer and sizes.integers(value) else None
                for x, value in zip(op.inputs, values, strict=True)
            ]
            try:
                shapes = graphs.inferred_shapes(op, constants)
            except ValueError:  # The shapes do not fit, which is no fault unless the op runs.
                return
        else:
            return
        for tensor, shape in zip(op.outputs, map(tf.TensorShape, shapes), strict=True):
            if tensor.shape.is_compatible_with(shape) and not tensor.shape.is_subtype_of(shape):
                tensor.set_shape(shape)
                self._sharpened.add(id(tensor))

    def _resolved(
        self, target: list[sizes.Size], shape: list[sizes.Size] | None
    ) -> list[sizes.Size]:
        """Returns a reshape's target, with the size for which a -1 stands, if that is known.

        Of no rows, TensorFlow finds that size from the other axes alone. The batch can be required
        to have rows, but what a mask selects from it may well have none.
        """
        if shape is None or -1 not in target:
            return target
        rest = sizes.quotient(sizes.product(shape), sizes.product([x for x in target if x != -1]))
        old, new = ([x for x in each if isinstance(x, Length)] for each in (shape, target))
        if isinstance(rest, int) and new and new != old and not new[0].division.rows:
            if new[0].division is not self.batch:
                return target
            new[0].division.fewest_rows = 1
        return [rest if size == -1 else size for size in target]

    def _divided_again(self, node: Node) -> OpPlan | None:
        """Returns a plan that divides costly work anew, after a gather or a fixed-size draw."""
        place = COSTLY.get(node.op.type)
        if place is None or not node.scope.always_runs or not node.scope.divides:
            return None
        tensor = node.op.inputs[place]
        if node.placement(place) not in (GATHERED, DRAWN) or (tensor.shape.rank or 0) < 2:
            return None
        size = tensor.shape[0]
        if size is not None and size < 2:
            return None
        length = sizes.as_length(size, self.batch) if size and self.batch else None
        if length is None:
            if size and self.batch and node.placement(place) == GATHERED:
                return None  # It may be a summed gradient, and have no rows at all.
            length = Length(node.plan.divisions.get(id(tensor)) or Division(size))
        node.infos[place] = TensorInfo(Shard(0, length))
        op_plan = rules.choose(node)
        node.infos[place] = node.plan.info(tensor)
        if op_plan and length.division is not self.batch:
            node.plan.divisions[id(tensor)] = length.division
        return op_plan

    def _sink_cuts(
        self, plan: Plan, scope: Scope, generated: set[int], unshared: set[tf.Operation]
    ) -> None:
        """Computes only a shard of each tensor whose uses all take that same shard of it.

        With static shapes, nothing else tells that a mask's or a gradient's size is the batch's.
        """
        uses: dict[int, list[Wanted]] = collections.defaultdict(list)
        for tensor, wanted in zip(plan.program.outputs, plan.results, strict=True):
            uses[id(tensor)].append(wanted)
        for op in reversed(plan.liveness.ops):
            if len(op.outputs) == 1 and op not in unshared and not mark_of(op):
                node = Node(op, plan, self, scope, generated)
                node.wanted = self._common_cut(node, uses[id(op.outputs[0])])
                op_plan = rules.choose(node) if node.wanted else None
                if op_plan and same_cut(op_plan.outputs[0], node.wanted):
                    plan.ops[op] = op_plan
                    plan.set_info(op.outputs[0], TensorInfo(node.wanted))  # type: ignore[arg-type]
            for tensor, wanted in zip(op.inputs, plan.ops[op].inputs, strict=True):
                uses[id(tensor)].append(wanted)

    def _common_cut(self, node: Node, uses: list[Wanted]) -> Shard | None:
        """Returns the shard that all uses of the op's output want, if it is known to fit."""
        (tensor,) = node.op.outputs
        held, wanted = node.plan.info(tensor).placement, uses[0] if uses else None
        if not isinstance(wanted, Shard) or not all(same_cut(wanted, each) for each in uses):
            return None
        if not tensor.shape.rank or id(tensor) in node.plan.divisions:
            return None
        if id(tensor) in node.generated and isinstance(held, Shard):
            is_other_blocks = held.axis == wanted.axis and held.blocks != wanted.blocks
            size = held.length if is_other_blocks else None
        else:
            is_costless = isinstance(held, Replicate) and wanted.division is self.batch
            size = tensor.shape[wanted.axis] if is_costless else None
        length = sizes.as_length(size, wanted.division)
        if not length or not length.factor or length.factor % wanted.blocks or size == 1:
            return None
        return Shard(wanted.axis, length, wanted.blocks)


def _whole(node: Node) -> OpPlan:
    """Returns the plan in which every replica runs the op as one device would."""
    sources = [info.placement for info in node.infos]
    is_draw = node.op.type in STATEFUL_DRAWS or node.op.type in rules.STATELESS_DRAWS
    if is_draw or (DRAWN in sources and all(x in (REPLICATE, DRAWN) for x in sources)):
        output = DRAWN
    else:
        output = REPLICATE if all(x in (REPLICATE, EMPTY) for x in sources) else GATHERED
    return OpPlan([REPLICATE] * len(sources), [output] * len(node.op.outputs))
