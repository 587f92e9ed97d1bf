"""Ordering a program's ops in passes over the micro-batches, which are replicas in time.

A pass is a loop that computes some tensors for one micro-batch after another, and adds them up or
joins them. It stands where replicas would exchange those tensors, and it computes again whatever
they need, so that no activation outlives its micro-batch. All other ops, and so every effect,
run once, between the passes, as they would without micro-batches.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from strategy_utils.errors import UsageError
from strategy_utils.partition import sizes
from strategy_utils.partition.placements import Division, Length
from strategy_utils.partition.plan import Plan
from strategy_utils.partition.program import CONTROL_FLOW, COSTLY
from strategy_utils.partition.tasks import Kind, Task, Tasks

_MOST_PASSES = 16  # Each may repeat the forward pass, and adds as much to the graph.
# A pass may leave a later one this many times the values that are gathered in any case.
_KEPT_FOR_EACH_GATHERED = 4


class Pass(NamedTuple):
    """The ops that run once before it, those of each micro-batch, and the tensors that it gives."""

    before: list[tf.Operation]
    ops: list[tf.Operation]
    results: list[tf.Tensor]


class Passes:
    """The order in which every replica builds one plan, in micro-batches.

    Attributes:
        passes: As few as the plan allows.
        after: The ops that run once they have all ended.
    """

    def __init__(self, plan: Plan, batch: Division) -> None:
        self.plan, self.tasks = plan, Tasks(plan, batch)
        goals = self.tasks.goals()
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
        done: set[Task] = set()
        for number in range(count):
            members = self._members(number)
            needed = (need for task in members for need in self.tasks.needs(task, number))
            before = self.tasks.reached(needed, Kind.OUTSIDE) - done
            done |= before
            results = self._tensors_of(number)
            self.passes.append(Pass(self._in_order(before), self._in_order(members), results))
        self.after = self._in_order(self.tasks.reached(goals, Kind.OUTSIDE) - done)

    def _in_order(self, tasks: set[Task]) -> list[tf.Operation]:
        return [task.op for task in self.tasks.all if task in tasks]

    def _first_pass(self, task: Task, numbers: dict[Task, int]) -> int:
        """Returns the first pass in or before which the task can be done, given the others'."""
        return max(
            (numbers[x] + (x.kind is Kind.RESULT) for x in self.tasks.needs(task)), default=0
        )

    def _latest(self, goals: list[Task]) -> tuple[dict[Task, int], int]:
        """Returns the last pass that can hold each result, and how many there are.

        So a loss is summed beside its gradients, and not in a forward pass of its own.
        """
        first: dict[Task, int] = {}
        for task in self.tasks.all:
            first[task] = self._first_pass(task, first)
        count = max((first[x] + (x.kind is Kind.RESULT) for x in goals), default=0)
        last = {task: count - (task.kind is Kind.RESULT) for task in goals}
        for task in reversed(self.tasks.all):
            for need in self.tasks.needs(task) if task in last else ():
                last[need] = min(last.get(need, count), last[task] - (need.kind is Kind.RESULT))
        return {x: last[x] for x in last if x.kind is Kind.RESULT}, count

    def _tensors_of(self, number: int) -> list[tf.Tensor]:
        """Returns the results of a pass."""
        results = (task for task in self.tasks.all if self._pass_of.get(task) == number)
        return [task.op.outputs[task.output] for task in results if task.output is not None]

    def _members(self, number: int) -> set[Task]:
        """Returns the tasks that a pass does for each micro-batch."""
        goals = (Task(Kind.INSIDE, x.op) for x, its in self._pass_of.items() if its == number)
        return self.tasks.reached(goals, Kind.INSIDE, number)

    def _bring_forward(self, members: list[set[Task]]) -> None:
        """Moves a result into an earlier pass that does its costly ops in any case.

        The loss of a GAN's discriminator would otherwise have it run again, with the generator.
        """
        numbers: dict[Task, int] = {}
        for task in self.tasks.all:
            numbers[task] = first = self._first_pass(task, numbers)
            if task.kind is not Kind.RESULT or task not in self._pass_of:
                continue
            for number in range(first, self._pass_of[task]):
                added = self.tasks.reached(
                    self.tasks.needs(task), Kind.INSIDE, done=members[number]
                )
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
            shards = (x for task in new for x in self.tasks.shards_of(task.op))
            taken = {
                Task(Kind.RESULT, x.op, x.value_index): x for x in shards if x.op in pass_of_op
            }
            width = sum(map(self._values_in_a_row, taken.values()))
            if width <= _KEPT_FOR_EACH_GATHERED * gathered:
                self.tasks.kept[number] = set(map(id, taken.values()))
                for task in taken:
                    self._pass_of[task] = min(self._pass_of.get(task, count), pass_of_op[task.op])
            for task in self._members(number):
                pass_of_op.setdefault(task.op, number)
            widths = map(
                self._values_in_a_row, filter(self.tasks.is_shard, self._tensors_of(number))
            )
            gathered += sum(filter(math.isfinite, widths))

    def _values_in_a_row(self, shard: tf.Tensor) -> float:
        shape = sizes.shape_of(shard, self.plan.info(shard))
        size = sizes.product(shape) if shape is not None else None
        return size.factor if isinstance(size, Length) and size.factor else math.inf
