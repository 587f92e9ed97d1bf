"""Runs `predict_step` over the data, for `predict` and `predict_batches`."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Callback, Model, Nest
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.data import batches
from strategy_utils.data.arguments import DataArguments, source_of
from strategy_utils.data.cursor import require_end
from strategy_utils.data.predictions import Predictions, steps_per_call
from strategy_utils.data.sources import Source
from strategy_utils.errors import UsageError
from strategy_utils.training import checks, consistency
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.loop import BatchCallbacks, Loop
from strategy_utils.training.runners.base import LoopResult, Runner
from strategy_utils.training.runners.selection import built, runner_for

# Threads that share a model, as in a server, take turns with its traces and its collectives.
_turns: "weakref.WeakKeyDictionary[Model, threading.RLock]" = weakref.WeakKeyDictionary()

_ORDER_OF_SHARES = (
    "With an input function, predict returns the workers' batches in turns: the first of each, "
    "then the second of each. That is not the order of the data before it was sharded. To keep "
    "that order, pass the dataset itself; to get each worker's own rows, use predict_batches."
)


def run_prediction(
    model: Model,
    data: DataArguments,
    steps: int | None,
    verbose: int | str,
    callbacks: Sequence[Callback] | None,
    device: str | None,
) -> Nest:
    checks.check_model(model, "predict")
    checks.check_counts(steps=steps, batch_size=data.batch_size)
    runner = runner_for(model, "predict_step", device)
    job = runner.job
    with contextlib.ExitStack() as stack:
        stack.enter_context(_predicting(runner, data))
        settings = {"batch_size": data.batch_size, "steps": steps, "device": device}
        loop = _loop(runner, data, steps, settings)
        cursor, length = loop.cursor, steps or loop.cursor.source.length
        if cursor.source.per_replica and job.context.size > 1:
            warnings.warn(_ORDER_OF_SHARES, stacklevel=2)
        hooks = Callbacks(
            model, callbacks, job, verbose, False, data.like_keras, epochs=1, steps=length
        )
        stack.callback(hooks.close)
        hooks.list.on_predict_begin()
        predictions, on_batch = Predictions(), hooks.for_batches("predict")
        with loop.runner.session():
            for event in loop.steps(on_batch, 0, steps, predictions.steps_per_call):
                if isinstance(event, LoopResult):
                    for outputs in event.outputs:
                        predictions.add(outputs)
        cursor.end_pass()
        hooks.list.on_predict_end()
    return predictions.result()


def stream_predictions(model: Model, data: DataArguments) -> Iterator[tuple[np.ndarray, Nest]]:
    """Yields this task's outputs. The caller's code runs between calls, outside every context."""
    checks.check_model(model, "predict")
    checks.check_counts(batch_size=data.batch_size)
    runner = runner_for(model, "predict_step")
    failing_together = runner.job.communicator.failing_together
    with failing_together(), _predicting(runner, data):
        settings = {"batch_size": data.batch_size, "the method": "predict_batches"}
        loop = _loop(runner, data, None, settings)
    source, room, earlier = loop.cursor.source, [1], 0
    source.keeps_outputs = True
    results = (
        x
        for x in loop.steps(BatchCallbacks(), 0, None, lambda: room[0])
        if isinstance(x, LoopResult)
    )
    while True:
        with failing_together(), _predicting(runner, data), loop.runner.session():
            if (result := next(results, None)) is None:
                loop.cursor.end_pass()
                return
        room[0] = min(map(steps_per_call, result.outputs))
        for rows, outputs in zip(result.rows, result.outputs, strict=True):
            if not batches.has_rows(outputs, rows.held):
                raise UsageError(
                    "predict_batches needs one row of each output for each example, and the model "
                    f"gave shapes {[x.shape.as_list() for x in batches.leaves(outputs)]} for "
                    f"{rows.held} examples. Use predict."
                )
            start = earlier if source.per_replica else earlier + rows.start
            earlier += rows.held if source.per_replica else rows.total
            if rows.held:
                yield np.arange(start, start + rows.held), batches.map_parts(_as_array, outputs)


def turn_of(model: Model) -> contextlib.AbstractContextManager[object]:
    """Returns the lock that a thread holds while it predicts with the model."""
    return _turns.setdefault(model, threading.RLock())


def _as_array(part: Nest) -> Nest:
    return part.numpy() if isinstance(part, tf.Tensor) else part


@contextlib.contextmanager
def _predicting(runner: Runner, data: DataArguments) -> Iterator[None]:
    turn = contextlib.nullcontext() if _runs_users_code(data) else turn_of(runner.step.model)
    with turn, outside_scope(), runner.job.health.guard("prediction"):
        yield


def _loop(runner: Runner, data: DataArguments, steps: int | None, settings: dict) -> Loop:
    """Opens the data and builds the step, once the tasks have compared their `settings`."""
    model, job = runner.step.model, runner.job
    consistency.compare_calls(job, "predict", model, settings)
    source = source_of(model, data, steps, runner.input_contexts())
    require_end(source, job, steps, "steps", data.like_keras)
    cursor = runner.cursor(source)
    cursor.start(job)
    return Loop(built(runner, cursor), cursor)


def _runs_users_code(data: DataArguments) -> bool:
    """Tells whether the data may run user code, on another thread, that itself predicts."""
    return data.x.runs_python() if isinstance(data.x, Source) else not data.is_arrays
