"""Text made the same whatever its case, accents and Unicode form, by core TensorFlow operations.

TensorFlow cannot normalise Unicode, so an export holds a table of what each character becomes.
"""

import functools
import re
import unicodedata

import numpy as np
import tensorflow as tf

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
    """Strings [N] in lower case, decomposed, and without accents."""
    is_ascii = tf.strings.regex_full_match(cells, "[[:ascii:]]*")
    others = tf.where(~is_ascii)
    characters = tf.strings.unicode_decode(tf.gather_nd(cells, others), "UTF-8")
    changed, splits, replacements = map(tf.constant, _table())
    codes = characters.values
    places = tf.minimum(tf.searchsorted(changed, codes), tf.size(changed) - 1)
    # A character that the table lacks stands for itself, after the table's own.
    is_changed = tf.gather(changed, places) == codes
    starts = tf.where(
        is_changed, tf.gather(splits, places), tf.size(replacements) + tf.range(tf.size(codes))
    )
    stops = tf.where(is_changed, tf.gather(splits, places + 1), starts + 1)
    picks = tf.ragged.range(starts, stops)
    folded = tf.RaggedTensor.from_row_splits(
        tf.gather(tf.concat([replacements, codes], 0), picks.values),
        tf.gather(picks.row_splits, characters.row_splits),
        validate=False,
    )
    encoded = tf.strings.unicode_encode(folded, "UTF-8")
    return tf.tensor_scatter_nd_update(tf.strings.lower(cells), others, encoded)


@functools.cache
def _table() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The code points that change, where each one's replacement starts, and those end to end."""
    table = {code: own for code in _CODE_POINTS if (own := _folded(chr(code))) != chr(code)}
    splits = np.cumsum([0, *map(len, table.values())], dtype=np.int32)
    replacements = np.array(list(map(ord, "".join(table.values()))), np.int32)
    return np.array(list(table), np.int32), splits, replacements


def _folded(character: str) -> str:
    # A sign such as the trade mark must not turn into letters that join the word before it.
    is_sign = unicodedata.category(character) == "So"
    text = unicodedata.normalize("NFD" if is_sign else "NFKD", character).casefold()
    return _OPTIONAL.sub("", unicodedata.normalize("NFD", text)).translate(_PLAIN_LETTERS)
