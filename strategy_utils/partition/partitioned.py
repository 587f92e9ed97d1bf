"""A graph that was traced for one device, planned once, for every replica to build its part of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils.partition import effects, memory, observers
from strategy_utils.partition.collectives import Collectives
from strategy_utils.partition.comparison import Comparison
from strategy_utils.partition.marks import mark_of
from strategy_utils.partition.mesh import Mesh, within_limits
from strategy_utils.partition.micro_batches import MicroBatches
from strategy_utils.partition.passes import Passes
from strategy_utils.partition.placements import (
    GATHERED,
    REPLICATE,
    CannotDivide,
    Division,
    Length,
    Shard,
    TensorInfo,
    is_divided,
)
from strategy_utils.partition.planner import Planner
from strategy_utils.partition.program import CALLS, Program, inlined
from strategy_utils.partition.replay import Replay
from strategy_utils.partition.row_range import RowRange
from strategy_utils.partition.rules import Scope, containers, copy_with_repeatable_mask, marked
from strategy_utils.partition.schedule import Schedule


class Partitioned:
    """The plan of a graph whose inputs are a batch.

    Attributes:
        captures: The tensors that the graph uses from outside, such as variables' handles.
        obstacle: Why every replica computes the whole batch, if it does.
        returns_shards: Whether each replica gets its rows of the outputs, and not all of them.
    """

    def __init__(
        self,
        graph: tf.Graph,
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor],
        are_sharded: Sequence[bool] | None = None,
        prefers_shards: bool = False,
        all_gather_object: Callable[[Any], list[Any]] = lambda value: [value],
        micro_batch_size: int | None = None,
    ) -> None:
        """Plans the graph. Every task calls it, each with its own trace of the same code.

        Args:
            graph: A function's graph, of which `inputs` are placeholders.
            are_sharded: For each input, whether a replica gets only its rows of it. Left out, all.
            prefers_shards: Whether outputs that all have the batch's rows may stay divided.
            all_gather_object: Returns every task's value, given this task's.
            micro_batch_size: The most rows that a replica computes on at once, if not all its own.
        """
        self.captures = [outer for outer, _ in graph.captures]
        self._are_sharded = [True] * len(inputs) if are_sharded is None else list(are_sharded)
        self._traced = Program(graph, [*inputs, *(inner for _, inner in graph.captures)], outputs)
        rows = {x.shape[0] for x, is_cut in zip(inputs, self._are_sharded, strict=True) if is_cut}
        self._batch = Division(rows.pop() if len(rows) == 1 else None)
        self._observed = observers.agree_on_observed(self._traced, len(inputs), all_gather_object)
        self._micro_batch_size = micro_batch_size
        self.obstacle: str | None = None
        batch = self._batch if any(self._are_sharded) else None
        may_divide_lists = not containers.shows_element_shape(graph)
        for keeps_cudnn, divides_lists in ((True, True), (False, True), (False, False)):
            try:
                planner = Planner(batch, keeps_cudnn, divides_lists and may_divide_lists)
                self._plan(planner, prefers_shards, divides=True)
                break
            except CannotDivide as error:
                obstacle = str(error)
        else:
            self.obstacle = obstacle
            self._plan(Planner(batch), prefers_shards, divides=False)
        self._schedules = {plan: Schedule(plan) for plan in self.plan.with_bodies()}

    def _plan(self, planner: Planner, prefers_shards: bool, divides: bool) -> None:
        self._batch.multiple = self._batch.rows
        program = self._traced
        calls = [op for op in program.graph.get_operations() if op.type in CALLS]
        if self._observed is not None:
            program = observers.with_gathers(program, len(self._are_sharded), self._observed)
        if self._micro_batch_size:
            program = inlined(program, planner.is_inlined, copy_with_repeatable_mask)
        elif any(map(planner.is_inlined, calls)):
            program = inlined(program, planner.is_inlined)
        rows = Shard(0, Length(self._batch))
        given = [TensorInfo(rows if is_cut else GATHERED) for is_cut in self._are_sharded]
        written = effects.written_handles(program.graph)
        for outer, inner in zip(self.captures, program.inputs[len(given) :], strict=True):
            is_shared = id(inner) in written and not effects.is_variable(outer)
            given.append(TensorInfo(REPLICATE, effects.SHARED_STATE if is_shared else None))
        scope = Scope(divides=divides, shares_observers=self._observed is None)
        self.plan = plan = planner.plan(program, given, scope)
        self.returns_shards = prefers_shards and all(
            info.placement == rows for info in plan.output_infos()
        )
        plan.set_results([rows if self.returns_shards else REPLICATE] * len(program.outputs))

    @property
    def is_divided(self) -> bool:
        """Tells whether any op runs on fewer rows than the batch has."""
        return any(any(map(is_divided, each.outputs)) for each in self.plan.ops.values())

    @property
    def required_rows(self) -> int | None:
        """Returns a number that a batch's rows must divide, if the graph's shapes name one."""
        return self._batch.multiple

    def gathers(self, rows: int) -> list[tuple[int, tf.Operation]]:
        """Returns the least bytes of each shard that is gathered, and the op that needs it whole.

        Those that `whole` asks for are left out. The batch is taken to have `rows` rows.
        """
        return [
            (memory.estimated_bytes(x.tensor, x.placement, rows, unknown_size=1), x.user)
            for x in self.plan.exchanges()
            if isinstance(x.placement, Shard) and not mark_of(x.user)
        ]

    @functools.cached_property
    def passes(self) -> Passes:
        """Returns the passes over the micro-batches, or refuses a plan that takes too many."""
        return Passes(self.plan, self._batch)

    def peak_bytes(self, own_rows: int, micro_batch_size: int | None = None) -> float:
        """Estimates the memory of a replica with so many rows. The graph's shapes must be static.

        Raises:
            UnknownMemory: The graph has a loop of unknown length.
        """
        rows, passes = self._batch.rows or own_rows, self.passes if micro_batch_size else None
        return memory.peak_bytes(self.plan, own_rows / rows, (micro_batch_size or 0) / rows, passes)

    def held_at_once(self, rows: int, unknown_size: int) -> list[tuple[int, tf.Operation]]:
        """Returns the bytes of each tensor that micro-batches do not cut, and the op that is why.

        Args:
            rows, unknown_size: What to take the batch's rows for, and any other open size.
        """
        return [
            (memory.estimated_bytes(x, self.plan.info(x).placement, rows, unknown_size), op)
            for x, op in self.passes.work.held_at_once()
        ]

    def shared_moments(self) -> list[tf.Operation]:
        """Returns the ops of `moments` that take the mean and variance of the whole batch."""
        return [op for op, each in self.plan.all_ops() if each.rule is marked.moments_of_shards]

    def acts_on_own_rows(self) -> bool:
        """Tells whether `on_each_replica` makes the result depend on how the rows are divided."""
        return any(each.rule is marked.as_if_alone for _, each in self.plan.all_ops())

    def operations(self, only_whole: bool = False) -> list[tf.Operation]:
        """Returns the ops that run, or those of them whose outputs are not divided."""
        ops = self.plan.all_ops()
        return [op for op, each in ops if not (only_whole and any(map(is_divided, each.outputs)))]

    def signature(self) -> str:
        """Returns what the replicas exchange and when, in words that are the same on every task."""
        words = []
        for plan in self.plan.with_bodies():
            due = self._schedules[plan].due
            tensors = [*plan.program.inputs, *(x for op in plan.ops for x in op.outputs)]
            words += [f"{x.op.type}@{due[id(x)]}" for x in tensors if id(x) in due]
            words += [op.type for op, op_plan in plan.ops.items() if op_plan.communicates]
        for each in self.passes.passes if self._micro_batch_size else ():
            words += [x.op.type for x in each.results if is_divided(self.plan.info(x).placement)]
            words.append("pass")
        return " ".join(words)

    def build(
        self,
        group: Collectives,
        rows: RowRange,
        inputs: Sequence[tf.Tensor],
        captures: Sequence[tf.Tensor],
        *,
        leads_process: bool,
        counts: tf.Tensor | None = None,
        devices: dict[str, str | None] | None = None,
        xla_scope: str | None = None,
        tolerance: float | None = None,
    ) -> list[tf.Tensor]:
        """Builds one replica's part in the current graph, and returns its outputs.

        Args:
            rows: The replica's rows of the batch, which are all that sharded `inputs` have.
            captures: For each of `self.captures`, the replica's own.
            leads_process: Whether this replica acts for its process, as by calling Python.
            counts: Every replica's number of rows, unless they are those of `RowRange.of`.
            devices: The replica's own device, by the one that stands for it in the trace.
            xla_scope: A name of this replica's own, if XLA is to compile what it can.
            tolerance: If given, each op is compared with one device's, and fails beyond this.
        """
        batch, keeps_bits = self._batch, any(map(_reinterprets_floats, self.operations()))
        mesh = Mesh(group, {batch: rows}, {batch: counts}, leads_process, devices or {}, keeps_bits)
        comparison = None if tolerance is None else Comparison(mesh, tolerance)
        replay = Replay(mesh, self._schedules, xla_scope, comparison)
        inputs = [within_limits(self._batch, rows.total, x) for x in inputs[:1]] + [*inputs[1:]]
        if self._micro_batch_size:
            micro_batches = MicroBatches(replay, self.passes, self._batch, self._micro_batch_size)
            return micro_batches.run([*inputs, *captures])
        return replay.run(self.plan, [*inputs, *captures])


def _reinterprets_floats(op: tf.Operation) -> bool:
    return op.type == "Bitcast" and any(x.dtype.is_floating for x in (*op.inputs, *op.outputs))
