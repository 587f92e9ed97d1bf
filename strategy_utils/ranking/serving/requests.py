"""Parses a SavedModel's requests, by core TensorFlow operations that match `read_lists`.

`tf.io.parse_example` needs each feature's kind beforehand, and hides the names that it was not
asked for. These take a number as float or int64 alike, and notice a misspelt name.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.formats import protos
from strategy_utils.ranking.schema import TAG_SEPARATORS, Schema

_KINDS = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}


class Documents(NamedTuple):
    """Holds raw features: float64 [N, columns], and cells [N] for each of the `strings`."""

    numbers: tf.Tensor
    cells: list[tf.Tensor]


def split_lists(serialized: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Splits [B] ELWCs into [N] tf.Examples with their contexts, their places [N, 2] and a mask."""
    counts, (examples, context) = _decode(serialized, "ExampleList", ["examples", "context"])
    mask = tf.sequence_mask(counts[:, 0])
    places = tf.where(mask)
    # Joining serialised messages merges them.
    return tf.gather(context[:, 0], places[:, 0]) + tf.gather_nd(examples, places), places, mask


def features_in(schema: Schema, columns: np.ndarray) -> dict[str, int]:
    """Returns the name and width of each numeric feature that is among `columns`."""
    chosen = set(columns.tolist())
    return {name: len(span) for name, span in schema.spans.items() if span[0] in chosen}


def parse_documents(serialized: tf.Tensor, schema: Schema, columns: np.ndarray) -> Documents:
    """Parses the numeric `columns` and the strings of [N] tf.Examples."""
    widths = features_in(schema, columns)
    by_name, defaults = _by_name(serialized, widths, schema)
    names, sizes = np.array(list(widths), object), np.array(list(widths.values()), np.int64)
    blocks = [tf.zeros([tf.size(serialized), 0], tf.float64)]
    for width in np.unique(sizes).tolist():  # Features of one width are decoded together.
        indices = np.flatnonzero(sizes == width)
        features, fallbacks = (tf.gather(part, indices, axis=1) for part in (by_name, defaults))
        blocks.append(_numbers(features, fallbacks, names[indices].tolist(), width))
    order = np.argsort(np.argsort(np.repeat(sizes, sizes), kind="stable"))
    cells = _cells(by_name[:, len(widths) :], schema) if schema.strings else []
    return Documents(check_finite(tf.gather(tf.concat(blocks, 1), order, axis=1)), cells)


def check_finite(numbers: tf.Tensor) -> tf.Tensor:
    """Returns `numbers` as float64, and asserts that none is infinite."""
    numbers = tf.cast(numbers, tf.float64)
    return _assert_empty(numbers[tf.math.is_inf(numbers)], "A feature is infinite:", numbers)


