"""Generated data is read back exactly, and damaged data is read or refused, but never crashes."""

import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategy_utils.errors import InputError
from strategy_utils.ranking.data import Lists, read_lists
from strategy_utils.ranking.formats import lines
from tests.ranking.data.writers import example_list, write_records

quick = settings(derandomize=True, database=None, deadline=None, max_examples=80)

floats = st.floats(allow_nan=False, allow_infinity=False, width=32)
documents = st.lists(
    st.tuples(
        st.integers(0, 4),
        st.integers(0, 3),
        st.dictionaries(st.integers(0, 9), floats, min_size=1, max_size=5),
    ),
    min_size=1,
    max_size=10,
)


def read_bytes(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").write_bytes(data)
        return read_lists(f"{folder}/data")


def read_records(records):
    with tempfile.TemporaryDirectory() as folder:
        return read_lists(write_records(f"{folder}/data", records))


def grouped(documents):
    """The places of each query's documents."""
    places = {}
    for place, (_, query, _) in enumerate(documents):
        places.setdefault(query, []).append(place)
    return list(places.values())


def expected(documents):
    indices = [index for *_, features in documents for index in features]
    columns = range(min(*indices, 1), max(indices) + 1)
    groups = grouped(documents)
    ordered = [documents[place] for group in groups for place in group]
    rows = [[features.get(index, 0) for index in columns] for *_, features in ordered]
    return Lists.from_arrays(rows, [label for label, *_ in ordered], list(map(len, groups)))


@quick
@given(
    documents,
    st.sampled_from([" ", "\t", " \t "]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n", " # é 1:2\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin-1"]),
    st.integers(1, 300),
)
def test_text_is_read_exactly_at_any_block_size(documents, space, end, encoding, block_bytes):
    text = end.join(
        space.join([f"{label}", f"qid:q{query}", *(f"{i}:{v!r}" for i, v in features.items())])
        for label, query, features in documents
    )
    with mock.patch.object(lines, "BLOCK_BYTES", block_bytes):
        lists = read_bytes(text.encode(encoding))
    assert lists.digest == expected(documents).digest
    assert lists.positions.tolist() == [place for group in grouped(documents) for place in group]


@quick
@given(st.integers(0, 20), st.sampled_from([b"\n", b"\r\n", b"\n\n"]), st.integers(1, 60))
def test_errors_name_the_right_line_at_any_block_size(before, end, block_bytes):
    number = before * end.count(b"\n") + 1
    with (
        mock.patch.object(lines, "BLOCK_BYTES", block_bytes),
        pytest.raises(InputError, match=f"line {number}: "),
    ):
        read_bytes((b"1 qid:1 1:2" + end) * before + b"1 qid:1 1:x" + end)


@settings(quick, max_examples=250)
@given(st.text("0123456789+-.eE:,_x ", min_size=1, max_size=6))
def test_a_value_is_read_as_python_reads_it_or_refused(value):
    line = f"1 qid:1 1:{value}\n".encode()
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *", value) and abs(float(value)) < 3e38:
        assert next(read_bytes(line).chunks()).item() == float(value)
    elif not re.search(r" \+?\d+:", value):
        with pytest.raises(InputError, match="line 1: "):
            read_bytes(line)


def assert_sound_or_refused(read, data):
    try:
        lists = read(data)
    except InputError as error:
        assert "data" in str(error)  # The file's name.
    else:
        assert lists.sizes.sum() == len(lists.labels) == sum(map(len, lists.chunks()))
        assert not any(np.isinf(chunk).any() for chunk in lists.chunks())


@settings(quick, max_examples=200)
@given(st.integers(0, 50), st.integers(0, 5), st.binary(max_size=4))
def test_damaged_text_never_crashes(place, removed, inserted):
    text = b"2 qid:7 1:0.5 2:NULL #docid = a\n0 qid:8 1:3e2 3:4\n"
    assert_sound_or_refused(read_bytes, text[:place] + inserted + text[place + removed :])


@pytest.mark.stack
@quick
@given(documents)
def test_elwc_is_read_exactly(documents):
    def example(label, _, features):
        return {"utility": label} | {
            f"custom_features_{index}": int(value) if value in range(9) else value
            for index, value in features.items()
        }

    records = [
        example_list(example(*documents[place]) for place in group) for group in grouped(documents)
    ]
    assert read_records(records).digest == expected(documents).digest


@pytest.mark.stack
@settings(quick, max_examples=200)
@given(st.integers(0, 90), st.binary(min_size=1, max_size=2))
def test_damaged_elwc_never_crashes(place, changed):
    record = example_list([{"utility": 1, "custom_features_1": 0.5}], {"user": [1.0, 2.0]})
    damaged = record[:place] + changed + record[place + len(changed) :]
    assert_sound_or_refused(read_records, [damaged])
