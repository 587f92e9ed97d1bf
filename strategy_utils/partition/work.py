"""Which ops of a plan can run for one micro-batch at a time, and what each then depends on."""

import collections
import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.effects import effects_of, may_repeat, must_run
from strategy_utils.partition.exact_matches import shards_beside_their_copies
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
from strategy_utils.partition.program import origin_of


class Phase(enum.Enum):
    INSIDE = enum.auto()  # Running an op in a pass.
    OUTSIDE = enum.auto()  # Running it between two.
    RESULT = enum.auto()  # Bringing one of its outputs out of a pass.


class WorkItem(NamedTuple):
    """One thing to do for an op: running it in or between passes, or bringing out a result."""

    phase: Phase
    op: tf.Operation
    output: int | None = None  # A result without one is that a check has held.


class WorkGraph:
    """The work items of one plan, and what each must wait for.

    Attributes:
        items: The work items, in an order in which they can be done.
        overwritten: For a write, the earlier reads of its variables that a pass may repeat.
        kept: By a pass's number, the ids of the shards that earlier passes keep for it.
    """

    def __init__(self, plan: Plan, batch: Division) -> None:
        self.plan, self._batch = plan, batch
        self.kept: dict[int | None, set[int]] = collections.defaultdict(set)
        self._once = self._unrepeatable()
        self._compared = shards_beside_their_copies(plan)
        self._repeated: set[tf.Operation] = set()  # They need a micro-batch's rows.
        self._followers: set[tf.Operation] = set()  # They need only a shape that comes from those.
        self.items = [item for op in plan.ops for item in self._classify(op)]
        self._follows: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        self.overwritten: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        self._order_effects()
        self._follow_checks()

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
        is_wanted = (op, id(shard)) in self._compared or id(shard) in self.kept[number]
        return is_wanted and self.is_shard(shard)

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
        return [(x, op) for x, op in shards if self.is_shard(x)] + wholes

    def needs(self, item: WorkItem, number: int | None = None) -> list[WorkItem]:
        """Returns the items that must come first, in the pass of that number if it is known."""
        if item.phase is Phase.RESULT:
            return [WorkItem(Phase.INSIDE, item.op)]
        needs = list(map(self._done, self._follows[item.op]))
        for tensor, wanted in self._inputs(item.op):
            is_kept = self.takes_kept(item.op, tensor, number)
            is_result = is_kept or self._is_exchanged(tensor, wanted)
            needs += self._sources(tensor, Phase.OUTSIDE if is_result else item.phase)
        return needs

    def goals(self) -> list[WorkItem]:
        """Returns the items of the program's outputs and of its effects."""
        goals = [x for y in self.plan.program.outputs for x in self._sources(y, Phase.OUTSIDE)]
        for op in self.plan.ops:
            if must_run(op) or ((mark := mark_of(op)) and mark.is_needed):
                goals.append(self._done(op))
        return goals

    def reached(
        self,
        items: Iterable[WorkItem],
        phase: Phase,
        number: int | None = None,
        done: Iterable[WorkItem] = (),
    ) -> set[WorkItem]:
        """Returns the items of one phase that the given ones are or need, with no other between."""
        waiting, reached = list(items), set()
        while waiting:
            if (item := waiting.pop()).phase is phase and item not in reached and item not in done:
                reached.add(item)
                waiting += self.needs(item, number)
        return reached

    def is_shard(self, tensor: tf.Tensor) -> bool:
        """Tells whether a tensor is a shard that can be cut and joined."""
        is_dense = tensor.dtype != tf.variant and not self._is_opaque(tensor)
        return is_dense and isinstance(self.plan.info(tensor).placement, Shard)

    def shards_of(self, op: tf.Operation) -> list[tf.Tensor]:
        """Returns the inputs of which the op takes a shard that can be cut and joined."""
        local = (x for x, wanted in self._inputs(op) if not self._is_exchanged(x, wanted))
        return list(filter(self.is_shard, local))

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
                if self.is_shard(tensor) or self._is_exchanged(tensor, wanted):
                    continue
                if is_divided(held) or self._is_opaque(tensor):
                    ties[tensor.op].append(op)
                    if not isinstance(held, Partial) or self._is_opaque(tensor):
                        ties[op].append(tensor.op)
        unrepeatable = set()
        while waiting:
            if (op := waiting.pop()) not in unrepeatable:
                unrepeatable.add(op)
                waiting += ties[op]
        return unrepeatable

    def _classify(self, op: tf.Operation) -> list[WorkItem]:
        """Notes where the op can run, and returns its items."""
        plan, op_plan = self.plan, self.plan.ops[op]
        inside, outside = WorkItem(Phase.INSIDE, op), WorkItem(Phase.OUTSIDE, op)
        if op in self._once:
            return [outside]
        sources = [x for x, wanted in self._inputs(op) if not self._is_exchanged(x, wanted)]
        placements = [*op_plan.inputs, *op_plan.outputs, *(plan.info(x).placement for x in sources)]
        if any(is_divided(x) or isinstance(x, LocalSize) for x in placements):
            self._repeated.add(op)
            return [
                inside,
                *(WorkItem(Phase.RESULT, op, i) for i in (None, *range(len(op.outputs)))),
            ]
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
        """Makes a read follow the write before it, and a write all that happens once before it."""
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
        """Makes a write follow the checks that lead to it. For other ops each would cost a pass."""
        checks: dict[tf.Operation, frozenset[tf.Operation]] = collections.defaultdict(frozenset)
        for op in self.plan.ops:
            sources = [*(x.op for x in op.inputs), *self.plan.liveness.waits_of(op)]
            checks[op] = frozenset().union(*(checks[source] for source in sources))
            if any(effect.writes for effect in effects_of(op)):
                self._follows[op] += checks[op]
                checks[op] = frozenset()
            elif must_run(op):
                checks[op] |= {op}

    def _done(self, op: tf.Operation) -> WorkItem:
        """Returns the item after which the op has had its effect, for the whole batch."""
        return WorkItem(Phase.RESULT if op in self._repeated else Phase.OUTSIDE, op)

    def _sources(self, tensor: tf.Tensor, where: Phase) -> list[WorkItem]:
        """Returns the item, if any, that gives a tensor inside a pass or outside."""
        op = tensor.op
        if op not in self.plan.ops:
            return []
        if self.is_known(tensor) and (where is Phase.INSIDE or self._is_of_a_pass(op)):
            return []
        if op in self._repeated and where is Phase.OUTSIDE:
            return [WorkItem(Phase.RESULT, op, tensor.value_index)]
        return [WorkItem(where if self._is_of_a_pass(op) else Phase.OUTSIDE, op)]

    def _is_opaque(self, tensor: tf.Tensor) -> bool:
        return tensor.op in self.plan.ops and tensor.value_index in self.plan.ops[tensor.op].opaque
