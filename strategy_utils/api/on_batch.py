"""`train_on_batch`, `test_on_batch` and `predict_on_batch`: one step on one global batch."""

import functools
import weakref
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute, keras_metrics, keras_trainer
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Logs, Model, Nest, Spec
from strategy_utils._patches import adoption
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.data import batches
from strategy_utils.data.arguments import DataArguments
from strategy_utils.data.sources import Source, untuned
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job, job_of
from strategy_utils.training import checks, consistency
from strategy_utils.training.evaluate import agreed_logs
from strategy_utils.training.loop import BatchCallbacks, Loop
from strategy_utils.training.predict import run_prediction
from strategy_utils.training.runners.selection import built, runner_for


def run_step(
    model: Model,
    mode: str,
    resets_metrics: bool,
    x: Nest,
    y: Nest,
    sample_weight: Nest,
    return_dict: bool,
    class_weight: Mapping[int, float] | None = None,
) -> float | list[float] | Logs:
    """For the mode "train" or "test". The step gets all three parts, as it does from Keras."""
    call = "fit" if mode == "train" else "evaluate"
    checks.check_model(model, call)
    if class_weight is not None:
        if sample_weight is not None:
            raise UsageError("Give class_weight or sample weights, not both.")
        sample_weight = keras_trainer.weights_of_classes(y, class_weight)
    runner = runner_for(model, f"{mode}_step")
    job = runner.job
    with outside_scope(), adoption.naming_stray_optimizers(), job.health.guard(f"{mode}_on_batch"):
        consistency.compare_calls(job, call, model, {"the method": f"{mode}_on_batch"})
        cursor = runner.cursor(_source(model, (x, y, sample_weight)))
        cursor.start(job)
        loop = Loop(built(runner, cursor), cursor)
        with loop.runner.session():
            if resets_metrics:
                model.reset_metrics()
            for _ in loop.steps(BatchCallbacks(), 0, 1):
                pass
        logs = agreed_logs(loop)
    return logs if return_dict else keras_metrics.metrics_in_order(model, logs)


def predict(model: Model, x: Nest) -> Nest:
    with outside_scope():
        data = DataArguments(_source(model, (x,)), like_keras=True)
    return run_prediction(model, data, steps=None, verbose=0, callbacks=None, device=None)


class _Reader:
    """Makes a dataset of one batch whose sizes `spec` may leave open."""

    def __init__(self, spec: Spec) -> None:
        def read(*parts: tf.Tensor) -> tf.data.Dataset:
            return tf.data.Dataset.from_tensors(batches.from_components(spec, list(parts)))

        self.spec = spec
        self.read = tf.function(read, batches.components(spec), autograph=False)


class _OneBatch(Source):
    length = 1

    def __init__(self, batch: batches.Batch, reader: _Reader) -> None:
        self._batch, self._reader = batch, reader

    @functools.cached_property
    def _dataset(self) -> tf.data.Dataset:
        with tf.device("/device:CPU:0"):
            return untuned(self._reader.read(*batches.components(self._batch)))

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        return self._dataset

    def show(self) -> tuple[Spec, list[batches.Batch]]:
        return self._dataset.element_spec, [self._batch]

    def runs_python(self) -> bool:
        return False


# For each model, and each layout of a batch.
_readers: "weakref.WeakKeyDictionary[Model, dict[str, _Reader]]" = weakref.WeakKeyDictionary()


def _source(model: Model, given: Nest) -> Source:
    """A size that has changed once is left open from then on, so that it needs no more traces."""
    with tf.device("/device:CPU:0"):
        batch = _as_tensors(given)
        _require_same(job_of(keras_compat.strategy_of(model)), batch)
    is_divided = distribute.replica_count(keras_compat.strategy_of(model)) > 1
    if is_divided and not batches.static_rows(batch):
        shapes = ", ".join(str(part.shape) for part in batches.leaves(batch))
        raise UsageError(
            "To be divided among replicas, every part of a batch needs the same number of rows, "
            f"and at least one. The shapes are {shapes}."
        )
    spec, readers = batches.spec_of(batch), _readers.setdefault(model, {})
    layout = repr(batches.any_size(spec, keep=lambda axis: False))
    if layout not in readers:
        readers[layout] = _Reader(spec)
    elif not batches.fits(spec, readers[layout].spec):
        readers[layout] = _Reader(batches.common_spec(spec, readers[layout].spec))
    return _OneBatch(batch, readers[layout])


def _require_same(job: Job, batch: batches.Batch) -> None:
    """Before the step: each worker takes only its own rows, and other shapes would hang them."""
    if job.context.size == 1:
        return
    own = [[str(part.shape) for part in batches.leaves(batch)], int(batches.fingerprint(batch))]
    with job.health.guard("comparing a batch"):
        everyones = job.communicator.all_gather_object("comparing a batch", own)
    for rank, other in enumerate(everyones):
        if other != everyones[0]:
            raise UsageError(
                f"The batch of {job.context.name(rank)} is not that of {job.context.name(0)}. The "
                "*_on_batch methods take the global batch, the same on every worker, and divide it "
                "themselves. Do not shard the data, and seed whatever draws the batches: "
                "keras.utils.set_random_seed."
            )


def _as_tensors(value: Nest) -> Nest:
    """tf.data would take a list of arrays for one tensor, so lists become tuples."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    if type(value) is tuple or (type(value) is list and not _are_plain_values(value)):
        return tuple(map(_as_tensors, value))
    return batches.to_tensor(value, None)


def _are_plain_values(values: list[Nest]) -> bool:
    return all(map(np.isscalar, tf.nest.flatten(values)))
