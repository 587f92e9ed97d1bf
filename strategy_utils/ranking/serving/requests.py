"""Parsers for a SavedModel's signatures: core TensorFlow operations that match `read_lists`.

`tf.io.parse_example` needs each feature's kind beforehand, and hides the names that it was not
asked for. These take a number as float or int64 alike, and notice a misspelt name.
"""

import re
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.formats import protos
from strategy_utils.ranking.schema import TAG_SEPARATORS, Schema

_KINDS = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}


class Documents(NamedTuple):
    """Raw features: float64 [N, columns], and cells [N] for each of the schema's `strings`."""

    numbers: tf.Tensor
    cells: list[tf.Tensor]


def split_lists(serialized: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The [N] tf.Examples of [B] ELWCs with their contexts, their places [N, 2], and the mask."""
    counts, (examples, context) = _decode(serialized, "ExampleList", ["examples", "context"])
    mask = tf.sequence_mask(counts[:, 0])
    places = tf.where(mask)
    # Joining serialised messages merges them.
    return tf.gather(context[:, 0], places[:, 0]) + tf.gather_nd(examples, places), places, mask


def features_in(schema: Schema, columns: np.ndarray) -> dict[str, int]:
    """The name and width of each numeric feature that is among `columns`."""
    chosen = set(columns.tolist())
    return {name: len(span) for name, span in schema.spans.items() if span[0] in chosen}


def parse_documents(serialized: tf.Tensor, schema: Schema, columns: np.ndarray) -> Documents:
    """The numeric `columns` and the strings of [N] tf.Examples."""
    widths, named = features_in(schema, columns), dict(schema.named)
    found = _by_name(serialized, [*widths, *schema.strings], schema)
    names, sizes = np.array(list(widths), object), np.array(list(widths.values()), np.int64)
    blocks = [tf.zeros([tf.size(serialized), 0], tf.float64)]
    for width in np.unique(sizes).tolist():  # Features of one width are decoded together.
        own = np.flatnonzero(sizes == width)
        absent = np.array([np.nan if name in named else 0.0 for name in names[own]])
        blocks.append(_numbers(tf.gather(found, own, axis=1), names[own], width, absent))
    order = np.argsort(np.argsort(np.repeat(sizes, sizes), kind="stable"))
    cells = [
        _cell(found[:, place], name, name in schema.tag_columns)
        for place, name in enumerate(schema.strings, len(widths))
    ]
    return Documents(finite(tf.gather(tf.concat(blocks, 1), order, axis=1)), cells)


def finite(numbers: tf.Tensor) -> tf.Tensor:
    """As float64. An infinity is an error."""
    numbers = tf.cast(numbers, tf.float64)
    return _unless(numbers[tf.math.is_inf(numbers)], "A feature is infinite:", numbers)


def _by_name(serialized: tf.Tensor, expected: list[str], schema: Schema) -> tf.Tensor:
    """Each example's serialised `Feature` of each expected name, or "": [N, len(expected)].

    An example that lacks one while it has an unknown one is an error.
    """
    count = tf.size(serialized)
    entries, owners = serialized, tf.range(count)
    for message, field in (("Merged", "features"), ("Features", "entries")):
        counts, (inner,) = _decode(entries, message, [field])
        places = tf.where(tf.sequence_mask(counts[:, 0]))
        entries, owners = tf.gather_nd(inner, places), tf.gather(owners, places[:, 0])
    names, features = (part[:, 0] for part in _decode(entries, "Entry", ["name", "feature"])[1])
    others = [*dict(schema.features), schema.label, *(n for _, n in schema.roles), *schema.left_out]
    known = list(dict.fromkeys([*expected, *others]))
    numbers = tf.unique(tf.concat([known, names], 0)).idx[len(known) :]
    cells = tf.where(numbers < len(expected), owners * len(expected) + numbers, -1)
    lasts = tf.math.unsorted_segment_max(tf.range(tf.size(cells)), cells, count * len(expected))
    lasts = tf.reshape(tf.maximum(lasts, -1), [count, len(expected)])

    is_suspect = (numbers >= len(known)) & tf.gather(tf.reduce_any(lasts < 0, 1), owners)
    if schema.selected:
        is_suspect &= ~tf.strings.regex_full_match(names, re.escape(schema.prefix) + r"\d+")
    lacking = tf.where(tf.reduce_any(tf.gather(lasts, owners[is_suspect][:1]) < 0, 0))[:, 0]
    check = tf.debugging.Assert(
        ~tf.reduce_any(is_suspect),
        [
            "A document lacks these features, and has those that the model does not know. Rename "
            "them, or send an empty list for a value that is missing:",
            tf.gather(expected, lacking),
            tf.unique(names[is_suspect]).y,
        ],
        summarize=8,
    )
    with tf.control_dependencies([check]):
        return tf.gather(tf.concat([[""], features], 0), lasts + 1)


def _numbers(features: tf.Tensor, names: np.ndarray, width: int, absent: np.ndarray) -> tf.Tensor:
    """[N, len(names) * width] from [N, len(names)]. An empty list gives its feature's `absent`."""
    counts, (_, floats, integers) = _values(tf.reshape(features, [-1]))
    given = counts[1] + counts[2]
    is_wrong = (counts[0] > 0) | ((given != 0) & (given != width))
    wrong = tf.gather(names.tolist(), tf.where(is_wrong)[:, 0] % len(names))
    floats, integers = (
        tf.pad(tf.cast(part, tf.float64), [[0, 0], [0, width]])[:, :width]
        for part in (floats, integers)
    )
    defaults = tf.tile(absent, [tf.shape(features)[0]])
    values = tf.where(given[:, None] > 0, floats + integers, defaults[:, None])
    rows = tf.reshape(values, [tf.shape(features)[0], len(names) * width])
    return _unless(wrong, f"These features must each hold {width} float or int64:", rows)


def _cell(features: tf.Tensor, name: str, is_tags: bool) -> tf.Tensor:
    """[N] strings. Several values are joined as in a table's cell."""
    counts, (words, floats, integers) = _values(features)
    mask = tf.sequence_mask(counts[0], tf.shape(words)[1])
    digits_mask = tf.sequence_mask(counts[2], tf.shape(integers)[1])
    items = tf.concat([words[mask], tf.strings.as_string(integers[digits_mask])], 0)
    owners = tf.concat([tf.where(mask)[:, 0], tf.where(digits_mask)[:, 0]], 0)
    if is_tags:
        whole = tf.strings.regex_replace(items, TAG_SEPARATORS, " ")
        items = tf.where(tf.gather(counts[0], owners) > 1, whole, items)
    joined = tf.strings.unsorted_segment_join(
        items, owners, tf.size(features), separator="|" if is_tags else " "
    )
    wrong = floats[:, 0][counts[1] > 0]
    return _unless(wrong, f"The feature {name!r} must hold bytes or int64, not:", joined)


def _values(features: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """For each of `_KINDS`, how many values each of [N] `Feature`s has, and those, padded."""
    counts, values = [], []
    for kind, lists in zip(_KINDS, _decode(features, "Feature", list(_KINDS))[1], strict=True):
        count, (own,) = _decode(lists[:, 0], kind, ["value"], _KINDS[kind])
        counts.append(count[:, 0])
        values.append(own)
    return counts, values


def _unless(wrong: tf.Tensor, message: str, result: tf.Tensor) -> tf.Tensor:
    """`result`, if `wrong` is empty."""
    with tf.control_dependencies([tf.debugging.Assert(tf.size(wrong) == 0, [message, wrong])]):
        return tf.identity(result)


def _decode(
    serialized: tf.Tensor, message: str, fields: list[str], dtype: tf.DType = tf.string
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Of [N] messages: each field's count [N, fields], and its values [N, at least 1]."""
    counts, values = tf.io.decode_proto(
        tf.concat([serialized, [""]], 0),  # With no message, the values would have no column.
        message_type=f"{protos.PACKAGE}.{message}",
        field_names=fields,
        output_types=[dtype] * len(fields),
        descriptor_source=b"bytes://" + protos.DESCRIPTORS,
    )
    return counts[:-1], [own[:-1] for own in values]
