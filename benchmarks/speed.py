"""`make bench`: our loops beside their peers, in turns, as a Markdown table and a chart.

Run from the repository root as `python -m benchmarks.speed`, after `make stacks`.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import reading
from benchmarks.tiny import or_tiny
from benchmarks.workloads import ranking_lists
from strategy_utils.bench.report import environment
from tests.ranking.data import writers

CLUSTERS = {"Two workers": ["--workers=2"], "Parameter server": ["--workers=2", "--ps=1"]}
note = functools.partial(print, file=sys.stderr)  # For figures that are not rows of the table.


def python(stack, *arguments, **variables):
    """Runs Python on one of the stacks. Returns its output and its seconds."""
    start = time.perf_counter()
    legacy = {"TF_USE_LEGACY_KERAS": "1"} if stack == "keras2" else {}
    done = subprocess.run(
        [f".venv/{stack}/bin/python", *map(str, arguments)],
        env={**os.environ, **legacy, **variables},
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout, time.perf_counter() - start


def measured(folder, stack, module, *flags, launch=()):
    """Milliseconds a step, as a module of this package writes them."""
    command = ["-m", f"benchmarks.{module}", f"--output={folder}/loops.json", *flags]
    if launch:
        command = [
            "-m",
            "strategy_utils",
            "launch",
            *launch,
            "--",
            f".venv/{stack}/bin/python",
            *command,
        ]
    else:  # Stock Keras is timed too, so `model.fit` must stay its own.
        command.append("--strategy=off")
    python(stack, *command)
    return json.loads((folder / "loops.json").read_text())


def best(timings, loop):
    return min(value for name, value in timings.items() if name.startswith(loop))


def one_device(folder):
    for model, ms in measured(folder, "current", "workloads").items():
        work = f"One device, {model}"
        if model != "conv":
            yield work, "Keras 3, defaults", ms["ours"], ms["keras 1"], "ms"
        yield work, "Keras 3, tuned", best(ms, "ours"), best(ms, "keras"), "ms"
        yield work, "bare loop", best(ms, "ours"), best(ms, "floor"), "ms"
        note(f"{work}, ms a step:", {name: round(v, 2) for name, v in ms.items()})


def clusters(folder):
    for cluster, launch in CLUSTERS.items():
        results = measured(folder, "keras2", "workloads", "--models=dense,ranker", launch=launch)
        for model, ms in results.items():
            work, tuned = f"{cluster}, {model}", best(ms, "keras")
            yield work, "tf-keras, defaults", ms["ours"], ms["keras 1"], "ms"
            yield work, "tf-keras, tuned", ms["ours"], tuned, "ms"
            if "input function" in ms:
                yield (
                    f"{work}, input function",
                    "tf-keras, tuned",
                    ms["input function"],
                    tuned,
                    "ms",
                )


def custom(folder):
    models = "--models=custom loss,custom step"
    models += ",custom step without metrics"
    results = measured(folder, "keras2", "workloads", models, launch=CLUSTERS["Two workers"])
    for model, ms in results.items():
        yield f"Two workers, {model}", "tf-keras, tuned", ms["ours"], best(ms, "keras"), "ms"


def tables(folder):
    two_servers = ["--workers=2", "--ps=2"]
    places = {"One device": (), "Two workers": ["--workers=2"], "Two ps tasks": two_servers}
    for place, launch in places.items():
        found = measured(folder, "current", "tables", "--rounds=7", launch=launch)
        for unit, values in found.items():
            note(f"{place}, {unit} a step:", {name: round(v, 2) for name, v in values.items()})
        if not launch:
            ms, work = found["ms"], "One device, 1,000,000 rows"
            rows = or_tiny(1_000_000, 20)
            ours = ms[f"Embedding, Adagrad, {rows}"]
            yield work, "Keras 3, defaults", ours, ms["stock"], "ms"
            yield work, "bare loop", ours, ms[f"floor, {rows}"], "ms"
    ms = measured(folder, "keras2", "tables", "--rounds=7", "--partitioned", launch=two_servers)[
        "ms"
    ]
    work = "Two ps tasks, 1,000,000 rows"
    yield work, "tf-keras, partitioned and tuned", ms["ours"], best(ms, "keras"), "ms"


def whole_jobs(folder, repeats=3):
    records = list(writers.example_lists(ranking_lists(100)))
    train = writers.write_records(folder / "train", records * 10)
    valid = writers.write_records(folder / "valid", records[:64])
    ours = ["-m", "strategy_utils", "train", f"--train_input_pattern={train}"]
    ours += [f"--valid_input_pattern={valid}", "--hidden_layer_dims=64,32,16", "--use_batch_norm"]
    ours += ["--train_batch_size=32", "--num_epochs=3", "--num_train_steps=300"]
    ours += ["--dropout=0.3", "--learning_rate=0.001"]
    runs = []
    for repeat in range(repeats):
        output, theirs = python(
            "ranking", "benchmarks/tf_ranking_job.py", train, valid, folder / f"t{repeat}"
        )
        _, seconds = python("current", *ours, f"--model_dir={folder}/ours{repeat}")
        python("current", *ours, STRATEGY_UTILS_BENCH=f"{folder}/record.json")
        record = json.loads((folder / "record.json").read_text())
        step = record["seconds"] / record["examples"] * 32 * 1000
        runs.append((step, float(output.split("ms a step:")[1]), seconds, theirs))
        note("ELWC, ms a step and seconds a job:", [round(value, 2) for value in runs[-1]])
    medians = [statistics.median(values) for values in zip(*runs, strict=True)]
    yield "Ranker from ELWC, a step", "TF-Ranking's pipeline", *medians[:2], "ms"
    yield "Ranker from ELWC, whole job", "TF-Ranking's pipeline", *medians[2:], "s"


def text(folder):
    rates = reading.measure()
    yield (
        "Reading 100 MB of LibSVM",
        "scikit-learn",
        100 / rates["ours"],
        100 / rates["peer"],
        "s",
    )


def chart(rows, path):
    rows = [row for row in rows if row[1] != "bare loop"]
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [f"{work} / {peer}" for work, peer, *_ in rows]
    bars = axes.barh(names, [row[3] / row[2] for row in rows], color="#3b78b4")
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parts = {
        part.__name__: part for part in (whole_jobs, one_device, clusters, custom, tables, text)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=or_tiny(list(parts), ["one_device", "text"])
    )
    parser.add_argument("--chart", help="a PNG file")
    args = parser.parse_args()
    print(json.dumps(environment()))
    print("| Work | Peer | Ours | Peer's | Ratio |\n|---|---|--:|--:|--:|")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for row in (row for name in args.parts for row in parts[name](Path(folder))):
            work, peer, ours, theirs, unit = row
            times = f"{ours:.2f} {unit} | {theirs:.2f} {unit}"
            print(f"| {work} | {peer} | {times} | {theirs / ours:.2f}x |", flush=True)
            rows.append(row)
    if args.chart:
        chart(rows, args.chart)


if __name__ == "__main__":
    main()
