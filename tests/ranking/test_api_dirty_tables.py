"""Tables as they really come: `train` is right on them, or refuses with the cause."""

import contextlib
import io
import json
import unicodedata

import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from strategy_utils import InputError, UsageError, ranking
from strategy_utils.cli import main
from tests.harness import DATA, needs_data
from tests.ranking.data import writers

pytestmark = pytest.mark.slow
SMALL = {"hidden_layer_dims": [32], "dropout": 0, "learning_rate": 0.02, "strategy": "off"}
ROLES = {"categorical_columns": "sku", "text_columns": "query,title", "tag_columns": "tags"}
TAGS = ["c", "c++", "c#", "objective-c", "new york"]
NOON = 1_760_000_000_000  # In milliseconds.


def table(seed, queries=300):
    """Each of year, time, the match, the tag c++ and a missing weight adds 1 to the label."""
    random, count = np.random.default_rng(seed), queries * 8
    year, time = random.integers(2000, 2020, count), random.integers(60_000, size=count)
    words = random.integers(10**6, size=queries).repeat(8)
    matches, unweighed, no_year, capital = random.random((4, count)) < [[0.3], [0.3], [0.02], [0.3]]
    tags = [random.choice(TAGS, 2, replace=False) for _ in range(count)]
    merits = [year >= 2010, time > 30_000, matches, unweighed, ["c++" in own for own in tags]]
    columns = {
        "qid": np.arange(count) // 8,
        "label": np.sum(merits, 0),
        "year": np.where(no_year, np.nan, year),
        "time": NOON + time,
        "weight": np.where(unweighed, np.nan, random.normal(size=count)),
        "price": random.uniform(10, 30, count),
        "sku": [f"{number:04}" for number in random.integers(5, size=count)],
        "query": [f"{'É' if big else 'é'}{w}" for w, big in zip(words, capital, strict=True)],
        "title": [f"É{w + (not same)} neuf" for w, same in zip(words, matches, strict=True)],
        "tags": ["|".join(own) for own in tags],
    }
    return pl.DataFrame(columns, nan_to_null=True)


TEST = table(1, 60)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dirty")
    table(0).write_csv(folder / "train.csv")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        flags = {"train_input_pattern": folder / "train.csv", "test_input_pattern": TEST}
        ranking.train(model_dir=folder / "model", patience=3, **flags, **ROLES, **SMALL)
    (folder / "printed").write_text(printed.getvalue())
    return folder / "model"


@pytest.fixture(scope="module")
def signatures(trained):
    model = tf.saved_model.load(str(trained / "export/best_model_by_metric"))
    yield model.signatures


@pytest.mark.stack
def test_blanks_times_accents_and_tags_are_all_learned(trained):
    report = ranking.evaluate(trained, TEST, importance=True)
    assert report["ndcg_10"] > 0.97
    useful = {row["column"] for row in report["importance"] if row["low"] > 0.005}
    assert useful == {"year", "time", "weight", "query", "title", "tags"}


def test_queries_are_held_out_and_training_stops_early(trained):
    report = json.loads((trained / "metrics.json").read_text())
    assert report["model"] == "export/best_model_by_metric"
    assert 20 < report["valid"]["queries"] < 40
    lines = (trained.parent / "printed").read_text().splitlines()
    values = [float(own.split("val_ndcg_10: ")[1][:6]) for own in lines if "val_ndcg_10" in own]
    assert len(values) < 30
    assert values[-4] == max(values) == pytest.approx(report["valid"]["ndcg_10"], abs=1e-4)


def test_each_columns_share_of_missing_values_is_printed(trained):
    first = (trained.parent / "printed").read_text().splitlines()[0]
    shares = dict(pair.split() for pair in first.removeprefix("Missing values: ").split(", "))
    assert set(shares) == set(TEST.columns) - {"qid", "label"}
    assert float(shares["weight"][:-1]) == pytest.approx(30, abs=2)
    assert shares["price"] == "0.0%"


@pytest.mark.stack
def test_text_scores_the_same_in_any_case_and_form(trained):
    expected = ranking.predict(trained, TEST)
    for change in (str.upper, lambda s: unicodedata.normalize("NFD", s), lambda s: "e" + s[1:]):
        frame = TEST.with_columns(query=pl.Series(map(change, TEST["query"])))
        np.testing.assert_array_equal(ranking.predict(trained, frame), expected)


