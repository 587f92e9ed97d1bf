"""Implements `--init_from`, which starts a run from the state that an export keeps."""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Collection

import numpy as np

from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.encoder import FeatureSet
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.features.vocabulary import Vocabulary
from strategy_utils.ranking.model.network import Ranker, value_of
from strategy_utils.ranking.schema import ROLES, Json
from strategy_utils.ranking.serving.stored_export import StoredExport
from strategy_utils.ranking.settings import Settings, as_flag

# The settings that give the weights their meaning.
_SHAPE = ("hidden_layer_dims", "use_batch_norm", "use_log1p", "num_features")
_FEATURES = ("categorical_columns", "text_columns", "tag_columns")
_NAMES = ("label_feature", "feature_prefix", "query_scope")


def state_of(model: Ranker, features: FeatureSet, scaling: Scaling) -> dict[str, np.ndarray]:
    """Returns all that `WarmStart` needs, except the embeddings, which the export has anyway."""
    state = {"mean": scaling.mean, "factor": scaling.factor}
    for number, weight in enumerate(model.network_weights()):
        state[f"weight_{number}"] = value_of(weight)
    if model.position_bias:
        (state["position_bias"],) = model.position_bias.get_weights()
    for number, vocabulary in enumerate(features.vocabularies):
        state[f"tokens_{number}"] = np.frombuffer(b"".join(vocabulary.tokens), np.uint8)
        state[f"ends_{number}"] = np.cumsum([0, *map(len, vocabulary.tokens)])
        state[f"counts_{number}"] = vocabulary.counts
        state[f"totals_{number}"] = np.array([vocabulary.documents, vocabulary.length])
    return state


