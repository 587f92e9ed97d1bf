"""Normalises text's case, accents and Unicode form, by core TensorFlow operations.

TensorFlow cannot normalise Unicode, so an export holds a table of what each character becomes.
"""

import functools
import re
import unicodedata
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from strategy_utils.ranking.features.ragged import rows_of

# The marks that writers often leave out: accents, Hebrew and Arabic vowels, and selectors of a
# glyph. With them goes the soft hyphen. The marks of Indic scripts, Thai and kana are letters.
_OPTIONAL = re.compile(
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7"
    "\u064b-\u0655\u0670\ufe00-\ufe0f\xad]"
)
# Letters that Unicode does not take apart.
_PLAIN_LETTERS = str.maketrans(
    {
        "æ": "ae",
        "œ": "oe",
        "ø": "o",
        "ł": "l",
        "đ": "d",
        "ð": "d",
        "þ": "th",
        "ħ": "h",
        "\u0131": "i",
    }
)
_CODE_POINTS = (*range(0x3400), *range(0xA000, 0x20000), *range(0x2F800, 0x2FA20))  # No plain Han.


def fold(cells: tf.Tensor) -> tf.Tensor:
    """Returns strings [N] in lower case, decomposed, and without accents."""
    others = tf.where(~tf.strings.regex_full_match(cells, "[[:ascii:]]*"))
    folded = tf.strings.unicode_encode(
        _replace_characters(tf.gather_nd(cells, others), _fold_character), "UTF-8"
    )
    return tf.tensor_scatter_nd_update(tf.strings.lower(cells), others, folded)


def decompose(cells: tf.Tensor) -> tf.Tensor:
    """Returns strings [N] in Unicode's form NFD. Bytes that are not UTF-8 stay as they are."""
    is_text = tf.strings.unicode_transcode(cells, "UTF-8", "UTF-8") == cells
    others = tf.where(is_text & ~tf.strings.regex_full_match(cells, "[[:ascii:]]*"))
    characters = _replace_characters(tf.gather_nd(cells, others), _decompose_character)
    # The marks on one letter are sorted by their combining class.
    marks, classes = map(tf.constant, _combining_classes())
    codes = characters.values
    places = tf.minimum(tf.searchsorted(marks, codes), tf.size(marks) - 1)
    ranks = tf.where(tf.gather(marks, places) == codes, tf.gather(classes, places), 0)
    letters = tf.cumsum(tf.cast(ranks == 0, tf.int64)) + rows_of(characters)
    order = tf.math.top_k(-256 * letters - ranks, tf.size(codes)).indices
    decomposed = tf.strings.unicode_encode(characters.with_values(tf.gather(codes, order)), "UTF-8")
    return tf.tensor_scatter_nd_update(cells, others, decomposed)


def _replace_characters(cells: tf.Tensor, replace: Callable[[str], str]) -> tf.RaggedTensor:
    """Returns the code points of each of `cells`, with `replace` applied to each character."""
    characters = tf.strings.unicode_decode(cells, "UTF-8")
    changed, splits, replacements = map(tf.constant, _table(replace))
    codes = characters.values
    places = tf.minimum(tf.searchsorted(changed, codes), tf.size(changed) - 1)
    # A character that the table lacks stands for itself, after the table's own.
    is_changed = tf.gather(changed, places) == codes
    starts = tf.where(
        is_changed, tf.gather(splits, places), tf.size(replacements) + tf.range(tf.size(codes))
    )
    stops = tf.where(is_changed, tf.gather(splits, places + 1), starts + 1)
    picks = tf.ragged.range(starts, stops)
    return tf.RaggedTensor.from_row_splits(
        tf.gather(tf.concat([replacements, codes], 0), picks.values),
        tf.gather(picks.row_splits, characters.row_splits),
        validate=False,
    )


@functools.cache
def _table(replace: Callable[[str], str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the code points that change, their replacements' row splits, and the replacements."""
    table = {code: text for code in _CODE_POINTS if (text := replace(chr(code))) != chr(code)}
    splits = np.cumsum([0, *map(len, table.values())], dtype=np.int32)
    replacements = np.array(list(map(ord, "".join(table.values()))), np.int32)
    return np.array(list(table), np.int32), splits, replacements


@functools.cache
def _combining_classes() -> tuple[np.ndarray, np.ndarray]:
    """Returns the code points of the combining marks, and the combining class of each."""
    marks = "".join(filter(unicodedata.combining, map(chr, _CODE_POINTS)))
    classes = np.array(list(map(unicodedata.combining, marks)), np.int64)
    return np.array(list(map(ord, marks)), np.int32), classes


def _decompose_character(character: str) -> str:
    return unicodedata.normalize("NFD", character)


def _fold_character(character: str) -> str:
    # A sign such as the trade mark must not turn into letters that join the word before it.
    is_sign = unicodedata.category(character) == "So"
    text = unicodedata.normalize("NFD" if is_sign else "NFKD", character).casefold()
    return _OPTIONAL.sub("", unicodedata.normalize("NFD", text)).translate(_PLAIN_LETTERS)
