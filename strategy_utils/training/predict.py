"""`predict`."""

import contextlib
import threading
import weakref
from collections.abc import Sequence

from strategy_utils._compat.types import Callback, Model, Nest
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.data.arguments import DataArguments, source_of
from strategy_utils.data.cursor import require_end
from strategy_utils.data.predictions import Predictions
from strategy_utils.data.sources import Source
from strategy_utils.training import checks, consistency
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.loop import Loop
from strategy_utils.training.runners.base import LoopResult
from strategy_utils.training.runners.selection import built, runner_for

# Threads that share a model, as in a server, take turns with its traces and its collectives.
_turns: "weakref.WeakKeyDictionary[Model, threading.RLock]" = weakref.WeakKeyDictionary()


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
        if not _runs_users_code(data):
            stack.enter_context(_turns.setdefault(model, threading.RLock()))
        stack.enter_context(outside_scope())
        stack.enter_context(job.health.guard("prediction"))
        settings = {"batch_size": data.batch_size, "steps": steps, "device": device}
        consistency.compare_calls(job, "predict", model, settings)
        source = source_of(model, data, steps, runner.input_contexts())
        require_end(source, job, steps, "steps", data.like_keras)
        cursor = runner.cursor(source)
        cursor.start(job)
        loop, length = Loop(built(runner, cursor), cursor), steps or source.length
        watchers = Callbacks(
            model, callbacks, job, verbose, False, data.like_keras, epochs=1, steps=length
        )
        stack.callback(watchers.close)
        watchers.list.on_predict_begin()
        predictions, on_batch = Predictions(), watchers.for_batches("predict")
        with loop.runner.session():
            for event in loop.steps(on_batch, 0, steps, predictions.steps_per_call):
                if isinstance(event, LoopResult):
                    for outputs in event.outputs:
                        predictions.add(outputs)
        cursor.end_pass()
        watchers.list.on_predict_end()
    return predictions.result()


def _runs_users_code(data: DataArguments) -> bool:
    """Such code runs on a thread of TensorFlow's, and may itself ask the model to predict."""
    return data.x.runs_python() if isinstance(data.x, Source) else not data.is_arrays
