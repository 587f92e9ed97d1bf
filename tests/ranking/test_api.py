"""From a table to a trained, compared and served ranker, through the Python functions."""

import csv
import json
import shutil
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from scipy import stats
from sklearn.metrics import ndcg_score

from strategy_utils import CheckpointError, InputError, UsageError, ranking
from strategy_utils.cli import main
from strategy_utils.ranking.settings import METRICS
from tests.harness import DATA, needs_data, run
from tests.ranking.data import writers

pytestmark = pytest.mark.slow
ROLES = {"categorical_columns": ["item"], "text_columns": "query,title"}
SMALL = {"hidden_layer_dims": [16], "dropout": 0, "learning_rate": 0.02, "strategy": "off"}
PRICE = "Unit price (€)"


def table(seed, queries=96, items=range(20)):
    """Relevant are an even item and a title with the query's word. Price and vector are noise."""
    random = np.random.default_rng(seed)
    count = queries * 6
    words = random.integers(10**6, size=queries).repeat(6)  # Each is in one query only.
    item, matches = random.choice(items, count), random.random(count) < 0.4
    return pl.DataFrame(
        {
            "qid": [f"q {n // 6}" for n in range(count)],
            "label": (item % 2 == 0) + matches.astype(int),
            "item": item,
            "query": [f"Buy W{word}?" for word in words],
            "title": [f"new w{w + (not m)}" for w, m in zip(words, matches, strict=True)],
            PRICE: random.lognormal(size=count),
            "vector": random.normal(size=(count, 2)).tolist(),
        }
    ).sample(fraction=1, shuffle=True, seed=seed)


TEST = table(1, 40, range(22))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table(0).write_parquet(folder / "train")
    TEST.write_parquet(folder / "test")
    report = ranking.train(
        model_dir=folder / "model",
        train_input_pattern=folder / "train",
        test_input_pattern=pd.DataFrame(TEST.to_dict(as_series=False)),
        serving_dir=folder / "serving",
        id_column="item",
        num_epochs=6,
        **ROLES,
        **SMALL,
    )
    assert report == json.loads((folder / "model/metrics.json").read_text())
    return folder / "model"


def ndcgs(frame, scores):
    lists = frame.with_columns(score=np.array(scores, float)).partition_by("qid")
    return np.array([ndcg_score([2 ** own["label"] - 1], [own["score"]], k=10) for own in lists])


@pytest.mark.stack
def test_categories_and_words_never_seen_before_rank_well(trained):
    known = TEST.filter(pl.col("item") < 20)
    assert ndcgs(known, ranking.predict(trained, known.drop("label", "qid"))).mean() > 0.97


@pytest.mark.stack
def test_train_evaluate_and_scikit_learn_agree(trained):
    stored = json.loads((trained / "metrics.json").read_text())["test"]
    report = ranking.evaluate(trained, trained.parent / "test")
    assert {name: report[name] for name in stored} == pytest.approx(stored, abs=1e-6)
    assert stored["ndcg_10"] == pytest.approx(ndcgs(TEST, ranking.predict(trained, TEST)).mean())


SERVE = """
import pickle, sys, numpy as np, tensorflow as tf
sys.modules["strategy_utils"] = None
model, requests = tf.saved_model.load(sys.argv[1]), pickle.load(open(sys.argv[2], "rb"))
tensors = lambda inputs: {name: tf.constant(value) for name, value in inputs.items()}
scores = [model.signatures[name](**tensors(inputs))["outputs"] for name, inputs in requests]
np.save(sys.argv[3], [np.ravel(each) for each in scores])
"""


def as_features(row):
    strings = {name: str(row[name]).encode() for name in ("item", "query", "title")}
    return strings | {PRICE: row[PRICE], "vector": row["vector"]}


@pytest.mark.stack
@pytest.mark.system
def test_every_signature_takes_raw_columns_and_gives_predicts_scores(trained, tmp_path):
    frame = TEST.sort("qid")
    rows = list(map(as_features, frame.iter_rows(named=True)))
    contexts = [{"query": row.pop("query")} for row in rows]
    columns = frame.drop("qid", "label").cast({"item": str}).rename({PRICE: "Unit_price____"})
    lists = [writers.example_list(rows[n : n + 6], contexts[n]) for n in range(0, len(rows), 6)]
    examples = [writers.example(row | own) for row, own in zip(rows, contexts, strict=True)]
    requests = [
        ("columns", columns.to_dict(as_series=False)),
        ("serving_default", {"inputs": examples}),
        ("tensorflow/serving/predict", {"inputs": lists}),
    ]
    pd.to_pickle(requests, tmp_path / "requests")
    export = trained.parent / "serving/1"
    run([sys.executable, "-c", SERVE, export, tmp_path / "requests", tmp_path / "served.npy"])
    scores = ranking.predict(trained, frame)
    np.testing.assert_allclose(np.load(tmp_path / "served.npy"), [scores] * 3, atol=1e-5)