def test_a_number_that_was_never_missing_is_typical_and_reported(trained, caplog):
    ranking.evaluate(trained, TEST)
    assert "in training" not in caplog.text
    typical = np.expm1(table(0)["price"].log1p().mean())
    blank, filled = (
        ranking.predict(trained, TEST.with_columns(price=pl.lit(value, pl.Float64)))
        for value in (None, typical)
    )
    np.testing.assert_allclose(blank, filled, atol=0.02)
    assert "100% of the values of 'price' are missing, against 0% in training" in caplog.text


def test_ids_that_lost_their_zeros_are_refused_or_reported(trained, caplog):
    numbers = TEST.cast({"sku": int})
    for command in (ranking.evaluate, ranking.predict):
        with pytest.raises(InputError, match=r"'sku' holds numbers.* such as '000\d'"):
            command(trained, numbers)
    ranking.predict(trained, numbers.cast({"sku": str}))
    assert "100% of the values of 'sku' are unseen" in caplog.text


def test_the_export_describes_its_inputs(trained):
    path = trained / "export/latest_model/assets.extra/ranker.json"
    inputs = json.loads(path.read_text())["columns_inputs"]
    assert [inputs[name]["dtype"] for name in ("time", "year", "tags")] == [
        *("float64", "float32", "string")
    ]


TEXTS = st.text("éÉe\u0301c+#7.0 |,東\xa0", max_size=8)
ROWS = st.fixed_dictionaries(
    {
        "year": st.none() | st.integers(0, 3000) | st.floats(1990, 2030, width=32),
        "time": st.none() | st.integers(NOON, NOON + 60_000),
        "weight": st.none() | st.floats(allow_infinity=False, width=32),
        "price": st.none() | st.integers(-5, 50),
        "sku": st.none() | st.sampled_from(["0001", " 0002 ", "1", "TRUE"]) | TEXTS,
        "query": st.none() | TEXTS,
        "title": st.none() | TEXTS,
        "tags": st.none() | st.lists(st.sampled_from([*TAGS, "C++", "a,b"])).map(";".join) | TEXTS,
    }
)


@pytest.mark.stack
def test_every_signature_scores_a_generated_table_as_predict_does(trained, signatures, tmp_path):
    tables = []

    @settings(derandomize=True, database=None, deadline=None, max_examples=40)
    @given(st.lists(ROWS, min_size=1, max_size=4), st.booleans())
    def collect(rows, sends_empty_lists):
        tables.append((rows, sends_empty_lists))

    collect()
    types = TEST.drop("qid", "label").schema
    frame = pl.DataFrame([row for rows, _ in tables for row in rows], types, strict=False)
    frame.with_columns(qid=1).write_csv(tmp_path / "rows.csv")
    scores, start = ranking.predict(trained, tmp_path / "rows.csv"), 0
    assert len(set(scores)) > 30
    for rows, sends_empty_lists in tables:
        sent = [
            {
                name: [] if value is None else value.encode() if isinstance(value, str) else value
                for name, value in row.items()
                if value is not None or sends_empty_lists
            }
            for row in rows
        ]
        own = frame[start : start + len(rows)].with_columns(pl.col(pl.String).fill_null(""))
        own = own.cast(
            {"time": pl.Float64} | dict.fromkeys(["year", "weight", "price"], pl.Float32)
        )
        requests = {
            "columns": {column.name: column.to_numpy() for column in own},
            "serving_default": {"inputs": list(map(writers.example, sent))},
            "tensorflow/serving/predict": {"inputs": [writers.example_list(sent)]},
        }
        for name, inputs in requests.items():
            served = signatures[name](**{key: tf.constant(v) for key, v in inputs.items()})
            expected = scores[start : start + len(rows)]
            np.testing.assert_allclose(
                np.ravel(served["outputs"]), expected, 1e-5, 1e-5, err_msg=name
            )
        start += len(rows)


@pytest.mark.stack
def test_an_example_may_hold_several_values_or_int64_for_a_cell_but_no_float(signatures):
    def scores(*rows):
        inputs = tf.constant(list(map(writers.example, rows)), tf.string)
        return signatures["serving_default"](inputs=inputs)["outputs"].numpy().tolist()

    apart = {"query": 7, "title": [b"7", b"neuf"], "tags": [b"c++", b"new,york"]}
    joined = {"query": b"7", "title": b"7 neuf", "tags": b"c++|new york"}
    first, second, other = scores(apart, joined, joined | {"tags": b"c++|new,york"})
    assert first == second != other
    assert scores() == []
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"bytes or int64.*\[title\]"):
        scores(joined, joined | {"title": 7.5})


