"""Replaces `fit` in a benchmark trial: it times a bounded number of steps, and exits."""

import json
import time
from typing import Any, NoReturn

import psutil
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import DataIterator, Model
from strategy_utils._patches import model_calls, variable_access
from strategy_utils.bench.trial import BENCH_VARIABLE, FORMAT_VERSION, Trial
from strategy_utils.data import batches
from strategy_utils.data.sources import Source
from strategy_utils.logs import log
from strategy_utils.runtime import replica
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import checks
from strategy_utils.training.fit import open_data, training_context
from strategy_utils.training.loop import BatchCallbacks, Loop
from strategy_utils.training.options import FitOptions
from strategy_utils.training.runners.base import LoopResult, Runner
from strategy_utils.training.runners.graph_loop import Traced
from strategy_utils.training.runners.selection import built, runner_for
from strategy_utils.training.runners.synchronous import SynchronousRunner

_WARM_UP_STEPS = 20


def time_fit(model: Model, options: FitOptions, trial: Trial) -> NoReturn:
    """Times the trial's steps in place of `fit`, writes the record, and exits."""
    checks.check_model(model, "fit")
    if trial.xla is not None:
        model.jit_compile = False
        object.__setattr__(model, keras_compat.WANTS_XLA, trial.xla)
    runner = runner_for(model, "train_step")
    with training_context(model, runner.job, options):
        source = open_data(runner, options.data()[0], options)
        labels = {"format_version": FORMAT_VERSION, "from_flags": trial.flags_were_read}
        _time_steps(runner, source, trial.steps, trial.output, labels)
    raise SystemExit(0)


def _time_steps(
    runner: Runner, source: Source, count: int, output: str, labels: dict[str, Any]
) -> None:
    """Times `count` steps, and writes the record to `output`.

    No callback runs and no checkpoint is read or written, so the user's files are safe.
    """
    job = runner.job
    if job.context.is_evaluator:
        return
    steps_per_execution = keras_compat.steps_per_execution(runner.step.model)
    steps_per_loop = steps_per_execution if steps_per_execution > 1 else None
    cursor = runner.cursor(source)
    cursor.start(job)
    loop = Loop(built(runner, cursor), cursor)
    on_batch = BatchCallbacks(steps_per_loop=steps_per_loop)
    with loop.runner.session():
        _, batch = _run_steps(loop, on_batch, 1)
        ready = time.time()
        _run_steps(loop, on_batch, _WARM_UP_STEPS)
        runner.step.model.reset_metrics()
        start = time.perf_counter()
        steps, examples = _run_steps(loop, on_batch, count)
        seconds = time.perf_counter() - start
    logs = {name: value for name, value in loop.logs.items() if isinstance(value, float)}
    reading = _input_seconds(loop, min(count, 100))
    with loop.runner.session():
        computing = _computing_seconds(loop, batch, min(count, 20))
    seconds_alone = {"input": reading, "computing": computing}
    seconds_by_rank = job.communicator.all_gather_object("timing", seconds_alone)
    record = {
        **labels,
        "strategy": _name(runner.step.strategy),
        "tasks": len(job.context.cluster.tasks) if job.context.cluster else 1,
        "workers": runner.input_contexts()[0].num_input_pipelines,
        "replicas": runner.input_contexts()[0].num_replicas_in_sync,
        "devices": _device_kind(),
        "gpus": len(tf.config.list_logical_devices("GPU")),
        "global_batch": batch,
        "steps": steps,
        "examples": examples,
        "seconds": seconds,
        "input_seconds_per_step": reading,
        "seconds_alone": {job.context.name(rank): x for rank, x in enumerate(seconds_by_rank)},
        "startup_seconds": ready - psutil.Process().create_time(),
        "memory_bytes": sum(
            job.communicator.all_gather_object("timing", psutil.Process().memory_info().rss)
        ),
        "logs": logs,
        "tensorflow": tf.__version__,
    }
    if job.context.is_chief:
        with tf.io.gfile.GFile(output, "w") as file:
            json.dump(record, file, indent=2)
        log.info(
            "%s is set, so fit has timed %d steps into %s, and exits without training further.",
            BENCH_VARIABLE,
            steps,
            output,
        )
    job.communicator.all_gather_object("the end of the trial")


