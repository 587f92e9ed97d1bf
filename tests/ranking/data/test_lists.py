import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from strategy_utils.errors import InputError, UsageError
from strategy_utils.ranking.data import Lists, Schema
from strategy_utils.ranking.data import lists as lists_module

FEATURES = np.arange(1, 21, dtype=np.float32).reshape(10, 2)
LABELS = np.arange(10)
SIZES = [2, 7, 1]


@pytest.fixture
def lists():
    return Lists.from_arrays(FEATURES, LABELS, SIZES)


def test_a_batch_is_padded(lists):
    features, labels = lists.batch([2, 0], pad_to=3)
    assert features.tolist() == [[[19, 20], [0, 0], [0, 0]], [[1, 2], [3, 4], [0, 0]]]
    assert labels.tolist() == [[9, -1, -1], [0, 1, -1]]
    assert features.dtype == labels.dtype == np.float32
    assert lists.batch([0, 1])[0].shape == (2, 7, 2)
    assert lists.batch([], pad_to=4)[0].shape == (0, 4, 2)


def test_long_lists_are_sampled_without_replacement(lists):
    features, labels = lists.batch([1] * 40, list_size=3, rng=np.random.default_rng(0))
    np.testing.assert_array_equal(features, FEATURES[labels.astype(int)])
    assert all(len(set(row)) == 3 for row in labels.tolist())
    assert set(labels.flat) == set(range(2, 9))
    again = lists.batch([1] * 40, list_size=3, rng=np.random.default_rng(0))
    np.testing.assert_array_equal(again[1], labels)


@pytest.mark.parametrize("arguments", [{"pad_to": 6}, {"list_size": 6}])
def test_a_list_is_never_just_cut(lists, arguments):
    with pytest.raises(UsageError, match="7 documents"):
        lists.batch([1], **arguments)


def test_some_lists_can_be_copied(lists):
    some = lists.select(np.array([True, False, True]))
    assert some.digest == Lists.from_arrays(FEATURES[[0, 1, 9]], [0, 1, 9], [2, 1]).digest


@pytest.mark.parametrize(
    ("column", "is_needed"),
    [
        (1_760_000_001 + np.arange(10) * 3_000_000, True),  # Seconds, over a year.
        (48.8566 + np.arange(10) * 1e-5, True),
        (np.arange(10) / 10, False),
        (2000 + np.arange(10), False),
        (7.0 ** np.arange(1, 11), False),  # Counts with a long tail.
        (np.full(10, 0.1), False),
    ],
)
def test_which_columns_need_float64(column, is_needed):
    statistics = Lists.from_arrays(column[:, None], LABELS, SIZES).statistics
    assert statistics.needs_float64.tolist() == [is_needed]


def test_threads_can_share_lists(lists):
    expected = np.split(FEATURES, [2, 9])
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda step: lists.batch([step % 3])[0][0], range(300)))
    assert all(np.array_equal(rows, expected[step % 3]) for step, rows in enumerate(batches))


def test_chunks_have_a_fixed_size(lists, monkeypatch):
    monkeypatch.setattr(lists_module, "CHUNK_CELLS", 8)
    assert [len(chunk) for chunk in lists.chunks()] == [4, 4, 2]
    np.testing.assert_array_equal(np.concatenate(list(lists.chunks())), FEATURES)


def test_the_digest_covers_features_labels_and_sizes(lists):
    assert Lists.from_arrays(np.asfortranarray(FEATURES), LABELS, SIZES).digest == lists.digest
    others = [
        (FEATURES + 1, LABELS, SIZES),
        (FEATURES, LABELS + 1, SIZES),
        (FEATURES, LABELS, [3, 6, 1]),
    ]
    assert lists.digest not in [Lists.from_arrays(*other).digest for other in others]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((FEATURES, LABELS, [2, 7]), "add up to 9"),
        ((FEATURES, LABELS, [10, 0]), "positive"),
        ((FEATURES, LABELS - 1, SIZES), "negative"),
        ((FEATURES * np.inf, LABELS, SIZES), "infinite"),
    ],
)
def test_bad_arrays_are_refused(arrays, cause):
    with pytest.raises(InputError, match=cause):
        Lists.from_arrays(*arrays)


def test_a_schema_survives_json():
    schema = Schema(3, 0, named=(("age", 1), ("vector", 4)), tag_columns=("tags",), label="click")
    stored = json.loads(json.dumps(schema.to_json()))
    assert stored == schema.to_json()
    assert Schema.from_json(stored) == schema
    assert schema.width == 8
