"""What ops do beyond computing their outputs.

Every replica may run an op that is pure, or that writes state of which each has a copy, as it has
of a variable. Any other effect, such as Python's or a table's, happens once in a process.
"""

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.partition.program import (
    CONTROL_FLOW,
    LOOPS,
    Program,
    arguments_of,
    bodies_of,
    inner_ops,
    origin_of,
)

# The value that planning gives the handle of a resource which the process has once, and writes.
SHARED_STATE = "shared state"

# Replicas that have the same seeds draw the same numbers with these.
STATEFUL_DRAWS = frozenset({
    "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle",
    "RandomGamma", "RandomPoissonV2", "Multinomial", "ParameterizedTruncatedNormal",
    "LogUniformCandidateSampler", "UniformCandidateSampler", "FixedUnigramCandidateSampler",
    "FractionalMaxPool", "FractionalAvgPool",
})  # fmt: skip
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_READS = frozenset({
    "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape",
    "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2",
})  # fmt: skip
_CUDNN = frozenset({"CudnnRNN", "CudnnRNNV3", "CudnnRNNBackprop", "CudnnRNNBackpropV3"})
_WRITES_NOTHING = STATEFUL_DRAWS | _READS | _CUDNN | {"Timestamp"}
_OBSERVERS = frozenset({
    "PrintV2", "WriteSummary", "WriteScalarSummary", "WriteHistogramSummary", "WriteImageSummary",
    "WriteAudioSummary", "WriteRawProtoSummary", "FlushSummaryWriter", "PyFunc", "EagerPyFunc",
})  # fmt: skip


class Effect(NamedTuple):
    """A stateful op, and the resources that it gets from outside the op that holds it."""

    op: tf.Operation
    handles: list[tf.Tensor]

    @property
    def writes(self) -> bool:
        return self.op.type not in _WRITES_NOTHING and self.op.type not in _CHECKS

    @property
    def is_observer(self) -> bool:
        """Tells whether the op may only show values, so that one task may have it alone."""
        return self.op.type in _OBSERVERS

    @property
    def is_outside_tensorflow(self) -> bool:
        """Tells whether the op's state is in no resource, as that of Python and of the clock is.

        So is that of a draw without seeds, which takes them from the operating system.
        """
        if self.op.type in STATEFUL_DRAWS:
            return not has_seeds(self.op)
        uses_resource = any(x.dtype == tf.resource for x in (*self.op.inputs, *self.op.outputs))
        is_known = self.op.type in _CHECKS | _CUDNN
        makes_dataset = any(x.dtype == tf.variant for x in self.op.outputs)
        return not (uses_resource or is_known or makes_dataset)


def has_seeds(draw: tf.Operation) -> bool:
    """Tells whether a stateful draw has seeds. To TensorFlow, two zeros mean none."""
    return bool(draw.get_attr("seed") or draw.get_attr("seed2"))


def effects_of(op: tf.Operation) -> list[Effect]:
    """Returns the op itself if it is stateful, or the stateful ops in its functions."""
    if op.type not in CONTROL_FLOW:
        handles = [origin_of(x) for x in op.inputs if x.dtype == tf.resource]
        is_stateful = graphs.is_stateful(op) or op.type in STATEFUL_DRAWS
        return [Effect(op, handles)] if is_stateful else []
    if not hasattr(op, "effects"):
        op.effects = [effect for body in bodies_of(op) for effect in _in_body(op, body)]
    return op.effects


def _in_body(op: tf.Operation, body: Program) -> Iterator[Effect]:
    outer = dict(zip(map(id, body.inputs), arguments_of(op), strict=False))
    for inner in body.graph.get_operations():
        for effect in effects_of(inner):
            handles = [origin_of(outer[id(x)]) for x in effect.handles if id(x) in outer]
            yield Effect(effect.op, handles)


def draws_in_a_loop(op: tf.Operation) -> bool:
    """Tells whether the op is or holds a loop with a stateful draw.

    Passes that run at once take their numbers in any order, so replicas must run them in turn.
    """
    if op.type not in CONTROL_FLOW or all(x.op.type not in STATEFUL_DRAWS for x in effects_of(op)):
        return False
    return op.type in LOOPS or any(map(draws_in_a_loop, inner_ops(op)))


def must_run(op: tf.Operation) -> bool:
    """Tells whether the op matters even if nothing uses its outputs."""
    return any(each.writes or each.op.type in _CHECKS for each in effects_of(op))


def may_repeat(op: tf.Operation) -> bool:
    """Tells whether the op can run again on the same inputs and state, to no other end."""
    return not any(
        effect.writes or effect.op.type in STATEFUL_DRAWS or effect.is_outside_tensorflow
        for effect in effects_of(op)
    )


def only_observes(op: tf.Operation) -> bool:
    """Tells whether the op prints, writes summaries or calls Python, and changes no resource."""
    writers = [effect for effect in effects_of(op) if effect.writes]
    return bool(writers) and all(effect.is_observer for effect in writers)


def written_handles(graph: tf.Graph) -> set[int]:
    """Returns the ids of the graph's resource handles through which it may write."""
    effects = (effect for op in graph.get_operations() for effect in effects_of(op))
    return {id(handle) for effect in effects if effect.writes for handle in effect.handles}


def is_variable(handle: tf.Tensor) -> bool:
    """Tells whether a resource from outside every graph is a variable."""
    with tf.init_scope():
        return bool(tf.raw_ops.VarIsInitializedOp(resource=handle))
