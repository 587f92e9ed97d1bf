"""Vocabularies and BM25, against scikit-learn's counts."""

import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from sklearn.feature_extraction.text import CountVectorizer

from strategy_utils.ranking.data import lists as lists_module
from strategy_utils.ranking.data import read_lists
from strategy_utils.ranking.features.encoder import Encoder, FeatureSet
from strategy_utils.ranking.features.vocabulary import Vocabulary, tokenize
from strategy_utils.ranking.serving.exporter import input_names

pytestmark = pytest.mark.stack


@pytest.mark.parametrize(
    ("cell", "is_text", "tokens"),
    [
        ("Action|Sci-Fi", True, ["action", "sci", "fi"]),
        ("L\u2019ÉTÉ\xa02024!", True, ["l", "été", "2024"]),
        ("東京 tower", True, ["東", "京", "tower"]),
        (" ?", True, []),
        (" New York ", False, ["New York"]),
        ("\u3000Aldra\xa0", False, ["Aldra"]),
        ("3.0", True, ["3"]),
        ("7.0", False, ["7"]),
        ("007", False, ["007"]),
        ("TRUE", False, ["true"]),
        ("", False, [""]),
    ],
)
def test_tokens(cell, is_text, tokens):
    expected = [token.encode() for token in tokens]
    assert tokenize(tf.constant([cell, "x", cell]), is_text).to_list()[::2] == [expected] * 2


def test_rare_values_have_no_row_and_earlier_ones_keep_theirs(monkeypatch):
    monkeypatch.setattr(lists_module, "CHUNK_CELLS", 64)

    def vocabulary(cells, earlier=None):
        frame = pl.DataFrame({"t": cells}).with_columns(qid=1, label=0)
        return Vocabulary.of(read_lists(frame, text_columns=("t",)), "t", earlier)

    today = vocabulary(["b rare rare", "a", "c b", "c", "", "c a"])
    assert (today.tokens.tolist(), today.counts.tolist()) == ([b"c", b"a", b"b"], [3, 2, 2])
    tomorrow = vocabulary(["new b"] * 4 + ["once"], today)
    assert tomorrow.tokens.tolist() == [b"c", b"a", b"b", b"new"]
    assert (tomorrow.counts.tolist(), tomorrow.documents, tomorrow.length) == ([3, 2, 6, 4], 11, 18)


def test_the_query_is_matched_against_the_document_as_bm25_does():
    random = np.random.default_rng(0)

    def texts(count, longest):
        sizes = random.integers(longest, size=count)
        return [" ".join(f"w{n}" for n in random.zipf(1.5, size) % 500) for size in sizes]

    queries, documents = np.repeat(texts(20, 6), 5), texts(100, 30)
    frame = pl.DataFrame({"qid": np.arange(100) // 5, "label": 0, "d": documents, "q": queries})
    lists = read_lists(frame, text_columns=("d", "q"))
    features = FeatureSet.of(lists)
    assert features.matches == (("q", "d"),)
    bm25, coverage, _, length = next(Encoder(features).encode(lists).chunks()).T

    words = CountVectorizer().fit([*queries, *documents])
    asked, found = words.transform(queries).toarray() > 0, words.transform(documents).toarray()
    having, sizes = np.maximum((found > 0).sum(0), 1), found.sum(1, keepdims=True)
    weights = asked * np.log(1 + (100 - having + 0.5) / (having + 0.5))
    terms = weights * found * 2.2 / (found + 1.2 * (0.25 + 0.75 * sizes / sizes.mean()))
    np.testing.assert_allclose(bm25, terms.sum(1), rtol=1e-5)
    covered = (weights * (found > 0)).sum(1) / np.maximum(weights.sum(1), 1e-9)
    np.testing.assert_allclose(coverage, covered, rtol=1e-5)
    np.testing.assert_array_equal(length, sizes[:, 0])


def test_a_signature_keeps_the_names_that_it_can():
    columns = ["a b", "a_b", "a.b", "Age", "2nd", "class", "名"]
    assert input_names(columns) == ["a_b_", "a_b", "a_b__", "Age", "arg_2nd", "arg_class", "arg__"]
