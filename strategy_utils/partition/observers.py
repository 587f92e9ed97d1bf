"""Prints and summaries that only some tasks have, as when the chief alone has a summary writer.

Such a task cannot ask for an exchange by itself. So all tasks gather each tensor of the step that
any of them observes, and the observers then run on whole tensors.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategy_utils.partition.liveness import Liveness
from strategy_utils.partition.program import Program, inlined
from strategy_utils.partition.rules import whole


def agree_on_observed(
    program: Program, batch_inputs: int, all_gather_object: Callable[[Any], list[Any]]
) -> list[int] | None:
    """Returns the places of the tensors that any task observes, or None if all observe alike."""
    liveness = Liveness(program)
    observed = {id(x) for op in liveness.observers for x in op.inputs}
    shared = _from_batch(program, liveness, batch_inputs)
    places = [place for place, tensor in enumerate(shared) if id(tensor) in observed]
    kinds = [op.type for op in liveness.ops if op in liveness.observers]
    everyones = all_gather_object([places, kinds])
    if all(each == everyones[0] for each in everyones):
        return None
    return sorted({place for places, _ in everyones for place in places})


def with_gathers(program: Program, batch_inputs: int, places: list[int]) -> Program:
    """Returns a copy of the program in which the tensors at those places are made whole."""
    program = inlined(program, lambda call: False)
    shared = _from_batch(program, Liveness(program), batch_inputs)
    with program.graph.as_default():
        for place in places:
            if place < len(shared):  # Or else the tasks' steps differ, which their plans will show.
                whole(shared[place])
    return program


def _from_batch(program: Program, liveness: Liveness, batch_inputs: int) -> list[tf.Tensor]:
    """Returns the tensors that the step needs, but for those that cannot come to be divided."""
    tensors = list(program.inputs[:batch_inputs])
    reached = set(map(id, tensors))
    for op in liveness.ops:
        if op not in liveness.observers and any(id(x) in reached for x in op.inputs):
            tensors += op.outputs
            reached.update(map(id, op.outputs))
    return tensors
