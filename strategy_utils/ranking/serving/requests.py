"""Parsers for a SavedModel's signatures: core TensorFlow operations that match `read_lists`.

Features outside the schema, the label among them, are ignored. A feature is sent as float, unless
the schema lists it among its `integers`; a categorical or text feature likewise as bytes.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.formats import protos
from strategy_utils.ranking.schema import Schema, listed


class Documents(NamedTuple):
    """Raw features: numbers [N, columns], and cells [N] for each of the schema's `strings`."""

    numbers: tf.Tensor
    cells: list[tf.Tensor]


def split_lists(serialized: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The [N] tf.Examples of [B] ELWCs with their contexts, their places [N, 2], and the mask."""
    counts, (examples, context) = _decode(serialized, "ExampleList", "examples", "context")
    mask = tf.sequence_mask(counts[:, 0])
    places = tf.where(mask)
    # Joining serialised messages merges them.
    return tf.gather(context[:, 0], places[:, 0]) + tf.gather_nd(examples, places), places, mask


def features_in(schema: Schema, columns: np.ndarray) -> dict[str, int]:
    """The name and width of each numeric feature that is among `columns`."""
    chosen = set(columns.tolist())
    return {name: len(span) for name, span in schema.spans.items() if span[0] in chosen}


def parse_documents(
    serialized: tf.Tensor, schema: Schema, columns: np.ndarray, requests: tf.Tensor | None = None
) -> Documents:
    """The numeric `columns` and the strings of [N] tf.Examples.

    `requests` numbers the request of each, if they are not all one. A request that has features,
    none of them the schema's, is an error.
    """
    integers, numeric = set(schema.integers), features_in(schema, columns)
    spec = {
        name: tf.io.FixedLenFeature(
            [width], tf.int64 if name in integers else tf.float32, default_value=[0] * width
        )
        for name, width in numeric.items()
    }
    spec |= {
        n: tf.io.VarLenFeature(tf.int64 if n in integers else tf.string) for n in schema.strings
    }
    parsed = tf.io.parse_example(serialized, spec)
    count = tf.size(serialized)
    parts = [tf.cast(parsed[name], tf.float32) for name in numeric]
    numbers = finite(tf.concat([tf.zeros([count, 0]), *parts], axis=1))
    cells = [_joined(parsed[name], count) for name in schema.strings]

    has_value = tf.reduce_any([tf.reduce_any(numbers != 0, 1), *(own != "" for own in cells)], 0)
    requests = tf.zeros([count], tf.int64) if requests is None else requests
    with tf.control_dependencies([_check_names(serialized, requests, has_value, schema)]):
        return Documents(tf.identity(numbers), cells)


def finite(numbers: tf.Tensor) -> tf.Tensor:
    """With 0 for NaN. An infinity is an error."""
    numbers = tf.where(tf.math.is_nan(numbers), 0.0, numbers)
    return tf.debugging.check_numerics(numbers, "A feature is infinite")


def _joined(feature: tf.SparseTensor, count: tf.Tensor) -> tf.Tensor:
    values = feature.values if feature.dtype == tf.string else tf.strings.as_string(feature.values)
    return tf.strings.unsorted_segment_join(values, feature.indices[:, 0], count, separator=" ")


def _check_names(
    serialized: tf.Tensor, requests: tf.Tensor, has_value: tf.Tensor, schema: Schema
) -> tf.Operation:
    """Reading names is slow, so only requests that gave no value at all are looked at."""
    total = tf.reduce_max(tf.concat([requests, [0]], 0)) + 1

    def any_in_request(flags: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        counts = tf.math.unsorted_segment_sum(tf.cast(flags, tf.int32), owners, total)
        return tf.gather(counts, owners) > 0

    is_suspect = ~any_in_request(has_value, requests)
    values, owners = serialized[is_suspect], requests[is_suspect]
    for message, field in (("Merged", "features"), ("Features", "entries"), ("Entry", "name")):
        counts, (inner,) = _decode(tf.concat([values, [""]], 0), message, field)  # Never none.
        places = tf.where(tf.sequence_mask(counts[:, 0]))
        values, owners = tf.gather_nd(inner, places), tf.gather(owners, places[:, 0])
    known = [*dict(schema.features), *schema.strings]
    expected = list(dict.fromkeys([*known, schema.label, *(name for _, name in schema.roles)]))
    places = tf.unique(tf.concat([expected, values], 0)).idx[len(expected) :]
    unknown = values[(places >= len(expected)) & ~any_in_request(places < len(known), owners)]
    cause = f"No feature of the request is known. The model has {listed(known, 8)}. Rename these:"
    return tf.debugging.Assert(tf.size(unknown) == 0, [cause, unknown], summarize=8)


def _decode(serialized: tf.Tensor, message: str, *fields: str) -> tuple[tf.Tensor, list[tf.Tensor]]:
    return tf.io.decode_proto(
        serialized,
        message_type=f"{protos.PACKAGE}.{message}",
        field_names=fields,
        output_types=[tf.string] * len(fields),
        descriptor_source=b"bytes://" + protos.DESCRIPTORS,
    )
