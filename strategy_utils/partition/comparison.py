"""Comparing a divided program with one device, op by op, as it runs.

Each op that is divided is also run whole, on its gathered inputs, and must give its gathered
outputs. So the first op that differs is named, and rounding does not add up from op to op.
"""

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.partition.effects import may_repeat
from strategy_utils.partition.mesh import LocalTensor, Mesh
from strategy_utils.partition.placements import Partial, Shard, is_divided
from strategy_utils.partition.plan import OpPlan

DIFFERENCE = "The replicas differ from one device"


def difference(actual: tf.Tensor, expected: tf.Tensor, scale: float | tf.Tensor = 0.0) -> tf.Tensor:
    """Returns the largest difference, as a fraction of the largest expected value or of `scale`.

    The result is infinite if the sizes differ, or if any values differ that are not finite floats.
    """
    if expected.dtype.is_complex:
        actual, expected = (
            tf.stack([tf.math.real(x), tf.math.imag(x)]) for x in (actual, expected)
        )
    actual, expected = tf.reshape(actual, [-1]), tf.reshape(expected, [-1])
    count = tf.minimum(tf.size(actual), tf.size(expected))
    gap = tf.where(tf.size(actual) == tf.size(expected), 0.0, float("inf"))
    actual, expected = actual[:count], expected[:count]
    if not expected.dtype.is_floating:
        return tf.where(tf.reduce_all(actual == expected), gap, float("inf"))
    are_same = (actual == expected) | (tf.math.is_nan(actual) & tf.math.is_nan(expected))
    gaps = tf.where(are_same, 0.0, tf.cast(tf.abs(actual - expected), tf.float32))
    gaps = tf.where(tf.math.is_nan(gaps), float("inf"), gaps)
    largest = tf.maximum(tf.maximum(_largest(expected), scale), 1e-30)
    return tf.maximum(gap, tf.reduce_max(gaps) / largest)


def _largest(x: tf.Tensor) -> tf.Tensor:
    sizes = tf.cast(tf.abs(x), tf.float32)
    return tf.maximum(tf.reduce_max(tf.where(tf.math.is_finite(sizes), sizes, 0.0)), 0.0)


class Comparison:
    """Adds assertions that compare each op with one device's. Every replica must have one."""

    def __init__(self, mesh: Mesh, tolerance: float) -> None:
        """Takes the `tolerance` for 32-bit and 64-bit floats. Shorter ones get at least 0.05."""
        self._mesh, self._tolerance = mesh, tolerance
        self._wholes: dict[LocalTensor, tf.Tensor] = {}
        self._last: dict[tf.Graph, list[tf.Operation]] = {}
        self._differences: dict[tf.DType, tf.types.experimental.ConcreteFunction] = {}

    def check(
        self, op: tf.Operation, plan: OpPlan, inputs: list[LocalTensor], outputs: list[LocalTensor]
    ) -> None:
        """Compares the outputs of an op that the replica has just built."""
        is_whole = not any(map(is_divided, plan.outputs)) and not any(
            is_divided(tensor.info.placement) for tensor in inputs
        )
        if is_whole or not may_repeat(op) or not plan.equals_whole or not outputs:
            return
        wholes: list[tf.Tensor] = list(map(self._whole, inputs))
        if any(whole is None for whole in wholes):  # A list from an op that cannot be repeated.
            return
        with graphs.placed(self._mesh.device_for(op), []):
            expected = graphs.copy_op(op, wholes).outputs
        for output, wanted, placement in zip(outputs, expected, plan.outputs, strict=True):
            if wanted.dtype == tf.variant:
                self._wholes[output] = wanted
            elif wanted.dtype != tf.resource and output.traced.value_index not in plan.opaque:
                scale = 0.0
                if isinstance(placement, Partial):  # A sum may cancel, and leave only rounding.
                    scale = tf.reduce_prod([_largest(x) for x in wholes if x.dtype.is_floating])
                self._require_close(self._whole(output), wanted, scale, f"{op.name} ({op.type})")

    def _whole(self, tensor: LocalTensor) -> tf.Tensor | None:
        placement = tensor.info.placement
        if tensor in self._wholes or (tensor.traced.dtype == tf.variant and is_divided(placement)):
            return self._wholes.get(tensor)
        if not is_divided(placement):
            return tensor.local
        copy = LocalTensor(tensor.traced, tensor.info, tensor.local)
        self._mesh.exchange([copy])
        if isinstance(placement, Shard):
            rows = self._mesh.ranges[placement.division]
            cut_again = rows.cut(copy.whole, placement.axis, placement.blocks)
            cut_again = rows.if_any(cut_again, tensor.local)
            self._require_close(
                cut_again, tensor.local, 0.0, f"the gather of {tensor.traced.op.name}"
            )
        self._wholes[tensor] = copy.whole
        return copy.whole

    def _require_close(
        self, actual: tf.Tensor, expected: tf.Tensor, scale: float | tf.Tensor, name: str
    ) -> None:
        dtype, graph = expected.dtype, graphs.current_graph()
        if dtype not in self._differences:
            specs = (*[tf.TensorSpec(None, dtype)] * 2, tf.TensorSpec([]))
            function = tf.function(difference, autograph=False)
            self._differences[dtype] = function.get_concrete_function(*specs)
        gap = self._differences[dtype](actual, expected, tf.cast(scale, tf.float32))
        limit = max(self._tolerance, 0.05) if dtype in (tf.half, tf.bfloat16) else self._tolerance
        with tf.control_dependencies(self._last.get(graph, [])):
            message = f"{DIFFERENCE}, first in {name}, by this fraction of its largest value:"
            self._last[graph] = [tf.raw_ops.Assert(condition=gap <= limit, data=[message, gap])]
