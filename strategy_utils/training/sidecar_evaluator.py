"""Runs the evaluator task, which follows a job through its checkpoints. No task waits for it."""

import contextlib
import json
import os
import time
from typing import NoReturn

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Model
from strategy_utils.checkpoint import files
from strategy_utils.checkpoint.progress import Progress
from strategy_utils.checkpoint.saved import DamagedCheckpoint, SavedCheckpoint
from strategy_utils.cluster import peers
from strategy_utils.cluster.heartbeat import Heartbeat, lost_message
from strategy_utils.errors import CheckpointError, ClusterError, UsageError
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.callbacks import Callbacks
from strategy_utils.training.evaluate import Evaluation
from strategy_utils.training.resuming.model_state import (
    ModelState,
    describe_model,
    model_difference,
)
from strategy_utils.training.step import Step

_POLL_SECONDS = 1.5  # A store charges for each listing.


def follow(
    model: Model,
    job: Job,
    evaluation: Evaluation | None,
    model_dir: str | None,
    epochs: int,
) -> NoReturn:
    """Evaluates each new checkpoint, and exits after the last."""
    if evaluation is None or model_dir is None:
        raise UsageError(
            "This task is an evaluator, so fit needs validation data and a model_dir that it "
            "shares with the chief."
        )
    assert job.context.cluster
    chief, store = job.context.cluster.chief, files.Checkpoints(model_dir)
    step = evaluation.prepare().runner.step
    writer = tf.summary.create_file_writer(
        os.path.join(model_dir, "validation"), filename_suffix=".evaluator"
    )
    seen = set(store.paths()[:-1])
    heartbeat: Heartbeat | None = None
    start = time.monotonic()
    while True:
        lost = heartbeat.lost if heartbeat else {}
        paths = store.paths()
        for path in [path for path in paths if path not in seen]:
            seen.add(path)
            progress = _evaluate(step, job, evaluation, model_dir, path, writer)
            if progress and progress.why_finished(epochs):
                log.info("Training has ended, so the evaluator exits.")
                raise SystemExit(0)
        if lost and seen and not paths:
            log.warning(
                "Training has ended, and its backup was deleted before the last checkpoint was "
                "evaluated. BackupAndRestore(..., delete_checkpoint=False) keeps it."
            )
            raise SystemExit(0)
        if lost:
            raise ClusterError(
                lost_message(lost, "training") + f" The evaluator must see its {store.folder}."
            )
        if heartbeat is None and (cause := peers.probe(chief)) in (None, peers.STARTING):
            heartbeat = Heartbeat([chief], lambda lost: None)
        elif heartbeat is None and time.monotonic() - start > job.context.startup_timeout:
            raise ClusterError(
                f"{chief} did not start within {job.context.startup_timeout:g} s: {cause}."
            )
        time.sleep(_POLL_SECONDS)


def _evaluate(
    step: Step,
    job: Job,
    evaluation: Evaluation,
    model_dir: str,
    path: str,
    writer: tf.summary.SummaryWriter,
) -> Progress | None:
    """Returns the checkpoint's progress, or None if it could not be read."""
    store, state = files.Checkpoints(model_dir), ModelState(step)
    try:
        damage = files.damage_in(
            lambda: store.open(path).damage_in_state() or store.open(path).damage_in_arrays()
        )
        if damage:
            raise DamagedCheckpoint(path, damage)
        with contextlib.closing(SavedCheckpoint(store, path, job)) as saved:
            current = describe_model(step.model, saved.version)
            if difference := model_difference(saved.state["model"], current):
                raise CheckpointError(
                    f"{path} is of a different model: {difference}. Run the same program on the "
                    "evaluator as on the chief."
                )
            state.set_state(saved, ["weights"])
    except DamagedCheckpoint as error:
        if path in store.paths():
            log.warning("Skipping the damaged checkpoint %s: %s.", path, error.damage)
        else:
            log.warning("%s was pruned before its turn: evaluation is slower than training.", path)
        return None
    progress = Progress.from_state(saved.state["progress"])
    logs = evaluation.run(Callbacks(step.model, [], job, 0, False, epochs=1, steps=None))
    scalars = {name: value for name, value in logs.items() if np.ndim(value) == 0}
    with writer.as_default(progress.total):
        for name, value in scalars.items():
            tf.summary.scalar(f"checkpoint_{name}", value)
    writer.flush()
    log.info("Step %d: %s", progress.total, json.dumps(scalars))
    return progress
