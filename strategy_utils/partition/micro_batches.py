"""Building one replica's part of a program as loops over its micro-batches.

Each pass ends with what the replica would have computed at once, and the replicas exchange that.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils._compat.types import Count
from strategy_utils.partition import accumulators, sizes
from strategy_utils.partition.buckets import Buckets
from strategy_utils.partition.effects import effects_of, must_run
from strategy_utils.partition.mesh import LocalTensor
from strategy_utils.partition.passes import Passes
from strategy_utils.partition.placements import (
    Division,
    Length,
    Partial,
    Shard,
    Wanted,
    needs_exchange,
)
from strategy_utils.partition.program import origin_of
from strategy_utils.partition.replay import Replay
from strategy_utils.partition.row_range import at_least_one

_Tensors = dict[int, LocalTensor]  # By the id of the traced tensor.


class MicroBatches:
    """Builds a plan's passes into the current graph, for one replica."""

    def __init__(self, replay: Replay, passes: Passes, batch: Division, size: int) -> None:
        """Takes the most rows of a micro-batch. Every replica has as many micro-batches."""
        self._replay, self._mesh, self._passes, self._plan = (
            replay,
            replay.mesh,
            passes,
            passes.plan,
        )
        group, counts = self._mesh.group, self._mesh.counts[batch]
        total = self._mesh.ranges[batch].total
        most = -(-total // group.size) if counts is None else tf.reduce_max(counts)
        self._count: Count = (at_least_one(most) - 1) // size + 1
        # Elsewhere a replica that has rows may have too few for all its micro-batches.
        self._filled = [batch] * (counts is None and (size > 1 or group.size == 1))
        self._exchanged = {
            id(tensor)
            for tensor, wanted, _ in self._plan.uses()
            if needs_exchange(self._plan.info(tensor).placement, wanted)
        }
        self._tensors: _Tensors = {}
        self._made: dict[tf.Operation, list[tf.Operation]] = {}
        self._checks: list[tf.Operation] = []
        self._snapshots: dict[tuple[tf.Operation, int], LocalTensor] = {}

    def run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the program's outputs for these inputs, in the placements of the plan."""
        plan, passes = self._plan, self._passes.passes
        graphs.adopt_functions(plan.program.graph)
        given = zip(plan.program.inputs, inputs, strict=True)
        self._keep([LocalTensor(traced, plan.info(traced), local) for traced, local in given])
        for number, each in enumerate(passes):
            later = (op for x in passes[number + 1 :] for op in x.before + x.ops)
            self._run_once(each.before, {*each.ops, *later, *self._passes.after})
            self._keep(self._run_pass(number))
        self._run_once(self._passes.after, set())
        wanted = zip(plan.program.outputs, plan.results, strict=True)
        return [self._mesh.reshard(self._between_passes(x), placement) for x, placement in wanted]

    # Between the passes.

    def _keep(self, tensors: list[LocalTensor]) -> None:
        buckets = Buckets(self._mesh)
        for tensor in tensors:
            self._tensors[id(tensor.traced)] = tensor
            self._replay.note_division(self._plan, tensor)
            if id(tensor.traced) in self._exchanged:
                buckets.add(tensor, due=1)
        buckets.end_round()

    def _run_once(self, ops: list[tf.Operation], later: set[tf.Operation]) -> None:
        """Runs the ops for the whole batch. `later` are the ops that are still to run after them.

        A write waits for every check so far, among which are all those that lead to it.
        """
        for op in ops:
            writes, waits = any(effect.writes for effect in effects_of(op)), []
            if writes:
                sources = self._plan.liveness.waits_of(op)
                waits = [*self._checks, *(x for y in sources for x in self._made.get(y, ()))]
                self._take_snapshots(
                    op, [x for x in self._passes.work.overwritten[op] if x in later]
                )
            given = [self._snapshot(op, x) or self._between_passes(x) for x in op.inputs]
            outputs, self._made[op] = self._replay.run_op(self._plan, op, given, waits)
            self._keep(outputs)
            if must_run(op) and not writes:
                self._checks += _ends_of(self._made[op], outputs)

    def _between_passes(self, traced: tf.Tensor) -> LocalTensor:
        traced = origin_of(traced) if traced.dtype == tf.resource else traced
        return self._tensors.get(id(traced)) or self._from_row_count(traced)

    def _from_row_count(self, traced: tf.Tensor) -> LocalTensor:
        """Returns a tensor whose value follows from the number of rows."""

        def number(length: Length) -> Count:
            total = self._mesh.ranges[length.division].total
            wide = total if isinstance(total, int) else tf.cast(total, traced.dtype)
            return wide * length.factor  # type: ignore[operator]

        info = self._plan.info(traced)
        entries = [
            number(x) if isinstance(x, Length) else x for x in sizes.entries(info.value) or ()
        ]
        if all(isinstance(x, int) for x in entries):
            return LocalTensor(traced, info, tf.constant(entries, traced.dtype, info.value.shape))
        vector = tf.stack([tf.cast(x, traced.dtype) for x in entries])
        return LocalTensor(traced, info, tf.reshape(vector, info.value.shape))

    def _take_snapshots(self, write: tf.Operation, reads: list[tf.Operation]) -> None:
        """Keeps the values that a write replaces, for the reads before it that will be repeated."""
        for handle in (x for effect in effects_of(write) if effect.writes for x in effect.handles):
            users = [op for op in reads if any(_is_handle(x, handle) for x in op.inputs)]
            if users := [op for op in users if (op, id(handle)) not in self._snapshots]:
                tensor = self._tensors[id(handle)]
                copy = LocalTensor(handle, tensor.info, graphs.snapshot(tensor.local, like=handle))
                self._snapshots.update({(op, id(handle)): copy for op in users})

    def _snapshot(self, op: tf.Operation, traced: tf.Tensor) -> LocalTensor | None:
        if traced.dtype != tf.resource:
            return None
        return self._snapshots.get((op, id(origin_of(traced))))

    # In a pass.

    def _run_pass(self, number: int) -> list[LocalTensor]:
        """Returns the pass's results, as the replica would have them without micro-batches."""
        each = self._passes.passes[number]
        per_result = [self._accumulator_for(traced) for traced in each.results]

        def add_micro_batch(index: tf.Tensor, *carried: Any) -> list[Any]:
            parts = {x: rows.part(index, self._count) for x, rows in self._mesh.ranges.items()}
            tensors, checks = self._run_micro_batch(number, parts)
            added = [
                accumulator.update(state, tensors[id(traced)].local, index, parts)
                for traced, accumulator, state in zip(
                    each.results, per_result, carried, strict=True
                )
            ]
            with tf.control_dependencies(checks):
                return [index + 1, *added]

        count, *carried = tf.while_loop(
            lambda index, *_: index < self._count,
            add_micro_batch,
            [0, *(accumulator.initial_value() for accumulator in per_result)],
            [tf.TensorShape([]), *[tf.TensorShape(None)] * len(per_result)],
            parallel_iterations=1,
            name="micro_batches",
        )
        self._checks += [count.op] * any(map(must_run, each.ops))
        results = []
        for traced, accumulator, value in zip(each.results, per_result, carried, strict=True):
            info, local = self._plan.info(traced), accumulator.result(value)
            local.set_shape(self._mesh.local_shape(traced, info.placement))
            results.append(LocalTensor(traced, info, local))
        return results

    def _accumulator_for(self, traced: tf.Tensor) -> accumulators.Accumulator:
        placement = self._plan.info(traced).placement
        if isinstance(placement, Shard):
            return accumulators.Concatenation(traced.dtype, self._count, placement)
        if not isinstance(placement, Partial):
            return accumulators.Last(traced.dtype)
        if placement.combine:
            return accumulators.Slots(traced.dtype, self._count)
        return accumulators.Sum(
            traced.dtype, placement.division, placement.division in self._filled
        )

    def _run_micro_batch(
        self, number: int, parts: accumulators.Parts
    ) -> tuple[_Tensors, list[tf.Operation]]:
        """Runs a pass's ops on one micro-batch, and returns their outputs and their checks."""
        ranges = {division: part.of_batch for division, part in parts.items()}
        mesh = dataclasses.replace(self._mesh, ranges=ranges)
        replay = dataclasses.replace(self._replay, mesh=mesh)
        made: _Tensors = {}
        taken: _Tensors = {}
        checks: list[tf.Operation] = []

        def from_outside(traced: tf.Tensor) -> LocalTensor:
            if self._passes.work.is_known(traced):
                return self._from_row_count(traced)
            info, local = self._plan.info(traced), self._tensors[id(traced)].local
            if isinstance(shard := info.placement, Shard):
                local = parts[shard.division].of_replica.cut(local, shard.axis, shard.blocks)
                local.set_shape(mesh.local_shape(traced, shard))
            return LocalTensor(traced, info, local)

        def input_of(op: tf.Operation, traced: tf.Tensor, wanted: Wanted) -> LocalTensor:
            traced = origin_of(traced) if traced.dtype == tf.resource else traced
            key = id(traced)
            if needs_exchange(self._plan.info(traced).placement, wanted):
                return dataclasses.replace(self._tensors[key], cuts={})
            if key in made and not self._passes.work.takes_kept(op, traced, number):
                return made[key]
            if key not in taken:
                taken[key] = from_outside(traced)
            return taken[key]

        graphs.adopt_functions(self._plan.program.graph)
        for op in self._passes.passes[number].ops:
            inputs = zip(op.inputs, self._plan.ops[op].inputs, strict=True)
            given = [self._snapshot(op, x) or input_of(op, x, wanted) for x, wanted in inputs]
            outputs, ops = replay.run_op(self._plan, op, given, [])
            checks += _ends_of(ops, outputs) if must_run(op) else []
            made.update({id(output.traced): output for output in outputs})
        return made, checks


def _is_handle(tensor: tf.Tensor, handle: tf.Tensor) -> bool:
    return tensor.dtype == tf.resource and origin_of(tensor) is handle


def _ends_of(ops: list[tf.Operation], outputs: list[LocalTensor]) -> list[tf.Operation]:
    """Returns the ops to wait for, so as to follow a check. In a branch its outputs follow it."""
    return [*ops, *(output.local.op for output in outputs if output.local is not None)]
