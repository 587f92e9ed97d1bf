"""Ordering a program's ops in passes over the micro-batches, which are replicas in time.

A pass is a loop that computes some tensors for one micro-batch after another, and adds them up or
joins them. It stands where replicas would exchange those tensors, and it computes again whatever
they need, so that no activation outlives its micro-batch. All other ops, and so every effect,
run once, between the passes, as they would without micro-batches.
"""

import collections
import enum
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from strategy_utils.errors import UsageError
from strategy_utils.partition import sizes
from strategy_utils.partition.copies import shards_beside_their_copies
from strategy_utils.partition.effects import effects_of, may_repeat, must_run
from strategy_utils.partition.marks import mark_of
from strategy_utils.partition.placements import (
    Division,
    Length,
    LocalSize,
    Partial,
    Shard,
    Wanted,
    is_divided,
    needs_exchange,
)
from strategy_utils.partition.plan import Plan
from strategy_utils.partition.program import CONTROL_FLOW, COSTLY, origin_of

_MOST_PASSES = 16  # Each may repeat the forward pass, and adds as much to the graph.
# A pass may leave a later one this many times the values that are gathered in any case.
_KEPT_FOR_EACH_GATHERED = 4


class Pass(NamedTuple):
    """The ops that run once before it, those of each micro-batch, and the tensors that it gives."""

    before: list[tf.Operation]
    ops: list[tf.Operation]
    results: list[tf.Tensor]


class _Kind(enum.Enum):
    INSIDE = enum.auto()  # Running an op in a pass.
    OUTSIDE = enum.auto()  # Running it between two.
    RESULT = enum.auto()  # Bringing one of its outputs out of a pass.


class _Task(NamedTuple):
    kind: _Kind
    op: tf.Operation
    output: int | None = None  # A result without one is that a check has held.