def test_fractional_labels_have_no_mrr_or_map(trained, tmp_path, capsys):
    TEST.with_columns(pl.col("label") / 10).write_csv(path := tmp_path / "rates.csv")
    flags = [f"--model_dir={trained}", f"--input_pattern={path}", f"--per_query={tmp_path}/q"]
    assert main(["evaluate", *flags, "--baseline_feature=year"]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "q").read_text()):
        assert "ndcg_10" in text and "mrr" not in text


def test_inverse_propensities_show_the_better_ranking_that_clicks_hide(trained):
    random, frame = np.random.default_rng(0), table(2, 600)
    position = frame.select(pl.col("price").rank("ordinal").over("qid"))["price"].to_numpy()
    clicks = random.random(len(frame)) < frame["label"].to_numpy() / 5 / position
    log = frame.with_columns(label=clicks, propensity=position)
    plain, weighted = (
        ranking.evaluate(trained, log, scores=-position.astype(float), weight_column=column)
        for column in (None, "propensity")
    )
    assert (
        plain["differences"][0]["ndcg_10"]["high"]
        < 0
        < weighted["differences"][0]["ndcg_10"]["low"]
    )
    gains = (log["label"] * log["propensity"]).to_numpy().reshape(-1, 8)
    counts = clicks.reshape(-1, 8).sum(1)
    weights = gains.sum(1) / np.maximum(counts, 1)
    weights[counts == 0] = weights[counts > 0].mean()
    scores = ranking.predict(trained, log).reshape(-1, 8)
    assert weighted["ndcg_10"] == pytest.approx(ndcg_score(gains, scores, sample_weight=weights))


NUMBERS = table(0, 120).select("qid", "label", "year", "price")


@pytest.mark.parametrize(
    ("frame", "flags", "cause"),
    [
        (NUMBERS.with_columns(label=0), {}, "Every label of the training data is 0"),
        (NUMBERS.with_columns(pl.col("label") + 1), {"convert_labels_to_binary": True}, "is 1"),
        (NUMBERS.with_columns(qid=pl.int_range(960)), {}, "No training list has two.*query_column"),
        (NUMBERS.with_columns(w=pl.col("label") == 0), {"weight_column": "w"}, "the weight 0"),
        (NUMBERS.with_columns(year=None, price=1), {}, "Every feature is the same"),
        (NUMBERS.sort("label").with_row_index("id"), {}, "'id' only numbers.*--ignore_columns=id"),
        (NUMBERS.with_row_index("id", 500).sample(800, seed=0), {}, "'id' only numbers"),
        (NUMBERS, {"valid_input_pattern": NUMBERS.with_columns(label=0)}, "No validation list"),
        (NUMBERS.with_columns(pl.col("label") / 9), {"best_metric": "mrr"}, "needs whole grades"),
        (NUMBERS, {"valid_fraction": 1}, "--valid_fraction must be"),
        (NUMBERS, {"patience": -1}, "--patience must be 0 or more"),
    ],
)
def test_data_that_cannot_give_a_good_model_is_refused(tmp_path, frame, flags, cause):
    with pytest.raises(UsageError, match=cause):
        ranking.train(model_dir=tmp_path / "model", train_input_pattern=frame, **flags, **SMALL)
    assert not (tmp_path / "model").exists()


TEXT = {"text_columns": "query,title"}


@needs_data
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "flags", "clean"),
    [
        ("year_2pct_empty", {}, 0.944),  # LightGBM's figures, as no twin has the same gaps.
        ("year_10pct_empty", {}, 0.928),
        ("epoch_seconds", {}, 0.958),
        ("query_case", TEXT, 0.995),
        ("accents", TEXT | {"test": "test_nfd"}, 0.995),
        ("accents", TEXT | {"test": "test_unaccented"}, 0.995),
        # The most that is possible: the other queries have nothing relevant.
        ("tags_cpp", {"text_columns": "query", "tag_columns": "tags"}, 0.945),
        ("tags_cpp", {"text_columns": "query,tags"}, 0.945),
        ("padded_ids", {"categorical_columns": "sku"}, 0.973),
        ("leaked_id", {"ignore_columns": "id"}, 0.840),
        ("ctr_labels", {}, 0.999),
    ],
)
def test_a_dirty_table_ranks_as_its_clean_twin_does(tmp_path, name, flags, clean):
    if not (folder := DATA / "dirty" / name).is_dir():
        pytest.skip(f"there is no {folder}")
    flags = {"train": "train", "valid": "valid", "test": "test"} | flags
    for part in ("train", "valid", "test"):
        flags[f"{part}_input_pattern"] = folder / f"{flags.pop(part)}.csv"
    assert ranking.train(model_dir=tmp_path, **flags)["test"]["ndcg_10"] > clean - 0.02
