"""Test NDCG@10 of `train`'s default flags and of a reference method, on the same splits.

Run as `python -m benchmarks.quality [DATA ...]`. STRATEGY_UTILS_DATA names a folder that holds
`mq2008/S1.txt` to `S5.txt`; `lightgbm-rank/rank.train` and `rank.test` with their `.query`; and
`train.csv`, `valid.csv` and `test.csv` in each of `movielens/` and `trecqa/`. The name `time`
stands for whole_job.py, which needs no data.
"""

import contextlib
import dataclasses
import io
import logging
import random
import sys
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import ndcg_score

from benchmarks import whole_job
from benchmarks.tiny import or_tiny
from strategy_utils.ranking.commands.inputs import TrainingInputs
from strategy_utils.ranking.commands.pipeline import train
from strategy_utils.ranking.data import read_lists
from strategy_utils.ranking.settings import Settings
from tests.harness import DATA

SEEDS = or_tiny((0, 1, 2), (0,))
LOGGERS = (41, 25, 39, 15, 42)  # For each fold of clicks, the feature that ranked the pages.
PARTS = ("train", "valid", "test")


def mq2008(folder):
    for fold in range(5):
        files = [f"{DATA}/mq2008/S{(fold + part) % 5 + 1}.txt" for part in range(5)]
        yield Settings(None, ",".join(files[:3]), files[3], files[4])


def lightgbm_rank(folder):
    """Each fifth of the training queries in turn is held out for validation."""
    source = DATA / "lightgbm-rank"
    sizes = np.loadtxt(source / "rank.train.query", int)
    lines = np.array((source / "rank.train").read_text().splitlines(keepends=True), object)
    for fold in range(5):
        held_out = np.arange(len(sizes)) % 5 == fold
        for name, chosen in (("train", ~held_out), ("valid", held_out)):
            (folder / name).write_text("".join(lines[np.repeat(chosen, sizes)]))
            np.savetxt(folder / f"{name}.query", sizes[chosen], "%d")
        yield Settings(None, f"{folder}/train", f"{folder}/valid", f"{source}/rank.test")


def movielens(folder):
    yield Settings(
        None,
        *(f"{DATA}/movielens/{part}.csv" for part in PARTS),
        query_column="user_id",
        label_column="rating",
        categorical_columns=("user_id", "movie_id", "gender", "occupation"),
        text_columns=("title",),
        tag_columns=("genres",),
    )


def trecqa(folder):
    files = (f"{DATA}/trecqa/{part}.csv" for part in PARTS)
    yield Settings(None, *files, query_column="qtext", text_columns=("qtext", "atext"))


def clicks(folder):
    """Trains and validates on clicks made from each fold of MQ2008, and tests on its judgments."""
    for split, logger in zip(mq2008(folder), LOGGERS, strict=True):
        for part in ("train", "valid"):
            judged = read_lists(getattr(split, f"{part}_input_pattern"))
            click_log(judged, logger).write_csv(folder / part)
        files = f"{folder}/train", f"{folder}/valid", split.test_input_pattern
        yield Settings(None, *files, position_column="position")


def click_log(lists, logger):
    """30 searches a query show the ten best by the feature `logger` and noise.

    Position p is seen with probability 1/p, and then clicked with 0.1 + 0.3 (2^label - 1).
    """
    draw, rows = random.Random(0), []
    for query in range(len(lists)):
        (features,), (labels,) = lists.batch([query])
        for search in range(30):
            logged = features[:, logger - 1].tolist()
            order = np.argsort([-value - draw.gauss(0, 0.15) for value in logged])
            for position, place in enumerate(order[:10], 1):
                click = draw.random() < (0.1 + 0.3 * (2 ** labels[place] - 1)) / position
                rows.append([30 * query + search, position, int(click), *features[place].tolist()])
    names = ["qid", "position", "label", *dict(lists.schema.features)]
    return pl.DataFrame(rows, names, orient="row")


