"""Finds the text columns that describe the query, to be matched against the document's."""

import itertools
from collections.abc import Collection, Iterable

import numpy as np
import tensorflow as tf

from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.tokenizers import tokenize
from strategy_utils.ranking.schema import Schema

_LISTS_TO_INSPECT = 1000
_DOCUMENTS_TO_INSPECT = 200  # Of each list.

Matches = tuple[tuple[str, str], ...]


def find_matches(lists: Lists, named: str | None = None) -> Matches:
    """Returns pairs of a query's and a document's column. `named` is `--query_text_column`."""
    schema = lists.schema
    names = schema.text_columns + schema.tag_columns
    of_query = [name for name in names if describes_query(_folded_cells(lists, name))]
    if not named:
        return pair_columns(schema, of_query, of_query)
    if not (chosen := [name for name in names if schema.key(name) == schema.key(named)]):
        raise UsageError(f"--query_text_column={named} must be named in --text_columns too.")
    return pair_columns(schema, chosen, [*chosen, *of_query])


def pair_columns(
    schema: Schema, query_columns: Collection[str], of_query: Collection[str]
) -> Matches:
    """Pairs each of `query_columns` with each column of words or tags that is not `of_query`."""
    others = [name for name in schema.text_columns + schema.tag_columns if name not in of_query]
    matches = tuple(itertools.product(query_columns, others))
    for pair in matches:
        log.info("The query's %s is matched against the document's %s.", *pair)
    if not query_columns and schema.text_columns and len(others) > 1:
        log.warning(
            "No text is matched, because none of %s is the same throughout each list. If one "
            "holds the query's words, name it in --query_text_column.",
            ", ".join(others),
        )
    return matches


def describes_query(lists: Iterable[np.ndarray]) -> bool:
    """Returns whether a column, where filled, is constant within nearly every list."""
    filled = (cells for cells in lists if len(cells) > 1 and cells.astype(bool).any())
    is_constant = [(cells == cells[0]).all() for cells in filled]
    return sum(is_constant) > 0.9 * len(is_constant)


def inspected_lists(lists: Lists) -> np.ndarray:
    """Returns the numbers of the lists by which a column is judged."""
    several = np.flatnonzero(lists.sizes > 1)
    return several[:: len(several) // _LISTS_TO_INSPECT + 1]


def _folded_cells(lists: Lists, name: str) -> list[np.ndarray]:
    chosen = inspected_lists(lists)
    sizes = np.minimum(lists.sizes[chosen], _DOCUMENTS_TO_INSPECT)
    pieces = map(lists.strings[name].strings, lists.starts[chosen], sizes)
    cells = tf.constant(list(itertools.chain.from_iterable(pieces)), tf.string)
    words = tf.strings.reduce_join(tokenize(cells, "words"), axis=1, separator=" ")
    return np.split(words.numpy(), np.cumsum(sizes)[:-1])
