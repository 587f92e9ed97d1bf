"""Building one replica's part of a program, op by op, as its plan says."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.partition.buckets import Buckets
from strategy_utils.partition.comparison import Comparison
from strategy_utils.partition.mesh import LocalTensor, Mesh, within_limits
from strategy_utils.partition.plan import LocalOp, Plan
from strategy_utils.partition.program import CONTROL_FLOW, LOOPS
from strategy_utils.partition.row_range import RowRange, size_of, with_static_shape
from strategy_utils.partition.schedule import Schedule

# XLA would lay a draw out otherwise, and a function, a branch or a loop may hold one. It would also
# pad the outputs whose size depends on the data, which the ops outside it take for real. And it
# does not ask for the inputs of `BroadcastArgs` as the constants that it needs.
_OUTSIDE_XLA = re.compile(
    "Collective|Random|TruncatedNormal|Multinomial|Assert"
    "|^Where$|^Unique|^ListDiff|^DynamicPartition|^NonMaxSuppression|^BroadcastArgs"
)


@dataclasses.dataclass
class Replay:
    """Builds plans into the current graph, for one replica.

    Attributes:
        schedules: That of each plan.
        xla_scope: If given, the name under which XLA compiles the stretches between exchanges.
        comparison: If given, it checks each op against one device.
    """

    mesh: Mesh
    schedules: dict[Plan, Schedule]
    xla_scope: str | None = None
    comparison: Comparison | None = None

    def run(self, plan: Plan, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the program's outputs for these inputs, in the placements of the plan."""
        schedule, program, buckets = self.schedules[plan], plan.program, Buckets(self.mesh)
        tensors: dict[int, LocalTensor] = {}
        made: dict[tf.Operation, list[tf.Operation]] = {}

        def keep(tensor: LocalTensor) -> None:
            key = id(tensor.traced)
            tensors[key] = tensor
            if key in schedule.due:
                buckets.add(tensor, schedule.due[key])
            self.note_division(plan, tensor)

        graphs.adopt_functions(program.graph)
        for traced, local in zip(program.inputs, inputs, strict=True):
            keep(LocalTensor(traced, plan.info(traced), local))
        for ops in schedule.rounds:
            for op in ops:
                waits = [each for source in schedule.waits[op] for each in made[source]]
                given = [tensors[id(x)] for x in op.inputs]
                outputs, made[op] = self.run_op(plan, op, given, waits)
                for output in outputs:
                    keep(output)
            buckets.end_round()
        wanted = zip(program.outputs, plan.results, strict=True)
        return [self.mesh.reshard(tensors[id(x)], placement) for x, placement in wanted]

    def note_division(self, plan: Plan, tensor: LocalTensor) -> None:
        """Gives the replica its rows of a gathered tensor, if the plan divides that again."""
        if division := plan.divisions.get(id(tensor.traced)):
            total = division.rows or tf.convert_to_tensor(size_of(tensor.whole, 0))
            total, group = within_limits(division, total, total), self.mesh.group
            self.mesh.ranges[division] = RowRange.of(total, group.index, group.size)

    def run_op(
        self, plan: Plan, op: tf.Operation, given: list[LocalTensor], waits: list[tf.Operation]
    ) -> tuple[list[LocalTensor], list[tf.Operation]]:
        """Returns the op's outputs, and the ops that a control dependency on it waits for."""
        op_plan, mesh = plan.ops[op], self.mesh
        # A loop cannot hold collectives, so it is compared as one op.
        comparison = None if op.type in LOOPS or graphs.needs_xla(op) else self.comparison
        inner = Replay(mesh, self.schedules, comparison=comparison)
        inputs = list(map(mesh.reshard, given, op_plan.inputs))
        local_op = LocalOp(op, inputs, given, mesh, inner.run)
        with graphs.placed(mesh.device_for(op), waits), self._compiling(op_plan.communicates):
            results = op_plan.lowering(local_op)
        outputs = []
        for traced, result in zip(op.outputs, results, strict=True):
            info = plan.info(traced)
            output = LocalTensor(traced, info, result)
            if op_plan.cuts_outputs:
                shard = info.placement
                output.whole = result
                output.local = local_op.rows(shard).cut(result, shard.axis, shard.blocks)  # type: ignore[union-attr]
            if tf.is_symbolic_tensor(output.local) and not output.local.shape.is_fully_defined():
                shape = mesh.local_shape(traced, info.placement)
                output.local = with_static_shape(output.local, shape)
            outputs.append(output)
        if self.comparison:
            self.comparison.check(op, op_plan, given, outputs)
        return outputs, local_op.made or [x.op for x in results if tf.is_symbolic_tensor(x)]

    def _compiling(self, communicates: bool) -> contextlib.AbstractContextManager[None]:
        if self.xla_scope is None or communicates:
            return contextlib.nullcontext()
        return graphs.xla_scope(self.xla_scope, compiles_with_xla)


def compiles_with_xla(op_type: str) -> bool:
    """Tells whether XLA may take ops of this type, in a step that has collectives."""
    return op_type not in CONTROL_FLOW and not _OUTSIDE_XLA.search(op_type)
