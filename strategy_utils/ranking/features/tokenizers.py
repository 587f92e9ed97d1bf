"""Defines the ways to divide a cell into tokens, under the names that exports store."""

import functools
from collections.abc import Callable

import tensorflow as tf

from strategy_utils.ranking.features.folding import decompose, fold
from strategy_utils.ranking.features.list_items import with_bars
from strategy_utils.ranking.schema import TAG_SEPARATORS

_SPACES = r"[\t-\r\x{85}\pZ]+"
_SPELLED_WITHOUT_SPACES = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]\pM*)"


def tokenize(cells: tf.Tensor, tokenizer: str) -> tf.RaggedTensor:
    """Returns the tokens of each of `cells`, by one of `_TOKENIZERS`."""
    return _tokenizer_function(tokenizer)(cells)


@functools.cache
def _tokenizer_function(tokenizer: str) -> Callable[[tf.Tensor], tf.RaggedTensor]:
    """Returns one `tf.function` for all columns, so that an export holds its tables once."""

    def tokens(cells: tf.Tensor) -> tf.RaggedTensor:
        distinct, places = tf.unique(cells)
        return tf.gather(_TOKENIZERS[tokenizer](_tidy(distinct)), places)

    return tf.function(tokens, [tf.TensorSpec([None], tf.string)], autograph=False)


def _tidy(values: tf.Tensor) -> tf.Tensor:
    """Strips cells and turns 7.0 into 7, as a table's reader does, so requests may be raw."""
    values = tf.strings.regex_replace(values, f"^{_SPACES}|{_SPACES}$", "")
    return tf.strings.regex_replace(values, r"^(-?\d+)\.0$", r"\1")


def _category(values: tf.Tensor) -> tf.RaggedTensor:
    """Makes each whole cell one token, spelled alike from any format: TRUE becomes true."""
    is_truth = tf.strings.regex_full_match(values, "(?i)true|false")
    values = tf.where(is_truth, tf.strings.lower(values), values)
    return tf.RaggedTensor.from_row_splits(values, tf.range(tf.size(values, tf.int64) + 1), False)


def _words(values: tf.Tensor) -> tf.RaggedTensor:
    return _split(_spell_signs(fold(values)))


def _tags(values: tf.Tensor) -> tf.RaggedTensor:
    text = tf.strings.regex_replace(_spell_signs(fold(values)), _SPACES, " ")
    tags = tf.strings.split(tf.strings.regex_replace(text, TAG_SEPARATORS, "|"), "|")
    tags = tags.with_values(_tidy(tags.values))
    return tf.ragged.boolean_mask(tags, tags.with_values(tags.values != ""))


def _spell_signs(folded: tf.Tensor) -> tf.Tensor:
    """Tells c++ and c# from c, with capitals, which folded text has not."""
    text = tf.strings.regex_replace(folded, r"\b([a-z])\+\+", r"\1PP")
    return tf.strings.regex_replace(text, r"\b([a-z])#", r"\1SHARP")


def _split(text: tf.Tensor) -> tf.RaggedTensor:
    text = tf.strings.regex_replace(text, r"[^\pL\pN\pM ]+", " ")
    return tf.strings.split(tf.strings.regex_replace(text, _SPELLED_WITHOUT_SPACES, r" \1 "))


_TOKENIZERS: dict[str, Callable[[tf.Tensor], tf.RaggedTensor]] = {
    "decomposed_category": lambda values: _category(decompose(values)),
    "words": _words,
    "tags_or_list": lambda values: _tags(with_bars(values)),
    "category": _category,  # Format 3's, as is the next.
    "tags": _tags,
    "lower_case_words": lambda values: _split(tf.strings.lower(values, "utf-8")),  # Format 2's.
}
