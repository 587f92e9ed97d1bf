"""Defines the run of parsed documents that every format's parser yields."""

import dataclasses
from collections.abc import Callable

import numpy as np

from strategy_utils.errors import InputError
from strategy_utils.ranking.limits import LABEL_BOUND, LAST_POSITION

# A `qid:` as written, or the file and the number of a list that has none.
QueryKey = bytes | tuple[str, int]


@dataclasses.dataclass(frozen=True)
class DocumentBlock:
    """Holds consecutive documents of one file, with their features in coordinate form.

    Attributes:
      where: Names the file and the line or record of a document.
      queries: Each document's query.
      names: Each document's id, or b"".
      labels: Each document's label, or NaN.
      rows: For each feature value, its document.
      slots: For each feature value, its feature, as `ColumnLayout` numbers them.
      values: The feature values, with NaN for a missing one.
      is_elwc, is_letor: The file's format. Both are false for a table.
      weights: Each document's weight, if they have any.
      shown: The position at which each was shown, if known.
      strings: The cells of each categorical and text column.
    """

    where: Callable[[int], str]
    queries: list[QueryKey]
    names: list[bytes]
    labels: np.ndarray
    rows: np.ndarray
    slots: np.ndarray
    values: np.ndarray
    is_elwc: bool = False
    is_letor: bool = False
    weights: np.ndarray | None = None
    shown: np.ndarray | None = None
    strings: dict[str, list[bytes]] = dataclasses.field(default_factory=dict)

    def error(self, row: int | np.integer, cause: str) -> InputError:
        return InputError(f"{self.where(int(row))}: {cause}")


def checked_labels(
    labels: np.ndarray, where: Callable[[int], str], bound: float = LABEL_BOUND
) -> np.ndarray:
    """Returns `labels` as float32, and refuses any that a ranking loss or metric would misread."""
    with np.errstate(over="ignore"):
        narrow = labels.astype(np.float32) + np.float32(0)  # Adding 0 turns -0 into 0.
    if (bad := np.flatnonzero(~((narrow >= 0) & (narrow < bound)))).size:
        label = labels[bad[0]]
        if label < 0:
            cause = "is negative, and negative labels mark padding. Make the lowest grade 0"
        elif label > 0:
            cause = (
                f"is too large: the gain 2^label overflows. Use grades below {LABEL_BOUND}, or "
                "train on finite counts with --convert_labels_to_binary"
            )
        else:
            cause = "is not a number"
        raise InputError(f"{where(int(bad[0]))}: the label {label:g} {cause}.")
    return narrow


def checked_weights(weights: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    """Returns `weights` as float32, and refuses any that is negative or not finite."""
    if (bad := np.flatnonzero(~((weights >= 0) & (weights <= np.finfo(np.float32).max)))).size:
        raise InputError(
            f"{where(int(bad[0]))}: the weight is {_describe(weights[bad[0]])}. It must be a "
            "finite number, 0 or more."
        )
    return weights.astype(np.float32)


def checked_positions(shown: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    """Returns `shown` as int16, capped at `LAST_POSITION`, and refuses all but whole numbers."""
    if (bad := np.flatnonzero(~(np.isfinite(shown) & (shown == np.abs(np.round(shown)))))).size:
        raise InputError(
            f"{where(int(bad[0]))}: the position is {_describe(shown[bad[0]])}. It must be a "
            "whole number, 0 or more."
        )
    return np.minimum(shown, LAST_POSITION).astype(np.int16)


def _describe(value: float) -> str:
    return "missing or not a number" if np.isnan(value) else f"{value:g}"
