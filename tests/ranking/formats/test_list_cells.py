"""A cell that holds a list gives the tags of a Parquet list, whichever program wrote it."""

import json
import unicodedata

import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from strategy_utils import ranking
from strategy_utils.errors import InputError
from strategy_utils.ranking.data import read_lists
from strategy_utils.ranking.features.tokenizers import tokenize
from tests.ranking.data import writers

pytestmark = pytest.mark.stack


def postgresql(tags):
    """The rule of "Array Input and Output Syntax" in its manual."""

    def item(tag):
        if tag and tag.upper() != "NULL" and not set(tag) & set('{},"\\ \t\n\r\v\f'):
            return tag
        return '"' + tag.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "{" + ",".join(map(item, tags)) + "}"


WRITERS = {
    "JSON": json.dumps,
    "compact JSON": lambda tags: json.dumps(tags, ensure_ascii=False, separators=(",", ":")),
    "indented JSON": lambda tags: json.dumps(tags, indent=2),
    "list": str,
    "tuple": lambda tags: str(tuple(tags)),
    "NumPy": lambda tags: str(np.array(tags)),
    "NumPy's repr": lambda tags: repr(np.array(tags, object)),
    "NumPy's scalars": lambda tags: str(list(np.array(tags))),
    "polars": lambda tags: str(pl.Series(tags, dtype=pl.String)),
    "PostgreSQL": postgresql,
}


def read(cells):
    frame = pl.DataFrame({"tags": cells}).with_columns(qid=1, label=0)
    return list(read_lists(frame, tag_columns=("tags",)).strings["tags"])


def tags_of(cells):
    tokens = tokenize(tf.constant(read(cells)), "tags_or_list").to_list()
    return [[token.decode() for token in row] for row in tokens]


def test_any_tags_in_any_notation_equal_a_parquet_list():
    lists = []
    pieces = [*"abnux1,;|'\"\\[]{}() é東😀\xa0\u200b\t", "null", "NULL", "None", "u00e9", "', '"]
    tags = st.lists(st.sampled_from(pieces), max_size=5).map("".join)

    @settings(derandomize=True, database=None, deadline=None, max_examples=400)
    @given(st.lists(tags, max_size=6))
    def collect(tags):
        lists.append(tags)

    collect()
    for name, write in WRITERS.items():
        # PostgreSQL's {'a'} is also a Python set, and is read as that.
        chosen = [t for t in lists if not (write(t).startswith("{'") and write(t).endswith("'}"))]
        cells = list(map(write, chosen))
        for cell, actual, expected in zip(cells, tags_of(cells), tags_of(chosen), strict=True):
            assert actual == expected, (name, cell)


def test_the_tags_of_cells_as_they_are_met():
    expected = {
        """["Washington, D.C.", "27\\" screen", "caf\\u00e9", "\\ud83d\\ude00", null]""": [
            *("washington d.c.", '27" screen', "cafe", "😀")
        ],
        """['a', "it's", None, nan, u'b']""": ["a", "it's", "b"],
        "['a' 'b'\n 'c']": ["a", "b", "c"],
        "['a',\xa0'b,\xa0c']": ["a", "b c"],
        "[ 1 20]": ["1", "20"],
        "[1.  2.5]": ["1", "2.5"],
        "[np.int64(3), np.int64(4)]": ["3", "4"],
        "array(['a', 'b'], dtype='<U1')": ["a", "b"],
        "{'a', 'b'}": ["a", "b"],
        "{'a'}": ["a"],
        "(1,)": ["1"],
        "set()": [],
        """{None,'90s,"a, b",NULL,"NULL"}""": ["none", "'90s", "a b", "null"],
        '["27" screen", "a, b"]': ['27" screen', "a b"],
        "[science fiction, drama]": ["science fiction", "drama"],
        "['wait ... what']": ["wait ... what"],
        # These are no lists.
        "(no genres listed)": ["(no genres listed)"],
        "(2001)": ["(2001)"],
        "[new]|red|[sale]": ["[new]", "red", "[sale]"],
        "a\\u0041,'b'": ["a\\u0041", "'b'"],
    }
    assert dict(zip(expected, tags_of(list(expected)), strict=True)) == expected
    assert tags_of([["[a]"], ["['a", "b']"]]) == [["[a]"], ["['a", "b']"]]
    assert read(["[]", "{}"]) == [b"", b""]  # So they count as missing.


