import gzip
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils.errors import InputError
from strategy_utils.ranking.data import Lists, Schema, read_lists
from strategy_utils.ranking.formats import elwc, tfrecords
from strategy_utils.ranking.serving.requests import parse_documents, split_lists
from tests.ranking.data.writers import (
    example,
    example_list,
    example_lists,
    write_elwc,
    write_records,
)

pytestmark = pytest.mark.stack

GOOD = example_list([{"utility": 1.0, "custom_features_1": 0.5, "vector": [1.0, 2.0]}])
RICH = [
    ([{"click": 2, "f2": 0.5, "age": 3, "title": b"a"}, {"click": 0.0, "f1": math.nan}], {}),
    ([{"click": 1, "f1": -1.5}], {"f3": 9.0, "user": [7.0, 8.0]}),
]
# None is missing. An absent feature is 0 if it is numbered.
RICH_FEATURES = [
    [0, 0.5, 0, 3, None, None],
    [None, 0, 0, None, None, None],
    [-1.5, 0, 9, None, 7, 8],
]
RICH_NAMES = {"label_feature": "click", "feature_prefix": "f"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def lists():
    rng = np.random.default_rng(0)
    return Lists.from_arrays(rng.normal(size=(9, 12)), rng.integers(3, size=9), [3, 1, 5])


@pytest.fixture
def rich(path):
    return write_records(path, [example_list(*parts) for parts in RICH])


def features(lists):
    return with_none(np.concatenate(list(lists.chunks())))


def with_none(rows):
    return np.where(np.isnan(rows), None, rows).tolist()


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_lists_survive_writing(path, lists, compression, monkeypatch):
    monkeypatch.setattr(elwc, "BLOCK_BYTES", 500)
    read = read_lists(write_elwc(path, lists, compression))
    assert (read.digest, read.schema) == (lists.digest, lists.schema)


def test_shards_hold_separate_lists(tmp_path, lists):
    for number, record in enumerate(example_lists(lists)):
        write_records(tmp_path / f"part-{number}", [record])
    read = read_lists(f"{tmp_path}/part-*")
    assert (read.digest, read.query_ids) == (lists.digest, ["1", "2", "3"])


def test_context_and_named_features_become_columns(rich, caplog):
    read = read_lists(rich, **RICH_NAMES)
    assert features(read) == RICH_FEATURES
    assert read.labels.tolist() == [2, 0, 1]
    assert read.schema == Schema(3, 1, (("age", 1), ("user", 2)), "f", "click")
    assert "'title' is left out" in caplog.text
    assert read_lists(rich, schema=read.schema).digest == read.digest


def test_num_features_leaves_named_features_out_with_a_warning(rich, caplog):
    read = read_lists(rich, num_features=2, **RICH_NAMES)
    assert features(read) == [row[:2] for row in RICH_FEATURES]
    assert "'user' is left out" in caplog.text


def test_text_reaches_named_columns_by_index(rich, tmp_path, caplog):
    read = read_lists(rich, **RICH_NAMES)
    text = tmp_path / "text"
    text.write_text("2 qid:1 2:.5 4:3\n0 qid:1\n1 qid:2 1:-1.5 3:9 5:7 6:8\n")
    assert read_lists(str(text), schema=read.schema).digest == read.digest
    assert "indices 4 to 6 are read as the model's age, user" in caplog.text


def test_what_is_absent_is_reported(path, caplog):
    schema = Schema(1, named=(("age", 1), ("vector", 2)))
    assert features(read_lists(write_records(path, [b"", GOOD]), schema=schema)) == [
        [0.5, None, 1, 2]
    ]
    assert "lacks the model's age" in caplog.text
    assert "no examples" in caplog.text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (example_list([{"relevance": 1.0}]), "label 'utility' is missing"),
        (example_list([{}]), "label 'utility' is missing"),
        (example_list([{"utility": -1}]), "negative"),
        (example_list([{"utility": b"1"}]), "one float or int64"),
        (example_list([{"utility": 1}], {"utility": 1}), "twice"),
        (example_list([{"utility": 1, "vector": [1.0, math.inf]}]), "'vector' is inf"),
        (example_list([{"utility": 1, "vector": 1.0}]), "1 values where 2"),
        (example_list([{"utility": 1, "custom_features_1": [1, 2]}]), "2 values where 1"),
        (example_list([{"utility": 1, "custom_features_1": b"1"}]), "holds text"),
        (example_list([{"utility": 1, "custom_features_99999999": 1}]), "limit"),
        (example_list([{"utility": 1, "wide": [0] * 20_000}]), "limit"),
        (example_list([{"utility": 1, "age": 1}], {"age": 2}), "'age' is given more than once"),
        (example({"utility": 1.0, "custom_features_1": 0.5}), "not an ExampleListWithContext"),
        (b"\xff\xff\xff", "not an ExampleListWithContext"),
        (b"\n\x00" * 100_001, "limit of 100,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_refused_with_its_place_and_cause(path, record, cause):
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}, record 2.*{cause}"):
        read_lists(write_records(path, [GOOD, record]))


@pytest.mark.parametrize(
    ("schema", "feature"),
    [(Schema(1), "the feature 'vector'"), (Schema(0, 1, (("vector", 2),)), "feature 1")],
)
def test_a_feature_the_model_never_saw_is_refused(path, schema, feature):
    with pytest.raises(InputError, match=f"record 1, example 1: the model never saw {feature}"):
        read_lists(write_records(path, [GOOD]), schema=schema)


def test_every_cut_and_every_changed_byte_is_refused(path):
    write_records(path, [GOOD, GOOD])
    whole = path.read_bytes()
    for place in range(len(whole) // 2 + 1, len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(InputError, match="record 2: the file is cut short"):
            read_lists(str(path))
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match="record 2: the record is corrupt"):
            read_lists(str(path))
    path.write_bytes(gzip.compress(whole)[:-4])
    with pytest.raises(InputError, match="cut short"):
        read_lists(str(path))


def test_a_record_above_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(tfrecords, "MAX_RECORD_BYTES", len(GOOD) - 1)
    with pytest.raises(InputError, match=r"record 1: .* above the limit"):
        read_lists(write_records(path, [GOOD]))


@pytest.mark.parametrize("length", [0x8B1F, 0x088B1F])
def test_a_record_length_that_looks_like_gzip_is_not_taken_for_it(path, length):
    padded = (
        example_list([{"utility": 1, "custom_features_1": 2, "text": b"x" * size}])
        for size in range(length - 120, length)
    )
    write_records(path, [next(record for record in padded if len(record) == length)])
    assert path.read_bytes().startswith(b"\x1f\x8b")
    assert features(read_lists(str(path))) == [[2]]


def test_paths_with_a_scheme_go_through_gfile(tmp_path, lists):
    folder = f"file://{tmp_path}"
    assert read_lists(write_elwc(f"{folder}/elwc", lists, "GZIP")).digest == lists.digest
    assert read_lists(write_elwc(f"{folder}/plain", lists)).digest == lists.digest
    (tmp_path / "rank").write_bytes(gzip.compress(b"1 1:2\n0 1:3\n"))
    (tmp_path / "rank.query").write_text("2\n")
    assert features(read_lists(f"{folder}/rank*")) == [[2], [3]]
    with pytest.raises(InputError, match="typo"):
        read_lists(f"{folder}/typo")


@pytest.mark.slow
def test_reading_leaves_tensorflow_free_to_be_configured(path, lists):
    program = (
        "import sys, tensorflow as tf; from strategy_utils.ranking.data import read_lists;"
        "read_lists(sys.argv[1]); cpu = tf.config.list_physical_devices('CPU')[0];"
        "tf.config.set_logical_device_configuration("
        "cpu, [tf.config.LogicalDeviceConfiguration()] * 2);"
        "print(len(tf.config.list_logical_devices('CPU')))"
    )
    command = [sys.executable, "-c", program, write_elwc(path, lists)]
    assert subprocess.check_output(command, text=True).strip() == "2"


def parse_examples(serialized, schema):
    return parse_documents(serialized, schema, np.arange(schema.width)).numbers


def test_serving_parsers_give_the_columns_of_read_lists(rich, tmp_path):
    read = read_lists(rich, **RICH_NAMES)
    signature = [tf.TensorSpec([None], tf.string)]
    module = tf.Module()
    module.split = tf.function(split_lists, signature)
    module.examples = tf.function(lambda x: parse_examples(x, read.schema), signature)
    tf.saved_model.save(module, os.fspath(tmp_path / "model"))
    loaded = tf.saved_model.load(os.fspath(tmp_path / "model"))

    examples, _, mask = loaded.split([example_list(*parts) for parts in RICH] + [b""])
    assert with_none(loaded.examples(examples)) == RICH_FEATURES
    assert mask.numpy().tolist() == [[True, True], [True, False], [False, False]]
    assert loaded.examples(loaded.split([b""])[0]).shape == (0, 6)
    flat = [example(one | context) for examples, context in RICH for one in examples]
    assert with_none(loaded.examples(flat)) == RICH_FEATURES
    with pytest.raises(tf.errors.InvalidArgumentError, match="infinite"):
        loaded.examples([example({"f1": math.inf})])


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"age": b"3"}, r"each hold 1 float or int64.*\[age\]"),
        ({"user": [1.0, 2.0, 3.0]}, r"each hold 2 float or int64.*\[user\]"),
        ({"user": 1.0}, r"each hold 2 float or int64.*\[user\]"),
        ({"Age": 3.5, "user": []}, r"lacks these features.*\[.*age\] \[Age\]"),
        ({"Age": 3, "user": []}, r"lacks these features.*\[.*age\] \[Age\]"),
    ],
)
def test_a_request_that_does_not_fit_is_an_error(rich, sent, cause):
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        parse = tf.function(parse_examples, autograph=False)
        parse(tf.constant([example({}), example(sent)]), read_lists(rich, **RICH_NAMES).schema)


