"""Defines how `train` turns its flags and its data into the model's inputs."""

import hashlib
from collections.abc import Collection

import numpy as np

from strategy_utils.ranking.commands import refusals
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.encoder import FeatureSet
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.formats.input_files import Input
from strategy_utils.ranking.model.metrics import metrics_for
from strategy_utils.ranking.settings import FORMAT_VERSION, Settings


class Recipe:
    """Makes the choices that a checkpoint does not hold, and that a resumed run must repeat.

    A run that an earlier release began has a subclass, from migration.py.
    """

    format_version = FORMAT_VERSION
    is_verbatim = False  # See `Schema`.
    kinds_of_side_file: tuple[str, ...] = (".weight", ".position")

    def settings(self, settings: Settings, given: Collection[str]) -> Settings:
        """Returns the run's settings, from the flags'.

        `given` names the flags that the user set.
        """
        return settings

    def side_files(self, source: Input) -> tuple[str, ...]:
        """Returns the suffixes of the side files to read beside the training data."""
        return self.kinds_of_side_file

    def digest(self, lists: Lists) -> str:
        """Returns a hash of all that the model learns from."""
        digest, stats = hashlib.sha256(lists.digest.encode()), lists.statistics
        if stats.missing.any() or stats.needs_float64.any():
            for chunk in lists.chunks(lists.stored):
                digest.update(np.isnan(chunk).tobytes())
                digest.update(np.nan_to_num(chunk[:, stats.needs_float64]).tobytes())
        return digest.hexdigest()

    def check(self, data: dict[str, Lists], settings: Settings) -> None:
        """Refuses data that cannot give a good model."""
        refusals.check_training_data(data["train"], settings)
        if "valid" in data:
            refusals.check_validation_data(data["valid"], settings)

    def features(self, lists: Lists, settings: Settings) -> FeatureSet:
        """Returns the feature set that is learned from the training data."""
        return FeatureSet.of(lists, settings.query_text_column)

    def scaling(self, encoded: Lists, settings: Settings) -> Scaling:
        """Returns the scaling that is fitted to the encoded training data."""
        return Scaling.of(encoded, settings.use_log1p)

    def metrics(self, labels: np.ndarray) -> tuple[str, ...]:
        """Returns the names of the metrics that each epoch reports."""
        return metrics_for(labels)
