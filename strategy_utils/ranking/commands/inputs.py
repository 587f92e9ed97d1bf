"""Reads the data of `train`, and holds queries out of it for validation."""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Mapping

import numpy as np

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.commands.recipe import Recipe
from strategy_utils.ranking.commands.refusals import has_order
from strategy_utils.ranking.data import Lists, read_lists
from strategy_utils.ranking.formats.input_files import DataFrame
from strategy_utils.ranking.model.list_batches import synthetic_lists
from strategy_utils.ranking.schema import Schema
from strategy_utils.ranking.settings import Settings

_FEWEST_HELD_OUT = 10  # Queries. Fewer would choose an epoch by chance.
_SYNTHETIC = {"train": 320, "valid": 64, "test": 64}


class TrainingInputs:
    """Reads the training, validation and test data when it is made.

    Attributes:
      lists: "train", and "valid" and "test" if they were given or held out.
    """

    def __init__(
        self,
        settings: Settings,
        frames: Mapping[str, DataFrame] | None = None,
        schema: Schema | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        """Reads the data. `frames` replace input patterns; without `schema` it is inferred."""
        self._settings, sources = settings, vars(settings) | dict(frames or {})
        self._sources = {
            name: sources[f"{name}_input_pattern"]
            for name in ("train", "valid", "test")
            if getattr(settings, f"{name}_input_pattern")
        }
        self._read_lists = functools.partial(
            read_lists, allow_counts=settings.convert_labels_to_binary
        )
        self._held_out: np.ndarray | None = None
        if self._sources:
            self.lists = self._read(schema, recipe or Recipe())
        else:
            log.info(
                "No --train_input_pattern was given, so this run uses built-in synthetic data."
            )
            self.lists = {
                name: synthetic_lists(count, seed, settings.num_features or 20)
                for seed, (name, count) in enumerate(_SYNTHETIC.items())
            }

    def hold_out(self) -> bool:
        """Holds queries out for validation, by a hash of their ids, if no such data was given.

        Returns whether it did.
        """
        train, fraction = self.lists["train"], self._settings.valid_fraction
        if "valid" in self.lists or not fraction:
            return False
        hashes = (hashlib.sha256(name.encode()).digest()[:4] for name in train.query_ids)
        held = np.frombuffer(b"".join(hashes), ">u4") < fraction * 2**32
        is_useful = has_order(self._settings.labels(train.labels), train.starts)
        if len(train) * fraction < _FEWEST_HELD_OUT or not (
            is_useful[held].any() and is_useful[~held].any()
        ):
            log.info("There are too few queries to hold any out, so the last epoch is exported.")
            return False
        log.info("%d of %d training queries are held out for validation.", held.sum(), len(held))
        self._held_out = held
        parts = {"train": train.select(~held), "valid": train.select(held)}
        self.lists = parts | {name: lists for name, lists in self.lists.items() if name == "test"}
        return True

    def in_columns_of(self, part: str, schema: Schema) -> Lists:
        """Returns the same documents as `lists[part]`, with the features of another model."""
        current = self.lists[part].schema
        aspects = operator.attrgetter("features", "strings", "tag_columns", "is_verbatim")
        if aspects(current) == aspects(schema):
            return self.lists[part]
        if not self._sources:
            if current.features == schema.features and not schema.strings:
                return self.lists[part]
            raise InputError("The synthetic data has other features.")
        used = set(map(current.key, [*dict(schema.features), *schema.strings]))
        names = [*dict(current.named), *(name for _, name in current.roles)]
        schema = dataclasses.replace(
            schema.without("id_column", "weight_column", "position_column"),
            ignore_columns=tuple(name for name in names if current.key(name) not in used),
            selected=True,  # Features that it never saw are left out.
            **{
                n: getattr(current, n)
                for n in ("query_column", "label_column", "label", "query_scope")
            },
        )
        if part == "valid" and self._held_out is not None:
            lists = self._read_lists(self._sources["train"], schema=schema, side_files=())
            return lists.select(self._held_out)
        return self._read_lists(self._sources[part], schema=schema, side_files=())

    def _read(self, schema: Schema | None, recipe: Recipe) -> dict[str, Lists]:
        settings = self._settings
        train = self._read_lists(
            self._sources["train"],
            schema=schema,
            num_features=settings.num_features,
            label_feature=settings.label_feature,
            feature_prefix=settings.feature_prefix,
            side_files=recipe.side_files(self._sources["train"]),
            is_verbatim=recipe.is_verbatim,
            **settings.roles,
        )
        data, unweighted = {"train": train}, train.schema.without("id_column", "weight_column")
        if "valid" in self._sources:
            side_files = {".position"}.intersection(recipe.kinds_of_side_file)
            data["valid"] = self._read_lists(
                self._sources["valid"], schema=unweighted, side_files=side_files
            )
        if "test" in self._sources:
            plain = unweighted.without("position_column")
            data["test"] = self._read_lists(self._sources["test"], schema=plain, side_files=())
            if not data["test"].labels.any():
                log.warning("Every label of the test data is 0, so nothing in it is relevant.")
        for name, lists in data.items():
            shape = len(lists), len(lists.labels), lists.schema.width + len(lists.strings)
            log.info("%s: %d queries, %d documents, %d features.", name, *shape)
        return data
