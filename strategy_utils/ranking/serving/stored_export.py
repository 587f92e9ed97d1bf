"""Opening an export. One of an earlier format is translated here, and nowhere else."""

import io
import json
import os
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from strategy_utils.errors import InputError
from strategy_utils.ranking.schema import Json, Schema
from strategy_utils.ranking.settings import check_version

LATEST = os.path.join("export", "latest_model")
BEST = os.path.join("export", "best_model_by_metric")
DESCRIPTION = os.path.join("assets.extra", "ranker.json")
STATE = os.path.join("assets.extra", "state.npz")


class StoredExport:
    """A run's best export if it has one, or else its latest. `model_dir` may also be an export.

    Attributes:
      description: Its ranker.json, in the present format.
      schema: What to read data into.
      columns: The numeric columns that the model takes.
      has_binary_labels: Whether it was trained with `--convert_labels_to_binary`.
      score: From [documents, len(columns)], and [documents] for each of the schema's `strings`.
    """

    score: Callable[[np.ndarray, list[tf.Tensor]], tf.Tensor]

    def __init__(self, model_dir: str) -> None:
        try:
            self.folder = _find(model_dir)
            self.description = _read_json(path := os.path.join(self.folder, DESCRIPTION))
        except (tf.errors.OpError, json.JSONDecodeError, UnicodeError) as error:
            raise _unopened(model_dir, error) from None
        check_version(self.description, path)
        try:
            self._model = tf.saved_model.load(self.folder)
        except (tf.errors.OpError, OSError) as error:
            raise _unopened(model_dir, error) from None
        self.schema = Schema.from_json(self.description["schema"])
        if self.description["format_version"] == 1:
            self._translate_format_1(model_dir)
        else:
            self.score = self._model.score
        self.columns = np.array(self.description["columns"], np.int64)
        self.has_binary_labels = self.description["settings"].get("convert_labels_to_binary", False)

    def state(self) -> dict[str, np.ndarray] | None:
        """The `state` given to `Exporter.save`, which format 1 lacks."""
        if not tf.io.gfile.exists(path := os.path.join(self.folder, STATE)):
            return None
        with tf.io.gfile.GFile(path, "rb") as file:
            return dict(np.load(io.BytesIO(file.read())))

    def embeddings(self) -> np.ndarray:
        """Those of all its vocabularies, end to end."""
        return self._model.table.numpy() if self.schema.strings else np.empty(0)

    def _translate_format_1(self, model_dir: str) -> None:
        """It takes every column, scores only through signatures, and left settings to its run."""

        def score(numbers: np.ndarray, cells: list[tf.Tensor]) -> tf.Tensor:
            distinct, twins = np.unique(numbers, axis=0, return_inverse=True)  # So that they tie.
            scores = self._model.signatures["dense"](inputs=distinct[None])["outputs"][0]
            return tf.gather(scores, twins.reshape(-1))

        record = os.path.join(model_dir, "settings.json")
        settings = _read_json(record)["settings"] if tf.io.gfile.exists(record) else {}
        self.description |= {"columns": list(range(self.schema.width)), "settings": settings}
        self.score = score


def _find(model_dir: str) -> str:
    for folder in (os.path.join(model_dir, name) for name in (BEST, LATEST, "")):
        if tf.io.gfile.exists(os.path.join(folder, DESCRIPTION)):
            return folder
    raise InputError(
        f"{model_dir} holds no exported ranker. Give the --model_dir of a finished "
        "`strategy-utils train`."
    )


def _read_json(path: str) -> Json:
    with tf.io.gfile.GFile(path) as file:
        return json.load(file)


def _unopened(model_dir: str, error: Exception) -> InputError:
    cause = getattr(error, "message", error)
    return InputError(f"The model in {model_dir} cannot be opened: {cause}")