def ours(split, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = dataclasses.replace(
            split, model_dir=folder, seed=seed, **or_tiny({}, {"num_epochs": 1})
        )
        return train(settings, None)["test"]["ndcg_10"]


def lambdarank(split):
    """With default parameters, categories and positions, stopped early on validation NDCG@10.

    On clicks it takes its default 100 rounds, because its validation would reward the bias.
    """
    data = TrainingInputs(split).lists
    names = split.categorical_columns
    codes = {
        n: {v: code for code, v in enumerate(sorted(set(data["train"].strings[n])))} for n in names
    }

    def rows(lists):
        categories = ([codes[n].get(value, np.nan) for value in lists.strings[n]] for n in names)
        return np.column_stack([*categories, np.concatenate(list(lists.chunks()))])

    sets = [
        lightgbm.Dataset(
            rows(lists),
            lists.labels,
            group=lists.sizes,
            position=lists.shown,
            categorical_feature=list(range(len(names))),
        )
        for lists in (data["train"], data["valid"])
    ]
    options = {"objective": "lambdarank", "eval_at": 10, "verbose": -1}
    if split.position_column:
        model = lightgbm.train(options, sets[0])
    else:
        stop = lightgbm.early_stopping(50, verbose=False)
        model = lightgbm.train(options, sets[0], 500, sets[1:], callbacks=[stop])
    return ndcg(data["test"], model.predict(rows(data["test"])))


def bm25(split):
    """With k1 = 1.2, b = 0.75 and the word counts of the training documents."""
    data = TrainingInputs(split).lists
    texts = [list(data["train"].strings["atext"]), *map(list, data["test"].strings.values())]
    words = CountVectorizer(token_pattern=r"\w+").fit([text for own in texts for text in own])
    corpus, queries, documents = (words.transform(own).toarray() for own in texts)
    having, lengths = (corpus > 0).sum(0), documents.sum(1, keepdims=True) / corpus.sum(1).mean()
    idf = np.log1p((len(corpus) - having + 0.5) / (having + 0.5))
    terms = (queries > 0) * idf * documents * 2.2 / (documents + 1.2 * (0.25 + 0.75 * lengths))
    return ndcg(data["test"], terms.sum(1))


def ndcg(lists, scores):
    gains, scores = (np.split(part, lists.starts[1:]) for part in (2**lists.labels - 1, scores))
    return np.mean(
        [
            ndcg_score([g], [s], k=10) if len(g) > 1 else g[0] > 0
            for g, s in zip(gains, scores, strict=True)
        ]
    )


BENCHMARKS = {
    "mq2008": (mq2008, "LightGBM", lambdarank),
    "lightgbm-rank": (lightgbm_rank, "LightGBM", lambdarank),
    "movielens": (movielens, "LightGBM with categories", lambdarank),
    "clicks": (clicks, "LightGBM with positions", lambdarank),
    "trecqa": (trecqa, "BM25", bm25),
}


def main(names):
    if unknown := set(names) - {*BENCHMARKS, "time"}:
        raise SystemExit(f"No benchmark is called {min(unknown)}.")
    logging.getLogger("strategy_utils").setLevel(logging.WARNING)
    print("| Data | Ours | Lowest and highest seed | Widest gap in a fold | Reference | |")
    print("|---|--:|--:|--:|--:|---|")
    for name in filter(BENCHMARKS.get, names or BENCHMARKS):
        splits, title, reference = BENCHMARKS[name]
        with tempfile.TemporaryDirectory() as folder:
            folds = np.array(
                [[*(ours(s, seed) for seed in SEEDS), reference(s)] for s in splits(Path(folder))]
            )
        *seeds, theirs = folds.mean(0)
        print(
            f"| {name} | {np.mean(seeds):.4f} | {min(seeds):.4f}, {max(seeds):.4f} | "
            f"{np.ptp(folds[:, :-1], axis=1).max():.4f} | {theirs:.4f} | {title} |",
            flush=True,
        )
    if not names or "time" in names:
        print()
        whole_job.compare()


if __name__ == "__main__":
    main(sys.argv[1:])
