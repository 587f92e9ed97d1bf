"""Computes numeric features of how well a document's text matches its query's.

Words are compared by spelling, so those outside the vocabulary match too.
"""

import tensorflow as tf

from strategy_utils.ranking.features.ragged import rows_of

FEATURES = ("bm25", "coverage", "prefix_coverage", "length")
K1, B = 1.2, 0.75
_PREFIX = 4  # Characters: a stemmer for any language that inflects at the end.


def match(
    query: tf.RaggedTensor, document: tf.RaggedTensor, idf: tf.Tensor, mean_length: float
) -> tf.Tensor:
    """Returns `FEATURES` for each row, [rows, 4]. `idf` has a weight for each of `query.values`.

    Over the distinct words w of the query, each f times among the document's n words:

        bm25     = sum idf(w) f (K1 + 1) / (f + K1 (1 - B + B n / mean_length))
        coverage = (sum of idf(w) where f > 0) / sum idf(w)

    `prefix_coverage` compares only the start of each word, and `length` is n.
    """
    rows, count = rows_of(query), query.nrows()
    words = tf.concat([query.values, document.values], 0)
    owners = tf.concat([rows, rows_of(document)], 0)

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, rows, count)

    def occurrences(words: tf.Tensor) -> list[tf.Tensor]:
        """Counts each word of `query` in its own row, and in the same row of `document`."""
        pairs, ids = tf.unique(tf.unique(words, tf.int64).idx * count + owners)
        in_query, in_document = tf.split(ids, [tf.size(rows), -1])
        sums = (
            tf.math.unsorted_segment_sum(tf.ones_like(part, tf.float32), part, tf.size(pairs))
            for part in (in_query, in_document)
        )
        return [tf.gather(counts, in_query) for counts in sums]

    repeats, frequencies = occurrences(words)
    _, prefix_frequencies = occurrences(tf.strings.substr(words, 0, _PREFIX, unit="UTF8_CHAR"))
    weights, length = idf / repeats, tf.cast(document.row_lengths(), tf.float32)
    saturation = K1 * (1 - B + B * tf.gather(length, rows) / mean_length)
    bm25 = total(weights * frequencies * (K1 + 1) / (frequencies + saturation))
    coverages = [
        tf.math.divide_no_nan(total(weights * tf.sign(frequency)), total(weights))
        for frequency in (frequencies, prefix_frequencies)
    ]
    return tf.stack([bm25, *coverages, length], 1)
