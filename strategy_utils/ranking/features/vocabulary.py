"""Chooses the values of a categorical, text or tag column that get their own embedding."""

import dataclasses

import numpy as np
import polars as pl
import tensorflow as tf

from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.features.host import on_host
from strategy_utils.ranking.features.ragged import rows_of
from strategy_utils.ranking.features.tokenizers import tokenize

MIN_COUNT = 2  # Documents. Rarer values share one embedding with unseen ones, and so train it.
MAX_SIZE = 5_000_000


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Holds one column's tokens, with their counts in the training data.

    Attributes:
      tokenizer: The name of the way in which a cell is divided.
      tokens: An array of bytes. Token N has row N + 1 of the column's embeddings.
      counts: How many documents have each token.
      documents: How many documents were counted.
      length: How many tokens those documents had in all.
    """

    tokenizer: str
    tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, object))
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    documents: int = 0
    length: int = 0

    def extend_to(self, lists: Lists, name: str) -> "Vocabulary":
        """Returns a copy that counts a column of `lists` too. Earlier tokens keep their rows."""

        def count_chunk(start: int, count: int) -> tuple[pl.DataFrame, int]:
            cells = tf.constant(lists.strings[name].strings(start, count))
            tokens = tokenize(cells, self.tokenizer)
            distinct, ids = tf.unique(tokens.values, tf.int64)
            pairs = pl.Series(ids.numpy() * count + rows_of(tokens).numpy())
            once_a_document = pairs.unique().to_numpy() // count
            return _frame(distinct.numpy(), np.bincount(once_a_document)), len(ids)

        parts, length = [_frame(self.tokens, self.counts)], self.length
        for part, tokens in on_host(count_chunk, lists.ranges(0)):
            parts.append(part)
            length += tokens
            if sum(map(len, parts[1:])) > len(parts[0]):
                parts = [_sum_counts(parts)]
        counted, old_size = _sum_counts(parts), len(self.tokens)
        new = counted[old_size:].filter(pl.col("count") >= MIN_COUNT)
        new = new.sort("count", "token", descending=[True, False])
        kept = pl.concat([counted[:old_size], new])[:MAX_SIZE]
        words = np.array(kept["token"].to_list(), object)
        documents = self.documents + len(lists.labels)
        return Vocabulary(self.tokenizer, words, kept["count"].to_numpy(), documents, length)

    @property
    def rows(self) -> int:
        """Returns the number of embeddings. The first is for rare and unseen values."""
        return len(self.tokens) + 1

    def idf(self) -> np.ndarray:
        """Returns each row's BM25 weight, in Lucene's form. An unseen token counts as seen once."""
        counts = np.concatenate([[1], self.counts])
        return np.log1p((self.documents - counts + 0.5) / (counts + 0.5)).astype(np.float32)


def _frame(tokens: np.ndarray, counts: np.ndarray) -> pl.DataFrame:
    columns = {"token": tokens.tolist(), "count": counts}
    return pl.DataFrame(columns, {"token": pl.Binary, "count": pl.Int64})


def _sum_counts(parts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(parts).group_by("token", maintain_order=True).sum()
