"""`fit`, `evaluate` and `predict`."""

import os
from collections.abc import Container, Mapping
from typing import Any

from strategy_utils._compat.types import Model
from strategy_utils.bench.timing import time_fit
from strategy_utils.bench.trial import Trial
from strategy_utils.training.data.arguments import DataArguments
from strategy_utils.training.evaluate import run_evaluation
from strategy_utils.training.fit import run_fit
from strategy_utils.training.options import FitOptions
from strategy_utils.training.predict import run_prediction


def fit(
    model: Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    *,
    model_dir: str | os.PathLike[str] | None = None,
    checkpoint_steps: int | None = None,
    validation_device: str | None = None,
) -> Any:
    """`Model.fit` under the strategy that the model was built in. Returns its `History`.

    Every task calls it. The arguments not listed here are Keras's, and batch sizes are global.

    Args:
      x: Arrays (nested too), a `tf.data.Dataset` of global batches, a `PyDataset`, a generator,
        or a function from `tf.distribute.InputContext` to this worker's dataset of per-replica
        batches.
      model_dir: Checkpoints go to its `checkpoints/`, and training resumes from the newest.
      checkpoint_steps: Steps between checkpoints, besides the one after each epoch. Left out,
        one is written every ten minutes.
      validation_device: Where validation runs, such as "CPU".

    Raises:
      UsageError: A model, data or argument that cannot be honoured.
      CheckpointError: `model_dir` holds the checkpoint of another model.
      ClusterError: A peer was lost.
      Preempted: A task got SIGTERM, and the job has saved.
    """
    arguments = {name: value for name, value in locals().items() if name != "model"}
    arguments["model_dir"] = os.fspath(model_dir) if model_dir else None
    return fit_or_time(model, FitOptions(**arguments))


def fit_or_time(model: Model, options: FitOptions) -> Any:
    """Trains, unless `strategy-utils bench` has asked for a timing through the environment."""
    if trial := Trial.from_environment():
        time_fit(model, options, trial)
    return run_fit(model, options)


def evaluate(
    model: Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    *,
    device: str | None = None,
) -> Any:
    """`Model.evaluate` under the model's strategy. Every example counts exactly once.

    Every task calls it, and gets the same result. `x` is as for `fit`. With `device`, such as
    "CPU", the computation runs there and the weights stay where they are.
    """
    data = DataArguments(x, y, sample_weight, batch_size)
    return run_evaluation(model, data, steps, verbose, callbacks, return_dict, device)


def predict(
    model: Model,
    x: Any,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    *,
    device: str | None = None,
) -> Any:
    """`Model.predict` under the model's strategy: every row, in input order, on every task.

    With an input function, each step's batches follow each other in the order of the replicas.
    `device` is as for `evaluate`.
    """
    return run_prediction(
        model, DataArguments(x, batch_size=batch_size), steps, verbose, callbacks, device
    )
