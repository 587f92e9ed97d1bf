"""Measures permutation importance: what a ranking loses when one column is shuffled."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.commands.intervals import mean_with_interval
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.query_text import describes_query
from strategy_utils.ranking.model.metrics import list_weights, measure_lists
from strategy_utils.ranking.schema import Json
from strategy_utils.ranking.serving.stored_export import StoredExport

METRIC = "ndcg_10"
REPEATS = 3
_BATCH_CELLS = 1 << 22


def importances(export: StoredExport, lists: Lists, labels: np.ndarray) -> list[Json]:
    """Returns each column's fall in `METRIC`, with its interval, the largest first."""
    random = np.random.default_rng(0)
    spans = lists.schema.spans
    places = {n: np.flatnonzero(np.isin(export.columns, span)) for n, span in spans.items()}
    places = {name: span for name, span in places.items() if span.size}
    falls = {name: np.zeros(len(lists)) for name in (*places, *lists.strings)}
    query_columns = {query for query, _ in export.description["matches"]}
    for queries in _batches(lists, len(export.columns), random):
        batch = _ListsInMemory(export, lists, labels, queries)
        before = batch.quality()
        for name, fall in falls.items():
            column = batch.cells[name][:, None] if name in lists.strings else batch.numbers
            indices = places.get(name, [0])
            original = column[:, indices]
            if (original != original[0]).any():
                for shuffled in _shuffles(original, batch.sizes, random, name in query_columns):
                    column[:, indices] = shuffled
                    fall[queries] += (before - batch.quality()) / REPEATS
                column[:, indices] = original
    weights = list_weights(METRIC, labels, lists.sizes, lists.weights)
    rows: list[Json] = [
        {"column": name, **mean_with_interval(fall, weights=weights)}
        for name, fall in falls.items()
    ]
    return sorted(rows, key=lambda row: -row["mean"])


class _ListsInMemory:
    """Holds some whole lists in memory, so that their columns can be shuffled and scored."""

    def __init__(
        self, export: StoredExport, lists: Lists, labels: np.ndarray, queries: np.ndarray
    ) -> None:
        self._export, self.sizes = export, lists.sizes[queries]
        spans = list(zip(lists.starts[queries].tolist(), self.sizes.tolist(), strict=True))
        self.numbers = np.concatenate([lists.rows(*span, export.columns) for span in spans])
        cells = [lists.cells(*span) for span in spans]
        self.cells = {
            name: np.concatenate([part[name] for part in cells]) for name in lists.strings
        }
        documents = np.concatenate([np.arange(start, start + size) for start, size in spans])
        self._labels = labels[documents]
        self._weights = None if lists.weights is None else lists.weights[documents]

    def quality(self) -> np.ndarray:
        scores = self._export.score(self.numbers, list(map(tf.constant, self.cells.values())))
        return measure_lists(self._labels, scores.numpy(), self.sizes, self._weights)[METRIC]


def _batches(lists: Lists, width: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    order = random.permutation(len(lists))
    count = -(-len(lists.labels) * (width + 64) // _BATCH_CELLS)
    return iter(np.array_split(order, min(count, len(lists))))


def _shuffles(
    values: np.ndarray, sizes: np.ndarray, random: np.random.Generator, is_of_query: bool
) -> Iterator[np.ndarray]:
    """Yields `REPEATS` shuffles: within each list, or among lists for a column of the query."""
    owners, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    is_of_query = is_of_query or describes_query(np.split(np.nan_to_num(values), starts[1:]))
    for _ in range(REPEATS):
        if is_of_query:
            yield random.permutation(values[starts])[owners]
        else:
            yield values[np.argsort(owners + random.random(len(owners)))]
