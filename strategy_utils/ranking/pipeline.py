"""`strategy-utils train`: from files to metrics and exports."""

import dataclasses
import math
import os
import tempfile
import uuid
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from strategy_utils.api.functions import fit
from strategy_utils.errors import CheckpointError, InputError, StrategyUtilsError
from strategy_utils.logs import log
from strategy_utils.ranking import export, losses, run_record
from strategy_utils.ranking.batching import ListBatches, synthetic_lists
from strategy_utils.ranking.data import Lists, Schema, files, read_lists
from strategy_utils.ranking.encoding import Encoder, Encoding
from strategy_utils.ranking.metrics import RankingMetrics
from strategy_utils.ranking.model import Ranker, Scaling
from strategy_utils.ranking.results import Results, make_serving_dir
from strategy_utils.ranking.settings import Settings
from strategy_utils.ranking.warm_start import WarmStart
from strategy_utils.runtime import devices
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.strategies import strategy_scope
from strategy_utils.training.planning.known import per_example

Strategy: TypeAlias = tf.distribute.Strategy | None

_LONGEST_WITHOUT_BLOCKS = 10_000


def train(
    settings: Settings,
    strategy: Strategy,
    frames: Mapping[str, Any] | None = None,
    given: Collection[str] = (),
) -> dict[str, Any]:
    """Every task calls it. Returns the contents of metrics.json.

    `frames` are DataFrames that stand in for the input patterns of the same names. `given` names
    the settings that `init_from` must not replace, even if they have their default values.
    """
    job, static = job_of(strategy), is_tpu(strategy)
    on_chief = job.communicator.on_chief
    losses.get_loss(settings.loss)
    if settings.eval_device:
        devices.local_device(settings.eval_device)
    model_dir = settings.model_dir or on_chief("choosing model_dir", _unused_path)
    first_format = on_chief("reading settings", lambda: run_record.first_format(model_dir))
    on_chief("checking model_dir", lambda: run_record.check_folders(model_dir))
    if settings.serving_dir:
        on_chief("preparing serving_dir", lambda: make_serving_dir(str(settings.serving_dir)))
    start = WarmStart(settings, given) if settings.init_from else None
    settings = start.settings if start else settings

    raw = read_data(settings, frames, start.schema if start else None, first_format > 1)
    if start:
        start.check(raw["train"])
    digests = {
        f"{n}_input_pattern": raw[n].digest if n in raw else None for n in ("train", "valid")
    }
    digests["init_from"] = start.digest if start else None
    record = settings.record(digests, raw["train"].schema.to_json())
    record["first_format_version"] = first_format
    recorder = run_record.RunRecorder(record, model_dir, job)
    in_blocks = _needs_blocks(settings, raw.get("valid"), static)
    data, encoding, scaling = _model_inputs(raw, settings, start, first_format)
    del raw["train"]  # Frees its temporary files.

    average_ties = first_format > 1  # An epoch must be judged as the stored best one was.
    model = build_model(settings, data["train"], strategy, static, in_blocks, average_ties)
    if start:
        start.apply(model, encoding)
    best = _KeepBest(settings.best_metric)
    try:
        fit(
            model,
            ListBatches(data["train"], settings, True, static),
            epochs=settings.epochs,
            verbose=2,
            callbacks=[
                recorder,
                best,
                tf.keras.callbacks.TensorBoard(model_dir, write_graph=False),
            ],
            model_dir=settings.model_dir if job.context.is_evaluator else model_dir,
            checkpoint_steps=settings.checkpoint_steps,
            **_validation(data.get("valid"), settings, static),
        )
    except CheckpointError:
        on_chief("checking settings", recorder.check)  # It names the flags.
        raise

    results = Results(settings, encoding, scaling)
    results.add(export.LATEST, model)
    if settings.export_best_model and best.weights:
        model.restore(best.weights)
        results.add(export.BEST, model)
    return results.write(raw, model_dir, strategy)


def read_data(
    settings: Settings,
    frames: Mapping[str, Any] | None = None,
    schema: Schema | None = None,
    weight_files: bool = True,
) -> dict[str, Lists]:
    """ "train", and "valid" and "test" if they were given. Without `schema` it is inferred."""
    if not settings.train_input_pattern:
        log.info("No --train_input_pattern was given, so this run uses built-in synthetic data.")
        sizes = {"train": 320, "valid": 64, "test": 64}
        return {
            name: synthetic_lists(count, seed, settings.num_features or 20)
            for seed, (name, count) in enumerate(sizes.items())
        }
    sources = vars(settings) | dict(frames or {})
    train = read_lists(
        sources["train_input_pattern"],
        schema=schema,
        num_features=settings.num_features,
        label_feature=settings.label_feature,
        feature_prefix=settings.feature_prefix,
        weight_files=weight_files,
        **settings.roles,
    )
    if not weight_files and not frames:
        for path in files.find_files(settings.train_input_pattern):
            if unused := files.side_file(path, ".weight"):
                log.warning("%s is not used, because this run began without it.", unused)
    data, unneeded = {"train": train}, ["id_column", "weight_column"]
    for name, roles in (("valid", unneeded), ("test", [*unneeded, "position_column"])):
        if getattr(settings, flag := f"{name}_input_pattern"):
            own = train.schema.without(*roles)
            data[name] = read_lists(sources[flag], schema=own, weight_files=False)
    for name, lists in data.items():
        shape = len(lists), len(lists.labels), lists.schema.width + len(lists.strings)
        log.info("%s: %d queries, %d documents, %d features.", name, *shape)
        if not lists.labels.any():
            log.warning("Every label of the %s data is 0, so nothing in it is relevant.", name)
    if train.weights is not None and not train.weights.any():
        raise InputError("Every weight of the training data is 0, so nothing can be learned.")
    if train.sizes.max() == 1:
        log.warning("Every training list has one document. Do rows that compete share a query?")
    return data


