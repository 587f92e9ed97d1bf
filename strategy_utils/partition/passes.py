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
from strategy_utils.partition.work import Phase, WorkGraph, WorkItem

_MOST_PASSES = 16  # Each may repeat the forward pass, and adds as much to the graph.
# A pass may leave a later one this many times the values that are gathered in any case.
_KEPT_FOR_EACH_GATHERED = 4


class Pass(NamedTuple):
    """One loop over the micro-batches, with the ops that run once before it, and its results."""

    before: list[tf.Operation]
    ops: list[tf.Operation]
    results: list[tf.Tensor]


class Passes:
    """The order in which every replica builds one plan, in micro-batches.

    Attributes:
        passes: The passes, which are as few as the plan allows.
        after: The ops that run once all passes have ended.
    """

    def __init__(self, plan: Plan, batch: Division) -> None:
        self.plan, self.work = plan, WorkGraph(plan, batch)
        goals = self.work.goals()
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
        done: set[WorkItem] = set()
        for number in range(count):
            members = self._members(number)
            needed = (need for item in members for need in self.work.needs(item, number))
            before = self.work.reached(needed, Phase.OUTSIDE) - done
            done |= before
            results = self._tensors_of(number)
            self.passes.append(Pass(self._in_order(before), self._in_order(members), results))
        self.after = self._in_order(self.work.reached(goals, Phase.OUTSIDE) - done)

    def _in_order(self, items: set[WorkItem]) -> list[tf.Operation]:
        return [item.op for item in self.work.items if item in items]

    def _first_pass(self, item: WorkItem, numbers: dict[WorkItem, int]) -> int:
        """Returns the first pass in or before which the item can be done, given the others'."""
        return max(
            (numbers[x] + (x.phase is Phase.RESULT) for x in self.work.needs(item)), default=0
        )

    def _latest(self, goals: list[WorkItem]) -> tuple[dict[WorkItem, int], int]:
        """Returns the last pass that can hold each result, and how many there are.

        So a loss is summed beside its gradients, and not in a forward pass of its own.
        """
        first: dict[WorkItem, int] = {}
        for item in self.work.items:
            first[item] = self._first_pass(item, first)
        count = max((first[x] + (x.phase is Phase.RESULT) for x in goals), default=0)
        last = {item: count - (item.phase is Phase.RESULT) for item in goals}
        for item in reversed(self.work.items):
            for need in self.work.needs(item) if item in last else ():
                last[need] = min(last.get(need, count), last[item] - (need.phase is Phase.RESULT))
        return {x: last[x] for x in last if x.phase is Phase.RESULT}, count

    def _tensors_of(self, number: int) -> list[tf.Tensor]:
        """Returns the results of a pass."""
        results = (item for item in self.work.items if self._pass_of.get(item) == number)
        return [item.op.outputs[item.output] for item in results if item.output is not None]

    def _members(self, number: int) -> set[WorkItem]:
        """Returns the items that a pass does for each micro-batch."""
        goals = (WorkItem(Phase.INSIDE, x.op) for x, its in self._pass_of.items() if its == number)
        return self.work.reached(goals, Phase.INSIDE, number)

    def _bring_forward(self, members: list[set[WorkItem]]) -> None:
        """Moves a result into an earlier pass that does its costly ops in any case.

        The loss of a GAN's discriminator would otherwise have it run again, with the generator.
        """
        numbers: dict[WorkItem, int] = {}
        for item in self.work.items:
            numbers[item] = first = self._first_pass(item, numbers)
            if item.phase is not Phase.RESULT or item not in self._pass_of:
                continue
            for number in range(first, self._pass_of[item]):
                added = self.work.reached(self.work.needs(item), Phase.INSIDE, done=members[number])
                if not any(x.op.type in COSTLY or x.op.type in CONTROL_FLOW for x in added):
                    members[number] |= added
                    self._pass_of[item] = number
                    break
            numbers[item] = self._pass_of[item]

    def _keep_narrow_shards(self, count: int) -> None:
        """Keeps the shards that a pass needs of earlier ones, if they are narrow.

        A pass takes all or none, since values from two computations may differ in a last bit.
        """
        pass_of_op: dict[tf.Operation, int] = {}
        gathered = 0.0
        for number in range(count):
            new = [item for item in self._members(number) if item.op not in pass_of_op]
            shards = (x for item in new for x in self.work.shards_of(item.op))
            taken = {
                WorkItem(Phase.RESULT, x.op, x.value_index): x for x in shards if x.op in pass_of_op
            }
            width = sum(map(self._values_in_a_row, taken.values()))
            if width <= _KEPT_FOR_EACH_GATHERED * gathered:
                self.work.kept[number] = set(map(id, taken.values()))
                for item in taken:
                    self._pass_of[item] = min(self._pass_of.get(item, count), pass_of_op[item.op])
            for item in self._members(number):
                pass_of_op.setdefault(item.op, number)
            widths = map(
                self._values_in_a_row, filter(self.work.is_shard, self._tensors_of(number))
            )
            gathered += sum(filter(math.isfinite, widths))

    def _values_in_a_row(self, shard: tf.Tensor) -> float:
        shape = sizes.shape_of(shard, self.plan.info(shard))
        size = sizes.product(shape) if shape is not None else None
        return size.factor if isinstance(size, Length) and size.factor else math.inf
