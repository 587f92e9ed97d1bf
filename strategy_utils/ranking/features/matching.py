"""How well a document's text matches its query's, as numeric features.

Words are compared by spelling, so those outside the vocabulary match too.
"""

import tensorflow as tf

FEATURES = ("bm25", "coverage", "prefix_coverage", "length")
K1, B = 1.2, 0.75
_PREFIX = 4  # Characters: a stemmer for any language that inflects at the end.


def match(
    query: tf.RaggedTensor, document: tf.RaggedTensor, idf: tf.Tensor, mean_length: float
) -> tf.Tensor:
    """`FEATURES` for each row, [rows, 4]. `idf` is that of each of `query.values`.

    Over the distinct words w of the query, each f times among the document's n words:

        bm25     = sum idf(w) f (K1 + 1) / (f + K1 (1 - B + B n / mean_length))
        coverage = (sum of idf(w) where f > 0) / sum idf(w)

    `prefix_coverage` compares only the start of each word, and `length` is n.
    """
    rows = query.value_rowids()

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, rows, query.nrows())

    def prefixes(words: tf.RaggedTensor) -> tf.RaggedTensor:
        return words.with_values(tf.strings.substr(words.values, 0, _PREFIX, unit="UTF8_CHAR"))

    repeats, found = _occurrences(query, document)
    _, found_by_prefix = _occurrences(prefixes(query), prefixes(document))
    weights, length = idf / repeats, tf.cast(document.row_lengths(), tf.float32)
    saturation = K1 * (1 - B + B * tf.gather(length, rows) / mean_length)
    bm25 = total(weights * found * (K1 + 1) / (found + saturation))
    coverages = [
        tf.math.divide_no_nan(total(weights * tf.sign(count)), total(weights))
        for count in (found, found_by_prefix)
    ]
    return tf.stack([bm25, *coverages, length], 1)


def _occurrences(query: tf.RaggedTensor, document: tf.RaggedTensor) -> list[tf.Tensor]:
    """How often each word of `query` is in its own row, and in that row of `document`."""
    words = tf.unique(tf.concat([query.values, document.values], 0), tf.int64).idx
    rows = tf.concat([query.value_rowids(), document.value_rowids()], 0)
    pairs, ids = tf.unique(words * query.nrows() + rows)
    asked, present = ids[: tf.size(query.values)], ids[tf.size(query.values) :]
    return [
        tf.gather(
            tf.math.unsorted_segment_sum(tf.ones_like(own, tf.float32), own, tf.size(pairs)), asked
        )
        for own in (asked, present)
    ]
