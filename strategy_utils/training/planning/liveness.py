"""Which ops of a graph must run, and in which order they can."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.training import marks
from strategy_utils.training.planning import op_kinds


def live_ops(
    graph: tf.Graph, outputs: Sequence[tf.Tensor]
) -> tuple[list[tf.Operation], set[tf.Operation]]:
    """Those that must run, in order, and those of them that lead only to prints and summaries."""
    effects = [op for op in graph.get_operations() if graphs.is_stateful(op) or marks.is_needed(op)]
    needed = _leading_to([*(x.op for x in outputs), *(op for op in effects if not _observes(op))])
    live = _leading_to(effects) | needed
    return _in_order([op for op in graph.get_operations() if op in live]), live - needed


def _observes(op: tf.Operation) -> bool:
    """Whether all that the op does beyond its outputs is to print or to write summaries."""
    if op.type in op_kinds.OBSERVERS:
        return True
    if op.type not in (*op_kinds.CALLS, *op_kinds.BRANCHES):
        return False
    inner = [each for function in graphs.functions_of(op) for each in function.get_operations()]
    effects = [each for each in inner if graphs.is_stateful(each) and each.type != "ReadVariableOp"]
    return bool(effects) and all(map(_observes, effects))


def _sources(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _leading_to(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    waiting, found = list(ops), set()
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += _sources(op)
    return found


def _in_order(ops: list[tf.Operation]) -> list[tf.Operation]:
    """As they were made, but for the inputs that a loop's gradient has added to it since."""
    ordered: dict[tf.Operation, None] = {}
    waiting = ops[::-1]
    while waiting:
        if missing := [source for source in _sources(waiting[-1]) if source not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
