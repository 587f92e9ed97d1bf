"""A plan: the placement of each tensor of a program, and what a replica runs for each op."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.partition import constant_folding
from strategy_utils.partition.liveness import Liveness
from strategy_utils.partition.mesh import LocalTensor, Mesh
from strategy_utils.partition.placements import (
    DRAWN,
    EMPTY,
    GATHERED,
    REPLICATE,
    CannotDivide,
    Division,
    Placement,
    TensorInfo,
    Value,
    Wanted,
    are_alike,
    is_divided,
    needs_exchange,
)
from strategy_utils.partition.program import Program
from strategy_utils.partition.row_range import RowRange


@dataclasses.dataclass
class LocalOp:
    """One op on one replica, with its inputs in the placements that its plan asks for.

    Attributes:
        given: The inputs as the replica held them, before they were resharded.
        replay: Builds the plan of one of the op's bodies on given inputs, and returns its outputs.
        made: The ops that stand for it in a control dependency, if not those of its outputs.
    """

    op: tf.Operation
    inputs: list[tf.Tensor]
    given: Sequence[LocalTensor]
    mesh: Mesh
    replay: Callable[["Plan", Sequence[tf.Tensor]], list[tf.Tensor]]
    made: list[tf.Operation] = dataclasses.field(default_factory=list)

    def rows(self, placement: Any) -> RowRange:
        """Returns the replica's rows of a `Shard` or a `Partial`."""
        return self.mesh.ranges[placement.division]

    def copy(self, inputs: Sequence[tf.Tensor] | None = None, **changed: Any) -> list[tf.Tensor]:
        """Runs the traced op on the replica, perhaps on other inputs or with other attributes."""
        inputs = inputs or self.inputs
        try:
            copy = graphs.copy_op(self.op, inputs, **changed)
        except ValueError:
            # A replica may know sizes that the trace does not, and that do not fit. One device
            # fails on those only if the op runs, and it may be in a branch that is never taken.
            copy = graphs.copy_op(self.op, list(map(_without_static_shape, inputs)), **changed)
        self.made.append(copy)
        return copy.outputs


def _without_static_shape(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype in (tf.resource, tf.variant):
        return tensor
    return tf.compat.v1.placeholder_with_default(tensor, None)


Lowering = Callable[[LocalOp], Sequence[tf.Tensor]]


@dataclasses.dataclass
class OpPlan:
    """Says how an op is divided: the placement that each input must have, and each output's.

    Attributes:
        lowering: What a replica runs. By default that is the same op.
        cuts_outputs: The lowering gives whole outputs, of which the replica takes its shards.
        communicates: The lowering has collectives of its own.
        equals_whole: False where the outputs are meant to differ from one device's.
        opaque: The numbers of outputs that hold a kernel's scratch data, and not a value.
        bodies: The plans of the functions that the op runs.
        values: What is known of the outputs' values, if `constant_folding.py` cannot tell.
        rule: The rule that made this plan.
    """

    inputs: Sequence[Wanted]
    outputs: Sequence[Placement]
    lowering: Lowering = LocalOp.copy
    cuts_outputs: bool = False
    communicates: bool = False
    equals_whole: bool = True
    opaque: Sequence[int] = ()
    bodies: Sequence["Plan"] = ()
    values: Sequence[Value] | None = None
    rule: Any = None


class Exchange(NamedTuple):
    """A tensor that is made whole, how the replicas held it, and the first op that needs that."""

    tensor: tf.Tensor
    placement: Placement
    user: tf.Operation


@dataclasses.dataclass(eq=False)
class Plan:
    """The placements of one program's tensors, and the plans of its ops.

    Attributes:
        results: The placement that each output is brought into.
        ops: The plan of each op that must run, in an order in which they can.
        divisions: By its id, the new division of each gathered tensor that is divided again.
    """

    program: Program
    liveness: Liveness
    results: Sequence[Wanted]
    ops: dict[tf.Operation, OpPlan] = dataclasses.field(default_factory=dict)
    divisions: dict[int, Division] = dataclasses.field(default_factory=dict)
    _infos: dict[int, TensorInfo] = dataclasses.field(default_factory=dict)

    def info(self, tensor: tf.Tensor) -> TensorInfo:
        return self._infos[id(tensor)]

    def set_info(self, tensor: tf.Tensor, info: TensorInfo) -> None:
        if is_divided(info.placement):
            info = TensorInfo(info.placement)
        elif info.value is None:
            info = TensorInfo(info.placement, constant_folding.unknown_value(tensor))
        self._infos[id(tensor)] = info

    def output_infos(self) -> list[TensorInfo]:
        """Returns what is known of the outputs, before they are brought into `results`."""
        return list(map(self.info, self.program.outputs))

    def set_results(self, results: Sequence[Wanted]) -> None:
        """Sets the placements that the outputs are brought into."""
        self.results = list(results)
        for tensor, wanted in zip(self.program.outputs, results, strict=True):
            require_possible(tensor, self.info(tensor).placement, wanted)

    def uses(self) -> Iterator[tuple[tf.Tensor, Wanted, tf.Operation]]:
        """Yields each use of a tensor: the placement that is wanted, and the op that wants it."""
        for op, op_plan in self.ops.items():
            for tensor, wanted in zip(op.inputs, op_plan.inputs, strict=True):
                yield tensor, wanted, op
        for tensor, wanted in zip(self.program.outputs, self.results, strict=True):
            yield tensor, wanted, tensor.op

    def with_bodies(self) -> Iterator["Plan"]:
        """Yields this plan, and those of the functions that it runs, at any depth."""
        yield self
        for op_plan in self.ops.values():
            for body in op_plan.bodies:
                yield from body.with_bodies()

    def all_ops(self) -> Iterator[tuple[tf.Operation, OpPlan]]:
        """Yields every op with its plan, also those in the functions that are divided."""
        for plan in self.with_bodies():
            yield from plan.ops.items()

    def exchanges(self) -> list[Exchange]:
        """Returns the tensors that are made whole, also in the functions that are divided."""
        exchanges: dict[int, Exchange] = {}
        for plan in self.with_bodies():
            for tensor, wanted, op in plan.uses():
                if needs_exchange(held := plan.info(tensor).placement, wanted):
                    exchanges.setdefault(id(tensor), Exchange(tensor, held, op))
        return list(exchanges.values())

    def communicates(self) -> bool:
        """Tells whether the replicas exchange anything while they run the plan."""
        return bool(self.exchanges()) or any(each.communicates for _, each in self.all_ops())

    def depends_on_position(self) -> bool:
        """Tells whether a replica takes its shard of a tensor that it has whole."""
        return any(op_plan.cuts_outputs for _, op_plan in self.all_ops()) or self.cuts_inputs()

    def cuts_inputs(self) -> bool:
        """Tells whether any op takes a shard of an input that the replica has whole."""
        return any(
            is_divided(wanted) and plan.info(tensor).placement in (REPLICATE, GATHERED, DRAWN)
            for plan in self.with_bodies()
            for tensor, wanted, _ in plan.uses()
        )


def require_possible(tensor: tf.Tensor, held: Placement, wanted: Wanted) -> None:
    """Raises `CannotDivide` if a list or an optional would have to be resharded."""
    if tensor.dtype == tf.variant and wanted and held != EMPTY and not are_alike(held, wanted):
        raise CannotDivide(f"{tensor.op.name} holds a list that it needs whole")
