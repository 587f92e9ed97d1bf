"""Refuses, by name and before any step, what a TPU cannot run."""

import tensorflow as tf

from strategy_utils.data import batches
from strategy_utils.data.cursor import Cursor
from strategy_utils.errors import UsageError, unsupported
from strategy_utils.runtime.tpu import is_remote
from strategy_utils.training.step import Step


def check_tpu_input(step: Step, cursor: Cursor) -> None:
    """Refuses data that a TPU cannot take, before the step is built."""
    for part in batches.leaves(cursor.spec):
        if not isinstance(part, tf.TensorSpec) or part.dtype == tf.string:
            raise unsupported(
                f"A TPU takes dense numbers only, and a batch holds a {part}. Convert it in the "
                "input pipeline."
            )
    if cursor.source.runs_python() and is_remote(step.strategy):
        raise UsageError(
            "This data is made by Python code, which a remote TPU's host cannot run. Pass arrays "
            "or a tf.data.Dataset without from_generator and py_function, or use a TPU VM."
        )


def check_tpu_step(step: Step) -> None:
    """Refuses a built step that runs eagerly, calls Python, or uses strings or float64."""
    if step.model.run_eagerly:
        raise UsageError("A TPU cannot run a step eagerly. Compile without run_eagerly.")
    for op in step.graph.get_operations():
        types = {x.dtype for x in op.outputs} & {tf.string, tf.float64}
        if op.type.endswith("PyFunc") or (types and op.type not in ("Const", "StringFormat")):
            what = f"computes in {types.pop().name}" if types else "calls Python"
            raise unsupported(
                f"The step {what} (in {op.name}), which a TPU cannot. Move that into the input "
                "pipeline, or use 32-bit numbers."
            )
