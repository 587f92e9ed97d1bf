"""Turns trials' records into rows and a recommendation, by pure functions."""

import math
import statistics
from typing import Any

Row = dict[str, Any]

ONE_DEVICE = ("off", "one_device")
_WAITS_ON_INPUT = 0.7  # A job is input-bound if its input alone takes this share of a step.
_HOLDS_BACK = 0.2  # A straggler waits less than the other tasks by this share of a step.
_WORTHWHILE = 1.05


def summarise(strategy: str, workers: int, records: list[dict[str, Any]], where: str) -> Row:
    """Returns one row for the repeats of a trial. If any failed, the row holds its error."""
    row: Row = {"strategy": strategy, "workers": workers, "where": where, "speed_up": None}
    errors = [record["error"] for record in records if "error" in record]
    if errors or not all(record["steps"] for record in records):
        reason = errors[0] if errors else "the data ended during the warm-up"
        return {**row, "examples_per_second": None, "error": reason}

    def median(key: str, per: str | None = None) -> float:
        return statistics.median((r[key] or 0) / (r[per] if per else 1) for r in records)

    rates = [record["examples"] / record["seconds"] for record in records]
    step_seconds, last = median("seconds", "steps"), records[-1]
    return {
        **row,
        "error": None,
        "devices": last["devices"],
        "repeats": len(records),
        "global_batch": last["global_batch"],
        "examples_per_second": statistics.median(rates),
        "examples_per_second_range": [min(rates), max(rates)],
        "step_seconds": step_seconds,
        "startup_seconds": median("startup_seconds"),
        "peak_memory_bytes": max(record["memory_bytes"] for record in records),
        "waits_on_input": median("input_seconds_per_step") > _WAITS_ON_INPUT * step_seconds,
        "shares": _shares(records, step_seconds),
        "final": {k: v if math.isfinite(v) else None for k, v in last["logs"].items()},
    }


def _shares(records: list[dict[str, Any]], step_seconds: float) -> dict[str, dict[str, float]]:
    """Returns, for each task, the shares of a step that go to input, computing and waiting.

    Input counts only as far as computing leaves room for it.
    """
    shares = {}
    for task, last in records[-1].get("seconds_alone", {}).items():
        if last["computing"] is not None:
            reading, computing = (
                statistics.median(record["seconds_alone"][task][part] or 0 for record in records)
                for part in ("input", "computing")
            )
            computing = min(computing / step_seconds, 1)
            reading = min(reading / step_seconds, 1 - computing)
            shares[task] = {
                "input": reading,
                "computing": computing,
                "waiting": 1 - computing - reading,
            }
    return shares


def straggler(row: Row) -> str | None:
    """Returns the task for which the others wait, if one stands out."""
    waiting = {task: share["waiting"] for task, share in row.get("shares", {}).items()}
    least, *others = sorted(waiting, key=waiting.__getitem__) or [""]
    if (
        others
        and statistics.median(waiting[task] for task in others) > waiting[least] + _HOLDS_BACK
    ):
        return least
    return None


def add_speed_ups(rows: list[Row]) -> None:
    """Sets each row's speed-up over one device at the same batch, on its machine if possible."""
    measured = [row for row in rows if not row["error"]]
    for row in measured:
        baselines = [
            base
            for base in measured
            if base["strategy"] in ONE_DEVICE and base["global_batch"] == row["global_batch"]
        ]
        baselines = [base for base in baselines if base["where"] == row["where"]] or baselines
        row["speed_up"] = (
            row["examples_per_second"] / baselines[0]["examples_per_second"] if baselines else None
        )


def label(row: Row) -> str:
    """Returns a row's name, such as "mirrored x2 +XLA -oneDNN"."""
    suffix = f" x{row['workers']}" if row["workers"] > 1 else ""
    settings = ((row.get(key), name) for key, name in (("xla", "XLA"), ("onednn", "oneDNN")))
    suffix += "".join(f" {'+' if on else '-'}{name}" for on, name in settings if on is not None)
    return row["strategy"] + suffix + ("" if row["where"] == "here" else f" ({row['where']})")


def recommend(rows: list[Row]) -> str:
    """Returns a few sentences that name the fastest strategy, and what holds any back."""
    measured = [row for row in rows if not row["error"]]
    if not measured:
        return "No strategy ran, so there is nothing to recommend."
    best = max(measured, key=lambda row: row["examples_per_second"])
    batch = f"at a global batch of {best['global_batch']:.0f}"
    if len(measured) == 1:
        advice = f"Only {label(best)} was measured, so there is nothing to compare it with."
    elif best["strategy"] in ONE_DEVICE:
        advice = f"One device is fastest {batch}: use --strategy={best['strategy']}."
    elif best["speed_up"] is None:
        advice = f"{label(best)} is fastest {batch}. One device was not measured at that batch."
    elif best["speed_up"] < _WORTHWHILE:
        advice = f"One device is as fast as any, within 5%, {batch}: use --strategy=off."
    else:
        advice = f"{label(best)} is fastest {batch}: {best['speed_up']:.2f} times one device."
    if waiting := [label(row) for row in measured if row["waits_on_input"]]:
        advice += (
            f" The job waits on its input under {', '.join(dict.fromkeys(waiting))}: cache, "
            "prefetch or parallelise the input before adding devices."
        )
    for row in measured:
        if task := straggler(row):
            cause = max(("input", "computing"), key=row["shares"][task].get)
            advice += f" Under {label(row)}, {task} holds the others back with its {cause}."
    return advice
