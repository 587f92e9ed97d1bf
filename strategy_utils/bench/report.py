"""Writes the benchmark's rows as a table, a chart and JSON."""

import contextlib
import importlib.metadata
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.table import Table
from rich.text import Text

from strategy_utils.bench import trial
from strategy_utils.bench.results import Row, label

_PACKAGES = ("strategy_utils", "tensorflow", "keras", "tf-keras", "tensorflow-ranking", "numpy")


def cores() -> int:
    """Returns how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def environment(gpus: int = 0) -> dict[str, Any]:
    """Returns the packages' versions and a description of the hardware."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if "model name" in line)
    hardware = {
        "system": platform.system(),
        "processor": processor,
        "cores": cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": gpus,
    }
    return {"versions": versions, "hardware": hardware}


def print_table(rows: list[Row]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("strategy")
    for heading in ("batch", "examples/s", "range", "ms/step", "speed-up", "start-up s", "peak MB"):
        table.add_column(heading, justify="right")
    table.add_column("final, or why not")
    for row in rows:
        if row["error"]:
            table.add_row(Text(label(row)), *["-"] * 7, Text(row["error"]))
            continue
        final = sorted(row["final"].items(), key=lambda item: item[0] != "loss")
        table.add_row(
            Text(label(row)),
            f"{row['global_batch']:.0f}",
            f"{row['examples_per_second']:,.0f}",
            "{:,.0f}-{:,.0f}".format(*row["examples_per_second_range"]),
            f"{row['step_seconds'] * 1000:.2f}",
            f"{row['speed_up']:.2f}" if row["speed_up"] else "-",
            f"{row['startup_seconds']:.1f}",
            f"{row['peak_memory_bytes'] / 1e6:,.0f}",
            Text(" ".join(f"{k}={'nan' if v is None else format(v, '.4g')}" for k, v in final)),
        )
    console = Console(width=None if sys.stdout.isatty() else 200)
    console.print(table)
    if any(row.get("shares") for row in rows):
        console.print("", _table_of_shares(rows))


def _table_of_shares(rows: list[Row]) -> Table:
    table = Table("a step under", "on", "input", "computing", "waiting", box=None, pad_edge=False)
    for row in rows:
        for task, shares in row.get("shares", {}).items():
            table.add_row(Text(label(row)), task, *(f"{share:.0%}" for share in shares.values()))
    return table


def write_json(path: str, rows: list[Row], recommendation: str, gpus: int) -> None:
    contents = {"format_version": trial.FORMAT_VERSION, **environment(gpus)}
    contents |= {"results": rows, "recommendation": recommendation}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


def write_chart(path: str, rows: list[Row]) -> None:
    """Draws the rows' speeds as a bar chart. Raises `ImportError` without matplotlib."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if not row["error"]]
    figure = Figure(figsize=(7, 1 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    rates = [row["examples_per_second"] for row in rows]
    spread = [
        [abs(row["examples_per_second_range"][side] - row["examples_per_second"]) for row in rows]
        for side in (0, 1)
    ]
    names = [f"{label(row)}, batch {row['global_batch']:.0f}" for row in rows]
    axes.barh(range(len(rows)), rates, xerr=spread, tick_label=names, color="#3b78b4")
    axes.invert_yaxis()
    axes.set_xlabel("examples a second (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
