"""Reading LibSVM text: `read_lists` beside scikit-learn's `load_svmlight_file`.

Run as `python -m benchmarks.reading`. Both read the same generated file, in turns.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file

from benchmarks.tiny import or_tiny
from strategy_utils.ranking.data import read_lists

FEATURES = 136
LIST_SIZE = 120
DOCUMENTS = or_tiny(30_000, 240)


def write_text(path: Path, documents: int, seed: int = 0) -> None:
    """Dense text like MSLR-WEB's: counts, many of them 0, and decimals of six places."""
    rng = np.random.default_rng(seed)
    decimal = rng.random(FEATURES) < 0.5
    pairs = (f"{index}:%.6f" if kind else f"{index}:%d" for index, kind in enumerate(decimal, 1))
    line = f"%d qid:%d {' '.join(pairs)}\n"
    with path.open("w") as file:
        for query, start in enumerate(range(0, documents, LIST_SIZE), 1):
            rows = rng.lognormal(0, 2, (min(LIST_SIZE, documents - start), FEATURES))
            file.writelines(line % (rng.integers(5), query, *row) for row in rows.tolist())


def measure(documents: int = DOCUMENTS, repeats: int = 5) -> dict[str, float]:
    """The median megabytes a second of `ours` and of the `peer`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.txt")
        write_text(path, documents)
        readers = {
            "ours": lambda: read_lists(str(path)),
            "peer": lambda: load_svmlight_file(str(path), query_id=True),
        }
        # The first reads warm both up, and show that they do the same work.
        lists, (features, labels, _) = readers["ours"](), readers["peer"]()
        np.testing.assert_array_equal(np.concatenate(list(lists.chunks())), features.toarray())
        np.testing.assert_array_equal(lists.labels, labels)

        rates: dict[str, list[float]] = {name: [] for name in readers}
        for _ in range(repeats):
            for name, read in readers.items():
                start = time.perf_counter()
                read()
                rates[name].append(path.stat().st_size / 1e6 / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=DOCUMENTS)
    parser.add_argument("--repeats", type=int, default=5)
    rates = measure(**vars(parser.parse_args()))
    print(f"read_lists          {rates['ours']:6.1f} MB/s")
    print(f"load_svmlight_file  {rates['peer']:6.1f} MB/s")
    print(f"ratio               {rates['ours'] / rates['peer']:6.2f}")


if __name__ == "__main__":
    main()
