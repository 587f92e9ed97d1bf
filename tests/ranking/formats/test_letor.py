import gzip
import re
import subprocess
import sys

import numpy as np
import pytest

from strategy_utils.errors import InputError, UsageError
from strategy_utils.ranking.data import Schema, collector, loading, read_lists
from strategy_utils.ranking.formats import lines

CLEAN = b"2 qid:7 1:0.5 2:0 3:-1.25\n0 qid:7 1:3 2:4 3:0\n1 qid:8 1:0 2:1e-3 3:6\n"
FEATURES = np.array([[0.5, 0, -1.25], [3, 4, 0], [0, 1e-3, 6]])
NO_QIDS = re.sub(rb" qid:\d", b"", CLEAN)
FROM_ZERO = re.sub(rb" (\d):", lambda match: b" %d:" % (int(match[1]) - 1), CLEAN)


def compress(data):
    """Without the time, which would give a parametrised test another name in each process."""
    return gzip.compress(data, mtime=0)


@pytest.fixture
def write(tmp_path):
    def write(data, name="data.txt"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return write


def features(lists):
    return np.concatenate(list(lists.chunks()))


def assert_clean(lists):
    np.testing.assert_array_equal(features(lists), FEATURES)
    assert lists.digest == lists.from_arrays(FEATURES, [2, 0, 1], [2, 1]).digest


SPELLINGS = {
    "clean": CLEAN,
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "joined files with boms": CLEAN.replace(b"\n1", b"\n\xef\xbb\xbf1"),
    "utf-16": CLEAN.decode().encode("utf-16"),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "tabs": CLEAN.replace(b" ", b"\t"),
    "spaces": b" " + CLEAN.replace(b" ", b"  ").replace(b"\n", b" \n\t"),
    "blank and comment lines": b"# a: b\n\n" + CLEAN.replace(b"\n", b"\n \n # 4:5\n"),
    "comments in any encoding": CLEAN.replace(b"\n", b"#caf\xe9 \x85\xff\x00 9:9\n"),
    "no final newline": CLEAN.rstrip(),
    "unsorted": CLEAN.replace(b"1:3 2:4", b"2:4 1:3"),
    "from zero": FROM_ZERO,
    "text qids": CLEAN.replace(b"qid:", "qid:é-".encode()),
    "sparse": re.sub(rb" \d:0(?=\s)", b"", CLEAN),
    "numbers": CLEAN.replace(b"2 q", b"+2.0 q").replace(b":0.5", b":+.5").replace(b":0 ", b":-0 "),
    "gzip": compress(CLEAN),
    "gzip members": compress(CLEAN[:30]) + gzip.compress(CLEAN[30:]),
}


@pytest.mark.parametrize("data", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_give_the_clean_result(write, caplog, data):
    assert_clean(read_lists(write(data)))
    assert not caplog.records


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1 qid:8 1:0.5 2", "cut short"),
        (b"1 qid:8 1:0.5 2:", "no value"),
        (b"1 qid:8 1: 0.5", "no value"),
        (b"1 qid:8 1:0.5 : 2:1", "index"),
        (b"1 qid:8 1:inf", "infinite"),
        (b"1 qid:8 1:-1e39", "infinite"),
        (b"1 qid:8 1:1.#INF 2:1", "not a finite number"),
        (b"1 qid:8 1:0,5", "decimals with a point"),
        (b"1,5 qid:8 1:1", "decimals with a point"),
        (b"1 qid:8 1:1_0", "not a number"),
        (b"1 qid:8 1:2:3 4", "not a number"),
        (b"1 qid:8 -1:2", "index"),
        (b"1 qid:8 1.0:2", "index"),
        (b"1 qid:8 20001:2", "limit of 20,000"),
        (b"1 qid:8 4000000000:2", "limit of 20,000"),
        (b"1 qid:8 " + b"9" * 30 + b":2", "limit"),
        (b"1 qid:8 1:21 qid:8 1:2", "out of place"),
        (b"1 qid: 1:2", "no value"),
        (b"1 qid:a#b 1:2", "starts a comment"),
        (b"1 1:2", "no qid"),
        (b"qid:8 1:2", "label is missing"),
        (b"NaN qid:8 1:2", "label is missing"),
        (b"-1 qid:8 1:2", "negative"),
        (b"128 qid:8 1:2", "overflows"),
        (b"label qid:8 1:2", "not a number"),
        (b"PK\x03\x04", "binary"),
        pytest.param(b"1 qid:8" + b" 1:2" * 1_100_000, "limit of 4 MiB", id="long line"),
    ],
)
def test_a_broken_line_is_refused_with_its_place_and_cause(write, line, cause):
    path = write(b"# header\n" + CLEAN + line + b"\n" + CLEAN)
    with pytest.raises(InputError, match=f"^{re.escape(path)}, line 5: .*{cause}"):
        read_lists(path)


