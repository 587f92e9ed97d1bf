"""How `train` turns its flags into data, and its training data into features."""

from collections.abc import Mapping
from typing import Any

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.data import Lists, read_lists
from strategy_utils.ranking.features.encoder import FeatureSet
from strategy_utils.ranking.formats.input_files import DataFrame, Input
from strategy_utils.ranking.model.list_batches import synthetic_lists
from strategy_utils.ranking.schema import Schema
from strategy_utils.ranking.settings import FORMAT_VERSION, Settings


class Recipe:
    """The choices that a checkpoint does not hold, and that resuming must make the same again.

    A run that an earlier release began has a subclass, from migration.py.
    """

    format_version = FORMAT_VERSION

    def read(self, patterns: Input, **options: Any) -> Lists:
        return read_lists(patterns, **options)

    def features(self, lists: Lists, earlier: FeatureSet | None) -> FeatureSet:
        """Those of the training data. `earlier` are those of `--init_from`."""
        return FeatureSet.of(lists, earlier)


def read_data(
    settings: Settings,
    frames: Mapping[str, DataFrame] | None = None,
    schema: Schema | None = None,
    recipe: Recipe | None = None,
) -> dict[str, Lists]:
    """ "train", and "valid" and "test" if they were given. Without `schema` it is inferred."""
    if not settings.train_input_pattern:
        log.info("No --train_input_pattern was given, so this run uses built-in synthetic data.")
        sizes = {"train": 320, "valid": 64, "test": 64}
        return {
            name: synthetic_lists(count, seed, settings.num_features or 20)
            for seed, (name, count) in enumerate(sizes.items())
        }
    sources = vars(settings) | dict(frames or {})
    train = (recipe or Recipe()).read(
        sources["train_input_pattern"],
        schema=schema,
        num_features=settings.num_features,
        label_feature=settings.label_feature,
        feature_prefix=settings.feature_prefix,
        **settings.roles,
    )
    data, unneeded = {"train": train}, ["id_column", "weight_column"]
    for name, roles in (("valid", unneeded), ("test", [*unneeded, "position_column"])):
        if getattr(settings, flag := f"{name}_input_pattern"):
            own = train.schema.without(*roles)
            data[name] = read_lists(sources[flag], schema=own, weight_files=False)
    for name, lists in data.items():
        shape = len(lists), len(lists.labels), lists.schema.width + len(lists.strings)
        log.info("%s: %d queries, %d documents, %d features.", name, *shape)
        if not lists.labels.any():
            log.warning("Every label of the %s data is 0, so nothing in it is relevant.", name)
    if train.weights is not None and not train.weights.any():
        raise InputError("Every weight of the training data is 0, so nothing can be learned.")
    if train.sizes.max() == 1:
        log.warning("Every training list has one document. Do rows that compete share a query?")
    return data
