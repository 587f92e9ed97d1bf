"""The end of `train`: its exports, and their metrics."""

import os

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Strategy
from strategy_utils.errors import UsageError
from strategy_utils.outputs import is_chief, output_path, remove
from strategy_utils.ranking.commands.prediction import score_lists
from strategy_utils.ranking.commands.run_record import write_json
from strategy_utils.ranking.commands.warm_start import state_of
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.encoder import FeatureSet
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.model.metrics import counts, measure_lists
from strategy_utils.ranking.model.network import Ranker
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.serving.exporter import Exporter, ExportWeights
from strategy_utils.ranking.serving.stored_export import BEST
from strategy_utils.ranking.settings import FORMAT_VERSION, METRICS, Settings
from strategy_utils.runtime.jobs import job_of


class Results:
    """Every task makes each call."""

    def __init__(self, settings: Settings, features: FeatureSet, scaling: Scaling) -> None:
        self._settings, self._features, self._scaling = settings, features, scaling
        self._exports: dict[str, ExportWeights] = {}

    def add(self, folder: str, model: Ranker) -> None:
        """Takes the model's present weights for an export. The last one added is the result."""
        table = model.embedding.get_weights()[0] if model.embedding else None
        state = state_of(model, self._features, self._scaling)
        self._exports[folder] = ExportWeights(model.folded(), table, state)

    def write(self, data: dict[str, Lists], model_dir: str, strategy: Strategy) -> Json:
        """Writes the exports and metrics.json, and returns the latter."""
        settings, on_chief = self._settings, job_of(strategy).communicator.on_chief
        *_, (name, chosen) = self._exports.items()
        exporter = None
        if is_chief(strategy):
            exporter = Exporter(chosen, self._scaling, self._features, settings.of_model())
        report: Json = {"format_version": FORMAT_VERSION, "model": name}
        report |= on_chief("evaluating", lambda: exporter and self._metrics(exporter, data))
        targets = {os.path.join(model_dir, folder): own for folder, own in self._exports.items()}
        if serving_dir := settings.serving_dir:
            targets[on_chief("choosing a version", lambda: _next_version(serving_dir))] = chosen
        for target, weights in targets.items():
            with output_path(target, strategy) as path:
                if exporter:
                    exporter.save(weights, path)
        if exporter and BEST not in self._exports:
            remove(os.path.join(model_dir, BEST))  # `predict` would prefer an earlier run's.
        write_json(report, os.path.join(model_dir, "metrics.json"), strategy)
        if exporter:
            for part in data:
                print(f"{part}: " + ", ".join(f"{key} {report[part][key]:.4f}" for key in METRICS))
            print(f"Model: {os.path.join(model_dir, name)}")
            if serving_dir:
                print(f"For serving: {list(targets)[-1]}")
        return report

    def _metrics(self, exporter: Exporter, data: dict[str, Lists]) -> Json:
        report = {}
        for name, lists in data.items():
            is_binary = self._settings.convert_labels_to_binary
            labels = np.sign(lists.labels) if is_binary else lists.labels
            values = measure_lists(labels, score_lists(exporter, lists), lists.sizes)
            report[name] = {key: float(values[key].mean()) for key in METRICS} | counts(lists)
        return report


def make_serving_dir(folder: str) -> None:
    """So that one that cannot be used is refused before training."""
    try:
        tf.io.gfile.makedirs(folder)
        _next_version(folder)
    except tf.errors.OpError as error:
        raise UsageError(f"--serving_dir={folder} cannot be written: {error.message}") from None


def _next_version(serving_dir: str) -> str:
    """The folder in which TensorFlow Serving would take an export for the newest."""
    names = [name.rstrip("/") for name in tf.io.gfile.listdir(serving_dir)]
    newest = max((int(name) for name in names if name.isdecimal()), default=0)
    return os.path.join(serving_dir, str(newest + 1))
