"""Runs one step at a call, on a global batch that is given as tensors."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from strategy_utils._compat import distribute, keras_metrics
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Nest, Spec, Variable
from strategy_utils._patches import adoption
from strategy_utils.data import batches
from strategy_utils.data.reader import HOST
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import checks, consistency
from strategy_utils.training.function_step import FunctionStep
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.nests import gather_nest, without_scalars
from strategy_utils.training.replicas.parallel_step import Part
from strategy_utils.training.runners import graph_loop
from strategy_utils.training.runners.base import LoopResult
from strategy_utils.training.runners.lone_step import LoneStep
from strategy_utils.training.runners.selection import device_of, is_shared
from strategy_utils.training.runners.shared_step import SharedStep
from strategy_utils.training.step import Step


def common_rows(batch: batches.Batch) -> int:
    """Returns the number of rows in each part that is no scalar, or 0 if there is no such one."""
    return batches.static_rows(without_scalars(batch)) or 0


class StepCall:
    """Calling it with a batch that fits `spec` runs the step, and returns what one device would.

    Attributes:
        state: The variables that must be the same on every task before a call.
    """

    def __init__(self, step: Step, spec: Spec, sample: batches.Batch) -> None:
        """Builds the step and its variables, for batches like the sample. Every task calls it."""
        self.spec, self._step, self._job = spec, step, job_of(step.strategy)
        self._traces: dict[Hashable, Callable[[batches.Batch], Nest]] = {}
        self._is_eager = step.is_eager
        self._runs: SharedStep | LoneStep
        try:
            if is_shared(step.strategy):
                rows = common_rows(sample)
                self._runs = SharedStep(step, spec, rows or 1, False, rows_differ=not rows)
            else:
                self._runs = LoneStep(step, device_of(step.strategy), spec, lambda: sample)
        finally:  # This is the cause of whatever else has then gone wrong.
            adoption.require_current_variables(step.graph)
        self._unadopted = [v for v in step.variables if not distribute.is_distributed(v)]
        self._prepare()
        self.state = consistency.FollowedState(self._job, step)

    @property
    def is_current(self) -> bool:
        """Tells whether its variables are still in use. A later `fit` may have replaced some."""
        return not any(map(adoption.is_replaced, self._unadopted))

    def __call__(self, batch: batches.Batch) -> Nest:
        runs = self._runs
        if isinstance(runs, LoneStep):
            return self._traced(batch, self._settings())

        def call() -> LoopResult:
            outputs = self._traced(batch, (runs.is_checking, self._settings()))
            return LoopResult(1, 0, {}, outputs=[outputs])

        return runs.run_call(call).outputs[0]

    def _traced(self, batch: batches.Batch, settings: Hashable) -> Nest:
        if self._is_eager:
            return self._run(batch)
        if settings not in self._traces:
            traced = graph_loop.Traced(self._run, loosened=lambda _: (self.spec,))
            self._traces[settings] = traced.prepared(batch)
        return self._traces[settings](batch)

    def _run(self, batch: batches.Batch) -> Nest:
        if isinstance(self._runs, LoneStep):
            return self._finish(self._runs(batch))
        self._runs.begin()
        with tf.device(HOST):
            parts = self._runs.cut(batch)
        results = self._runs(parts)
        if self._step.method == "predict_step" and self._runs.predicts_own_rows(parts):
            return self._joined(results, parts)
        return self._finish(results[0])

    def _joined(self, results: Sequence[Nest], parts: Sequence[Part]) -> Nest:
        """Returns the whole batch's outputs, from those for each of this task's replicas' rows."""
        with tf.device(HOST):
            own = batches.concatenate_padded(list(map(Part.real_rows_of, parts, results)))
            is_alone = self._job.context.size == 1
            return own if is_alone else gather_nest(self._job.communicator.group, own)

    def _prepare(self) -> None:
        """Does what the calls need, once the step is built."""
        raise NotImplementedError

    def _settings(self) -> Hashable:
        """Returns how the summed variables are read, which differs within a session of `fit`."""
        return None

    def _finish(self, result: Nest) -> Nest:
        """Returns the call's result, given that of the step."""
        raise NotImplementedError


class FunctionCall(StepCall):
    """Calls a step of the user's own."""

    _step: FunctionStep

    def __call__(self, batch: batches.Batch) -> Nest:
        running_state.hold_totals(self._summed)  # A `fit` that has ended since may have undone it.
        return super().__call__(batch)

    def _prepare(self) -> None:
        self._summed = list(filter(distribute.is_summed_on_read, self._step.variables))
        running_state.hold_totals(self._summed)
        checks.check_function_step(self._step)

    def _finish(self, result: Nest) -> Nest:
        return self._step.packed(result)


class ModelCall(StepCall):
    """Calls a model's step, and returns its logs or predictions."""

    def __init__(self, step: Step, spec: Spec, sample: batches.Batch, resets_metrics: bool) -> None:
        self._resets_metrics = resets_metrics
        super().__init__(step, spec, sample)

    def __call__(self, batch: batches.Batch) -> Nest:
        with self._session() if self._resets_in_python else contextlib.nullcontext():
            return super().__call__(batch)

    def _run(self, batch: batches.Batch) -> Nest:
        # In the graph, writing every copy of every metric takes a fraction of the time.
        with contextlib.nullcontext() if self._resets_in_python else self._session():
            return super()._run(batch)

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        with running_state.session(self._step.model, self._job.context):
            if self._resets_metrics:
                self._step.model.reset_metrics()
            yield

    def _prepare(self) -> None:
        model = self._step.model
        self._resets_in_python = self._resets_metrics and keras_metrics.has_own_reset(model)
        variables = keras_compat.all_variables(model)
        self._summed: list[Variable] = list(filter(distribute.is_summed_on_read, variables))

    def _settings(self) -> Hashable:
        """Within a session of `fit`, as in a callback, ours has nothing to undo."""
        return tuple(map(distribute.aggregation, self._summed))

    def _finish(self, result: Nest) -> Nest:
        return result if self._step.method == "predict_step" else self._runs.end(result)