def test_the_last_of_two_entries_wins_whether_it_is_a_float_or_an_int64():
    names = [f"custom_features_{k}" for k in (1, 2, 3, 4)]
    first, second = (
        example(dict(zip(names, values, strict=True)))
        for values in ([1.5, 2, 3.5, 4.5], [5, 6.5, [], math.nan])
    )
    served = parse_examples(tf.constant([first + second, second + first]), Schema(count=4))
    assert with_none(served) == [[5, 6.5, 0, None], [1.5, 2, 3.5, 4.5]]


def test_a_schema_from_text_serves_numbered_features(path):
    path.write_text("1 qid:1 0:1 2:3\n")
    request = example({"custom_features_0": 1.0, "custom_features_2": 3.0})
    served = parse_examples(tf.constant([request]), read_lists(str(path)).schema)
    assert served.numpy().tolist() == [[1, 0, 3]]


def test_tensorflow_ranking_parses_the_same_values(path):
    tfr = pytest.importorskip("tensorflow_ranking", reason="needs the ranking extra")
    rng = np.random.default_rng(0)
    serialized = [
        example_list(
            [{"utility": float(n), "custom_features_1": rng.normal()} for n in range(size)],
            {"user": rng.normal(size=2).tolist()},
        )
        for size in (3, 1)
    ]
    theirs = tfr.data.parse_from_example_list(
        serialized,
        context_feature_spec={"user": tf.io.FixedLenFeature([2], tf.float32)},
        example_feature_spec={
            "custom_features_1": tf.io.FixedLenFeature([1], tf.float32, [0.0]),
            "utility": tf.io.FixedLenFeature([1], tf.float32, [-1.0]),
        },
    )
    ours, labels = read_lists(write_records(path, serialized)).batch([0, 1])
    np.testing.assert_array_equal(ours[..., :1], theirs["custom_features_1"])
    np.testing.assert_array_equal(ours[:, 0, 1:], theirs["user"])
    np.testing.assert_array_equal(labels, theirs["utility"][..., 0])
