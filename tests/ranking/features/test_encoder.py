"""Vocabularies and BM25, against scikit-learn's counts."""

import unicodedata

import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from sklearn.feature_extraction.text import CountVectorizer

from strategy_utils import UsageError
from strategy_utils.ranking.data import lists as lists_module
from strategy_utils.ranking.data import read_lists
from strategy_utils.ranking.features.encoder import Encoder, FeatureSet
from strategy_utils.ranking.features.folding import fold
from strategy_utils.ranking.features.tokenizers import tokenize
from strategy_utils.ranking.features.vocabulary import Vocabulary
from strategy_utils.ranking.serving.exporter import input_names

pytestmark = pytest.mark.stack


@pytest.mark.parametrize(
    ("cell", "tokenizer", "tokens"),
    [
        ("Action|Sci-Fi", "words", ["action", "sci", "fi"]),
        ("L\u2019ÉTÉ\xa02024!", "words", ["l", "ete", "2024"]),
        ("L\u2019ÉTÉ\xa02024!", "lower_case_words", ["l", "été", "2024"]),
        ("Straße Łódź İzmir \ufb01n Lego™", "words", ["strasse", "lodz", "izmir", "fin", "lego"]),
        ("東京 tower", "words", ["東", "京", "tower"]),
        ("かがｶﾞ", "words", ["か", "か\u3099", "カ\u3099"]),
        ("C, C++ or c#? 1+1", "words", ["c", "cPP", "or", "cSHARP", "1", "1"]),
        (" ?", "words", []),
        ("3.0", "words", ["3"]),
        ("Sci-Fi| .NET ;new  York,,7.0", "tags", ["sci-fi", ".net", "new york", "7"]),
        ("c|C++|c#", "tags", ["c", "cPP", "cSHARP"]),
        ("", "tags", []),
        (" New York ", "category", ["New York"]),
        ("\u3000Aldra\xa0", "category", ["Aldra"]),
        ("7.0", "category", ["7"]),
        ("007", "category", ["007"]),
        ("TRUE", "category", ["true"]),
        ("", "category", [""]),
    ],
)
def test_tokens(cell, tokenizer, tokens):
    expected = [token.encode() for token in tokens]
    assert tokenize(tf.constant([cell, "x", cell]), tokenizer).to_list()[::2] == [expected] * 2


def test_every_unicode_form_and_case_of_a_letter_gives_one_word():
    letters = [c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "L"]
    forms = [[unicodedata.normalize(f, c) for c in letters] for f in ("NFC", "NFD", "NFKC")]
    forms += [letters, [c.upper() for c in letters]]
    first, *others = (fold(tf.constant(form)).numpy() for form in forms)
    for other in others:
        assert not [letters[place] for place in np.flatnonzero(first != other)]


def test_the_query_is_found_after_folding_or_named(caplog):
    titles = ["a b", "b c", "c d"] * 2
    frame = pl.DataFrame({"qid": [1, 1, 1, 2, 2, 2], "label": 0, "title": titles})

    def matches(queries, named=None):
        lists = read_lists(frame.with_columns(q=pl.Series(queries)), text_columns=("q", "title"))
        return FeatureSet.of(lists, named).matches

    assert matches(["thé", "Thé", "THE!"] * 2) == (("q", "title"),)
    assert matches(titles, "Q") == (("q", "title"),)
    assert "No text is matched" not in caplog.text
    assert matches(titles) == ()
    assert "No text is matched, because none of q, title" in caplog.text
    with pytest.raises(UsageError, match="named in --text_columns"):
        matches(titles, "query")


def test_rare_values_have_no_row_and_earlier_ones_keep_theirs(monkeypatch):
    monkeypatch.setattr(lists_module, "CHUNK_CELLS", 64)

    def vocabulary(cells, earlier=None):
        frame = pl.DataFrame({"t": cells}).with_columns(qid=1, label=0)
        return (earlier or Vocabulary("words")).extend_to(
            read_lists(frame, text_columns=("t",)), "t"
        )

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


def test_a_column_without_a_word_is_encoded():
    frame = pl.DataFrame({"qid": [0, 0, 1, 1], "label": [0, 1, 0, 1], "text": ["", "?", "", "!"]})
    lists = read_lists(frame, text_columns=("text",))
    encoder = Encoder(FeatureSet.of(lists))
    assert [table.lookup(tf.constant(["", "a"])).numpy().tolist() for table in encoder.tables] == [
        [0, 0]
    ]


def test_a_signature_keeps_the_names_that_it_can():
    columns = ["a b", "a_b", "a.b", "Age", "2nd", "class", "名", "größe"]
    assert input_names(columns) == [
        "a_b_",
        "a_b",
        "a_b__",
        "Age",
        "arg_2nd",
        "arg_class",
        "u540d",
        "gr__e",
    ]
