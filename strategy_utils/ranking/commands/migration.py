"""Resumes runs that earlier releases began, each with the recipe that its weights depend on."""

import dataclasses
import os
from collections.abc import Collection

import numpy as np

from strategy_utils.logs import log
from strategy_utils.ranking.commands.recipe import Recipe
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features import query_text
from strategy_utils.ranking.features.encoder import FeatureSet, tokenizers_of
from strategy_utils.ranking.features.scaling import Scaling
from strategy_utils.ranking.features.vocabulary import Vocabulary
from strategy_utils.ranking.formats import input_files
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.settings import (
    METRICS,
    SETTINGS_BEFORE_FORMAT_3,
    SETTINGS_BEFORE_FORMAT_4,
    Settings,
)


def recipe_of(record: Json | None) -> Recipe:
    """Returns the recipe of the run whose settings.json is `record`, or that of a new run."""
    if record is None:
        return Recipe()
    began_in = record.get("first_format_version", record["format_version"])
    recipes = _Format1, _Format2, _Format3, Recipe
    return next(recipe for recipe in recipes if recipe.format_version == began_in)()


class _Format3(Recipe):
    """Format 3 keeps one learning rate, reads no cell as a list, and tells Unicode forms apart."""

    format_version = 3
    is_verbatim = True
    defaults = SETTINGS_BEFORE_FORMAT_4

    def settings(self, settings: Settings, given: Collection[str]) -> Settings:
        old_defaults = {name: value for name, value in self.defaults.items() if name not in given}
        return dataclasses.replace(settings, **old_defaults)


class _Format2(_Format3):
    """Format 2 trains every epoch on all rows, in float32, with 0 for a blank and accents kept."""

    format_version = 2
    kinds_of_side_file: tuple[str, ...] = (".weight",)
    defaults = SETTINGS_BEFORE_FORMAT_3 | SETTINGS_BEFORE_FORMAT_4

    def side_files(self, source: input_files.Input) -> tuple[str, ...]:
        if input_files.is_pattern(source):
            unread = [
                kind for kind in Recipe.kinds_of_side_file if kind not in self.kinds_of_side_file
            ]
            for path in input_files.find_files(os.fspath(source)):
                if unused := input_files.side_file(path, *unread):
                    log.warning("%s is not used, because this run began without it.", unused)
        return self.kinds_of_side_file

    def digest(self, lists: Lists) -> str:
        return lists.digest

    def check(self, data: dict[str, Lists], settings: Settings) -> None:
        """Accepts any data, because this run has already begun on it."""

    def features(self, lists: Lists, settings: Settings) -> FeatureSet:
        def describes_query(name: str) -> bool:
            chosen = query_text.inspected_lists(lists)
            cells = map(lists.strings[name].strings, lists.starts[chosen], lists.sizes[chosen])
            return query_text.describes_query(np.array(of_list, object) for of_list in cells)

        schema = lists.schema
        of_query = list(filter(describes_query, schema.text_columns))
        vocabularies = tuple(map(Vocabulary, tokenizers_of(schema, words="lower_case_words")))
        matches = query_text.pair_columns(schema, of_query, of_query)
        return FeatureSet(schema, lists.stored, vocabularies, matches).extend_to(lists)

    def scaling(self, encoded: Lists, settings: Settings) -> Scaling:
        width = encoded.schema.width
        logged = tuple(range(width)) if settings.use_log1p else ()
        mean, factor = np.zeros((2, width), np.float32)
        return Scaling(logged, (), (), mean, factor, blank=0.0).fit_to(encoded)

    def metrics(self, labels: np.ndarray) -> tuple[str, ...]:
        return METRICS


class _Format1(_Format2):
    """Format 1 reads no `.weight` files, and has an input even for a feature that never occurs."""

    format_version = 1
    kinds_of_side_file = ()

    def features(self, lists: Lists, settings: Settings) -> FeatureSet:
        return FeatureSet(lists.schema, np.arange(lists.schema.width))