@pytest.mark.stack
def test_a_document_that_lacks_a_feature_and_has_an_unknown_one_is_an_error(trained):
    signatures = tf.saved_model.load(str(trained / "export/latest_model")).signatures
    examples, lists = signatures["serving_default"], signatures["tensorflow/serving/predict"]
    whole = as_features(TEST.row(0, named=True))
    for request in ([whole | {"note": 1}], [{"label": 1}, {}], [whole | {PRICE: [], "n": 1}], []):
        inputs = tf.constant(list(map(writers.example, request)), tf.string)
        assert examples(inputs=inputs)["outputs"].shape == [len(request)]
    query = whole.pop("query")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"lacks.*\[query\] \[Query\]"):
        examples(inputs=tf.constant([writers.example(whole | {"Query": query})]))
    good, wrong = (writers.example_list([whole], {name: query}) for name in ("query", "query_text"))
    assert lists(inputs=tf.constant([good]))["outputs"].shape == [1, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"lacks.*\[query_text\]"):
        lists(inputs=tf.constant([good, wrong]))


def test_a_comparison_equals_scipys_paired_test(trained, tmp_path, capsys):
    theirs = 1e9 + TEST["item"].to_numpy() % 3  # float32 would tie them all.
    np.savetxt(tmp_path / "scores", theirs)
    flags = [f"--model_dir={trained},{trained.parent}/serving/1", f"--scores={tmp_path}/scores"]
    flags += [f"--input_pattern={trained.parent}/test", f"--baseline_feature={PRICE.upper()}"]
    assert main(["evaluate", *flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ours = ndcgs(TEST, ranking.predict(trained, TEST))
    interval = report["systems"][0]["ndcg_10"]
    expected = np.minimum(stats.ttest_1samp(ours, 0).confidence_interval(), 1)
    assert (interval["low"], interval["high"]) == pytest.approx(expected, abs=1e-6)
    same, *others = (pair["ndcg_10"] for pair in report["differences"][:3])
    assert same == {"mean": 0, "low": 0, "high": 0, "won": 0, "lost": 0, "tied": 40}
    for difference, scores in zip(others, (theirs, TEST[PRICE]), strict=True):
        other = ndcgs(TEST, scores)
        expected = stats.ttest_rel(ours, other).confidence_interval()
        assert (difference["low"], difference["high"]) == pytest.approx(expected, abs=1e-6)
        tally = (ours > other + 1e-6).sum(), (ours < other - 1e-6).sum()
        assert (difference["won"], difference["lost"]) == tally


def test_a_baseline_may_be_a_column_that_the_model_never_saw(trained):
    frame = TEST.rename({"label": "grade"}).with_columns(oracle="grade")
    report = ranking.evaluate(trained, frame, baseline_feature="oracle", label_column="grade")
    assert report["systems"][1]["ndcg_10"]["mean"] == pytest.approx(1)


def test_lists_may_be_formed_by_a_column_that_is_also_a_feature(trained):
    frame = TEST.with_columns(pl.col(PRICE).ceil() * 1000)
    by_price = frame.with_columns(qid=PRICE)
    report = ranking.evaluate(trained, frame, query_column=PRICE, baseline_feature=PRICE)
    assert report == ranking.evaluate(trained, by_price, baseline_feature=PRICE)


@pytest.mark.stack
def test_no_metric_depends_on_the_order_of_rows(trained):
    """Twins that the model cannot tell apart must tie, wherever they are in a batch."""
    unseen = [TEST[:n].with_columns(label=n % 3, item=100 + n) for n in (240, 239, 238, 37)]
    twins = pl.concat([TEST, *unseen], how="vertical_relaxed")
    reports = [
        ranking.evaluate(trained, twins.sort("label", descending=down), scores=np.zeros(len(twins)))
        for down in (False, True)
    ]
    for first, second in zip(*(report["systems"] for report in reports), strict=True):
        for metric in METRICS:
            assert first[metric] == pytest.approx(second[metric], abs=1e-6)


def test_importance_finds_the_columns_that_matter(trained):
    one_cell_differs = pl.concat([TEST[:-1], TEST[-1:].with_columns(query=pl.lit("buy"))])
    rows = ranking.evaluate(trained, one_cell_differs, importance=True)["importance"]
    assert {row["column"] for row in rows[:3]} == {"item", "query", "title"}
    assert {row["column"] for row in rows[3:]} == {PRICE, "vector"}
    assert min(row["low"] for row in rows[:3]) > 0.02 > max(abs(row["mean"]) for row in rows[3:])


def test_a_query_stays_text_in_a_spreadsheet_and_one_word_in_a_run(trained, tmp_path):
    names = ["=1+1", "+a", "-a", "@a", 'a;"b",\nc d']
    frame = TEST[:5].with_columns(qid=pl.Series(names), label=pl.Series([1, 0, 1, 0, 0]))
    report = ranking.evaluate(trained, frame, per_query=tmp_path / "queries.csv")
    assert (report["queries"], report["queries_without_relevant"]) == (5, 3)
    with open(tmp_path / "queries.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["query"] for row in rows] == [*(f"'{name}" for name in names[:4]), names[4]]
    assert [float(row["ndcg_10"]) for row in rows] == [1, 0, 1, 0, 0]
    ranking.predict(trained, frame, output=tmp_path / "run", output_format="trec")
    last = (tmp_path / "run").read_text().splitlines()[4].split()
    assert last[:4] == ['a;"b",%0Ac%20d', "Q0", str(frame["item"][4]), "1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"scores": [1, 2]}, "2 scores, and the input has 240"),
        ({"scores": "{}/scores"}, "line 1: this is not a number"),
        ({"scores": "{}/scores", "per_query": "{}/scores"}, "one of the input files"),
        ({"baseline_feature": "cost"}, "no column 'cost'"),
        ({"baseline_feature": "title"}, "categorical or text"),
        ({"baseline_feature": "vector"}, "a list of 2 numbers"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(trained, tmp_path, arguments, cause):
    (tmp_path / "scores").write_text("score\n" + "1\n" * 240)
    given = {k: v.format(tmp_path) if isinstance(v, str) else v for k, v in arguments.items()}
    with pytest.raises(UsageError, match=cause):
        ranking.evaluate(trained, TEST, **given)


@pytest.mark.stack
@pytest.mark.system
def test_tomorrow_starts_from_today_and_takes_in_new_ids(trained, tmp_path):
    shutil.copytree(trained.parent / "serving", tmp_path / "serving")
    today, new = ranking.predict(trained, TEST), table(3, 40, range(20, 30))
    flags = {"init_from": trained, "train_input_pattern": table(2, items=range(20, 30))}
    ranking.train(**flags, model_dir=tmp_path / "still", learning_rate=1e-9, num_epochs=1)
    # Only the match features move, with the new documents' word counts.
    np.testing.assert_allclose(
        ranking.predict(tmp_path / "still", TEST), today, atol=0.2 * today.std()
    )
    flags |= {"model_dir": tmp_path / "model", "serving_dir": tmp_path / "serving"}
    ranking.train(**flags, **SMALL, **ROLES, num_epochs=3)
    report = ranking.evaluate([tmp_path / "serving/2", trained], new)
    assert report["ndcg_10"] > 0.97
    assert report["differences"][0]["ndcg_10"]["low"] > 0.03
    with pytest.raises(CheckpointError, match="--init_from gives other data"):
        ranking.train(**flags | {"init_from": tmp_path / "still"}, **SMALL, num_epochs=4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"hidden_layer_dims": "8,8"}, "has --hidden_layer_dims=16,"),
        ({"hidden_layer_dims": "256,64"}, "has --hidden_layer_dims=16,"),  # The default.
        ({"text_columns": ["title"]}, "has --text_columns=query,title,"),
        ({"ignore_columns": [PRICE]}, "a feature of --init_from"),
        ({"position_column": "rank"}, "no column 'rank'"),
        ({"train_input_pattern": TEST.drop("vector")}, "no column 'vector'"),
        ({"model_dir": None}, "own --model_dir"),
        ({"text_column": "title"}, "Did you mean 'text_columns'"),
        ({"num_epochs": "many"}, "num_epochs"),
        ({"train_input_pattern": np.zeros((2, 2))}, "a DataFrame of polars or pandas"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(trained, tmp_path, flags, cause):
    flags = {"train_input_pattern": TEST, "model_dir": tmp_path / "model"} | flags
    with pytest.raises(UsageError, match=cause):
        ranking.train(init_from=trained, **flags | {"model_dir": flags["model_dir"] or trained})
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("in_side_file", [False, True])
def test_weights_decide_between_lists_that_contradict_each_other(tmp_path, in_side_file):
    """The only feature is a category. A quarter of the lists weigh nine times as much."""
    heavy = np.arange(128) // 2 % 4 == 0
    first = np.arange(128) % 2 == 0
    columns = {"qid": np.arange(128) // 2, "label": first == heavy, "first": first}
    frame = pl.DataFrame(columns | {"w": 1 + 8 * heavy})
    roles = {"weight_column": "w", "categorical_columns": "first"}
    flags = {"train_input_pattern": frame, "test_input_pattern": frame, "num_epochs": 8}
    if in_side_file:
        frame.write_csv(tmp_path / "log")
        np.savetxt(tmp_path / "log.weight", frame["w"])
        flags["train_input_pattern"], roles["ignore_columns"] = (
            tmp_path / "log",
            roles.pop("weight_column"),
        )
    report = ranking.train(model_dir=tmp_path, **flags, **roles, **SMALL | {"train_batch_size": 64})
    assert report["test"]["ndcg_1"] == 0.25


@pytest.mark.system
def test_the_position_column_removes_the_bias_of_the_old_ranker(tmp_path):
    random = np.random.default_rng(0)
    merit, old = random.random((2, 640, 6))
    position = (-old - random.normal(0, 0.15, old.shape)).argsort().argsort() + 1
    columns = {"merit": merit, "old": old, "position": position}
    columns |= {
        "qid": np.indices(old.shape)[0],
        "label": random.random(old.shape) < merit / position,
    }
    log = pl.DataFrame({name: values.ravel() for name, values in columns.items()})
    judged = log.drop("position").with_columns(label=(pl.col("merit") * 3).floor())
    flags = {"train_input_pattern": log, "test_input_pattern": judged, "num_epochs": 3} | SMALL
    biased, unbiased = (
        ranking.train(model_dir=tmp_path / role, **{role: "position"}, **flags)["test"]["ndcg_10"]
        for role in ("ignore_columns", "position_column")
    )
    assert unbiased > 0.97 > biased + 0.04


@pytest.mark.stack
@pytest.mark.system
def test_elwc_tokens_and_ids_train_as_the_same_table_does(trained, tmp_path):
    """The layout of TF-Ranking's text example: lists of tokens, and an int64 `relevance`."""

    def write(name, frame):
        def example(row):
            own = {"relevance": row["label"], "title": row["title"].encode().split()}
            return own | {name: row[name] for name in ("item", PRICE, "vector")}

        records = (
            writers.example_list(
                map(example, own.iter_rows(named=True)), {"query": own["query"][0].encode().split()}
            )
            for own in frame.partition_by("qid")
        )
        return writers.write_records(tmp_path / name, records)

    flags = {"train_input_pattern": write("train", table(0)), "label_feature": "relevance"}
    ranking.train(model_dir=tmp_path / "model", **flags, num_epochs=6, **ROLES, **SMALL)
    frame = pl.concat(TEST.partition_by("qid"))
    scores = ranking.predict(tmp_path / "model", write("test", frame))
    np.testing.assert_allclose(scores, ranking.predict(trained, frame), atol=1e-5)
    row = frame.row(0, named=True)
    request = writers.example(
        as_features(row) | {"item": row["item"], "query": row["query"].encode().split()}
    )
    serve = tf.saved_model.load(str(tmp_path / "model/export/latest_model")).signatures
    served = serve["serving_default"](inputs=tf.constant([request]))["outputs"]
    np.testing.assert_allclose(served, scores[:1], atol=1e-5)
    with pytest.raises(InputError, match="no column or feature 'titel'"):
        ranking.train(**flags, text_columns="titel")


@needs_data
@pytest.mark.system
def test_constant_scores_on_trecqa_give_the_mean_over_all_orders(tmp_path):
    path = DATA / "trecqa/test.csv"
    roles = {"query_column": "qtext", "ignore_columns": "atext", "categorical_columns": "qtext"}
    report = ranking.train(
        model_dir=tmp_path, train_input_pattern=path, test_input_pattern=path, num_epochs=1, **roles
    )
    assert report["test"]["ndcg_10"] == pytest.approx(0.55947, abs=1e-5)
    assert report["test"]["queries_without_relevant"] == 6
    for system in ranking.evaluate(tmp_path, path, scores=np.ones(1517))["systems"]:
        assert system["ndcg_10"]["mean"] == pytest.approx(0.55947, abs=1e-5)


@pytest.mark.parametrize("name", ["train", "validation", "checkpoints", "export"])
def test_a_file_in_the_place_of_a_folder_is_refused_and_kept(tmp_path, name):
    TEST.write_parquet(tmp_path / name)
    with pytest.raises(UsageError, match=f"{name} is a file.*another --model_dir"):
        ranking.train(model_dir=tmp_path, train_input_pattern=tmp_path / name, **ROLES)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert pl.read_parquet(tmp_path / name).equals(TEST)
