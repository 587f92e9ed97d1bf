"""Encodes text and categories as token ids and match features, in training and in an export."""

import dataclasses

import numpy as np
import tensorflow as tf

from strategy_utils.logs import log
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.data.spool import RaggedSpool, Spool
from strategy_utils.ranking.features import matching
from strategy_utils.ranking.features.host import HOST, on_host
from strategy_utils.ranking.features.query_text import Matches, find_matches
from strategy_utils.ranking.features.ragged import rows_of
from strategy_utils.ranking.features.tokenizers import tokenize
from strategy_utils.ranking.features.vocabulary import Vocabulary
from strategy_utils.ranking.schema import Schema


def tokenizers_of(schema: Schema, words: str = "words") -> list[str]:
    """Returns the name of the tokenizer for each of the schema's `strings`."""
    category, tags = "decomposed_category", "tags_or_list"
    if schema.is_verbatim:
        category, tags = "category", "tags"
    by_name = dict.fromkeys(schema.text_columns, words) | dict.fromkeys(schema.tag_columns, tags)
    return [by_name.get(name, category) for name in schema.strings]


@dataclasses.dataclass(frozen=True)
class FeatureSet:
    """Holds what is learned from the training data before the model is trained.

    Attributes:
      columns: The numeric columns that the model takes.
      vocabularies: One for each of the schema's `strings`.
      matches: Pairs of text columns: one that describes the query, and one the document.
    """

    schema: Schema
    columns: np.ndarray
    vocabularies: tuple[Vocabulary, ...] = ()
    matches: Matches = ()

    @classmethod
    def of(cls, lists: Lists, query_text_column: str | None = None) -> "FeatureSet":
        """Learns the feature set of a new model from its training data."""
        with tf.device(HOST):
            matches = find_matches(lists, query_text_column)
        vocabularies = tuple(map(Vocabulary, tokenizers_of(lists.schema)))
        return cls(lists.schema, lists.stored, vocabularies, matches).extend_to(lists)

    def extend_to(self, lists: Lists) -> "FeatureSet":
        """Returns a copy with the schema of `lists`, and with their new tokens added."""
        vocabularies = []
        for name, vocabulary in zip(lists.schema.strings, self.vocabularies, strict=True):
            vocabularies.append(vocabulary.extend_to(lists, name))
            log.info("%s: %d values have an embedding.", name, len(vocabularies[-1].tokens))
        return dataclasses.replace(self, schema=lists.schema, vocabularies=tuple(vocabularies))

    @property
    def width(self) -> int:
        """Returns the number of numeric inputs."""
        return len(self.columns) + len(matching.FEATURES) * len(self.matches)

    @property
    def offsets(self) -> np.ndarray:
        """Returns where each vocabulary starts in the embedding table, and where the last ends."""
        return np.cumsum([0, *(vocabulary.rows for vocabulary in self.vocabularies)])


def _table_of(vocabulary: Vocabulary) -> tf.lookup.StaticHashTable:
    """Returns the table of each token's row. Any other token gets row 0."""
    tokens, rows = tf.constant(vocabulary.tokens, tf.string), tf.range(1, vocabulary.rows)
    if len(vocabulary.tokens) == 0:  # TensorFlow refuses an empty table.
        tokens, rows = tf.constant([""]), tf.constant([0])
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tokens, rows), 0)


class Encoder(tf.Module):
    """Applies a `FeatureSet` with TensorFlow operations, which a SavedModel can hold."""

    def __init__(self, features: FeatureSet) -> None:
        super().__init__()
        self._features = features
        with tf.device(HOST):
            self.tables = [_table_of(vocabulary) for vocabulary in features.vocabularies]

    def __call__(
        self, numbers: tf.Tensor, cells: list[tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the numeric inputs, and each token's embedding row and document.

        Args:
          numbers: float64 [documents, len(features.columns)].
          cells: [documents] for each of the schema's `strings`.
        """
        features, names = self._features, self._features.schema.strings
        tokens = self._tokens(cells)
        parts = [numbers]
        for query, document in (map(names.index, pair) for pair in features.matches):
            vocabulary = features.vocabularies[document]
            idf = tf.gather(vocabulary.idf(), self.tables[document].lookup(tokens[query].values))
            mean_length = max(vocabulary.length, 1) / vocabulary.documents
            matched = matching.match(tokens[query], tokens[document], idf, mean_length)
            parts.append(tf.cast(matched, tf.float64))
        ids, owners = [tf.zeros([0], tf.int32)], [tf.zeros([0], tf.int64)]
        for column, table, offset in zip(tokens, self.tables, features.offsets, strict=False):
            ids.append(table.lookup(column.values) + int(offset))
            owners.append(rows_of(column))
        return tf.concat(parts, 1), tf.concat(ids, 0), tf.concat(owners, 0)

    def unseen(self, cells: list[tf.Tensor]) -> tf.Tensor:
        """Counts, for each column, its tokens that have no embedding, and all of its tokens."""
        ids = [
            table.lookup(tokens.values)
            for table, tokens in zip(self.tables, self._tokens(cells), strict=True)
        ]
        return tf.stack([[tf.reduce_sum(1 - tf.sign(rows)), tf.size(rows)] for rows in ids])

    def _tokens(self, cells: list[tf.Tensor]) -> list[tf.RaggedTensor]:
        pairs = zip(cells, self._features.vocabularies, strict=True)
        return [tokenize(column, vocabulary.tokenizer) for column, vocabulary in pairs]

    def encode(self, lists: Lists) -> Lists:
        """Returns `lists` with the numeric inputs as their features, and with `tokens`."""
        features = self._features
        if not lists.strings and len(features.columns) == lists.schema.width:
            return lists

        def encode_chunk(start: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            cells = [tf.constant(column) for column in lists.cells(start, count).values()]
            encoded = self(lists.rows(start, count, features.columns), cells)
            rows, ids, owners = (part.numpy() for part in encoded)
            return rows, ids[np.argsort(owners, kind="stable")], np.bincount(owners, None, count)

        spool, tokens = Spool(), RaggedSpool()
        for rows, ids, lengths in on_host(encode_chunk, lists.ranges(len(features.columns))):
            spool.write(rows)
            tokens.write(ids, lengths)
        return dataclasses.replace(
            lists,
            schema=Schema(count=features.width),
            spool=spool,
            stored=np.arange(features.width),
            strings={},
            tokens=tokens if lists.strings else None,
            token_offsets=features.offsets,
        )
