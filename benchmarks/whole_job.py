"""The time of a whole `train` job on a generated table with text, beside LightGBM's.

Run as `python -m benchmarks.whole_job [FLAG ...]`, where flags go to `train`. Each job is a new
process that reads the CSV files, trains until validation stops it, and saves its model.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.tiny import or_tiny

LIST_SIZE = 20
QUERIES = {"train": or_tiny(20_000, 20), "valid": or_tiny(2_000, 5), "test": or_tiny(2_000, 5)}


def write_tables(folder):
    """Searches of a catalogue. Grades follow the words matched, a rating, the item and noise."""
    random = np.random.default_rng(0)
    items, vocabulary = 60_000, np.array([f"word{n}" for n in range(20_000)])
    words = random.zipf(1.2, (items, 6)) % len(vocabulary)
    titles = np.array([" ".join(own).title() for own in vocabulary[words]])
    stars, appeal = random.uniform(1, 5, items).round(1), random.normal(0, 0.5, items)
    for name, count in QUERIES.items():
        shown = random.integers(items, size=(count, LIST_SIZE))
        asked = words[shown[:, 0], :2]
        matched = (words[shown][..., None] == asked[:, None, None]).any(2).sum(2)
        merit = matched + 0.4 * stars[shown] + appeal[shown] + random.normal(0, 1, shown.shape)
        columns = {
            "qid": np.arange(count).repeat(LIST_SIZE),
            "query": np.repeat([" ".join(own) for own in vocabulary[asked]], LIST_SIZE),
            "item": shown.ravel(),
            "title": titles[shown.ravel()],
            "stars": stars[shown.ravel()],
            "label": np.digitize(merit, [2.5, 3.5]).ravel(),
        }
        pl.DataFrame(columns).write_csv(folder / f"{name}.csv")


def lambdarank(folder):
    """LightGBM takes no text, so it gets the count of the query's words that the title has."""
    import lightgbm
    from sklearn.metrics import ndcg_score

    def read(name):
        table = pl.read_csv(folder / f"{name}.csv")
        query, title = (pl.col(n).str.to_lowercase().str.split(" ") for n in ("query", "title"))
        rows = table.select("item", "stars", query.list.set_intersection(title).list.len())
        return rows.to_numpy(), table["label"].to_numpy()

    train, valid = (
        lightgbm.Dataset(*read(name), group=[LIST_SIZE] * QUERIES[name], categorical_feature=[0])
        for name in ("train", "valid")
    )
    options = {"objective": "lambdarank", "eval_at": 10, "verbose": -1}
    stop = lightgbm.early_stopping(50, verbose=False)
    model = lightgbm.train(options, train, 500, [valid], callbacks=[stop])
    model.save_model(folder / "lightgbm.txt")
    rows, labels = read("test")
    gains, scores = (part.reshape(-1, LIST_SIZE) for part in (2**labels - 1, model.predict(rows)))
    print(ndcg_score(gains, scores, k=10))


def timed(*arguments):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", *arguments], text=True)
    return time.perf_counter() - start, output


def compare(flags=()):
    with tempfile.TemporaryDirectory() as name:
        write_tables(folder := Path(name))
        flags = [*flags, *(f"--{part}_input_pattern={folder}/{part}.csv" for part in QUERIES)]
        flags += ["--categorical_columns=item", "--text_columns=query,title"]
        flags += or_tiny([], ["--num_epochs=1"])
        seconds, output = timed("strategy_utils", "train", f"--model_dir={folder}/run", *flags)
        print(output, file=sys.stderr)
        quality = json.loads((folder / "run/metrics.json").read_text())["test"]["ndcg_10"]
        print("| | Whole job | Test NDCG@10 |\n|---|--:|--:|")
        print(f"| `train` | {seconds:.0f} s | {quality:.4f} |")
        seconds, output = timed("benchmarks.whole_job", "lightgbm", name)
        print(f"| LightGBM | {seconds:.0f} s | {float(output.split()[-1]):.4f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["lightgbm"]:
        lambdarank(Path(sys.argv[2]))
    else:
        compare(sys.argv[1:])
