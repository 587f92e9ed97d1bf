"""A graph with its inputs and outputs, and inlining the functions that it calls."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from strategy_utils._compat import graphs

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
CONTROL_FLOW = (*CALLS, *BRANCHES, *LOOPS)
# The ops that take most of a step's time, and the input of each that comes from the batch.
COSTLY = {
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"), 0),
    **dict.fromkeys(("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative"), 0),
    **dict.fromkeys(("GatherV2", "ResourceGather"), 1),
}

_CopyOp = Callable[[tf.Operation, Sequence[tf.Tensor]], tf.Operation]


class Program(NamedTuple):
    """The ops that compute `outputs` from `inputs`, which are placeholders of `graph`."""

    graph: tf.Graph
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]


def bodies_of(op: tf.Operation) -> list[Program]:
    """Returns a call's function, the branches, or a loop's condition and body."""
    count = len(op.outputs)
    return [Program(f, f.inputs, f.outputs[: count or None]) for f in graphs.functions_of(op)]


def inner_ops(op: tf.Operation) -> list[tf.Operation]:
    """Returns the ops in a call's, a branch's or a loop's functions, but none from further in."""
    return [each for graph in graphs.functions_of(op) for each in graph.get_operations()]


def names_a_device(op: tf.Operation) -> bool:
    """Tells whether any op in the functions that this one runs is pinned to a device."""
    return any(x.device or (x.type in CONTROL_FLOW and names_a_device(x)) for x in inner_ops(op))


def arguments_of(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the op's inputs that become those of its bodies."""
    return list(op.inputs)[1:] if op.type in BRANCHES else list(op.inputs)


def origin_of(handle: tf.Tensor) -> tf.Tensor:
    """Returns the tensor of which a resource handle is only another name."""
    while handle.op.type in ("Identity", "IdentityN", *LOOPS):
        handle = handle.op.inputs[handle.value_index]
    return handle


def sources_of(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def in_order(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Orders ops as they were made, but for the inputs that a loop's gradient has added since."""
    waiting = list(ops)[::-1]
    unplaced, ordered = set(waiting), []
    while waiting:
        if missing := [source for source in sources_of(waiting[-1]) if source in unplaced]:
            waiting += missing
        elif (op := waiting.pop()) in unplaced:
            unplaced.remove(op)
            ordered.append(op)
    return ordered


def inlined(
    program: Program, is_inlined: Callable[[tf.Operation], bool], copy_op: _CopyOp = graphs.copy_op
) -> Program:
    """Returns a copy of the program, in which those calls are replaced by their functions' ops."""
    graph = graphs.scratch_graph("inlined")
    with graph.as_default():
        inputs = [graphs.placeholder_like(x) for x in program.inputs]
        outputs, _ = _copy(program, inputs, is_inlined, copy_op)
    return Program(graph, inputs, outputs)


def _copy(
    program: Program,
    inputs: Sequence[tf.Tensor],
    is_inlined: Callable[[tf.Operation], bool],
    copy_op: _CopyOp,
) -> tuple[list[tf.Tensor], list[tf.Operation]]:
    """Copies a program into the current graph. Returns its outputs and its stateful ops."""
    graphs.adopt_functions(program.graph)
    tensors = dict(zip(map(id, program.inputs), inputs, strict=True))
    copies: dict[tf.Operation, list[tf.Operation]] = {x.op: [] for x in program.inputs}
    for op in in_order(program.graph.get_operations()):
        if op in copies:
            continue
        given = [tensors[id(x)] for x in op.inputs]
        with graphs.placed(op.device, [each for x in op.control_inputs for each in copies[x]]):
            if op.type in CALLS and is_inlined(op):
                outputs, copies[op] = _copy(bodies_of(op)[0], given, is_inlined, copy_op)
            else:
                copies[op] = [copy_op(op, given)]
                outputs = copies[op][0].outputs
        for old, new in zip(op.outputs, outputs, strict=False):
            graphs.copy_static_shape(old, new)
            tensors[id(old)] = new
    stateful = [op for each in copies.values() for op in each if graphs.is_stateful(op)]
    return [tensors[id(x)] for x in program.outputs], stateful
