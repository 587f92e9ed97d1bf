"""Parses the `index:value` pairs of many lines at once."""

import re
from collections.abc import Callable

import numpy as np
import polars as pl

from strategy_utils.errors import InputError

NUMBER = rb"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|inf|infinity|nan)"
MISSING = rb"(?:null|none|n/a|na)"

_PAIR = re.compile(rb"\+?0*\d{1,18}:(?:%b|%b)" % (NUMBER, MISSING), re.IGNORECASE)
_MISSING_VALUE = re.compile(rb":%b(?!\S)" % MISSING, re.IGNORECASE)
_PAIR_A_LINE = bytes.maketrans(b" \t\v\f", b"\n\n\n\n")


def parse_pairs(
    lines: list[bytes], where: Callable[[int], str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each line's number of pairs, and all their indices and values (NaN if missing)."""
    counts = np.array([line.count(b":") for line in lines])
    text = b" ".join(filter(None, lines))
    pairs = _as_table(text, counts.sum())
    if pairs is None:
        tidy = b" ".join(_MISSING_VALUE.sub(b":nan", text).split())
        pairs = _as_table(tidy, counts.sum())
    if pairs is None:
        for row, line in enumerate(lines):
            for token in line.split():
                if not _PAIR.fullmatch(token):
                    raise InputError(f"{where(row)}: {_cause(token)}")
        raise InputError(f"{where(0)} or soon after: a feature cannot be read as index:value.")
    return counts, *pairs


def quote_token(token: bytes) -> str:
    """Returns the start of `token`, for a message."""
    start = token[:40].decode(errors="replace")
    return repr(start + "..." if len(token) > 40 else start)


def _as_table(text: bytes, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Parses the pairs as a two-column CSV table, one a line. Returns None if that fails."""
    try:
        table = pl.read_csv(
            b"index:value\n" + text.translate(_PAIR_A_LINE),
            separator=":",
            quote_char=None,
            # Through float64, a value rounds as it does on its way into a tf.Example.
            schema={"index": pl.Int64, "value": pl.Float64},
        )
    except pl.exceptions.PolarsError:
        return None
    if table.height != count or any(column.has_nulls() for column in table):
        return None
    indices = table["index"].to_numpy()
    return None if indices.min(initial=0) < 0 else (indices, table["value"].to_numpy())


def _cause(token: bytes) -> str:
    index, colon, value = token.partition(b":")
    shown = quote_token(token)
    if index.lower() == b"qid":
        return f"{shown} is out of place. A line has one lower-case qid:, right after the label."
    if not colon:
        return f"{shown} is not index:value. Is the line cut short, or a comment without its #?"
    if not index.isdigit():
        return f"the index in {shown} is not a whole number of 0 or more."
    if len(index) > 18:
        return f"the index in {shown} is far above the limit."
    if not value:
        return f"{shown} has no value. Is the line cut short? Write NaN for a missing value."
    if b"," in value:
        return f"{shown} has a comma. Write decimals with a point, and put spaces between features."
    return f"the value in {shown} is not a number."