@pytest.mark.parametrize(
    "cell",
    [
        "['a', 'b",
        "{a,b",
        "[['a'], ['b']]",
        "[('a', 1)]",
        '[{"id": 1, "name": "a"}]',
        "{'a': 1}",
        str(np.arange(2000)),
        "['a', 'b', ...]",
        '["a", "b", … "z"]',
        str(pl.Series(["a"] * 50)),
        str(pl.Series(["a" * 50])),
    ],
)
def test_a_list_that_cannot_be_read_whole_is_refused(cell):
    with pytest.raises(InputError, match=r"row 1: in the column 'tags', .* is cut short"):
        read(["a", cell])
    with pytest.raises(tf.errors.InvalidArgumentError, match="is cut short"):
        tokenize(tf.constant(["a", cell]), "tags_or_list")


def test_a_category_is_the_same_in_every_unicode_form():
    random = np.random.default_rng(0)
    pieces = [*"aEệÅÅ한がﬁ²", "\u0302", "\u0323", "\u0301", "\u05b4"]
    cells = ["".join(random.choice(pieces, 4)) for _ in range(500)]
    tokens = tokenize(tf.constant([*map(str.encode, cells), b"\xff"]), "decomposed_category")
    expected = [unicodedata.normalize("NFD", cell).encode() for cell in cells]
    assert tokens.values.numpy().tolist() == [*expected, b"\xff"]


@pytest.mark.slow
def test_a_table_as_people_save_it_goes_from_training_to_an_export(tmp_path, caplog):
    """It has lists in its cells, counts for labels, the columns id and ID, and repeated rows."""
    random = np.random.default_rng(0)
    choices = ["[new]", "salt, pepper", "it's", "café"]
    lists = [random.permutation(choices)[:2].tolist() for _ in range(200)]
    table = pl.DataFrame(
        {
            "qid": np.arange(200) // 5,
            "label": [250 * ("salt, pepper" in tags) for tags in lists],
            "id": [f"d{row % 5 % 4}" for row in range(200)],
            "ID": random.integers(2, size=200),
            "Id": random.integers(2, size=200),
            "brand": random.choice(["Škoda", "Fiat"], 200),
            "tags": list(map(str, lists)),
        }
    )
    table.write_csv(path := tmp_path / "table.csv")
    flags = {"id_column": "id", "categorical_columns": "brand", "tag_columns": "tags"}
    model = tmp_path / "model"
    ranking.train(
        model_dir=model,
        train_input_pattern=path,
        convert_labels_to_binary=True,
        **flags,
        num_epochs=8,
        learning_rate=0.03,
    )
    report = ranking.evaluate(model, path)
    assert report["ndcg_10"] == pytest.approx(1 - report["queries_without_relevant"] / 40)

    expected = ranking.predict(model, table.with_columns(tags=pl.Series(lists)))
    signatures = tf.saved_model.load(str(model / "export/latest_model")).signatures
    inputs = {"ID": tf.cast(table["ID"].to_numpy(), tf.float32)}
    inputs["Id_"] = tf.cast(table["Id"].to_numpy(), tf.float32)
    inputs["brand"] = tf.constant([unicodedata.normalize("NFD", b) for b in table["brand"]])
    for write in WRITERS.values():
        served = signatures["columns"](**inputs, tags=tf.constant(list(map(write, lists))))
        np.testing.assert_allclose(served["outputs"], expected, atol=1e-5)
    rows = [
        {"ID": row["ID"], "Id": row["Id"], "brand": row["brand"].encode()}
        | {"tags": [tag.encode() for tag in tags]}
        for row, tags in zip(table.iter_rows(named=True), lists, strict=True)
    ]
    served = signatures["serving_default"](inputs=tf.constant(list(map(writers.example, rows))))
    np.testing.assert_allclose(served["outputs"], expected, atol=1e-5)
    records = writers.write_records(tmp_path / "elwc", [writers.example_list(rows)])
    np.testing.assert_allclose(ranking.predict(model, records), expected, atol=1e-5)
    with pytest.raises(InputError, match="has no column 'ID'"):
        ranking.predict(model, table.drop("ID", "Id"))

    ranking.predict(model, path, output=tmp_path / "run.txt", output_format="trec")
    run = [line.split() for line in (tmp_path / "run.txt").read_text().splitlines()]
    best = table.with_columns(score=expected).group_by("qid", "id").agg(pl.max("score"))
    assert len(run) == 160
    assert {(int(line[0]), line[2]): float(line[4]) for line in run} == pytest.approx(
        {(query, document): score for query, document, score in best.iter_rows()}, abs=1e-4
    )
    assert "40 rows repeat a document" in caplog.text