def test_a_word_for_missing_is_missing_and_an_absent_index_is_0(write):
    lists = read_lists(write(b"1 qid:1 1:NULL 3:2\n0 qid:1 2:NaN\n"))
    np.testing.assert_array_equal(features(lists), [[np.nan, 0, 2], [0, np.nan, 0]])
    assert lists.batch([0])[0].tolist() == [[[0, 0, 2], [0, 0, 0]]]


def test_a_position_file_gives_each_documents_position(write, tmp_path):
    first, second, third = CLEAN.splitlines()
    write(b"\n".join([first, third, second]))
    write(b"0\n5\n1\n", "data.txt.position")
    assert read_lists(f"{tmp_path}/*").shown.tolist() == [0, 1, 5]
    write(b"0\n1\n", "data.txt.position")
    with pytest.raises(InputError, match="2 positions, for 3 documents"):
        read_lists(tmp_path)


def test_files_that_each_number_their_queries_afresh_need_a_scope(write, tmp_path):
    for day in "ab":
        write(b"".join(b"%d qid:%d 1:2\n" % (n % 2, n // 2) for n in range(8)), day)
    with pytest.raises(InputError, match=r"b numbers its queries .* --query_scope=file"):
        read_lists(tmp_path)
    assert read_lists(tmp_path, query_scope="all").sizes.tolist() == [4] * 4
    apart = read_lists(tmp_path, query_scope="file")
    assert (apart.sizes.tolist(), apart.query_ids[3:5]) == ([2] * 8, ["3", "0@2"])


def test_a_dense_file_cut_between_pairs_is_refused(write):
    cut = (CLEAN * 5).removesuffix(b" 3:6\n")
    with pytest.raises(InputError, match="line 15: the file seems cut short"):
        read_lists(write(cut))
    assert len(read_lists(write(cut + b"\n")).labels) == 15


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no documents"),
        (b"# nothing\n", "no documents"),
        (b"1 qid:1\n", "no numeric features"),
        (compress(CLEAN)[:-9], "gzip data is cut short"),
        (NO_QIDS, r"line 1: .* no .*data\.txt\.query"),
    ],
)
def test_an_unusable_file_is_refused(write, data, cause):
    with pytest.raises(InputError, match=cause):
        read_lists(write(data))


def test_a_list_above_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(collector, "MAX_LIST_SIZE", 3)
    with pytest.raises(InputError, match=r"line 5: .* limit of 3"):
        read_lists(write(CLEAN * 2))


def test_the_last_of_a_repeated_index_wins_with_one_warning(write, caplog, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1)
    assert_clean(read_lists(write(CLEAN.replace(b" 1:", b" 3:9 1:8 1:"))))
    assert len(caplog.messages) == 1
    assert "line 1: feature 1 is given more than once" in caplog.text


def test_scattered_rows_are_grouped_and_keep_their_places_and_ids(write):
    first, second, third = CLEAN.splitlines()
    lists = read_lists(write(b"\n".join([first, third + b" #docid = GX-1 inc = 1", second])))
    assert_clean(lists)
    assert lists.positions.tolist() == [0, 2, 1]
    assert list(lists.query_ids) == ["7", "8"]
    assert list(lists.document_ids()) == ["doc-1", "doc-3", "GX-1"]


@pytest.mark.parametrize(
    ("name", "side_name", "sizes"),
    [
        ("rank", "rank.query", b"2\n1\n"),
        ("rank.gz", "rank.query", b"\xef\xbb\xbf2\r\n\r\n1.0"),
        ("rank", "rank.group", b"2\n1\n"),
        ("rank.gz", "rank.query.gz", compress(b"2\n1\n")),
    ],
)
def test_side_files_give_the_sizes_and_are_not_data(write, tmp_path, name, side_name, sizes):
    write(compress(NO_QIDS) if name.endswith("gz") else NO_QIDS, name)
    write(sizes, side_name)
    assert_clean(read_lists(f"{tmp_path}/*"))


@pytest.mark.parametrize(
    ("data", "sizes", "cause"),
    [
        (NO_QIDS, b"2\n", "add up to 2, but .* has 3"),
        (NO_QIDS, b"2\n2\n", "add up to 4, but .* has 3"),
        (NO_QIDS, b"3\n0\n", r"query, line 2: '0' is not a list size"),
        (NO_QIDS, b"1.5\n", "not a list size"),
        (NO_QIDS, b"99999999999\n", "limit"),
        (CLEAN, b"1\n2\n", "line 2: .* disagree"),
    ],
)
def test_a_wrong_side_file_is_refused(write, data, sizes, cause):
    write(sizes, "data.txt.query")
    with pytest.raises(InputError, match=cause):
        read_lists(write(data))


@pytest.mark.parametrize(
    ("weights", "expected"), [(b"0.5\n2\n0\n", [0.5, 0, 2]), (b"3\r\n\r\n1e1", [3, 3, 10])]
)
def test_a_weight_file_has_one_for_each_document_or_list(write, tmp_path, weights, expected):
    first, second, third = CLEAN.splitlines()
    path = write(b"\n".join([first, third, second]))
    write(weights, "data.txt.weight")
    assert read_lists(f"{tmp_path}/*").weights.tolist() == expected
    assert read_lists(path, side_files=()).weights is None
    with pytest.raises(InputError, match=r"Only some of the documents .* have weights"):
        read_lists(f"{path},{write(CLEAN, 'more')}")


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (b"1\n", "1 weights, for 3 documents in 2 lists"),
        (b"1\n\n-2\n", "line 3: the weight is -2"),
        (b"1\n0,5\n", "line 2: the weight is missing or not a number"),
    ],
)
def test_a_wrong_weight_file_is_refused(write, weights, cause):
    write(weights, "data.txt.weight")
    with pytest.raises(InputError, match=cause):
        read_lists(write(CLEAN))


