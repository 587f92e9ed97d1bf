"""Builds the inner loop, which takes many steps in one call of a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.types import Count, Logs, Spec
from strategy_utils.data import batches
from strategy_utils.runtime import stalls
from strategy_utils.training.runners.base import LoopResult, as_python
from strategy_utils.training.step import Step


class LoopVariables(NamedTuple):
    """Holds what the loop carries from step to step. `pending` is input that was read ahead."""

    steps: tf.Tensor
    examples: tf.Tensor
    more: tf.Tensor
    digest: tf.Tensor
    input_seconds: tf.Tensor
    logs: Logs
    pending: tuple[tf.Tensor, ...] = ()

    @classmethod
    def start(cls, step: Step) -> "LoopVariables":
        examples, digest = tf.constant(0, tf.int64), tf.constant(0, tf.int64)
        return cls(
            tf.constant(0), examples, tf.constant(True), digest, tf.constant(0.0), step.zero_logs()
        )

    def after_step(self, rows: Count, logs: Logs) -> "LoopVariables":
        examples = self.examples + tf.cast(rows, tf.int64)
        return self._replace(steps=self.steps + 1, examples=examples, logs=logs)

    def with_digest(self, digest: tf.Tensor) -> "LoopVariables":
        return self._replace(digest=self.digest * 31 + digest)

    def ended(self) -> "LoopVariables":
        return self._replace(more=tf.constant(False))


def repeat(
    advance: Callable[[LoopVariables], LoopVariables],
    carried: LoopVariables,
    count: Count,
    step: Step,
    may_begin: Callable[[tf.Tensor], bool | tf.Tensor] = lambda index: True,
) -> LoopVariables:
    """Calls `advance` until `count` steps are done, the data ends, or the next may not begin."""
    if tf.executing_eagerly():
        while carried.more and carried.steps < count and may_begin(carried.steps):
            carried = advance(carried)
        return carried
    shapes = tf.nest.map_structure(lambda x: x.shape, carried)._replace(logs=step.own_logs)
    return tf.while_loop(
        lambda carried: carried.more & (carried.steps < count) & may_begin(carried.steps),
        lambda carried: [advance(carried)],
        [carried],
        [shapes],
        parallel_iterations=1,
    )[0]


def result(carried: LoopVariables, logs: Logs) -> LoopResult:
    counts, waited = (int(carried.steps), int(carried.examples)), float(carried.input_seconds)
    return LoopResult(*counts, as_python(logs), int(carried.digest), input_seconds=waited)


def folded(earlier: int, digest: tf.Tensor | int) -> int:
    """Does in Python what `LoopVariables.with_digest` does in a graph."""
    return (earlier * 31 + int(digest)) % 2**63


class Traced:
    """Acts as `tf.function`, without its warnings of retracing, which count all our runners.

    Unless `for_each_shape`, batches that differ from the first share one trace with them all.
    `loosened` makes the arguments' specs into those to trace for.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        for_each_shape: bool = False,
        loosened: Callable[[Spec], Spec] = lambda specs: specs,
    ) -> None:
        self._function, self._for_each_shape, self._loosened = function, for_each_shape, loosened
        self._traces: list[tuple[Any, Any]] = []

    def __call__(self, *args: Any) -> Any:
        earlier_traces, function = len(self._traces), self.prepared(*args)
        if len(self._traces) == earlier_traces:
            return function(*args)
        with stalls.explained_by(stalls.OPTIMISING):
            return function(*args)

    def prepared(self, *args: Any) -> Callable[..., Any]:
        """Returns the function, traced for such arguments."""
        specs = self._loosened(batches.spec_of(args))
        found = next((trace for known, trace in self._traces if batches.fits(specs, known)), None)
        if found is None:
            if self._traces and not self._for_each_shape:
                specs = batches.common_spec(specs, self._traces[-1][0])

            def flat(*parts: Any) -> Any:
                given = iter(parts)
                return self._function(*batches.map_parts(lambda _: next(given), specs))

            with stalls.explained_by(stalls.TRACING):
                function = tf.function(flat, autograph=False)
                found = function.get_concrete_function(*batches.leaves(specs))
            self._traces.append((specs, found))
        return lambda *values: found(*batches.leaves(values))
