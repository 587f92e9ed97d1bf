"""Publishes numbered versions in `--serving_dir`, each no worse than the one before."""

import os

import numpy as np
import tensorflow as tf

from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.ranking.commands.inputs import TrainingInputs
from strategy_utils.ranking.commands.intervals import CONFIDENCE, mean_with_interval
from strategy_utils.ranking.commands.prediction import score_lists
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.model.lookups import POSITION_SCALE
from strategy_utils.ranking.model.metrics import measure_lists, metrics_for
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.serving.exporter import Exporter
from strategy_utils.ranking.serving.stored_export import StoredExport
from strategy_utils.ranking.settings import Settings

State = dict[str, np.ndarray]  # As in `ExportWeights.state`.
_ROUNDING = 1e-6


def prepare(settings: Settings) -> None:
    """Makes the folder, so that a run that could not publish is refused before it trains."""
    folder = str(settings.serving_dir)
    try:
        tf.io.gfile.makedirs(folder)
        newest = _newest_model(folder)
    except tf.errors.OpError as error:
        raise UsageError(f"--serving_dir={folder} cannot be written: {error.message}") from None
    is_validated = settings.valid_input_pattern or not settings.train_input_pattern
    if newest and not (is_validated or settings.valid_fraction or settings.force_serving):
        raise UsageError(
            f"There is no validation data on which to compare the model with {newest}. Give "
            "--valid_input_pattern or --valid_fraction, or publish unchecked with --force_serving."
        )


def decide(settings: Settings, inputs: TrainingInputs, model: Exporter, state: State) -> Json:
    """Returns metrics.json's "serving": the `version` to write, or None and the `refusal`."""
    folder = str(settings.serving_dir)
    verdict: Json = {"version": os.path.join(folder, str(max(_versions(folder), default=0) + 1))}
    if settings.force_serving or not (newest := _newest_model(folder)):
        return verdict
    try:
        verdict |= _comparison(settings, inputs, model, state, newest)
    except UsageError as error:
        return {"version": None, "refusal": f"it cannot be compared with {newest}: {error}"}
    high = verdict["difference"]["high"]
    if high is None or high >= -_ROUNDING:
        return verdict
    return verdict | {"version": None, "refusal": f"it is worse. {describe_comparison(verdict)}"}


def describe_comparison(verdict: Json) -> str:
    change = verdict["difference"]
    interval = ""
    if change["low"] is not None:
        interval = (
            f", with a {CONFIDENCE:.0%} interval of [{change['low']:+.4f}, {change['high']:+.4f}]"
        )
    return (
        f"On {verdict['queries']} queries its {verdict['metric']} is {verdict['new']:.4f}, against "
        f"{verdict['old']:.4f} for {verdict['against']}: {change['mean']:+.4f}{interval}."
    )


def _comparison(
    settings: Settings, inputs: TrainingInputs, model: Exporter, state: State, newest: str
) -> Json:
    part = next(name for name in ("valid", "test", "train") if name in inputs.lists)
    if part != "valid":
        log.warning("With no validation data, the versions are compared on the %s data.", part)
    lists, export = inputs.lists[part], StoredExport(newest)
    labels = settings.labels(lists.labels)
    metric = settings.best_metric if settings.best_metric in metrics_for(labels) else "ndcg_10"
    old_scores = score_lists(export, inputs.in_columns_of(part, export.schema))
    new, old = (
        measure_lists(labels, scores + _position_offsets(arrays, lists), lists.sizes)[metric]
        for scores, arrays in (
            (score_lists(model, lists), state),
            (old_scores, export.state() or {}),
        )
    )
    return {
        "against": newest,
        "metric": metric,
        "queries": len(lists),
        "new": float(new.mean()),
        "old": float(old.mean()),
        "difference": mean_with_interval(new - old),
    }


def _position_offsets(state: State, lists: Lists) -> np.ndarray | float:
    """Returns the position bias that the model adds to each document's score.

    Without it, clicks would favour a model that has absorbed the bias over one free of it.
    """
    if lists.shown is None or "position_bias" not in state:
        return 0.0
    return POSITION_SCALE * state["position_bias"][lists.shown]


def _versions(folder: str) -> dict[int, str]:
    """Returns the folders that TensorFlow Serving would take for versions."""
    names = [name.rstrip("/") for name in tf.io.gfile.listdir(folder)]
    return {int(name): os.path.join(folder, name) for name in names if name.isdecimal()}


def _newest_model(folder: str) -> str | None:
    for _, path in sorted(_versions(folder).items(), reverse=True):
        if tf.io.gfile.exists(os.path.join(path, "saved_model.pb")):
            return path
    return None
