"""Ordering a program's ops in rounds, so that the replicas wait for each other as seldom as can be.

Exchanges come between the rounds. Each is due as late as it can be without adding a round. So a
loss and its metrics are summed together with the gradients, which do not need them.
"""

import collections
from collections.abc import Hashable, Sequence

import tensorflow as tf

from strategy_utils.partition.effects import effects_of
from strategy_utils.partition.placements import Wanted, needs_exchange
from strategy_utils.partition.plan import Plan


class Schedule:
    """The order in which every replica builds one plan.

    Attributes:
        rounds: The ops of each round. The program's outputs are taken in the last.
        due: By its id, the round for which each exchanged tensor must be whole.
        waits: The ops that each op must follow, beyond those of its inputs.
    """

    def __init__(self, plan: Plan) -> None:
        self.waits = {op: plan.liveness.waits_of(op) for op in plan.ops}
        self._follows: dict[Hashable, list[tf.Operation]] = {None: list(plan.ops)}
        self._needs_whole: dict[Hashable, list[tf.Tensor]] = collections.defaultdict(list)
        self._note_dependencies(plan)

        self.due: dict[int, int] = {}
        last = self._earliest()[None]
        latest: dict[Hashable, int] = collections.defaultdict(lambda: last)
        for op in (None, *reversed(plan.ops)):
            for source in self._follows[op]:
                latest[source] = min(latest[source], latest[op])
            for tensor in self._needs_whole[op]:
                self.due[id(tensor)] = min(self.due.get(id(tensor), latest[op]), latest[op])
                latest[tensor.op] = min(latest[tensor.op], latest[op] - 1)

        numbers = self._earliest()
        self.rounds: list[list[tf.Operation]] = [[] for _ in range(numbers[None] + 1)]
        for op in plan.ops:
            self.rounds[numbers[op]].append(op)

    def _note_dependencies(self, plan: Plan) -> None:
        """Notes which ops and exchanges each op follows. None stands for the program's end."""
        last_on: dict[Hashable, tf.Operation] = {}  # Ops that share state keep their order.
        for op, op_plan in plan.ops.items():
            effects = effects_of(op)
            states: list[Hashable] = [id(x) for effect in effects for x in effect.handles]
            if any(effect.is_outside_tensorflow for effect in effects):
                self.waits[op] += [last_on["outside"]] if "outside" in last_on else []
                states.append("outside")
            earlier = [last_on[state] for state in states if state in last_on]
            self._follows[op] = [*(x.op for x in op.inputs), *self.waits[op], *earlier]
            last_on.update(dict.fromkeys(states, op))
            self._note_exchanges(plan, op, op.inputs, op_plan.inputs)
        self._note_exchanges(plan, None, plan.program.outputs, plan.results)

    def _note_exchanges(
        self, plan: Plan, user: Hashable, tensors: Sequence[tf.Tensor], wanted: Sequence[Wanted]
    ) -> None:
        for tensor, placement in zip(tensors, wanted, strict=True):
            if needs_exchange(plan.info(tensor).placement, placement):
                self._needs_whole[user].append(tensor)

    def _earliest(self) -> dict[Hashable, int]:
        """Returns the first round in which each op has its inputs."""
        numbers: dict[Hashable, int] = collections.defaultdict(int)
        for op in (*self.waits, None):
            exchanged = (self.due.get(id(x), numbers[x.op] + 1) for x in self._needs_whole[op])
            numbers[op] = max([0, *(numbers[source] for source in self._follows[op]), *exchanged])
        return numbers
