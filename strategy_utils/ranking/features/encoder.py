"""From raw columns to the model's numeric inputs, by the same operations in training and export."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from strategy_utils.logs import log
from strategy_utils.ranking.data import Lists
from strategy_utils.ranking.data.spool import RaggedSpool, Spool
from strategy_utils.ranking.features import matching
from strategy_utils.ranking.features.vocabulary import Vocabulary, tokenize
from strategy_utils.ranking.schema import Schema

HOST = "/device:CPU:0"  # No accelerator has string operations.
_LISTS_TO_INSPECT = 1000


@dataclasses.dataclass(frozen=True)
class FeatureSet:
    """What is learned from the training data before the model is.

    Attributes:
      columns: The numeric columns that the model takes.
      vocabularies: One for each of the schema's `strings`.
      matches: Pairs of text columns: one that describes the query, and one the document.
    """

    schema: Schema
    columns: np.ndarray
    vocabularies: tuple[Vocabulary, ...] = ()
    matches: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, lists: Lists, earlier: "FeatureSet | None" = None) -> "FeatureSet":
        """With `earlier`, that set with the new tokens of `lists` added."""
        schema = lists.schema
        known = dict(zip(schema.strings, earlier.vocabularies, strict=True)) if earlier else {}
        with tf.device(HOST):
            vocabularies = tuple(Vocabulary.of(lists, n, known.get(n)) for n in schema.strings)
        for name, vocabulary in zip(schema.strings, vocabularies, strict=True):
            log.info("%s: %d values have an embedding.", name, len(vocabulary.tokens))
        if earlier:
            return cls(schema, earlier.columns, vocabularies, earlier.matches)
        of_query = [n for n in schema.text_columns if describes_query(_some_cells(lists, n))]
        of_document = [name for name in schema.text_columns if name not in of_query]
        matches = tuple(itertools.product(of_query, of_document))
        for pair in matches:
            log.info("The query's %s is matched against the document's %s.", *pair)
        return cls(schema, lists.stored, vocabularies, matches)

    @property
    def width(self) -> int:
        """The number of numeric inputs."""
        return len(self.columns) + len(matching.FEATURES) * len(self.matches)

    @property
    def offsets(self) -> np.ndarray:
        """Where each vocabulary starts in the one embedding table, and where the last ends."""
        return np.cumsum([0, *(vocabulary.rows for vocabulary in self.vocabularies)])


class Encoder(tf.Module):
    """A `FeatureSet` as TensorFlow operations, which a SavedModel can hold."""

    def __init__(self, features: FeatureSet) -> None:
        super().__init__()
        self._features = features
        with tf.device(HOST):
            self.tables = [
                tf.lookup.StaticHashTable(
                    tf.lookup.KeyValueTensorInitializer(
                        tf.constant(each.tokens, tf.string), tf.range(1, each.rows)
                    ),
                    default_value=0,
                )
                for each in features.vocabularies
            ]

    def __call__(
        self, numbers: tf.Tensor, cells: list[tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The numeric inputs, each token's row of the embedding table, and each token's document.

        Args:
          numbers: [documents, len(features.columns)].
          cells: [documents] for each of the schema's `strings`.
        """
        features, names = self._features, self._features.schema.strings
        tokens = [
            tokenize(own, name in features.schema.text_columns)
            for name, own in zip(names, cells, strict=True)
        ]
        parts = [numbers]
        for query, document in (map(names.index, pair) for pair in features.matches):
            vocabulary = features.vocabularies[document]
            idf = tf.gather(vocabulary.idf(), self.tables[document].lookup(tokens[query].values))
            mean_length = max(vocabulary.length, 1) / vocabulary.documents
            parts.append(matching.match(tokens[query], tokens[document], idf, mean_length))
        ids, owners = [tf.zeros([0], tf.int32)], [tf.zeros([0], tf.int64)]
        for own, table, offset in zip(tokens, self.tables, features.offsets, strict=False):
            ids.append(table.lookup(own.values) + int(offset))
            owners.append(own.value_rowids())
        return tf.concat(parts, 1), tf.concat(ids, 0), tf.concat(owners, 0)

    def encode(self, lists: Lists) -> Lists:
        """`lists` with the numeric inputs for features, and with `tokens`."""
        features = self._features
        if not lists.strings and len(features.columns) == lists.schema.width:
            return lists
        spool, tokens = Spool(), RaggedSpool()
        for start, count in lists.ranges(len(features.columns)):
            with tf.device(HOST):
                cells = [tf.constant(own) for own in lists.cells(start, count).values()]
                encoded = self(lists.rows(start, count, features.columns), cells)
            rows, ids, owners = (part.numpy() for part in encoded)
            spool.write(rows)
            tokens.write(ids[np.argsort(owners, kind="stable")], np.bincount(owners, None, count))
        return dataclasses.replace(
            lists,
            schema=Schema(count=features.width),
            spool=spool,
            stored=np.arange(features.width),
            strings={},
            tokens=tokens if lists.strings else None,
            token_offsets=features.offsets,
        )


def describes_query(lists: Iterable[np.ndarray]) -> bool:
    """Whether a column, where it is filled, is the same throughout nearly every list."""
    filled = (own for own in lists if len(own) > 1 and own.astype(bool).any())
    is_constant = [(own == own[0]).all() for own in filled]
    return sum(is_constant) > 0.9 * len(is_constant)


def _some_cells(lists: Lists, name: str) -> Iterator[np.ndarray]:
    several = np.flatnonzero(lists.sizes > 1)
    for n in several[:: len(several) // _LISTS_TO_INSPECT + 1]:
        yield np.array(lists.strings[name].strings(lists.starts[n], lists.sizes[n]), object)
