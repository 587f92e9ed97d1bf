"""The values of a categorical or text column that get an embedding of their own."""

import dataclasses

import numpy as np
import polars as pl
import tensorflow as tf

from strategy_utils.ranking.data import Lists

MIN_COUNT = 2  # Documents. Rarer values share one embedding with unseen ones, and so train it.
MAX_SIZE = 5_000_000
_SPACES = r"[\t-\r\x{85}\pZ]+"
_SPELLED_WITHOUT_SPACES = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]\pM*)"


def tokenize(cells: tf.Tensor, is_text: bool) -> tf.RaggedTensor:
    """Each cell's words in lower case, or its one category.

    A category is spelled as it would be in any format: 7.0 is 7, and TRUE is true.
    """
    distinct, places = tf.unique(cells)
    # As a table's reader leaves them, so that a request may have the raw cell.
    values = tf.strings.regex_replace(distinct, f"^{_SPACES}|{_SPACES}$", "")
    values = tf.strings.regex_replace(values, r"^(-?\d+)\.0$", r"\1")
    if is_text:
        text = tf.strings.regex_replace(tf.strings.lower(values, "utf-8"), r"[^\pL\pN\pM ]+", " ")
        words = tf.strings.split(tf.strings.regex_replace(text, _SPELLED_WITHOUT_SPACES, r" \1 "))
        return tf.gather(words, places)
    is_truth = tf.strings.regex_full_match(values, "(?i)true|false")
    values = tf.gather(tf.where(is_truth, tf.strings.lower(values), values), places)
    return tf.RaggedTensor.from_row_splits(values, tf.range(tf.size(values, tf.int64) + 1), False)


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """What the training data says of one column.

    Attributes:
      tokens: An array of bytes. Token N has row N + 1 of the column's embeddings.
      counts: How many documents have each.
      documents: How many there were in all.
      length: How many tokens they had in all.
    """

    tokens: np.ndarray
    counts: np.ndarray
    documents: int
    length: int

    @classmethod
    def of(cls, lists: Lists, name: str, earlier: "Vocabulary | None" = None) -> "Vocabulary":
        """From one pass. The tokens of an `earlier` vocabulary keep their places."""
        earlier = earlier or cls(np.empty(0, object), np.empty(0, np.int64), 0, 0)
        parts, length = [_frame(earlier.tokens, earlier.counts)], earlier.length
        for start, count in lists.ranges(0):
            cells = tf.constant(lists.strings[name].strings(start, count))
            tokens = tokenize(cells, name in lists.schema.text_columns)
            distinct, ids = tf.unique(tokens.values, tf.int64)
            once_a_document = tf.unique(ids * count + tokens.value_rowids()).y.numpy() // count
            parts.append(_frame(distinct.numpy(), np.bincount(once_a_document)))
            length += len(ids)
            if sum(map(len, parts[1:])) > len(parts[0]):
                parts = [_summed(parts)]
        counted, known = _summed(parts), len(earlier.tokens)
        new = counted[known:].filter(pl.col("count") >= MIN_COUNT)
        new = new.sort("count", "token", descending=[True, False])
        kept = pl.concat([counted[:known], new])[:MAX_SIZE]
        words = np.array(kept["token"].to_list(), object)
        return cls(words, kept["count"].to_numpy(), earlier.documents + len(lists.labels), length)

    @property
    def rows(self) -> int:
        """The number of embeddings. The first is for rare and unseen values."""
        return len(self.tokens) + 1

    def idf(self) -> np.ndarray:
        """BM25's weight for each row, in Lucene's form. An unseen token counts as seen once."""
        counts = np.concatenate([[1], self.counts])
        return np.log1p((self.documents - counts + 0.5) / (counts + 0.5)).astype(np.float32)


def _frame(tokens: np.ndarray, counts: np.ndarray) -> pl.DataFrame:
    columns = {"token": tokens.tolist(), "count": counts}
    return pl.DataFrame(columns, {"token": pl.Binary, "count": pl.Int64})


def _summed(parts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(parts).group_by("token", maintain_order=True).sum()
