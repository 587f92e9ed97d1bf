"""Refusing tasks whose traced steps differ, in their ops or in values that cannot be copied."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute, graph_contents, graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.graph_contents import Node
from strategy_utils.data import hashes
from strategy_utils.errors import UsageError
from strategy_utils.runtime import replicated
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.step import Step

_CAUSES = {
    "vocabulary": "A set of strings has another order in each process: use sorted(words). And "
    "call adapt with the same data on every task, not with a shard or on the chief alone.",
    "constant": "Compute it from the same data and the same seed on every task, or make it a "
    "weight with trainable=False, which takes the chief's value.",
}


@dataclasses.dataclass
class _Fixed:
    """A "vocabulary" or a "constant", and the op that uses it, which is named after its layer."""

    kind: str
    place: str
    value: np.ndarray


def compare_steps(job: Job, step: Step) -> None:
    """Once a step is traced. Its ops show what the configuration of a user's own code cannot."""
    if job.context.size == 1:
        return
    ops = _leading_to_writes(step)
    fixed = list(_fixed_values(step, ops))
    numbers = [float(each.value) for each in fixed if each.value.shape == ()]
    arrays = [each for each in fixed if each.value.shape != ()]
    settings = {
        f"the number of {kind} ops in {step.method}": str(count)
        for kind, count in Counter(op.type for op in ops if op.type != "Const").items()
    }
    settings[f"the constants in {step.method}"] = " ".join(sorted({f"{n:.5g}" for n in numbers}))
    settings[f"the number of arrays in {step.method}"] = str(len(arrays))
    settings["the metrics"] = " ".join(type(m).__name__ for m in keras_compat.metrics(step.model))
    job.communicator.require_same("tracing", settings)
    _compare_arrays(job, arrays)


def _compare_arrays(job: Job, arrays: list[_Fixed]) -> None:
    communicator = job.communicator
    own_hashes = [replicated.hash_of(each.value) for each in arrays]
    everyones = zip(*communicator.all_gather_object("tracing", own_hashes), strict=True)
    for fixed, found in zip(arrays, everyones, strict=True):
        if len(set(found)) == 1:
            continue
        is_same = found[communicator.rank] == found[0]
        # Another kind of processor may have rounded it otherwise.
        is_float = tf.as_dtype(fixed.value.dtype).is_floating
        own = fixed.value.astype(np.float64) if is_float else np.zeros(0)
        chiefs = communicator.broadcast("tracing", own)
        if is_float and own.shape == chiefs.shape:
            scale = np.abs(chiefs[np.isfinite(chiefs)]).mean() if np.isfinite(chiefs).any() else 0
            is_same = np.allclose(own, chiefs, 1e-5, 1e-7 * min(scale, 1), equal_nan=True)
        verdicts = communicator.all_gather_object("tracing", [bool(is_same), fixed.place])
        for rank, (agrees, _) in enumerate(verdicts):
            if not agrees:
                raise UsageError(
                    f"The tasks differ in the {fixed.kind} of {verdicts[0][1]}: that of "
                    f"{job.context.name(rank)} is not that of {job.context.name(0)}, and it "
                    f"cannot be copied. {_CAUSES[fixed.kind]}"
                )


def _leading_to_writes(step: Step) -> list[tf.Operation]:
    """In the order of the trace. Not what only prints or logs, which one task may do alone."""
    ops = step.graph.get_operations()
    writes = (op for op in ops if graphs.written_by([op], step.written))
    waiting, found = [*writes, *(x.op for x in step.results)], set()
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [each.op for each in op.inputs]
    return [op for op in ops if op in found]


def _fixed_values(step: Step, ops: list[tf.Operation]) -> Iterator[_Fixed]:
    """The constants, captured tensors and lookup tables that the ops use."""
    graph = step.graph
    captured = {inner.op: outer for outer, inner in graph_contents.eager_captures(graph)}
    variables = {id(h) for variable in step.variables for h in distribute.handles_of(variable)}
    nodes = {op: [op.node_def, *graph_contents.nodes_called_by(graph, op.node_def)] for op in ops}
    for op in ops:
        outer = captured.get(op)
        if outer is None:
            values = [graph_contents.value_of(n) for n in nodes[op] if not _is_message(n)]
        elif outer.dtype not in (tf.resource, tf.variant):
            values = [np.asarray(outer)]
        else:
            values = []
            readers = [node for user in op.outputs[0].consumers() for node in nodes.get(user, ())]
            if id(outer) not in variables and (
                found := graph_contents.table_entries(outer, readers)
            ):
                yield _Fixed("vocabulary", _user_of(op), np.sort(hashes.of_rows(found)))
        for value in values:
            if value is not None and _matters(value):
                yield _Fixed("constant", _user_of(op), value)


def _is_message(node: Node) -> bool:
    return "assert" in node.name.lower()


def _matters(value: np.ndarray) -> bool:
    """One or two integers may be a seed, which is free to differ, and one string a name."""
    if tf.as_dtype(value.dtype).is_floating:
        return True
    return value.size > (1 if value.dtype == object else 2)


def _user_of(op: tf.Operation) -> str:
    users = op.outputs[0].consumers() if op.type in ("Const", "Placeholder") else []
    return repr((users[0] if users else op).name)
