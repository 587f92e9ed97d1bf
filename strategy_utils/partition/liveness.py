"""Which ops of a program must run, and which of those only serve prints and summaries."""

import tensorflow as tf

from strategy_utils._compat.graphs import leading_to
from strategy_utils.partition import effects
from strategy_utils.partition.marks import mark_of
from strategy_utils.partition.program import Program, in_order, sources_of


class Liveness:
    """The ops of one program that must run.

    Attributes:
        ops: The live ops, in an order in which they can run.
        observers: The ops that lead only to prints, summaries and Python whose result is unused.
        used: The ids of the tensors that they, or the program's caller, use.
    """

    def __init__(self, program: Program) -> None:
        everything = program.graph.get_operations()
        marks = {op: mark for op in everything if (mark := mark_of(op))}
        roots = [op for op in everything if op not in marks and effects.must_run(op)]
        needed = leading_to(
            [
                *(x.op for x in program.outputs),
                *(op for op, mark in marks.items() if mark.is_needed),
                *(op for op in roots if not effects.only_observes(op)),
            ]
        )
        self._live = (leading_to(roots) | needed) - {x.op for x in program.inputs}
        self.ops = [op for op in in_order(everything) if op in self._live]
        self.observers = self._live - needed
        self.used = {id(x) for op in self.ops for x in op.inputs} | set(map(id, program.outputs))

    def waits_of(self, op: tf.Operation) -> list[tf.Operation]:
        """Returns the live ops that a control dependency, direct or not, makes the op wait for."""
        waiting, seen, waits = list(op.control_inputs), set(), []
        while waiting:
            if (source := waiting.pop()) in seen:
                continue
            seen.add(source)
            if source not in self._live or (source in self.observers and op not in self.observers):
                waiting += sources_of(source)
            else:
                waits.append(source)
        return waits