@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_one_high_index_takes_the_room_of_one_column(write, monkeypatch, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    lists = read_lists(write(CLEAN.replace(b"3:6", b"3:6 500:0 20000:1")))
    assert (lists.stored.tolist(), lists.spool.size) == ([0, 1, 2, 19999], 3 * 4 * 8)
    expected = np.pad(FEATURES, [(0, 0), (0, 19997)])
    expected[2, -1] = 1
    np.testing.assert_array_equal(lists.batch([0])[0][0], np.float32(expected[:2]))
    assert lists.digest == lists.from_arrays(expected, [2, 0, 1], [2, 1]).digest


def test_a_list_may_run_on_into_the_next_shard(write, tmp_path, caplog):
    first, rest = CLEAN.split(b"\n", 1)
    paths = write(first, "part-0"), write(compress(rest), "part-1")
    assert_clean(read_lists(f"{tmp_path}/part-*"))
    assert_clean(read_lists(", ".join(paths)))
    assert not caplog.records


def test_a_qid_shared_by_files_is_one_list_with_a_warning(write, caplog):
    lists = read_lists(f"{write(CLEAN, 'a')},{write(CLEAN, 'b')}")
    assert lists.sizes.tolist() == [4, 2]
    assert len(caplog.messages) == 1
    assert "'7' is in an earlier file" in caplog.text


def test_paths(write, tmp_path):
    path = write(CLEAN, "a,b[1].txt")
    assert_clean(read_lists(path))
    assert_clean(read_lists(f"{tmp_path}/a*,{tmp_path}/*.txt"))
    with pytest.raises(InputError, match=r"No file matches .*typo"):
        read_lists(f"{tmp_path}/a*,{tmp_path}/typo*")
    assert_clean(read_lists(tmp_path))


def test_a_schema_sets_the_columns(write):
    lists = read_lists(write(CLEAN), schema=Schema(count=5, first_index=0))
    np.testing.assert_array_equal(features(lists), np.pad(FEATURES, [(0, 0), (1, 1)]))
    with pytest.raises(InputError, match="line 1: the model never saw feature 3"):
        read_lists(write(CLEAN), schema=Schema(count=2))
    with pytest.raises(InputError, match="line 1: the model never saw feature 0"):
        read_lists(write(FROM_ZERO), schema=Schema(count=3))


@pytest.mark.parametrize("data", [CLEAN, FROM_ZERO, CLEAN.replace(b"3:6", b"5000000000:inf")])
def test_num_features_selects_the_first_features(write, data):
    lists = read_lists(write(data), num_features=2)
    np.testing.assert_array_equal(features(lists), FEATURES[:, :2])
    assert read_lists(write(data), schema=lists.schema).digest == lists.digest


def test_num_features_must_be_positive(write):
    with pytest.raises(UsageError, match="num_features is 0"):
        read_lists(write(CLEAN), num_features=0)


def test_labels_may_be_left_out_for_prediction(write):
    lists = read_lists(write(re.sub(rb"\d (?=qid)", b"", CLEAN)), require_labels=False)
    np.testing.assert_array_equal(features(lists), FEATURES)
    assert lists.labels.tolist() == [0, 0, 0]


def test_a_long_read_reports_progress(write, caplog, monkeypatch):
    monkeypatch.setattr(loading, "PROGRESS_SECONDS", 0)
    read_lists(write(CLEAN))
    assert "3 documents so far" in caplog.text


def test_local_text_is_read_without_tensorflow(write):
    program = (
        "import sys; from strategy_utils.ranking.data import read_lists;"
        "print(len(read_lists(sys.argv[1])), 'tensorflow' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, write(CLEAN)], text=True)
    assert output.split() == ["2", "False"]
