"""Runs that earlier releases began. Each goes on with the recipe that its weights depend on."""

import dataclasses
import os
from typing import Any

import numpy as np

from strategy_utils.logs import log
from strategy_utils.ranking.commands.recipe import Recipe
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.encoder import FeatureSet
from strategy_utils.ranking.formats import input_files
from strategy_utils.ranking.schema import Json


def recipe_of(record: Json | None) -> Recipe:
    """That of the run whose settings.json is `record`, or of a new run."""
    if record and record.get("first_format_version", record["format_version"]) == 1:
        return _Format1()
    return Recipe()


class _Format1(Recipe):
    """It knew no `.weight` files, and has an input even for a feature that never occurs."""

    format_version = 1

    def read(self, patterns: input_files.Input, **options: Any) -> Lists:
        if input_files.is_pattern(patterns):
            for path in input_files.find_files(os.fspath(patterns)):
                if unused := input_files.side_file(path, ".weight"):
                    log.warning("%s is not used, because this run began without it.", unused)
        return super().read(patterns, **options | {"weight_files": False})

    def features(self, lists: Lists, earlier: FeatureSet | None) -> FeatureSet:
        every_column = np.arange(lists.schema.width)
        return dataclasses.replace(super().features(lists, earlier), columns=every_column)
