"""Implements `strategy-utils bench`."""

import argparse
import glob
import itertools
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from strategy_utils.bench import report, results
from strategy_utils.bench.candidates import Candidate, read_record, run_trial
from strategy_utils.cli.arguments import at_least, split_command
from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.startup.names import short_name

_DEFAULTS = ["off", "mirrored", "multi_worker_mirrored", "parameter_server"]
_BUILT_IN_COMMAND = [sys.executable, "-m", "strategy_utils", "train"]


def _numbers(text: str) -> list[int]:
    return [at_least(1)(part) for part in text.split(",")]


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="strategy-utils bench",
        usage="%(prog)s [flags] [-- CMD...]",
        description="Times a script that uses get_strategy_from_flags and fit under each strategy. "
        "Without CMD, the built-in ranker.",
    )
    add = parser.add_argument
    add(
        "--strategies",
        help=f"separated by commas (default: {','.join(_DEFAULTS)}, and a local TPU)",
    )
    add("--workers", type=_numbers, help="worker or mirrored device counts (2, and every GPU)")
    add("--repeats", type=at_least(1), default=3, help="runs of each (3)")
    add("--steps", type=at_least(1), default=200, help="timed steps in a run (200)")
    add("--batch_flag", help="the script's flag for its global batch size")
    add("--batch_sizes", type=_numbers, help="values to give it, separated by commas")
    add("--notune", action="store_true", help="do not try XLA and oneDNN on the fastest strategy")
    add("--merge", action="append", default=[], metavar="FILE", help="add a real cluster's record")
    add("--output", metavar="FILE", help="write JSON here, and a chart beside it")
    add("--chart", metavar="FILE", help="write the chart here (needs the `plot` extra)")
    add("--timeout", type=at_least(1), default=600, help="seconds for each run (600)")
    options, command = split_command(argv)
    args = parser.parse_args(options)
    if not command:
        command, args.batch_flag = _BUILT_IN_COMMAND, args.batch_flag or "train_batch_size"
    elif bool(args.batch_sizes) != bool(args.batch_flag):
        parser.error("--batch_flag and --batch_sizes go together")
    return args, command


def _candidates(args: argparse.Namespace, gpus: int) -> list[Candidate]:
    names = [*_DEFAULTS, "tpu"] if glob.glob("/dev/accel[0-9]*") else _DEFAULTS
    if args.strategies is not None:
        names = [short_name(name.strip()) for name in args.strategies.split(",") if name]
    if "auto" in names:
        raise UsageError("`auto` is one of the other strategies. Name those to compare.")
    return list(
        dict.fromkeys(
            Candidate(name, 1 if name in (*results.ONE_DEVICE, "tpu") else workers, size)
            for size in args.batch_sizes or [None]
            for name in names
            for workers in args.workers or [2, max(2, gpus) if name == "mirrored" else 2]
        )
    )


def _read_merged_rows(paths: list[str]) -> list[results.Row]:
    """Reads the files of `--merge` as rows.

    Trial records of one kind count as repeats. The output of another `bench` keeps its rows.
    """
    rows, groups = [], defaultdict(list)
    for path in paths:
        record = read_record(path)
        if "results" in record:
            rows += [{**row, "where": Path(path).stem} for row in record["results"]]
        else:
            count = max(record["workers"], record["replicas"])
            groups[record["strategy"], count, record["global_batch"]].append(record)
    return rows + [results.summarise(*key[:2], group, "merged") for key, group in groups.items()]


class _Runs:
    """Runs the script under candidates, and keeps each one's row.

    Attributes:
        gpus: The machine's number of GPUs or, after a one-device trial, TensorFlow's.
    """

    def __init__(self, args: argparse.Namespace, command: list[str]) -> None:
        self._args, self._command = args, command
        self.gpus = len(glob.glob("/dev/nvidia[0-9]*"))
        self.rows: dict[Candidate, results.Row] = {}

    def command(self, candidate: Candidate) -> list[str]:
        if not candidate.batch_size:
            return self._command
        return [*self._command, f"--{self._args.batch_flag.lstrip('-')}={candidate.batch_size}"]

    def measure(self, candidates: list[Candidate]) -> None:
        """Runs the candidates in turns, so that drift in the machine's speed affects all alike."""
        args = self._args
        records: dict[Candidate, list[dict[str, Any]]] = defaultdict(list)
        for repeat, setup in itertools.product(range(args.repeats), candidates):
            if any("error" in record for record in records[setup]):
                continue
            log.info(
                "Run %d of %d: %s x%d", repeat + 1, args.repeats, setup.strategy, setup.workers
            )
            record = run_trial(self.command(setup), setup, args.steps, args.timeout, self.gpus > 0)
            if setup.strategy in results.ONE_DEVICE:
                self.gpus = record.get("gpus", self.gpus)
            records[setup].append(record)
        for setup in candidates:
            row = results.summarise(setup.strategy, setup.workers, records[setup], "here")
            self.rows[setup] = {**row, "xla": setup.xla, "onednn": setup.onednn}

    def fastest(self) -> Candidate | None:
        ran = (setup for setup, row in self.rows.items() if not row["error"])
        return max(ran, key=lambda setup: self.rows[setup]["examples_per_second"], default=None)


def main(argv: list[str]) -> int:
    """Compares the strategies. Returns 1 if none of them ran, and otherwise 0."""
    args, command = _parse(argv)
    runs = _Runs(args, command)
    candidates, merged = _candidates(args, runs.gpus), _read_merged_rows(args.merge)
    if (tasks := max((candidate.tasks for candidate in candidates), default=0)) > report.cores():
        log.warning(
            "Up to %d tasks will share %d cores, so those rows measure overhead, not scaling.",
            tasks,
            report.cores(),
        )
    runs.measure(candidates)
    if not args.notune and (fastest := runs.fastest()):
        runs.measure(fastest.tuning_variants(on_cpu=runs.rows[fastest]["devices"] == "CPU"))
    rows = [*runs.rows.values(), *merged]
    results.add_speed_ups(rows)
    recommendation = results.recommend(rows)
    if fastest := runs.fastest():
        line = fastest.how_to_run(runs.command(fastest), runs.gpus > 0)
        recommendation += f"\nThe fastest run here was:\n  {line}"
    report.print_table(rows)
    print(f"\n{recommendation}")
    ran = any(not row["error"] for row in rows)
    chart = args.chart or (args.output and os.path.splitext(args.output)[0] + ".png")
    try:
        if args.output:
            report.write_json(args.output, rows, recommendation, runs.gpus)
        if chart and ran:
            report.write_chart(chart, rows)
    except ImportError:
        log.warning('No chart: it needs matplotlib (pip install ".[plot]").')
    except (OSError, ValueError) as error:
        raise UsageError(f"The results could not be written: {error}") from None
    return 0 if ran else 1
