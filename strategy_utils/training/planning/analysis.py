"""Placing every tensor of a traced step."""

import math
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.training.planning import (
    containers,
    control_flow,
    liveness,
    op_kinds,
    rules,
    sizes,
)
from strategy_utils.training.planning.graph_plan import GraphPlan, require_possible
from strategy_utils.training.planning.placements import (
    GATHERED,
    Choice,
    Division,
    Fact,
    How,
    Length,
    Rows,
    on_whole_inputs,
    static_length,
)


class Analysis:
    """For one step, whose batch is cut by `batch`.

    Attributes:
        keeps_cudnn: Whether Keras 2's RNNs stay the functions that TensorFlow swaps for cuDNN's.
    """

    def __init__(self, batch: Division, keeps_cudnn: bool = False) -> None:
        self.batch, self.keeps_cudnn = batch, keeps_cudnn
        self._sharpened: set[int] = set()

    def plan(
        self,
        graph: tf.Graph,
        inputs: Sequence[tf.Tensor],
        given: Sequence[Fact],
        outputs: Sequence[tf.Tensor],
        within: How = How.CALL,
    ) -> GraphPlan:
        """`within` is LOOP anywhere in a loop, or else BRANCH in a branch."""
        plan = GraphPlan(graph, inputs, outputs, [None] * len(outputs))
        for tensor, fact in zip(inputs, given, strict=True):
            plan.note(tensor, fact)
        ops, plan.observers = liveness.live_ops(graph, outputs)
        placeholders = {tensor.op for tensor in inputs}
        # A graph's shapes must hold for every call of it, and for every pass of a loop.
        sizes_given = (size for fact in given for size in sizes.entries(fact.value) or ())
        sizes_hold = within is not How.LOOP and not any(isinstance(x, int) for x in sizes_given)
        for op in ops:
            if op not in placeholders:
                self._sharpen_shapes(op, list(map(plan.fact, op.inputs)), sizes_hold)
                self._place(op, plan, within)
        return plan

    def _place(self, op: tf.Operation, plan: GraphPlan, within: How) -> None:
        facts = list(map(plan.fact, op.inputs))
        choice, values = None, None
        if op.type in (*op_kinds.CALLS, *op_kinds.BRANCHES, *op_kinds.LOOPS):
            choice, values = control_flow.choose(op, facts, within, self)
        else:
            choice = rules.choose(op, facts, self.batch, in_loop=within is How.LOOP)
            if choice is None and within is How.CALL:
                choice = self._divided_again(op, facts, plan)
            if (
                "PyFunc" in op.type
                and op.outputs
                and graphs.is_stateful(op)
                and op not in plan.observers
            ):
                choice = rules.from_one_replica(op, self.batch)
        choice = plan.choices[op] = choice or on_whole_inputs(op, facts)
        if op.type == "IdentityN":
            values = [fact.value for fact in facts]
        values = values or containers.values_of(op, facts) or sizes.values_of(op, facts)
        for tensor, fact, wanted in zip(op.inputs, facts, choice.inputs, strict=True):
            require_possible(tensor, fact.placement, wanted)
        for tensor, placement, value in zip(op.outputs, choice.outputs, values, strict=True):
            plan.note(tensor, Fact(placement, value))
            always_runs = within is How.CALL and op not in plan.observers
            if always_runs and (size := static_length(tensor, placement)):
                division = placement.division  # type: ignore[union-attr]
                division.multiple = math.gcd(size, division.multiple or size)

    def _sharpen_shapes(self, op: tf.Operation, facts: list[Fact], sizes_hold: bool) -> None:
        """We may know a reshape's sizes where TensorFlow does not, and then those that follow.

        Unless `sizes_hold`, only ranks are taken.
        """
        if not sizes_hold:
            facts = [Fact(fact.placement, sizes.forgotten(fact.value)) for fact in facts]
        has_rows = any(isinstance(fact.placement, Rows) for fact in facts)
        if not has_rows or op.type in (*op_kinds.CALLS, *op_kinds.BRANCHES, *op_kinds.LOOPS):
            return
        if op.type == "Reshape" and (target := sizes.entries(facts[1].value)):
            shapes = [[size if isinstance(size, int) and size >= 0 else None for size in target]]
        elif any(id(x) in self._sharpened for x in op.inputs):
            constants = [
                fact.value.tolist() if x.dtype.is_integer and sizes.integers(fact.value) else None
                for x, fact in zip(op.inputs, facts, strict=True)
            ]
            shapes = graphs.inferred_shapes(op, constants)
        else:
            return
        for tensor, shape in zip(op.outputs, shapes, strict=True):
            if not tensor.shape.is_subtype_of(tf.TensorShape(shape)):
                tensor.set_shape(shape)
                self._sharpened.add(id(tensor))

    def _divided_again(self, op: tf.Operation, facts: list[Fact], plan: GraphPlan) -> Choice | None:
        """After a layer that needed every row, costly work is divided anew."""
        if op.type not in op_kinds.COSTLY | op_kinds.LOOKUPS or "gradient" in op.name:
            return None
        place = 1 if op.type in op_kinds.LOOKUPS else 0
        tensor = op.inputs[place]
        if facts[place].placement is not GATHERED or (tensor.shape.rank or 0) < 2:
            return None
        size, multiple = tensor.shape[0], self.batch.multiple
        if size is not None and self.batch.is_used and not (multiple and size % multiple == 0):
            return None
        division = plan.divisions.setdefault(id(tensor), Division())
        divided = [*facts[:place], Fact(Rows(0, Length(division))), *facts[place + 1 :]]
        return rules.choose(op, divided, self.batch, in_loop=False)
