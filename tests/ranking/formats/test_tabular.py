"""CSV, TSV, Parquet and DataFrames, as people save them."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategy_utils.errors import InputError, UsageError
from strategy_utils.ranking.data import read_lists
from strategy_utils.ranking.formats import frames, lines

ROWS = [
    ["qid", "label", "price", "f10", "f2", "shop", "title"],
    ["a", "2", "0.5", "1", "", "7", 'A 27" screen, used'],
    ["b", "1", "1e-3", "0", "6", "north", "two\nlines"],
    ["a", "0", "-3", "1", "4", "", "café; bar"],
]
ROLES = {"categorical_columns": ("shop",), "text_columns": ("title",)}
quick = settings(derandomize=True, database=None, deadline=None, max_examples=80)


def written(rows=ROWS, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return stream.getvalue().encode()


CLEAN = written()


@pytest.fixture
def write(tmp_path):
    def write(data, name="data"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return write


def features(lists):
    return np.concatenate(list(lists.chunks()))


def cells(lists, name):
    return [cell.decode() for cell in lists.strings[name]]


def assert_clean(lists):
    assert [name.lower() for name, _ in lists.schema.named] == ["f2", "f10", "price"]
    np.testing.assert_array_equal(features(lists), ([[np.nan, 1, 0.5], [4, 1, -3], [6, 0, 1e-3]]))
    assert (lists.query_ids, lists.sizes.tolist()) == (["a", "b"], [2, 1])
    assert (lists.labels.tolist(), lists.positions.tolist()) == ([2, 0, 1], [0, 2, 1])
    assert cells(lists, "shop") == ["7", "", "north"]
    assert cells(lists, "title") == ['A 27" screen, used', "café; bar", "two\nlines"]


SPELLINGS = {
    "clean": CLEAN,
    "tabs": written(delimiter="\t"),
    "semicolons": written(delimiter=";"),
    "bars": written(delimiter="|"),
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "utf-16": written(delimiter="\t").decode().encode("utf-16"),
    "crlf": written(lineterminator="\r\n"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "letter case": written([[name.upper() for name in ROWS[0]], *ROWS[1:]]),
    "column order": written([row[::-1] for row in ROWS]),
    "blank rows": b"\n" + written([*ROWS[:2], [], [""] * 7, [" "], *ROWS[2:], [""] * 3]),
    "no final newline": CLEAN.rstrip(),
    "spaces": written([[f" {cell} " for cell in row] for row in ROWS]),
    "spaces around quotes": CLEAN.replace(b',"A', b', "A').replace(b'used"', b'used" '),
    "empty last column": written([[*row, ""] for row in ROWS]),
    "a mark after each row": written([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "a bare quote": written(delimiter="\t").replace(
        b'"A 27"" screen, used"', b'A 27" screen, used'
    ),
    "words for numbers": CLEAN.replace(b"0.5,1,,", b"0.5,TRUE,#N/A,").replace(b"3,0,", b"3,False,"),
    "ids as floats": CLEAN.replace(b",7,", b",7.0,"),
    "gzip": gzip.compress(CLEAN, mtime=0),
}


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize("data", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_give_the_clean_result(write, caplog, monkeypatch, data, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes + 1)
    assert_clean(read_lists(write(data), **ROLES))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (b"Clicks, March 3: all shops\n\n" + CLEAN, "the header is in row 3"),
        (b"sep=;\n" + written(delimiter=";"), "the header is in row 2"),
        (written([[n or "", *row] for n, row in enumerate(ROWS)]), "column 1 has no name"),
        *(
            (written([[n or name, *row] for n, row in enumerate(ROWS)]), "is pandas's index")
            for name in ("Unnamed: 0", "__index_level_0__")
        ),
    ],
)
def test_a_title_or_an_index_is_left_out_with_a_warning(write, caplog, data, warning):
    assert_clean(read_lists(write(data), **ROLES))
    assert warning in caplog.text


def test_a_row_of_sums_is_named(write, caplog):
    read_lists(write(CLEAN + b"Total,3,-2.5,2,10,,\n"), **ROLES)
    assert "row 5 is read as the query 'Total'" in caplog.text


def test_rows_without_a_query_that_form_a_list_are_named(write, caplog):
    assert read_lists(write(b"qid,label,f\n1,0,2\nNULL,1,1\nNULL,0,3\n")).sizes.tolist() == [1, 2]
    assert "row 3: the rows with the query 'NULL' form one list" in caplog.text


def test_rows_that_a_stray_quote_takes_in_are_named(write, caplog):
    data = b'qid\tlabel\ttitle\n1\t1\t"Best TV\n1\t0\tlamp\n2\t1\tMonitor 27"\n'
    read_lists(write(data), text_columns=("title",))
    assert "row 2: a quoted cell runs over 3 lines that each look like a row" in caplog.text


def typed():
    return pl.read_csv(CLEAN)


def test_parquet_and_dataframes_give_the_clean_result(write, tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "CHUNK_CELLS", 14)
    monkeypatch.setattr(frames, "_ROWS_TO_DECODE", 2)
    frame = typed().cast({"f10": pl.Boolean, "shop": pl.Categorical, "f2": pl.Int8})
    frame.write_parquet(path := tmp_path / "table[1]")
    zipped = write(gzip.compress(path.read_bytes()))
    nullable = pd.read_csv(io.BytesIO(CLEAN)).convert_dtypes().astype({"shop": "category"})
    for source in (path, zipped, frame, frame.lazy(), pd.read_csv(io.BytesIO(CLEAN)), nullable):
        assert_clean(read_lists(source, **ROLES))


def test_a_list_of_numbers_is_a_vector_and_one_of_words_is_text():
    columns = {"qid": [1, 1, 1], "label": [0, 1, 2], "tags": [["a", "b"], [], None]}
    vectors = [[1.0, 2.0], None, [3.0, 4.0]]
    for frame in (
        pl.DataFrame(columns | {"v": vectors}),
        pl.DataFrame(columns | {"v": vectors}).cast({"v": pl.Array(pl.Float32, 2)}),
        pd.DataFrame(columns | {"v": [v and np.array(v) for v in vectors]}),
    ):
        lists = read_lists(frame, text_columns=("tags",))
        np.testing.assert_array_equal(features(lists), [[1, 2], [np.nan, np.nan], [3, 4]])
        assert (lists.schema.named, cells(lists, "tags")) == ((("v", 2),), ["a b", "", ""])


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([[1.0], [1.0, 2.0]], "row 1, column 'x': the list has 2 numbers"),
        ([datetime.date(2020, 1, 1)] * 2, "it holds Date, not numbers.*--ignore_columns=x"),
        ([{"a": 1}] * 2, "it holds Struct"),
        ([1.0, np.inf], "row 1: feature 'x' is inf"),
    ],
)
def test_a_column_that_is_no_feature_is_refused(column, cause):
    with pytest.raises(InputError, match=cause):
        read_lists(pl.DataFrame({"qid": [1, 1], "label": [0, 1], "x": column}))


def test_a_folder_of_partitions_is_read_without_its_markers(tmp_path, caplog):
    for (query,), part in typed().partition_by("qid", as_dict=True, include_key=False).items():
        (folder := tmp_path / f"day=3/qid={query}").mkdir(parents=True)
        part.write_parquet(folder / "part-0.snappy.parquet")
        for name in ("_SUCCESS", "_committed_17", "_started_17", ".part-0.snappy.parquet.crc"):
            (folder / name).write_text('{"added": ["part-0"]}')
    clean = read_lists(typed(), **ROLES)
    for source in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/**", f"{tmp_path}/*/*/*"):
        assert read_lists(source, **ROLES).digest == clean.digest
    assert "partition column 'day' is left out" in caplog.text
    by_day = read_lists(tmp_path, text_columns=("title", "shop"), categorical_columns=("day",))
    assert cells(by_day, "day") == ["3"] * 3


def test_the_items_of_a_list_of_tags_stay_whole():
    frame = pl.DataFrame({"qid": 1, "label": 0, "tags": [["Washington, D.C.", "c++"], [], None]})
    lists = read_lists(frame, tag_columns=("tags",))
    assert cells(lists, "tags") == ["Washington  D.C.|c++", "", ""]


@pytest.mark.parametrize(("kind", "cause"), [("zip", "a zip archive"), ("gztar", "a tar archive")])
def test_an_archive_is_refused_as_one(tmp_path, kind, cause):
    (tmp_path / "table.csv").write_bytes(CLEAN)
    path = shutil.make_archive(str(tmp_path / "packed"), kind, tmp_path, "table.csv")
    with pytest.raises(InputError, match=f"is {cause}.* unpacked"):
        read_lists(path, **ROLES)


def test_a_backslash_escapes_a_quote_as_in_spark_but_may_also_end_a_cell(write):
    expected = {
        r'"a \"b\", c"': 'a "b", c',
        r'"27\""': '27"',
        r'"[\"a\",\"b\\\"c\"]"': r'["a","b\"c"]',
        r'"C:\"': "C:\\",
        r'"a\"", b"': r"a\", b",
    }
    data = "".join(f"1,{cell},0\n" for cell in expected)
    lists = read_lists(write(f"qid,title,label\n{data}".encode()), text_columns=("title",))
    assert cells(lists, "title") == list(expected.values())


def test_names_that_differ_only_in_case_are_matched_exactly(write):
    path = write(b"qid,label,Label,id,ID\n1,1,x,d1,5\n")
    lists = read_lists(path, id_column="id", categorical_columns=("Label",))
    assert (lists.schema.named, cells(lists, "Label")) == ((("ID", 1),), ["x"])
    assert list(lists.document_ids()) == ["d1"]
    assert read_lists(path, ignore_columns=("id", "Label")).schema.named == (("ID", 1),)
    with pytest.raises(InputError, match="has no column 'Id'"):
        read_lists(path, id_column="Id")


def test_a_cut_parquet_file_is_refused(tmp_path):
    typed().write_parquet(path := tmp_path / "table")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="table cannot be read as Parquet"):
        read_lists(path)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            b'a,1,"0,5",1,1,7,t',
            ", column 'price': '0,5' is not a number. Write decimals with a point",
        ),
        (b'a,1,"1,234.5",1,1,7,t', ", column 'price': .*no mark between thousands"),
        (b"a,1,0,5,1,1,7,t", ": it has 8 cells, and the header has 7"),
        (b"a,1,0.5", ": it has 3 cells"),
        (b"a,1,$3,1,1,7,t", ", column 'price': .*--categorical_columns=price"),
        (b"a,1,inf,1,1,7,t", ": feature 'price' is inf"),
        (b",1,1,1,1,7,t", ", column 'qid': the cell is empty"),
        (b"a,,1,1,1,7,t", ", column 'label': the value is missing"),
        (b"a,good,1,1,1,7,t", ", column 'label': 'good' is not a number"),
        (b"a,-1,1,1,1,7,t", ": the label -1 is negative"),
        (b"a,1,1,1,1,7,caf\xe9", ": the byte 0xe9 is not UTF-8"),
        (b'a,1,1,1,1,7,"cut', ": a quote opens a cell and is never closed"),
    ],
)
def test_a_broken_row_is_refused_with_its_place_and_cause(write, row, cause):
    path = write(CLEAN.replace(b"two\n", b"") + b"\n" + row + b"\n")
    with pytest.raises(InputError, match=f"^{re.escape(path)}, row 6{cause}"):
        read_lists(path, **ROLES)


@pytest.mark.parametrize(
    ("data", "roles", "cause"),
    [
        (CLEAN, {"text_columns": ()}, "row 2, column 'title': .* --text_columns=title"),
        (CLEAN, {"query_column": "query"}, "no column 'query', which --query_column names"),
        (CLEAN, {"text_columns": ("titel",)}, "Did you mean 'title'"),
        (CLEAN, {"ignore_columns": ("prise",)}, "'prise', which --ignore_columns names"),
        (CLEAN, {"position_column": "rank"}, "'rank', which --position_column names"),
        (CLEAN, {"position_column": "price"}, "row 2: the position is 0.5"),
        (CLEAN, {"weight_column": "price"}, "row 4: the weight is -3"),
        (CLEAN, {"weight_column": "Label"}, "--label_column and again by --weight_column"),
        (CLEAN, {"query_column": "label"}, "--query_column and again by --label_column"),
        (CLEAN.replace(b"f10", b"f2 "), {}, "the column 'f2' twice"),
        (b'"qid" "label" "x"\n"1" 7 1 0.5\n', {}, "spaces between its cells, as R's write.table"),
        (b"qid label x\n7 1 0.5\n", {}, "spaces between its cells"),
        (b'"qid","label","shop","title"\n"1",7,1,"a","b"\n', {}, "set row.names = FALSE"),
        (bz2.compress(CLEAN), {}, "is compressed with bzip2"),
        (lzma.compress(CLEAN), {}, "is compressed with xz"),
        (written(ROWS[1:]), {}, "no column 'qid'"),
        (written(ROWS[:1]), {}, "no documents"),
        (b"1 qid:1 1:2\n", {}, "LETOR text, which cannot hold the column 'shop'"),
    ],
)
def test_roles_that_do_not_fit_are_refused(write, data, roles, cause):
    with pytest.raises(UsageError, match=cause):
        read_lists(write(data), **ROLES | roles)


def test_columns_with_roles_are_no_features(write):
    roles = {"weight_column": "f10", "position_column": "p", "id_column": "shop"}
    data = written([[*row, p] for row, p in zip(ROWS, ["p", 1, 5000, 0], strict=True)])
    lists = read_lists(write(data), **roles, ignore_columns=("title", "f2"))
    assert (lists.schema.named, lists.strings) == ((("price", 1),), {})
    assert (lists.weights.tolist(), lists.shown.tolist()) == ([1, 1, 0], [1, 0, 1000])
    assert list(lists.document_ids()) == ["7", "doc-3", "north"]


def test_files_are_matched_by_name_and_must_agree(write):
    first = write(written(ROWS[:3]), "a")
    header = [name.title() for name in ROWS[0]]
    assert_clean(read_lists(f"{first},{write(written([header[::-1], ROWS[3][::-1]]))}", **ROLES))
    fewer = write(written([row[:2] + row[3:] for row in ROWS]))
    for paths in (f"{first},{fewer}", f"{fewer},{first}"):
        with pytest.raises(InputError, match=r"Only one of .* has the column 'price'"):
            read_lists(paths, **ROLES)


def test_a_models_columns_are_required_and_others_left_out(write, caplog):
    schema = read_lists(write(CLEAN), **ROLES).schema
    assert_clean(read_lists(typed().with_columns(note=pl.lit("x")), schema=schema))
    assert "never saw 'note'" in caplog.text
    unlabelled = read_lists(typed().drop("label"), schema=schema, require_labels=False)
    assert unlabelled.labels.tolist() == [0, 0, 0]
    for name in ("price", "shop", "label"):
        with pytest.raises(InputError, match=f"no column '{name}'"):
            read_lists(typed().drop(name), schema=schema)


def test_a_table_may_hold_the_features_of_letor_text(write, caplog):
    text = read_lists(write(b"1 qid:1 1:2 2:3\n0 qid:1 2:4\n"))
    table = write(b"custom_features_2,qid,label,Custom_Features_1\n3,1,1,2\n4,1,0,\n")
    assert read_lists(table, schema=text.schema).digest == read_lists(table).digest == text.digest
    read_lists(write(b"qid,label,custom_features_1\n1,1,2\n"), schema=text.schema)
    assert "lacks the model's custom_features_2: taken as 0" in caplog.text
    with pytest.raises(InputError, match="none of the model's features"):
        read_lists(write(b"qid,label,x\n1,1,2\n"), schema=text.schema)


def test_the_digest_covers_text_weights_and_positions():
    frame = typed().with_columns(w=1, p=1)
    changes = [{}, {"w": 2}, {"p": 2}, {"shop": pl.lit("x")}, {"title": pl.lit("x")}]
    roles = ROLES | {"weight_column": "w", "position_column": "p"}
    assert len({read_lists(frame.with_columns(**c), **roles).digest for c in changes}) == 5


def read_bytes(data, **roles):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.csv").write_bytes(data)
        return read_lists(f"{folder}/data.csv", **roles)


@quick
@given(
    st.lists(st.tuples(*[st.text('a1 ,;\t|"\n#:é', max_size=6)] * 2), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(2, 100),
)
def test_what_the_csv_module_writes_is_read_exactly(texts, mark, quoting, block_bytes):
    rows = [["first", "qid", "label", "last"], *([a, 1, 0, b] for a, b in texts)]
    with mock.patch.object(lines, "BLOCK_BYTES", block_bytes):
        data = written(rows, delimiter=mark, quoting=quoting)
        lists = read_bytes(data, text_columns=("first", "last"))
    read = zip(cells(lists, "first"), cells(lists, "last"), strict=True)
    assert list(read) == [(a.strip(), b.strip()) for a, b in texts]


@settings(quick, max_examples=200)
@given(st.integers(0, len(CLEAN)), st.integers(0, 5), st.binary(max_size=3) | st.just(b'"'))
def test_a_damaged_table_never_crashes(place, removed, inserted):
    try:
        lists = read_bytes(CLEAN[:place] + inserted + CLEAN[place + removed :], **ROLES)
    except InputError as error:
        assert "data.csv" in str(error)
    else:
        assert len(lists.labels) == len(features(lists)) == len(cells(lists, "title"))
