"""Writes the exports and the metrics at the end of `train`."""

import os

from strategy_utils._compat.types import Strategy
from strategy_utils.errors import StrategyUtilsError
from strategy_utils.outputs import is_chief, output_path, remove
from strategy_utils.ranking.commands import publishing
from strategy_utils.ranking.commands.inputs import TrainingInputs
from strategy_utils.ranking.commands.prediction import score_lists
from strategy_utils.ranking.commands.run_record import write_json
from strategy_utils.ranking.commands.warm_start import state_of
from strategy_utils.ranking.features.encoder import FeatureSet
from strategy_utils.ranking.features.profile import Profile
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.model.metrics import data_counts, measure_lists
from strategy_utils.ranking.model.network import Ranker
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.serving.exporter import Exporter, ExportWeights
from strategy_utils.ranking.serving.stored_export import BEST
from strategy_utils.ranking.settings import FORMAT_VERSION, METRICS, Settings
from strategy_utils.runtime.jobs import job_of


class Results:
    """Collects the weights to export, and writes them. Every task must call each method."""

    def __init__(
        self, settings: Settings, features: FeatureSet, scaling: Scaling, profile: Profile
    ) -> None:
        self._settings, self._features, self._scaling = settings, features, scaling
        self._notes = {"settings": settings.of_model(), "profile": profile}
        self._exports: dict[str, ExportWeights] = {}

    def add(self, folder: str, model: Ranker) -> None:
        """Takes the model's present weights for an export. The last one added is the result."""
        table = model.embedding.get_weights()[0] if model.embedding else None
        state = state_of(model, self._features, self._scaling)
        self._exports[folder] = ExportWeights(model.inference_weights(), table, state)

    def write(self, inputs: TrainingInputs, model_dir: str, strategy: Strategy) -> Json:
        """Writes the exports and metrics.json, and returns the latter."""
        on_chief = job_of(strategy).communicator.on_chief
        *_, (name, chosen) = self._exports.items()
        exporter = None
        if is_chief(strategy):
            exporter = Exporter(chosen, self._scaling, self._features, self._notes)

        def save(weights: ExportWeights, target: str) -> None:
            with output_path(target, strategy) as path:
                if exporter:
                    exporter.save(weights, path)

        report: Json = {"format_version": FORMAT_VERSION, "model": name}
        report |= on_chief("evaluating", lambda: exporter and self._judge(exporter, inputs, chosen))
        for folder, weights in self._exports.items():
            save(weights, os.path.join(model_dir, folder))
        if exporter and BEST not in self._exports:
            remove(os.path.join(model_dir, BEST))  # `predict` would prefer an earlier run's.
        serving = report.get("serving", {})
        if serving.get("version"):
            save(chosen, serving["version"])
        write_json(report, os.path.join(model_dir, "metrics.json"), strategy)
        if exporter:
            _print(report, model_dir)
        if "refusal" in serving:
            raise StrategyUtilsError(
                f"The model is not published, because {serving['refusal']} It is kept in "
                f"{model_dir}. To publish it anyway, run this again with --force_serving."
            )
        return report

    def _judge(self, exporter: Exporter, inputs: TrainingInputs, weights: ExportWeights) -> Json:
        settings, report = self._settings, {}
        for name in ("valid", "test"):
            if lists := inputs.lists.get(name):
                labels = settings.labels(lists.labels)
                values = measure_lists(labels, score_lists(exporter, lists), lists.sizes)
                report[name] = {
                    k: float(per_list.mean()) for k, per_list in values.items()
                } | data_counts(lists)
        if settings.serving_dir:
            report["serving"] = publishing.decide(settings, inputs, exporter, weights.state)
        return report


def _print(report: Json, model_dir: str) -> None:
    for part in ("valid", "test"):
        if means := report.get(part):
            figures = (f"{key} {means[key]:.4f}" for key in METRICS if key in means)
            print(f"{part}: {', '.join(figures)}")
    print(f"Model: {os.path.join(model_dir, report['model'])}")
    if version := report.get("serving", {}).get("version"):
        if "against" in report["serving"]:
            print(publishing.describe_comparison(report["serving"]))
        print(f"For serving: {version}")
