"""Measures each column's missing and unseen values, and compares other data with training's."""

import math
import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from strategy_utils.errors import InputError
from strategy_utils.logs import log
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.encoder import FeatureSet
from strategy_utils.ranking.features.host import HOST
from strategy_utils.ranking.schema import Json

# For each column: its shares of "missing" and "unseen" values, and its `_unlike_number`.
Profile = dict[str, Json]
CountUnseen = Callable[[list[tf.Tensor]], tf.Tensor]  # As `Encoder.unseen`.

_RUNS, _RUN_LENGTH = 20, 1000  # The documents in which unseen values are counted.
_NUMBER = re.compile(rb"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?")
_PADDED = re.compile(rb"0\d+")


def training_profile(data: dict[str, Lists], features: FeatureSet, unseen: CountUnseen) -> Profile:
    """Profiles "train". The share of unseen values is that in "valid", if it is higher there."""
    profile = _shares(data["train"], unseen)
    others = _shares(data["valid"], unseen) if "valid" in data else profile
    for name, vocabulary in zip(features.schema.strings, features.vocabularies, strict=True):
        profile[name]["unseen"] = max(profile[name]["unseen"], others[name]["unseen"])
        if name in features.schema.categorical_columns:
            profile[name]["unlike_number"] = _unlike_number(vocabulary.tokens)
    return profile


def check_against(profile: Profile, lists: Lists, unseen: CountUnseen, what: str) -> None:
    """Refuses a column whose type cannot match, and warns of far more missing or unseen values."""
    for name in sorted(lists.typed_as_numbers):
        if example := profile.get(name, {}).get("unlike_number"):
            raise InputError(
                f"In {what} the column {name!r} holds numbers, which cannot match the training "
                f"data's values, such as {example!r}. Read or store it as text."
            )
    if not profile:
        return
    for name, shares in _shares(lists, unseen).items():
        for kind, share in shares.items():
            in_training = profile.get(name, {}).get(kind, 0.0)
            if _is_far_above(share, in_training, len(lists.labels)):
                log.warning(
                    "In %s, %.0f%% of the values of %r are %s, against %.0f%% in training. The "
                    "scores may be poor: check how the column is made.",
                    *(what, 100 * share, name, kind, 100 * in_training),
                )


def _shares(lists: Lists, unseen: CountUnseen) -> Profile:
    documents = len(lists.labels)
    missing = np.zeros(lists.schema.width)
    missing[lists.stored] = lists.statistics.missing / documents
    named = dict(lists.schema.named)
    shares: Profile = {
        name: {"missing": share}
        for name, span in lists.schema.spans.items()
        if (share := float(missing[span.start : span.stop].mean())) or name in named
    }
    if not lists.strings:
        return shares
    starts = range(0, documents, max(documents // _RUNS, _RUN_LENGTH))
    runs = [lists.cells(start, min(_RUN_LENGTH, documents - start)) for start in starts]
    with tf.device(HOST):
        cells = [tf.constant(np.concatenate([run[n] for run in runs])) for n in lists.strings]
        counts = unseen(cells).numpy().tolist()
    for (name, column), (new, total) in zip(lists.strings.items(), counts, strict=True):
        empty = float((np.diff(column.offsets()) == 0).mean())
        shares[name] = {"missing": empty, "unseen": new / max(total, 1)}
    return shares


def _unlike_number(tokens: np.ndarray) -> str | None:
    """Returns a token that no column of numbers could match, if that shows this one is text."""
    example = next(filter(_PADDED.fullmatch, tokens), None)
    if example is None and not any(map(_NUMBER.fullmatch, tokens)):
        example = next((token for token in tokens if token not in (b"", b"true", b"false")), None)
    return example and example[:40].decode(errors="backslashreplace")


def _is_far_above(share: float, before: float, documents: int) -> bool:
    """Returns whether a share has doubled or gone halfway to 1, beyond chance and by 5 points."""
    chance = 3 * math.sqrt(before * (1 - before) / documents)
    return share > min(2 * before, (1 + before) / 2) and share - before > max(chance, 0.05)
