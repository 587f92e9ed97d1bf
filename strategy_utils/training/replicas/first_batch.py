"""One check of what construction cannot cover: the shared step against the whole one.

It runs both on the first batch with random draws fixed and optimizers held still, puts every
variable back, and only warns.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Gradient, Optimizer, Variable
from strategy_utils._patches import model_calls, optimizer_updates, tracing, variable_access
from strategy_utils._patches.attributes import patched
from strategy_utils.runtime.collectives import Group
from strategy_utils.training import replica, row_updates
from strategy_utils.training.data import batches
from strategy_utils.training.planning.survey import is_random
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part
from strategy_utils.training.step import Step, outputs_weighted_by_rows

MAX_BYTES = 512 << 20  # Of the whole step's tensors. Beyond it the check takes fewer examples.


@dataclasses.dataclass
class _Outcome:
    gradients: np.ndarray  # For each weight: its gradient's norm, and a projection of it.
    results: dict[str, np.ndarray]


def difference(
    divided: ParallelStep,
    divide: Callable[[batches.Batch], list[Part]],
    batch: batches.Batch,
    tasks: Group,
) -> str | None:
    """What differs from the whole step on this batch, if anything. Every task calls it."""
    step, model = divided.step, divided.model
    is_prediction = step.method == "predict_step"

    def on_replicas(batch: batches.Batch) -> Any:
        divided.begin()
        result = divided(divide(batch), around=_draws_fixed)[0]
        return result if is_prediction else divided.end(result)

    def alone(batch: batches.Batch) -> Any:
        with (
            replica.alone(model, tasks),
            variable_access.written_locally([*step.variables, *keras_compat.all_variables(model)]),
            model_calls.own_global_seeds(model, step),
            outputs_weighted_by_rows(model, lambda: batches.rows(batch)),
            step.by_rows(),
            _draws_fixed(),
        ):
            return step(batch) if is_prediction else step.logs(step(batch))

    with patched(step, by_rows=lambda: row_updates.by_rows(model, optimizers=[])):
        ours, exact = (_outcome(step, run, batch) for run in (on_replicas, alone))
    is_coarse = any(
        x.dtype in (tf.float16, tf.bfloat16)
        for op in step.graph.get_operations()
        for x in op.outputs
    )
    tolerance = 5e-2 if is_coarse or tf.config.list_logical_devices("TPU") else 2e-3
    norms = exact.gradients[:, :1]
    if np.isfinite(norms).all() and np.isfinite(ours.gradients).all():
        allowed = tolerance * (norms + 0.05 * np.linalg.norm(norms)) + 1e-7
        if (np.abs(ours.gradients - exact.gradients) > allowed).any():
            return "gradients"
    for name, value in exact.results.items():
        other = ours.results[name]
        error = np.linalg.norm(other - value) if other.shape == value.shape else np.inf
        if error > tolerance * np.linalg.norm(value) + 1e-6:  # False for NaN.
            return name
    return None


def _outcome(step: Step, run_step: Callable[[Any], Any], batch: batches.Batch) -> _Outcome:
    model = step.model
    places = {id(v): place for place, v in enumerate(step.variables)}
    assert step.strategy
    with step.strategy.scope():
        sketches = tf.Variable(tf.zeros([len(places) + 1, 2]), trainable=False)

    def note(
        optimizer: Optimizer, gradients: list[Gradient], weights: list[Variable], apply: Any
    ) -> None:
        pairs = [(g, w) for g, w in zip(gradients, weights, strict=True) if g is not None]
        rows = [[places.get(id(keras_compat.raw(w)), len(places))] for _, w in pairs]
        if pairs:
            found = tf.stack([_sketch(gradient) for gradient, _ in pairs])
            sketches.assign_add(tf.scatter_nd(rows, found, sketches.shape))

    def run(batch: batches.Batch) -> Any:
        with (
            optimizer_updates.intercepted(model, note),
            variable_access.written_locally([sketches]),
        ):
            result = run_step(batch)
        if step.method == "predict_step":
            return {f"output {i}": x for i, x in enumerate(batches.components(result))}
        return result

    metric_state = set(map(id, keras_compat.metric_variables(model)))
    state = [v for v in step.written if id(v) not in metric_state and v.dtype.is_floating]
    with _restored(step.written):
        model.reset_metrics()
        results = tf.function(run, autograph=False).get_concrete_function(batch)(batch)
        results |= {
            f"the variable {v.name}": distribute.copies_of(v)[0].read_value() for v in state
        }
        numbers = {
            name: np.asarray(x, np.float64) for name, x in results.items() if x.dtype != tf.string
        }
    return _Outcome(distribute.copies_of(sketches)[0].numpy(), numbers)


def _sketch(gradient: Gradient) -> tf.Tensor:
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    values = tf.cast(gradient.values if is_sparse else gradient, tf.float32)
    if is_sparse:  # Rows may be repeated, in any order.
        weights = tf.sin(tf.cast(gradient.indices % 1009 + 1, tf.float32))
        values = tf.tensordot(weights, values, 1)
    flat = tf.reshape(values, [-1])
    direction = tf.sin(tf.cast(tf.range(tf.size(flat)) % 1009 + 1, tf.float32))
    return tf.stack([tf.norm(flat), tf.reduce_sum(flat * direction)])


def _draws_fixed() -> Any:
    """Every draw is a number just below 1, wherever its example stands. Dropout keeps all."""

    def fix(kind: str, inputs: Any, outputs: Any) -> Any:
        if not is_random(kind):
            return None
        if "Shuffle" in kind:
            return [tf.identity(inputs[0])]
        if kind.endswith("UniformInt") or kind.endswith("UniformIntV2"):
            return [tf.zeros_like(outputs[0]) + inputs[-2]]
        return [tf.zeros_like(x) + tf.cast(0.99, x.dtype) for x in outputs]

    return tracing.watching_ops(fix)


@contextlib.contextmanager
def _restored(written: list[Variable]) -> Iterator[None]:
    before = [(copy, copy.read_value()) for v in written for copy in distribute.copies_of(v)]
    try:
        yield
    finally:
        for copy, value in before:
            copy.assign(value)
