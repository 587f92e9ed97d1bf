"""Runs one pass of `test_step`, for `evaluate` and for the validation in `fit`."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_metrics, keras_trainer
from strategy_utils._compat.types import Callback, Logs, Model
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.data.arguments import DataArguments, source_of
from strategy_utils.data.cursor import require_end
from strategy_utils.errors import StrategyUtilsError
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import checks, consistency
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.loop import Loop
from strategy_utils.training.runners.selection import built, runner_for


def run_evaluation(
    model: Model,
    data: DataArguments,
    steps: int | None,
    verbose: int | str,
    callbacks: Sequence[Callback] | None,
    return_dict: bool,
    device: str | None,
) -> float | list[float] | Logs:
    checks.check_model(model, "evaluate")
    checks.check_counts(steps=steps, batch_size=data.batch_size)
    job = job_of(keras_compat.strategy_of(model))
    with outside_scope(), job.health.guard("evaluation"):
        settings = {"batch_size": data.batch_size, "steps": steps, "device": device}
        consistency.compare_calls(job, "evaluate", model, settings)
        evaluation = Evaluation(model, data, steps, device, in_fit=False)
        return evaluation.evaluate(verbose, callbacks, return_dict)


class Evaluation:
    """Runs `test_step` over one set of data, any number of times."""

    def __init__(
        self,
        model: Model,
        data: DataArguments,
        steps: int | None,
        device: str | None,
        in_fit: bool,
    ) -> None:
        self._model, self._steps, self._like_keras = model, steps, data.like_keras
        self._runner = runner = runner_for(model, "test_step", device)
        self._option = "validation_device" if in_fit else "device"
        self.source = source_of(model, data, steps, runner.input_contexts())
        require_end(
            self.source,
            runner.job,
            steps,
            "validation_steps" if in_fit else "steps",
            data.like_keras,
        )
        self._loop: Loop | None = None

    def prepare(self) -> Loop:
        """Opens the data and builds what the step needs."""
        if self._loop is None:
            cursor = self._runner.cursor(self.source)
            cursor.start(self._runner.job)
            self._loop = Loop(built(self._runner, cursor), cursor)
        return self._loop

    def evaluate(
        self, verbose: int | str, callbacks: Sequence[Callback] | None, return_dict: bool
    ) -> float | list[float] | Logs:
        """Runs one pass, with the arguments and the result of `Model.evaluate`."""
        model, job = self._model, self.prepare().job
        length = self._steps or self.source.length
        hooks = Callbacks(
            model, callbacks, job, verbose, False, self._like_keras, epochs=1, steps=length
        )
        with contextlib.closing(hooks):
            logs = self.run(hooks)
        return logs if return_dict else keras_metrics.metrics_in_order(model, logs)

    def run(self, callbacks: Callbacks) -> Logs:
        """Runs one pass, and returns its logs, which are the same on every task."""
        loop = self.prepare()
        with loop.job.health.guard("evaluation"), loop.runner.session(), self._explaining_memory():
            callbacks.list.on_test_begin()
            self._model.reset_metrics()
            loop.logs = {}
            for _ in loop.steps(callbacks.for_batches("test"), 0, self._steps):
                pass
            if loop.ran_out and loop.cursor.position < (self._steps or 1):
                message = f"Your input ran out of data after {loop.cursor.position} steps."
                warnings.warn(message, stacklevel=2)
            loop.cursor.end_pass()
            logs = agreed_logs(loop)
            callbacks.list.on_test_end(logs)
        return logs

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.ResourceExhaustedError as error:
            raise StrategyUtilsError(
                "Evaluation ran out of memory. Use smaller batches, or evaluate on the CPU while "
                f'training stays on the accelerator: {self._option}="CPU" (--eval_device=CPU).'
            ) from error


class OwnValidation:
    """Validation that passes through a model's own `evaluate`, as it does in Keras 3.

    If that method hands Keras's `IN_FIT` argument on, the data is what `fit` was given. If it
    does not, it may first turn the data into what the step takes, so nothing is opened before.
    """

    def __init__(self, model: Model, data: DataArguments, steps: int | None) -> None:
        self._model, self._data, self._steps = model, data, steps

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self._model, self._data, self._steps, None, in_fit=True)

    def run(self, callbacks: Callbacks) -> Logs:
        data = self._data
        _under_way[self._model] = self
        try:
            return self._model.evaluate(
                x=data.x,
                y=data.y,
                sample_weight=data.sample_weight,
                batch_size=data.batch_size,
                steps=self._steps,
                callbacks=callbacks.list,
                return_dict=True,
                **{keras_trainer.IN_FIT: True},
            )
        finally:
            del _under_way[self._model]


_under_way: dict[Model, OwnValidation] = {}


def validates_itself(model: Model) -> bool:
    """Tells whether stock `fit` would run the model's own code around the validation steps."""
    return bool(keras_compat.overridden_methods(model, "evaluate", "make_test_function"))


def validation_under_way(model: Model) -> Evaluation | None:
    """Returns the validation of a running `fit` that has called the model's own `evaluate`."""
    return _under_way[model].evaluation if model in _under_way else None


def agreed_logs(loop: Loop) -> Logs:
    """Returns the chief's logs on every task, since the tasks' may differ in their last bits."""
    values = {name: np.asarray(value).tolist() for name, value in loop.logs.items()}
    agreed = loop.job.communicator.all_gather_object("evaluation", values)[0]
    return {
        name: np.asarray(agreed[name], value.dtype) if np.ndim(value) else agreed[name]
        for name, value in loop.logs.items()
    }
