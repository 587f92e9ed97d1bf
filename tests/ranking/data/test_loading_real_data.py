"""Published data sets, against scikit-learn's reader and across formats."""

import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

from strategy_utils.ranking.data import read_lists

DATA = Path(os.environ.get("STRATEGY_UTILS_DATA", Path(__file__).parents[4] / "shared/data"))

pytestmark = pytest.mark.skipif(
    not DATA.is_dir(), reason=f"no ranking data in {DATA}: set STRATEGY_UTILS_DATA"
)


@pytest.mark.parametrize("name", ["mq2008/S1.txt", "lightgbm-rank/rank.train"])
def test_values_match_scikit_learn(name):
    lists = read_lists(str(DATA / name))
    features, labels, qids = load_svmlight_file(str(DATA / name), query_id=True)
    ours = np.concatenate(list(lists.chunks()))
    np.testing.assert_array_equal(ours, features.toarray())
    np.testing.assert_array_equal(lists.labels, labels)
    if qids.size:
        np.testing.assert_array_equal(np.repeat(list(map(int, lists.query_ids)), lists.sizes), qids)
    else:
        np.testing.assert_array_equal(lists.sizes, np.loadtxt(DATA / f"{name}.query"))


@pytest.mark.stack
@pytest.mark.parametrize("part", ["train", "vali", "test"])
def test_tensorflow_rankings_files_are_the_same_in_both_formats(part):
    text = read_lists(f"{DATA}/tf-ranking/{part}.txt")
    records = read_lists(f"{DATA}/tf-ranking/{part}_numerical_elwc.tfrecord")
    assert (records.digest, records.schema) == (text.digest, text.schema)