def _run_steps(loop: Loop, on_batch: BatchCallbacks, count: int) -> tuple[int, int]:
    """Runs `count` steps, repeating the data as needed. Returns the steps and examples run."""
    steps = examples = 0
    while steps < count:
        was_new, before = not loop.cursor.position, steps
        for event in loop.steps(on_batch, steps, count):
            if isinstance(event, LoopResult):
                steps, examples = steps + event.steps, examples + event.examples
        if loop.ran_out:
            loop.cursor.end_pass()
        if was_new and steps == before:  # A generator that is used up.
            break
    return steps, examples


def _input_seconds(loop: Loop, steps: int) -> float | None:
    """Returns the time that a step's batches take to arrive when nothing else runs."""

    @tf.function
    def drain(iterator: DataIterator, count: tf.Tensor) -> tf.Tensor:
        read = 0
        for _ in tf.range(count):
            read += tf.cast(iterator.get_next_as_optional().has_value(), tf.int32)
        return read

    iterator = iter(loop.cursor.source.open(len(loop.cursor.passes) + 1, 0))
    drain(iterator, tf.constant(1))
    start = time.perf_counter()
    read = int(drain(iterator, tf.constant(steps * loop.cursor.width)))
    return (time.perf_counter() - start) / read * loop.cursor.width if read else None


def _computing_seconds(loop: Loop, rows: int, steps: int) -> float | None:
    """Times a step on one replica's rows, with no input to read and no peer to wait for.

    It changes the weights of that replica alone, so nothing may train afterwards.
    """
    step, cursor = loop.runner.step, loop.cursor
    if not isinstance(loop.runner, SynchronousRunner) or is_tpu(step.strategy):
        return None
    if not cursor.samples:
        return None
    batch = batches.slice_rows(
        cursor.samples[0], 0, -(-rows // distribute.replica_count(step.strategy))
    )
    touched = [*step.variables, *keras_compat.all_variables(step.model)]

    def one_step(batch: batches.Batch) -> tf.Tensor:
        with (
            tf.device(step.strategy.extended.worker_devices[0]),  # type: ignore[union-attr]
            replica.alone(step.model),
            variable_access.written_locally(touched),
            model_calls.own_global_seeds(step.model, step),
            step.updating(),
        ):
            step(batch)
        return tf.constant(1)

    def repeat_steps(batch: batches.Batch, count: tf.Tensor) -> tf.Tensor:
        return tf.while_loop(
            lambda done: done < count,
            lambda done: [done + one_step(batch)],
            [0],
            parallel_iterations=1,
        )[0]

    run = Traced(repeat_steps)
    try:
        run(batch, tf.constant(2)).numpy()
    except (ValueError, tf.errors.InvalidArgumentError):  # It takes only whole batches.
        return None
    start = time.perf_counter()
    run(batch, tf.constant(steps)).numpy()
    return (time.perf_counter() - start) / steps


def _name(strategy: tf.distribute.Strategy | None) -> str:
    kinds = {
        tf.distribute.ParameterServerStrategy: "parameter_server",
        tf.distribute.MultiWorkerMirroredStrategy: "multi_worker_mirrored",
        tf.distribute.MirroredStrategy: "mirrored",
        tf.distribute.TPUStrategy: "tpu",
        tf.distribute.OneDeviceStrategy: "one_device",
    }
    return next((name for kind, name in kinds.items() if isinstance(strategy, kind)), "off")


def _device_kind() -> str:
    kinds = {device.device_type for device in tf.config.list_logical_devices()}
    return next(kind for kind in ("TPU", "GPU", "CPU") if kind in kinds)