class WarmStart:
    """Starts a run from the model of an earlier one.

    Attributes:
      settings: This run's settings, with the earlier run's columns where no flag says otherwise.
      schema: What to read this run's data into.
      features: The earlier run's feature set.
      digest: Tells whether a resumed run still starts from the same model.
    """

    def __init__(self, settings: Settings, given: Collection[str] = ()) -> None:
        """Opens the export. The flags in `given` count as set, even at their default values."""
        self._source = source = str(settings.init_from)
        export = StoredExport(source)
        schema, description = export.schema, export.description
        own_exports = settings.model_dir and os.path.join(
            os.path.realpath(settings.model_dir), "export", ""
        )
        if own_exports and os.path.realpath(export.folder).startswith(own_exports):
            raise UsageError(
                "--init_from names this run's own --model_dir. Give a new --model_dir, or leave "
                "--init_from out and raise --num_epochs to go on with the same data."
            )
        if (state := export.state()) is None:
            raise UsageError(
                f"--init_from={source} was exported without the state that training needs, as "
                "format 1 was. Run its `train` command again: a finished run only exports anew."
            )
        self._state, self._table = state, export.embeddings()
        digest = hashlib.sha256()
        for array in (*state.values(), self._table):
            digest.update(array.tobytes())
        self.digest = digest.hexdigest()
        self.settings = self._merge_settings(settings, description["settings"], given)
        roles = self.settings.roles
        self.schema = dataclasses.replace(schema, label=self.settings.label_feature, **roles)
        self.schema.check_roles(self.schema.key)
        self.features = FeatureSet(
            schema,
            export.columns,
            tuple(itertools.starmap(self._vocabulary, enumerate(description["tokenizers"]))),
            tuple(map(tuple, description["matches"])),
        )
        self._scaling = Scaling.from_json(description["scaling"], state["mean"], state["factor"])
        matched = {schema.key(query) for query, _ in self.features.matches}
        if settings.query_text_column and schema.key(settings.query_text_column) not in matched:
            raise UsageError(
                f"--init_from={source} does not match {settings.query_text_column!r} against the "
                "documents. Leave out --query_text_column, or train without --init_from."
            )
        if self._scaling.blank is not None:
            log.warning(
                "--init_from=%s goes back to an earlier release, so this model too takes a blank "
                "for 0, rounds to float32 and minds accents. Train once without it to end that.",
                source,
            )

    def check(self, lists: Lists) -> None:
        """Refuses training data whose features the earlier model cannot take."""
        numeric = {name for name, _ in self.schema.named}
        for role, name in self.schema.roles:
            if name in numeric:
                raise UsageError(
                    f"--{role} names {name!r}, which is a feature of --init_from={self._source}. "
                    "Leave it as one, or train without --init_from."
                )
        for role, values in (("position_column", lists.shown), ("weight_column", lists.weights)):
            if (column := getattr(self.schema, role)) and values is None:
                raise UsageError(
                    f"The training data has no column {column!r}, the --{role} of this run or of "
                    f"--init_from. Add it, or give --{role}= with no name."
                )
        if len(self.features.columns) < self.schema.width and (
            new := len(np.setdiff1d(lists.stored, self.features.columns))
        ):
            log.warning("%d features were always 0 for --init_from, and stay unused.", new)

    def scaling(self, encoded: Lists, gaps: tuple[int, ...]) -> Scaling:
        """Returns the earlier run's scaling, which the weights rely on, with inputs for new `gaps`.

        Features that were constant are scaled by `encoded`.
        """
        earlier, refitted = self._scaling, self._scaling.fit_to(encoded)
        return dataclasses.replace(
            earlier,
            gaps=tuple(dict.fromkeys(earlier.gaps + gaps)),
            mean=np.where(earlier.factor == 0, refitted.mean, earlier.mean),
            factor=np.where(earlier.factor == 0, refitted.factor, earlier.factor),
        )

    def apply(self, model: Ranker, features: FeatureSet) -> None:
        """Sets the model's weights. A new token starts with the embedding of unseen tokens."""
        for number, weight in enumerate(model.network_weights()):
            value = self._state[f"weight_{number}"].copy()
            if not number:
                value[np.flatnonzero(self._state["factor"] == 0)] = 0  # They were never trained.
                end = len(self._scaling.mean) + len(self._scaling.gaps)
                value = np.insert(value, [end] * (model.width - end), 0, axis=0)  # For new gaps.
            weight.assign(value)
        if model.position_bias and "position_bias" in self._state:
            model.position_bias.set_weights([self._state["position_bias"]])
        if model.embedding:
            pairs = zip(self.features.vocabularies, features.vocabularies, strict=True)
            rows = [np.pad(np.arange(old.rows), (0, new.rows - old.rows)) for old, new in pairs]
            places = [ids + start for ids, start in zip(rows, self.features.offsets, strict=False)]
            model.embedding.set_weights([self._table[np.concatenate(places)]])

    def _merge_settings(self, settings: Settings, stored: Json, given: Collection[str]) -> Settings:
        earlier: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        names = [name for name in (*ROLES, *_NAMES, *_SHAPE) if name not in given]
        inherited = {n: earlier[n] for n in names if getattr(settings, n) == getattr(Settings, n)}
        for name in _FEATURES:
            if set(getattr(settings, name)) == set(earlier[name]):
                inherited[name] = earlier[name]
        merged = dataclasses.replace(settings, **inherited)
        fixed = (*_SHAPE, *_FEATURES, "feature_prefix")
        if conflicts := [as_flag(n, earlier[n]) for n in fixed if getattr(merged, n) != earlier[n]]:
            raise UsageError(
                f"--init_from={self._source} has {' and '.join(conflicts)}, which its weights "
                "depend on. Give the same, or train without --init_from."
            )
        if taken := [as_flag(n, v) for n, v in inherited.items() if v != getattr(settings, n)]:
            log.info("Taken from --init_from: %s", " ".join(taken))
        return merged

    def _vocabulary(self, number: int, tokenizer: str) -> Vocabulary:
        data, ends = self._state[f"tokens_{number}"].tobytes(), self._state[f"ends_{number}"]
        tokens = [data[low:high] for low, high in itertools.pairwise(ends.tolist())]
        totals = self._state[f"totals_{number}"].tolist()
        counts = self._state[f"counts_{number}"]
        return Vocabulary(tokenizer, np.array(tokens, object), counts, *totals)
