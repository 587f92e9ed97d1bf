"""Opens an export. One of an earlier format is translated here, and nowhere else."""

import io
import json
import os
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from strategy_utils.errors import InputError
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features import matching, profile
from strategy_utils.ranking.features.encoder import tokenizers_of
from strategy_utils.ranking.schema import Json, Schema
from strategy_utils.ranking.settings import Settings, check_version

LATEST = os.path.join("export", "latest_model")
BEST = os.path.join("export", "best_model_by_metric")
DESCRIPTION = os.path.join("assets.extra", "ranker.json")
STATE = os.path.join("assets.extra", "state.npz")


class StoredExport:
    """Opens a run's best export, or else its latest. `model_dir` may also be an export.

    Attributes:
      description: Its ranker.json, in the present format.
      schema: What to read data into.
      columns: The numeric columns that the model takes.
      has_binary_labels: Whether it was trained with `--convert_labels_to_binary`.
      score: Scores float64 [documents, len(columns)], with cells [documents] for each of `strings`.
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
        self.description["schema"].pop("integers", None)  # Formats 1 and 2 have it.
        version = self.description["format_version"]
        self.description["schema"].setdefault("is_verbatim", version <= 3)
        self.schema = Schema.from_json(self.description["schema"])
        if version == 1:
            self._translate_format_1(model_dir)
        else:
            self.score = self._model.score
        if version <= 2:
            self._translate_format_2()
        self.columns = np.array(self.description["columns"], np.int64)
        self.has_binary_labels = self.description["settings"]["convert_labels_to_binary"]

    def check(self, lists: Lists, what: str) -> None:
        """Warns of far more missing or unseen values than in training, and refuses a wrong type."""
        training = self.description["profile"]
        profile.check_against(training, lists, lambda cells: self._model.unseen(cells), what)

    def state(self) -> dict[str, np.ndarray] | None:
        """Returns the state that `--init_from` needs, or None for format 1, which lacks it."""
        if not tf.io.gfile.exists(path := os.path.join(self.folder, STATE)):
            return None
        with tf.io.gfile.GFile(path, "rb") as file:
            return dict(np.load(io.BytesIO(file.read())))

    def embeddings(self) -> np.ndarray:
        """Returns the embeddings of all the vocabularies, end to end."""
        return self._model.table.numpy() if self.schema.strings else np.empty(0)

    def _translate_format_1(self, model_dir: str) -> None:
        """Adapts format 1, which takes every column, has only signatures, and holds no settings."""

        def score(numbers: np.ndarray, cells: list[tf.Tensor]) -> tf.Tensor:
            distinct, twins = np.unique(numbers, axis=0, return_inverse=True)  # So that they tie.
            scores = self._model.signatures["dense"](inputs=distinct[None])["outputs"][0]
            return tf.gather(scores, twins.reshape(-1))

        record = os.path.join(model_dir, "settings.json")
        settings = _read_json(record)["settings"] if tf.io.gfile.exists(record) else {}
        self.description |= {"columns": list(range(self.schema.width)), "settings": settings}
        self.description["matches"] = []
        self.score = score

    def _translate_format_2(self) -> None:
        """Adapts format 2, which takes float32 with 0 for a blank, and has no stored profile."""
        description, narrow_score = self.description, self.score
        settings = Settings().to_json() | description["settings"]
        width = len(description["columns"]) + len(matching.FEATURES) * len(description["matches"])
        logged = list(range(width)) if settings["use_log1p"] else []
        description |= {
            "settings": settings,
            "tokenizers": tokenizers_of(self.schema, words="lower_case_words"),
            "scaling": {"logged": logged, "wide": [], "gaps": [], "blank": 0.0},
            "profile": {},
        }
        self.score = lambda numbers, cells: narrow_score(
            np.nan_to_num(numbers.astype(np.float32)), cells
        )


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