def _model_inputs(
    raw: dict[str, Lists], settings: Settings, start: WarmStart | None, first_format: int
) -> tuple[dict[str, Lists], Encoding, Scaling]:
    """The data encoded and scaled once, rather than in every step."""
    encoding = Encoding.of(raw["train"], start.encoding if start else None)
    if first_format == 1:  # Its weights have a row even for a feature that never occurs.
        encoding = dataclasses.replace(encoding, columns=np.arange(encoding.schema.width))
    encoder = Encoder(encoding)
    encoded = {name: encoder.encode(lists) for name, lists in raw.items() if name != "test"}
    scaling = Scaling.of(encoded["train"], settings.use_log1p)
    scaling = start.scaling(scaling) if start else scaling
    return {name: lists.mapped(scaling) for name, lists in encoded.items()}, encoding, scaling


def _needs_blocks(settings: Settings, lists: Lists | None, static: bool) -> bool:
    """Whether the loss has too many pairs in validation, where lists are whole."""
    if lists is None or settings.loss not in losses.QUADRATIC:
        return False
    longest = int(lists.sizes.max())
    if not static and settings.loss in losses.LOSSES:
        return settings.valid_batch_size * longest**2 > losses.PAIRS_AT_ONCE
    if longest > _LONGEST_WITHOUT_BLOCKS:
        raise InputError(
            f"The validation query {lists.query_ids[lists.sizes.argmax()]!r} has {longest:,} "
            f"documents. --loss={settings.loss} compares every pair, and here takes at most "
            f"{_LONGEST_WITHOUT_BLOCKS:,}. Shorten the list, or use softmax_loss."
        )
    return False


def _validation(lists: Lists | None, settings: Settings, static: bool) -> dict[str, Any]:
    if lists is None:
        return {}
    batches, steps = ListBatches(lists, settings, False, static), settings.num_valid_steps
    return {
        "validation_data": batches,
        "validation_steps": steps and min(steps, batches.length or 0),
        "validation_device": settings.eval_device,
    }


def build_model(
    settings: Settings,
    lists: Lists,
    strategy: Strategy,
    static: bool = False,
    in_blocks: bool = False,
    average_ties: bool = True,
) -> Ranker:
    """The compiled ranker for training on `lists`. `static` is the form for a TPU."""
    precision = {"off": "float32", "on": "float16" if devices.count_gpus() else "bfloat16"}.get(
        settings.mixed_precision, settings.mixed_precision
    )
    with strategy_scope(strategy):
        offsets, has_positions = lists.token_offsets.tolist(), lists.shown is not None
        model = Ranker(settings, lists.schema.width, precision, static, offsets, has_positions)
        kinds = {name.lower(): name for name in dir(tf.keras.optimizers) if name[0].isupper()}
        optimizer = getattr(tf.keras.optimizers, kinds[settings.optimizer])(settings.learning_rate)
        if precision == "float16":
            optimizer = tf.keras.mixed_precision.LossScaleOptimizer(optimizer)
        model.compile(
            optimizer,
            _ListLoss(settings.loss, in_blocks),
            metrics=[
                RankingMetrics(dtype="float32" if static else "float64", average_ties=average_ties)
            ],
            steps_per_execution=settings.steps_per_execution or 1,
            jit_compile=False,  # Compiling takes seconds, and the default model gains nothing.
        )
    return model


@per_example
class _ListLoss(tf.keras.losses.Loss):
    def __init__(self, key: str, in_blocks: bool) -> None:
        super().__init__(name=key)
        self._function = losses.get_loss(key, in_blocks)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        labels, weights = losses.labels_and_weights(y_true)
        return self._function(labels, y_pred, weights)


class _KeepBest(tf.keras.callbacks.Callback):
    """Holds the weights of the best epoch, and ends a run that has diverged."""

    def __init__(self, metric: str) -> None:
        super().__init__()
        self._metric, self._merit = metric, -math.inf
        self.weights: list[np.ndarray] = []

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if not math.isfinite(logs["loss"]):
            raise StrategyUtilsError(
                f"Training diverged: the loss of epoch {epoch + 1} is {logs['loss']}. Try a lower "
                "--learning_rate, in a new --model_dir."
            )
        if (value := logs.get(f"val_{self._metric}")) is not None:
            merit = -value if self._metric == "loss" else value
            if merit > self._merit + 1e-9:  # Sums differ in their last bits between strategies.
                self._merit, self.weights = merit, self.model.snapshot()

    def get_state(self) -> list[Any]:
        return [self._merit, self.weights]

    def set_state(self, state: list[Any]) -> None:
        self._merit, self.weights = state


def _unused_path() -> str:
    return os.path.join(tempfile.gettempdir(), f"ranker-{uuid.uuid4().hex[:12]}")