def _by_name(
    serialized: tf.Tensor, widths: dict[str, int], schema: Schema
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns two tensors of [examples, names], for the names in `widths` and then `strings`.

    The first holds the serialised `Feature`, or "" if that is absent or a single float. The second
    holds that float, or else what stands for no value.
    """
    count, expected = tf.size(serialized), [*widths, *schema.strings]
    entries, owners = serialized, tf.range(count)
    for message, field in (("Merged", "features"), ("Features", "entries")):
        counts, (inner,) = _decode(entries, message, [field])
        places = tf.where(tf.sequence_mask(counts[:, 0]))
        entries, owners = tf.gather_nd(inner, places), tf.gather(owners, places[:, 0])
    columns, floats = _single_floats(entries, widths)
    is_float = columns >= 0
    others = tf.where(~is_float)
    _, decoded = _decode(tf.gather_nd(entries, others), "Entry", ["name", "feature"])
    names, features = (part[:, 0] for part in decoded)
    columns = tf.tensor_scatter_nd_update(columns, others, _places(names, expected))
    features = tf.tensor_scatter_nd_update(tf.fill(tf.shape(entries), ""), others, features)

    cells = tf.where(columns >= 0, owners * len(expected) + columns, -1)
    lasts = tf.math.unsorted_segment_max(tf.range(tf.size(cells)), cells, count * len(expected))
    lasts = tf.reshape(tf.maximum(lasts, -1), [count, len(expected)])
    check = _check_names(names, tf.gather_nd(owners, others), lasts < 0, expected, schema)
    named = dict(schema.named)
    absent = np.array([np.nan if name in named else 0.0 for name in expected])
    with tf.control_dependencies([check]):
        floats = tf.cast(_gather_or_default(floats, lasts, 0.0), tf.float64)
        defaults = tf.where(_gather_or_default(is_float, lasts, False), floats, absent)
        return _gather_or_default(features, lasts, ""), defaults


def _single_floats(entries: tf.Tensor, widths: dict[str, int]) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each entry's place in `widths` and its value if it is one float, or else place -1.

    Decoding every entry is slow. Such an entry is known by all its bytes but the float's four.
    """
    feature = tf.train.Feature(float_list=tf.train.FloatList(value=[0.0])).SerializeToString()
    heads = {
        protos.Entry(name=name, feature=feature).SerializeToString()[:-4]: place
        for place, (name, width) in enumerate(widths.items())
        if width == 1
    }
    cuts = tf.maximum(tf.strings.length(entries) - 4, 0)
    head_places = _places(tf.strings.substr(entries, tf.zeros_like(cuts), cuts), list(heads))
    tails = tf.strings.substr(entries, cuts, tf.fill(tf.shape(cuts), 4))
    floats = tf.io.decode_raw(tails, tf.float32, fixed_length=4)[:, 0]
    return _gather_or_default(tf.constant(list(heads.values()), tf.int32), head_places, -1), floats


def _check_names(
    names: tf.Tensor, owners: tf.Tensor, lacks: tf.Tensor, expected: list[str], schema: Schema
) -> tf.Operation:
    """Refuses an unknown name in an example that lacks one of `expected`.

    Args:
      names, owners: The name and the example of some entries, among which are all the unknown.
      lacks: Whether each example lacks each of `expected`.
    """
    accepted = [*expected, *dict(schema.features), schema.label, *schema.left_out]
    accepted += [name for _, name in schema.roles]
    is_unknown = _places(names, list(dict.fromkeys(accepted))) < 0
    is_suspect = is_unknown & tf.gather(tf.reduce_any(lacks, 1), owners)
    if schema.selected:
        is_suspect &= ~tf.strings.regex_full_match(names, re.escape(schema.prefix) + r"\d+")
    suspects = tf.where(is_suspect)[:, 0]
    lacking = tf.where(tf.gather(lacks, tf.gather(owners, suspects[:1])))[:, 1]
    return tf.debugging.Assert(
        tf.size(suspects) == 0,
        [
            "A document lacks these features, and has those that the model does not know. Rename "
            "them, or send an empty list for a value that is missing:",
            tf.gather(expected, lacking),
            tf.unique(tf.gather(names, suspects)).y,
        ],
        summarize=8,
    )


def _places(strings: tf.Tensor, choices: Sequence[str | bytes]) -> tf.Tensor:
    """Returns the place of each of `strings` among distinct `choices`, or -1."""
    places = tf.unique(tf.concat([tf.constant(choices, tf.string), strings], 0)).idx[len(choices) :]
    return tf.where(places < len(choices), places, -1)


def _gather_or_default(values: tf.Tensor, places: tf.Tensor, default: str | float) -> tf.Tensor:
    """Returns `values` at `places`, and `default` where a place is -1."""
    return tf.gather(tf.concat([tf.constant([default], values.dtype), values], 0), places + 1)


def _numbers(features: tf.Tensor, defaults: tf.Tensor, names: list[str], width: int) -> tf.Tensor:
    """Decodes [N, names] features into [N, names * width]. An empty list leaves its default."""
    places = tf.where(features != "")
    counts, (_, floats, integers) = _values(tf.gather_nd(features, places))
    lengths = counts[1] + counts[2]
    is_wrong = (counts[0] > 0) | ((lengths != 0) & (lengths != width))
    wrong = tf.gather(names, tf.gather_nd(places[:, 1], tf.where(is_wrong)))
    floats, integers = (
        tf.pad(tf.cast(part, tf.float64), [[0, 0], [0, width]])[:, :width]
        for part in (floats, integers)
    )
    rows = tf.tile(defaults[:, :, None], [1, 1, width])
    values = tf.where(lengths[:, None] > 0, floats + integers, tf.gather_nd(rows, places))
    rows = tf.tensor_scatter_nd_update(rows, places, values)
    rows = tf.reshape(rows, [tf.shape(features)[0], len(names) * width])
    return _assert_empty(wrong, f"These features must each hold {width} float or int64:", rows)


def _cells(features: tf.Tensor, schema: Schema) -> list[tf.Tensor]:
    """Returns cells [N] for each of the schema's `strings`. Values are joined as in a table."""
    names = list(schema.strings)
    is_tags = [name in schema.tag_columns for name in names]
    counts, (words, _, integers) = _values(tf.reshape(features, [-1]))
    of_words, of_integers = (tf.where(tf.sequence_mask(counts[kind])) for kind in (0, 2))
    digits = tf.strings.as_string(tf.gather_nd(integers, of_integers))
    items = tf.concat([tf.gather_nd(words, of_words), digits], 0)
    owners = tf.concat([of_words, of_integers], 0)[:, 0]
    is_whole_tag = tf.gather(is_tags, owners % len(names)) & (tf.gather(counts[0], owners) > 1)
    items = tf.where(is_whole_tag, tf.strings.regex_replace(items, TAG_SEPARATORS, " "), items)
    as_tags, as_words = (
        tf.reshape(
            tf.strings.unsorted_segment_join(items, owners, tf.size(features), separator),
            tf.shape(features),
        )
        for separator in "| "
    )
    # The first of several tags, such as "[new]", must not open a list.
    as_tags = tf.where(tf.reshape(counts[0] > 1, tf.shape(features)), "|" + as_tags, as_tags)
    wrong = tf.gather(names, tf.where(counts[1] > 0)[:, 0] % len(names))
    message = "These features must hold bytes or int64, not floats:"
    return tf.unstack(
        _assert_empty(wrong, message, tf.where(is_tags, as_tags, as_words)), len(names), 1
    )


def _values(features: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Returns, for each of `_KINDS`, the value counts and padded values of [N] `Feature`s."""
    counts, values = [], []
    for kind, lists in zip(_KINDS, _decode(features, "Feature", list(_KINDS))[1], strict=True):
        count, (of_kind,) = _decode(lists[:, 0], kind, ["value"], _KINDS[kind])
        counts.append(count[:, 0])
        values.append(of_kind)
    return counts, values


def _assert_empty(wrong: tf.Tensor, message: str, result: tf.Tensor) -> tf.Tensor:
    """Returns `result`, after an assertion that fails with `message` if `wrong` holds anything."""
    with tf.control_dependencies([tf.debugging.Assert(tf.size(wrong) == 0, [message, wrong])]):
        return tf.identity(result)


def _decode(
    serialized: tf.Tensor, message: str, fields: list[str], dtype: tf.DType = tf.string
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Decodes [N] messages into each field's count [N, fields] and values [N, at least 1]."""
    counts, values = tf.io.decode_proto(
        tf.concat([serialized, [""]], 0),  # With no message, the values would have no column.
        message_type=f"{protos.PACKAGE}.{message}",
        field_names=fields,
        output_types=[dtype] * len(fields),
        descriptor_source=b"bytes://" + protos.DESCRIPTORS,
    )
    return counts[:-1], [of_field[:-1] for of_field in values]
