"""`predict`."""

import contextlib
from typing import Any

import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Model
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.training import checks, consistency
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.data import batches
from strategy_utils.training.data.arguments import DataArguments, source_of
from strategy_utils.training.data.cursor import require_end
from strategy_utils.training.loop import Loop
from strategy_utils.training.runners.base import LoopResult
from strategy_utils.training.runners.selection import built, runner_for


def run_prediction(
    model: Model,
    data: DataArguments,
    steps: int | None,
    verbose: Any,
    callbacks: Any,
    device: str | None,
) -> Any:
    checks.check_model(model, "predict")
    checks.check_counts(steps=steps, batch_size=data.batch_size)
    runner = runner_for(model, "predict_step", device)
    job = runner.job
    with outside_scope(), job.health.guard("prediction"), contextlib.ExitStack() as stack:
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
        outputs: list[Any] = []
        with loop.runner.session():
            for event in loop.steps(watchers.for_batches("predict"), 0, steps):
                outputs += event.outputs if isinstance(event, LoopResult) else []
        cursor.end_pass()
        watchers.list.on_predict_end()
    with tf.device("/device:CPU:0"):
        return batches.map_parts(_to_numpy, batches.concatenate(outputs))


def _to_numpy(part: AnyTensor) -> Any:
    return part.numpy() if isinstance(part, tf.Tensor) else part
