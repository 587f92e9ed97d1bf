"""The public functions `fit`, `restore`, `evaluate` and `predict`."""

import contextlib
import os
from collections.abc import Container, Iterator, Mapping, Sequence

from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Callback, History, Logs, Model, Nest
from strategy_utils._patches import adoption, model_dispatch
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.bench.timing import time_fit
from strategy_utils.bench.trial import Trial
from strategy_utils.data.arguments import DataArguments
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training.evaluate import run_evaluation
from strategy_utils.training.fit import run_fit
from strategy_utils.training.options import FitOptions
from strategy_utils.training.predict import run_prediction
from strategy_utils.training.resuming.restoring import restore_weights

Data = Nest  # Arrays, a dataset, a `PyDataset`, a generator or an input function.


def fit(
    model: Model,
    x: Data = None,
    y: Nest = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Sequence[Callback] | None = None,
    validation_split: float = 0.0,
    validation_data: Data = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Nest = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    *,
    model_dir: str | os.PathLike[str] | None = None,
    checkpoint_steps: int | None = None,
    keep_checkpoints: int | None = 3,
    validation_device: str | None = None,
) -> History:
    """Trains like `Model.fit`, under the model's strategy, and returns its `History`.

    Every task calls it. The arguments not listed here are Keras's, and batch sizes are global.

    Args:
      model: A compiled model of Keras 2 or Keras 3.
      x: Arrays (nested too), a `tf.data.Dataset` of global batches, a `PyDataset`, a generator,
        or an input function: from `tf.distribute.InputContext` to this worker's per-replica
        batches, as any of those.
      model_dir: Checkpoints go to its `checkpoints/`, and training resumes from the newest.
      checkpoint_steps: Steps between checkpoints, besides the one after each epoch. Left out,
        one is written every minute, or less often if saving is slow.
      keep_checkpoints: How many of the newest to keep. None keeps each epoch's. During an epoch
        the one with which it began is kept too.
      validation_device: Where validation runs, such as "CPU". Whole batches run there, and the
        weights stay where they are.

    Raises:
      UsageError: A model, data or argument that cannot be honoured.
      CheckpointError: `model_dir` holds the checkpoint of another call.
      ClusterError: A peer was lost, or its call has failed.
      Preempted: A task got SIGTERM, and the job has saved.

    >>> import tensorflow as tf
    >>> layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    >>> model = tf.keras.Sequential([layer])
    >>> model.compile(tf.keras.optimizers.SGD(0.25), "mse")
    >>> fit(model, tf.ones([4, 1]), tf.zeros([4, 1]), epochs=2, verbose=0).history
    {'loss': [1.0, 0.25]}
    """
    arguments = {name: value for name, value in locals().items() if name != "model"}
    arguments["model_dir"] = os.fspath(model_dir) if model_dir else None
    if keras_compat.is_keras_3(model):
        model_dispatch.follow_weights(model)
    adoption.adopt(model)
    with on_every_task(model, "fit"):
        return fit_or_time(model, FitOptions(**arguments))


@contextlib.contextmanager
def on_every_task(model: Model, call: str) -> Iterator[None]:
    """Encloses a call from which either every task returns, or every task raises."""
    keras_compat.keras_of(model)  # This refuses what is not a model.
    job = job_of(keras_compat.strategy_of(model))
    with job.communicator.failing_together():
        yield
        if job.context.size > 1:
            with outside_scope(), job.health.guard(call):
                job.communicator.all_gather_object(f"the end of {call}")


def fit_or_time(model: Model, options: FitOptions) -> History:
    """Trains, unless `strategy-utils bench` has asked for a timing through the environment."""
    if trial := Trial.from_environment():
        time_fit(model, options, trial)
    with adoption.naming_stray_optimizers():
        return run_fit(model, options)


def restore(model: Model, model_dir: str | os.PathLike[str], epoch: int | None = None) -> None:
    """Loads the weights of a checkpoint that `fit` has written, under any strategy or none.

    Every task calls it, and the chief reads. It needs no data, optimizer or lock, and changes
    nothing in the folder, whose job may still be running.

    Args:
      model: A built model with the layers of the one that was trained.
      model_dir: The `model_dir` of `fit`, a `BackupAndRestore` folder, or one checkpoint's path.
      epoch: The number of finished epochs. Left out, the newest checkpoint is loaded.

    Raises:
      CheckpointError: No checkpoint is of this model and epoch. The message lists what is there.

    >>> import tempfile, tensorflow as tf
    >>> def build():
    ...     layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    ...     return tf.keras.Sequential([tf.keras.Input((1,)), layer])
    >>> trained, model = build(), build()
    >>> trained.compile(tf.keras.optimizers.SGD(0.25), "mse")
    >>> with tempfile.TemporaryDirectory() as run:
    ...     _ = fit(trained, tf.ones([4, 1]), tf.zeros([4, 1]), epochs=2, verbose=0, model_dir=run)
    ...     restore(model, run, epoch=1)
    >>> model.get_weights()[0].tolist()
    [[0.5]]
    """
    with on_every_task(model, "restore"):
        if epoch is not None and (not hasattr(epoch, "__index__") or epoch < 0):
            raise UsageError(f"epoch must be a number of finished epochs, or None, not {epoch!r}.")
        job = job_of(keras_compat.strategy_of(model))
        with outside_scope(), job.health.guard("restoring"):
            restore_weights(job, model, os.fspath(model_dir), epoch)


def evaluate(
    model: Model,
    x: Data = None,
    y: Nest = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Nest = None,
    steps: int | None = None,
    callbacks: Sequence[Callback] | None = None,
    return_dict: bool = False,
    *,
    device: str | None = None,
) -> float | list[float] | Logs:
    """Evaluates like `Model.evaluate`, under the model's strategy. Each example counts once.

    Every task calls it, and gets the same result. The arguments not listed here are Keras's.

    Args:
      model: A compiled model of Keras 2 or Keras 3.
      x: As for `fit`.
      device: Where whole batches run, such as "CPU". The weights stay where they are.

    >>> import tensorflow as tf
    >>> layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    >>> model = tf.keras.Sequential([layer])
    >>> model.compile(loss="mse")
    >>> evaluate(model, tf.ones([4, 1]), tf.fill([4, 1], 3.0), verbose=0, return_dict=True)
    {'loss': 4.0}
    """
    adoption.adopt(model)
    with on_every_task(model, "evaluate"):
        data = DataArguments(x, y, sample_weight, batch_size)
        return run_evaluation(model, data, steps, verbose, callbacks, return_dict, device)


def predict(
    model: Model,
    x: Data,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Sequence[Callback] | None = None,
    *,
    device: str | None = None,
) -> Nest:
    """Predicts like `Model.predict`, and returns every row, in input order, on every task.

    The arguments not listed here are Keras's.

    Args:
      model: A model of Keras 2 or Keras 3.
      x: As for `fit`. With an input function, each step's batches follow each other in the order
        of the replicas.
      device: As for `evaluate`.

    >>> import tensorflow as tf
    >>> layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    >>> model = tf.keras.Sequential([layer])
    >>> predict(model, tf.constant([[1.0, 2.0], [3.0, 4.0]]), verbose=0).tolist()
    [[3.0], [7.0]]
    """
    adoption.adopt(model)
    with on_every_task(model, "predict"):
        data = DataArguments(x, batch_size=batch_size)
        return run_prediction(model, data, steps, verbose, callbacks, device)
