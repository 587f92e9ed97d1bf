"""Extracts the items of a cell that holds a list, by core TensorFlow operations."""

import re

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.features.ragged import rows_of
from strategy_utils.ranking.formats import list_cells
from strategy_utils.ranking.schema import TAG_SEPARATORS

# Unicode keeps these two code points for a program's own use.
_ITEM_END, _AROUND_CODE = "\uffff", "\ufffe"
_BACKSLASH = r"\\x5c"
_HEX = "[0-9a-fA-F]"
_CODE = (
    rf"\\u([dD][89abAB]{_HEX}{{2}})\\u([dD][c-fC-F]{_HEX}{{2}})"
    rf"|\\u({_HEX}{{4}})|\\U(00{_HEX}{{6}})|\\x({_HEX}{{2}})"
)


def with_bars(cells: tf.Tensor) -> tf.Tensor:
    """Rewrites each list among strings [N] with bars between its items, as Parquet's are read."""
    items, is_list = tf.fill(tf.shape(cells), ""), tf.zeros_like(cells, tf.bool)
    for notation in reversed(list_cells.NOTATIONS):
        matches = tf.strings.regex_full_match(cells, notation.cell)
        items = tf.where(matches, _items(tf.where(matches, cells, ""), notation), items)
        is_list |= matches
    is_broken = tf.strings.regex_full_match(cells, list_cells.MEANT_AS_LIST) & ~is_list
    is_broken |= tf.strings.regex_full_match(cells, list_cells.SHORTENED)
    message = [tf.gather(cells, tf.where(is_broken)[:1, 0]), list_cells.UNREADABLE]
    with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(is_broken), message)]):
        items = tf.strings.regex_replace(_unescape(items), TAG_SEPARATORS, " ")
    return tf.where(is_list, tf.strings.regex_replace(items, _ITEM_END, "|"), cells)


def _items(cells: tf.Tensor, notation: list_cells.Notation) -> tf.Tensor:
    """Returns each cell's items without their quotes, each followed by `_ITEM_END`."""
    inside = tf.strings.regex_replace(cells, notation.cell, r"\1")
    groups = "".join(rf"\{number + 1}" for number in range(re.compile(notation.item).groups))
    item = f"(?s)(?:{notation.item})(?:{notation.separator}|,?$)"
    items = tf.strings.regex_replace(inside, item, groups + _ITEM_END)
    return items if notation.has_escapes else tf.strings.regex_replace(items, r"\\", _BACKSLASH)


def _unescape(text: tf.Tensor) -> tf.Tensor:
    """Replaces the escapes of JSON, Python and PostgreSQL. Escaped white space becomes a space."""
    for escape, replacement in (
        (r"\\\\", _BACKSLASH),
        (r"""\\(["'/])""", r"\1"),
        (r"\\[fnrt]", " "),
        (r"\\b", "\b"),
        (_AROUND_CODE, r"\\ufffe"),
        (_CODE, _AROUND_CODE + r"\\\1\2\3\4\5" + _AROUND_CODE),
    ):
        text = tf.strings.regex_replace(text, escape, replacement)
    pieces = tf.strings.split(text, _AROUND_CODE)
    places = tf.where(tf.strings.regex_full_match(pieces.values, rf"\\{_HEX}+"))
    digits = tf.strings.regex_replace(tf.gather_nd(pieces.values, places), r"\\", "00000000")
    characters = _characters(tf.strings.substr(digits, -8, 8))
    values = tf.tensor_scatter_nd_update(pieces.values, places, characters)
    return tf.strings.unsorted_segment_join(values, rows_of(pieces), tf.size(text))


def _characters(digits: tf.Tensor) -> tf.Tensor:
    """Decodes strings of eight hexadecimal digits: a code point, or a surrogate pair."""
    ascii_codes = tf.cast(tf.io.decode_raw(digits, tf.uint8, fixed_length=8), tf.int32)
    values = tf.reshape(ascii_codes % 16 + ascii_codes // 64 * 9, [-1, 2, 4])
    high, low = tf.unstack(tf.reduce_sum(values * 16 ** np.arange(3, -1, -1), 2), axis=1)
    of_halves = 0x10000 + (high - 0xD800) * 0x400 + (low - 0xDC00)
    codes = tf.where(high >= 0xD800, of_halves, high % 0x100 * 0x10000 + low)
    return tf.strings.unicode_encode(codes[:, None], "UTF-8")
