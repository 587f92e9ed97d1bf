"""Runs a step on one device by itself, on whole batches."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Logs, Nest, Spec
from strategy_utils._compat.versions import raise_if_moved
from strategy_utils._patches import variable_access
from strategy_utils.data import batches
from strategy_utils.runtime import replica
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import checks
from strategy_utils.training.step import Step, outputs_weighted_by_rows


class LoneStep:
    """Calling it with a batch runs one step. Where there are several tasks, each runs all of it."""

    def __init__(
        self, step: Step, device: str | None, spec: Spec, sample: Callable[[], batches.Batch]
    ) -> None:
        """Builds the step and its variables.

        Args:
            sample: Returns a batch, from which to build a step that cannot be traced.
        """
        try:
            step.build(spec)
        except Exception as error:
            raise_if_moved(error)
            if not step.is_eager:
                raise
            step.build_untraced(sample())
        checks.check_step(step)
        self._step, self._model, self._device = step, step.model, device
        self._body: Callable[[batches.Batch], Nest] = self._run
        wants_xla = keras_compat.wants_xla(self._model, step.method)
        if wants_xla and not step.is_eager and self._holds_the_weights():
            self._body = tf.function(self._run, jit_compile=True, autograph=False)

    def __call__(self, batch: batches.Batch) -> Nest:
        with self.placed():
            return self._body(batch)

    def end(self, own_logs: Logs) -> Logs:
        """Returns the logs, after the steps of a call."""
        with self.placed(), self._alone():
            return self._step.logs(own_logs)

    def _holds_the_weights(self) -> bool:
        """Tells whether the device holds the variables, which XLA needs to compile for it."""
        weights = keras_compat.model_variables(self._model)
        if self._device is None or not weights:
            return True
        wanted, held = map(tf.DeviceSpec.from_string, (self._device, weights[0].device))
        places = [(each.device_type, each.device_index) for each in (wanted, held)]
        return held.job != "ps" and places[0] == places[1]

    def _run(self, batch: batches.Batch) -> Nest:
        step = self._step
        with (
            self._alone(),
            step.updating(),
            outputs_weighted_by_rows(self._model, lambda: batches.rows(batch)),
        ):
            return step.noting_logs(batch) if tf.executing_eagerly() else step(batch)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        touched = [*self._step.variables, *keras_compat.all_variables(self._model)]
        tasks = job_of(self._step.strategy).communicator.group
        with replica.alone(self._model, tasks), variable_access.written_locally(touched):
            yield

    def placed(self) -> AbstractContextManager[Any]:
        """Returns a context whose ops are on the step's device."""
        return tf.device(self._device) if self._device else contextlib.nullcontext()