class Passes:
    """The order in which every replica builds one plan, in micro-batches.

    Attributes:
        passes: As few as the plan allows.
        after: The ops that run once they have all ended.
        overwritten: For a write, the earlier reads of its variables that a pass may repeat.
    """

    def __init__(self, plan: Plan, batch: Division) -> None:
        self.plan, self._batch = plan, batch
        self._once = self._unrepeatable()
        self._compared = shards_beside_their_copies(plan)
        self._kept: dict[int | None, set[int]] = collections.defaultdict(
            set
        )  # By their user's pass.
        self._repeated: set[tf.Operation] = set()  # They need a micro-batch's rows.
        self._followers: set[tf.Operation] = set()  # They need only a shape that comes from those.
        self._tasks = [task for op in plan.ops for task in self._classify(op)]
        self._follows: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        self.overwritten: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        self._order_effects()
        self._follow_checks()

        goals = self._goals()
        self._pass_of, count = self._latest(goals)
        if count > _MOST_PASSES:
            raise UsageError(
                f"The step cannot be cut into micro-batches, because it would take {count} passes "
                f"over them, and the limit is {_MOST_PASSES}. An op that needs all rows adds one, "
                f"as after {self._tensors_of(1)[0].op.name!r}. Make such layers act on each "
                "example alone, or leave --micro_batch_size out."
            )
        self._bring_forward([self._members(number) for number in range(count)])
        self._keep_narrow_shards(count)

        self.passes: list[Pass] = []
        done: set[_Task] = set()
        for number in range(count):
            members = self._members(number)
            needed = (need for task in members for need in self._needs(task, number))
            before = self._reached(needed, _Kind.OUTSIDE) - done
            done |= before
            results = self._tensors_of(number)
            self.passes.append(Pass(self._in_order(before), self._in_order(members), results))
        self.after = self._in_order(self._reached(goals, _Kind.OUTSIDE) - done)

    def is_known(self, tensor: tf.Tensor) -> bool:
        """Tells whether the tensor's value follows from the number of rows alone."""
        entries = sizes.entries(self.plan.info(tensor).value) if tensor.dtype.is_integer else None
        return entries is not None and all(
            isinstance(x, int) or (isinstance(x, Length) and x.factor and x.division is self._batch)
            for x in entries
        )

    def repeats(self, op: tf.Operation) -> bool:
        """Tells whether the op gets one micro-batch's rows at a time."""
        return op in self._repeated

    def takes_kept(self, op: tf.Operation, shard: tf.Tensor, number: int | None) -> bool:
        """Tells whether, in that pass, the op gets the shard as an earlier pass computed it."""
        is_wanted = (op, id(shard)) in self._compared or id(shard) in self._kept[number]
        return is_wanted and self._is_shard(shard)

    def held_at_once(self) -> list[tuple[tf.Tensor, tf.Operation]]:
        """Returns each tensor that has all rows at once, and the op that is why."""
        once = (op for op in self.plan.ops if op in self._once)
        shards = [(x, op) for op in once for x in (*op.inputs, *op.outputs)]
        wholes = []
        for tensor, wanted, op in self.plan.uses():
            if self._is_exchanged(tensor, wanted) or self.takes_kept(op, tensor, None):
                shards.append((tensor, op))
            elif isinstance(wanted, Shard) and not is_divided(self.plan.info(tensor).placement):
                wholes += [(tensor, tensor.op)] * (tensor.op.type != "Placeholder")
        return [(x, op) for x, op in shards if self._is_shard(x)] + wholes

    # What depends on what.

    def _unrepeatable(self) -> set[tf.Operation]:
        """Returns the ops with effects or exchanges, and those that cannot be parted from them.

        A pass can take its rows of a dense shard, and can give a partial sum too. Anything else
        that is divided, such as a loop's list, stays on the side on which it was made.
        """
        ties: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        waiting = []
        for op, op_plan in self.plan.ops.items():
            bodies_exchange = any(body.communicates() for body in op_plan.bodies)
            only_checks = must_run(op) and not any(map(is_divided, op_plan.outputs))
            draws_whole = op_plan.cuts_outputs and op.type != "Reshape"
            is_fixed = op_plan.communicates or bodies_exchange or only_checks or draws_whole
            if is_fixed or not may_repeat(op):
                waiting.append(op)
            for tensor, wanted in self._inputs(op):
                held = self.plan.info(tensor).placement
                is_local = is_divided(held) or self._is_opaque(tensor)
                if (
                    is_local
                    and not self._is_shard(tensor)
                    and not self._is_exchanged(tensor, wanted)
                ):
                    ties[tensor.op].append(op)
                    if not isinstance(held, Partial) or self._is_opaque(tensor):
                        ties[op].append(tensor.op)
        found = set()
        while waiting:
            if (op := waiting.pop()) not in found:
                found.add(op)
                waiting += ties[op]
        return found

    def _classify(self, op: tf.Operation) -> list[_Task]:
        """Notes where the op can run, and returns its tasks."""
        plan, op_plan = self.plan, self.plan.ops[op]
        inside, outside = _Task(_Kind.INSIDE, op), _Task(_Kind.OUTSIDE, op)
        if op in self._once:
            return [outside]
        sources = [x for x, wanted in self._inputs(op) if not self._is_exchanged(x, wanted)]
        placements = [*op_plan.inputs, *op_plan.outputs, *(plan.info(x).placement for x in sources)]
        if any(is_divided(x) or isinstance(x, LocalSize) for x in placements):
            self._repeated.add(op)
            return [inside, *(_Task(_Kind.RESULT, op, i) for i in (None, *range(len(op.outputs))))]
        follows = any(self._is_of_a_pass(x.op) and not self.is_known(x) for x in sources)
        if not follows or any(id(x) in plan.divisions for x in op.outputs):
            return [outside]
        self._followers.add(op)
        return [inside, outside]

    def _is_of_a_pass(self, op: tf.Operation) -> bool:
        return op in self._repeated or op in self._followers

    def _is_exchanged(self, tensor: tf.Tensor, wanted: Wanted) -> bool:
        return needs_exchange(self.plan.info(tensor).placement, wanted)

    def _inputs(self, op: tf.Operation) -> Iterator[tuple[tf.Tensor, Wanted]]:
        for tensor, wanted in zip(op.inputs, self.plan.ops[op].inputs, strict=True):
            yield origin_of(tensor) if tensor.dtype == tf.resource else tensor, wanted

    def _order_effects(self) -> None:
        """A read follows the write before it. A write follows all before it that happens once."""
        last_write: dict[object, list[tf.Operation]] = collections.defaultdict(list)
        reads: dict[object, list[tf.Operation]] = collections.defaultdict(list)
        for op in self.plan.ops:
            for effect in effects_of(op):
                states = [*map(id, effect.handles), *["outside"] * effect.is_outside_tensorflow]
                for state in states:
                    self._follows[op] += [x for x in last_write[state] if x is not op]
                    if not effect.writes and not effect.is_outside_tensorflow:
                        reads[state].append(op)
                        continue
                    for read in (x for x in reads.pop(state, []) if x is not op):
                        is_repeated = self._is_of_a_pass(read)
                        (self.overwritten if is_repeated else self._follows)[op].append(read)
                    last_write[state] = [op]

    def _follow_checks(self) -> None:
        """A write follows the checks that lead to it. If other ops did, each would cost a pass."""
        checks: dict[tf.Operation, frozenset[tf.Operation]] = collections.defaultdict(frozenset)
        for op in self.plan.ops:
            sources = [*(x.op for x in op.inputs), *self.plan.liveness.waits_of(op)]
            checks[op] = frozenset().union(*(checks[source] for source in sources))
            if any(effect.writes for effect in effects_of(op)):
                self._follows[op] += checks[op]
                checks[op] = frozenset()
            elif must_run(op):
                checks[op] |= {op}

    def _done(self, op: tf.Operation) -> _Task:
        """Returns the task after which the op has had its effect, for the whole batch."""
        return _Task(_Kind.RESULT if op in self._repeated else _Kind.OUTSIDE, op)

    def _needs(self, task: _Task, number: int | None = None) -> list[_Task]:
        """Returns the tasks that must come first, in the pass of that number if it is known."""
        if task.kind is _Kind.RESULT:
            return [_Task(_Kind.INSIDE, task.op)]
        needs = list(map(self._done, self._follows[task.op]))
        for tensor, wanted in self._inputs(task.op):
            is_result = self._is_exchanged(tensor, wanted) or self.takes_kept(
                task.op, tensor, number
            )
            needs += self._sources(tensor, _Kind.OUTSIDE if is_result else task.kind)
        return needs

    def _sources(self, tensor: tf.Tensor, where: _Kind) -> list[_Task]:
        """Returns the task, if any, that gives a tensor inside a pass or outside."""
        op = tensor.op
        if op not in self.plan.ops:
            return []
        if self.is_known(tensor) and (where is _Kind.INSIDE or self._is_of_a_pass(op)):
            return []
        if op in self._repeated and where is _Kind.OUTSIDE:
            return [_Task(_Kind.RESULT, op, tensor.value_index)]
        return [_Task(where if self._is_of_a_pass(op) else _Kind.OUTSIDE, op)]

    def _is_shard(self, tensor: tf.Tensor) -> bool:
        """Tells whether it is a shard that can be cut and joined."""
        is_dense = tensor.dtype != tf.variant and not self._is_opaque(tensor)
        return is_dense and isinstance(self.plan.info(tensor).placement, Shard)

    def _is_opaque(self, tensor: tf.Tensor) -> bool:
        return tensor.op in self.plan.ops and tensor.value_index in self.plan.ops[tensor.op].opaque

    def _goals(self) -> list[_Task]:
        """Returns the tasks of the program's outputs and of its effects."""
        goals = [x for y in self.plan.program.outputs for x in self._sources(y, _Kind.OUTSIDE)]
        for op in self.plan.ops:
            if must_run(op) or ((mark := mark_of(op)) and mark.is_needed):
                goals.append(self._done(op))
        return goals

    def _reached(
        self,
        tasks: Iterable[_Task],
        kind: _Kind,
        number: int | None = None,
        done: Iterable[_Task] = (),
    ) -> set[_Task]:
        """Returns the tasks of one kind that these are or need, without another kind between."""
        waiting, reached = list(tasks), set()
        while waiting:
            if (task := waiting.pop()).kind is kind and task not in reached and task not in done:
                reached.add(task)
                waiting += self._needs(task, number)
        return reached

    def _in_order(self, tasks: set[_Task]) -> list[tf.Operation]:
        return [task.op for task in self._tasks if task in tasks]

    # Which pass holds what.

    def _first_pass(self, task: _Task, numbers: dict[_Task, int]) -> int:
        """Returns the first pass in or before which the task can be done, given the others'."""
        return max((numbers[x] + (x.kind is _Kind.RESULT) for x in self._needs(task)), default=0)

    def _latest(self, goals: list[_Task]) -> tuple[dict[_Task, int], int]:
        """Returns the last pass that can hold each result, and how many there are.

        So a loss is summed beside its gradients, and not in a forward pass of its own.
        """
        first: dict[_Task, int] = {}
        for task in self._tasks:
            first[task] = self._first_pass(task, first)
        count = max((first[x] + (x.kind is _Kind.RESULT) for x in goals), default=0)
        last = {task: count - (task.kind is _Kind.RESULT) for task in goals}
        for task in reversed(self._tasks):
            for need in self._needs(task) if task in last else ():
                last[need] = min(last.get(need, count), last[task] - (need.kind is _Kind.RESULT))
        return {x: last[x] for x in last if x.kind is _Kind.RESULT}, count

    def _tensors_of(self, number: int) -> list[tf.Tensor]:
        """Returns the results of a pass."""
        results = (task for task in self._tasks if self._pass_of.get(task) == number)
        return [task.op.outputs[task.output] for task in results if task.output is not None]

    def _members(self, number: int) -> set[_Task]:
        """Returns the tasks that a pass does for each micro-batch."""
        goals = (_Task(_Kind.INSIDE, x.op) for x, its in self._pass_of.items() if its == number)
        return self._reached(goals, _Kind.INSIDE, number)

    def _bring_forward(self, members: list[set[_Task]]) -> None:
        """Moves a result into an earlier pass that does its costly ops in any case.

        The loss of a GAN's discriminator would otherwise have it run again, with the generator.
        """
        numbers: dict[_Task, int] = {}
        for task in self._tasks:
            numbers[task] = first = self._first_pass(task, numbers)
            if task.kind is not _Kind.RESULT or task not in self._pass_of:
                continue
            for number in range(first, self._pass_of[task]):
                added = self._reached(self._needs(task), _Kind.INSIDE, done=members[number])
                if not any(x.op.type in COSTLY or x.op.type in CONTROL_FLOW for x in added):
                    members[number] |= added
                    self._pass_of[task] = number
                    break
            numbers[task] = self._pass_of[task]

    def _keep_narrow_shards(self, count: int) -> None:
        """Where a pass needs little of earlier ones, such as a tower's outputs, they keep that.

        It takes all of that or none, since values from two computations may differ in a last bit.
        """
        pass_of_op: dict[tf.Operation, int] = {}
        gathered = 0.0
        for number in range(count):
            new = [task for task in self._members(number) if task.op not in pass_of_op]
            taken = {
                _Task(_Kind.RESULT, x.op, x.value_index): x
                for task in new
                for x, wanted in self._inputs(task.op)
                if x.op in pass_of_op and self._is_shard(x) and not self._is_exchanged(x, wanted)
            }
            if (
                sum(map(self._values_in_a_row, taken.values()))
                <= _KEPT_FOR_EACH_GATHERED * gathered
            ):
                self._kept[number] = set(map(id, taken.values()))
                for task in taken:
                    self._pass_of[task] = min(self._pass_of.get(task, count), pass_of_op[task.op])
            for task in self._members(number):
                pass_of_op.setdefault(task.op, number)
            widths = map(self._values_in_a_row, filter(self._is_shard, self._tensors_of(number)))
            gathered += sum(filter(math.isfinite, widths))

    def _values_in_a_row(self, shard: tf.Tensor) -> float:
        shape = sizes.shape_of(shard, self.plan.info(shard))
        size = sizes.product(shape) if shape is not None else None
        return size.factor if isinstance(size, Length) and size.factor else math.inf
