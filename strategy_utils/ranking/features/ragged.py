"""Provides ragged operations that keep an export small."""

import tensorflow as tf


def rows_of(tokens: tf.RaggedTensor) -> tf.Tensor:
    """Returns `tokens.value_rowids()`, in far fewer operations to trace, save and load."""
    return tf.searchsorted(
        tokens.row_splits[1:], tf.range(tf.size(tokens.values, tf.int64)), "right", tf.int64
    )
