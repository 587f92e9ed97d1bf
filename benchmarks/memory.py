"""Peak resident memory of `train`, and of `evaluate` and `predict` on the same file.

Run as `python -m benchmarks.memory [text|csv|parquet] [DOCUMENTS ...]`. Text has 136 features and
is trained for an epoch; a million documents need 4 GB of temporary disk. A table has four
numbers, one of 2,000 ids and its title in each row, and 50 rows in a list. All of it is read and
encoded, and then trained for 200 steps.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.reading import write_text
from benchmarks.tiny import or_tiny

BLOCK = or_tiny(12_000, 240)
TABLE_FLAGS = ["--categorical_columns=item", "--text_columns=title", "--num_train_steps=200"]


def write_letor(path, documents):
    write_text(path, BLOCK)
    pieces = re.split(rb"(?<=qid:)", path.read_bytes())
    with path.open("wb") as file:
        for copy in range(-(-documents // BLOCK)):  # Each copy has query ids of its own.
            file.write((b"%d-" % copy).join(pieces))


def write_table(path, documents, kind):
    random, rows = np.random.default_rng(0), 100_000
    columns = {f"x{n}": random.lognormal(size=rows).round(4) for n in range(4)}
    columns |= {"label": random.integers(3, size=rows), "item": random.integers(2000, size=rows)}
    columns["title"] = [f"w{item % 7} w{item % 500}" for item in columns["item"]]
    block = pl.LazyFrame(columns).with_row_index("qid")
    copies = [block.with_columns((pl.col("qid") + at) // 50) for at in range(0, documents, rows)]
    getattr(pl.concat(copies).head(documents), f"sink_{kind}")(path)


def peak(*arguments):
    """Megabytes, of one command."""
    job = subprocess.Popen([sys.executable, "-m", "strategy_utils", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} failed")
    return usage.ru_maxrss * 1024 / 1e6


def measure(kind, documents):
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "data"), f"--model_dir={folder}/model"
        if kind == "text":
            write_letor(path, documents)
        else:
            write_table(path, documents, kind)
        flags = [] if kind == "text" else TABLE_FLAGS
        return (
            path.stat().st_size / 1e9,
            peak("train", model, f"--train_input_pattern={path}", "--num_epochs=1", *flags),
            peak("evaluate", model, f"--input_pattern={path}"),
            peak("predict", model, f"--input_pattern={path}", f"--output={folder}/scores"),
        )


if __name__ == "__main__":
    kinds = [word for word in sys.argv[1:] if not word.isdigit()] or ["text"]
    counts = [int(word) for word in sys.argv[1:] if word.isdigit()] or or_tiny(
        [10**5, 10**6], [240]
    )
    print("| Format | Documents | File | `train` | `evaluate` | `predict` |\n|---|" + "--:|" * 5)
    for kind in kinds:
        for count in counts:
            row = "| {} | {:,} | {:.2f} GB | {:.0f} MB | {:.0f} MB | {:.0f} MB |"
            print(row.format(kind, count, *measure(kind, count)), flush=True)
