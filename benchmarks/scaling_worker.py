"""What every worker of `scaling.py` does, whichever library trains."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.scaling_models import ALL_MODELS
from benchmarks.tiny import or_tiny

LINKS = {"Unlimited": None, "2 Gbit/s": 2 * 10**9, "500 Mbit/s": 500 * 10**6}
CLUSTER = json.loads(os.environ.get("TF_CONFIG", "null"))
STEPS, ROUNDS = or_tiny((4, 3), (1, 1))


def limit(rate):
    subprocess.run(["tc", "qdisc", "del", "dev", "link0", "root"], capture_output=True, check=False)
    if rate:
        shaping = ["tbf", "rate", f"{rate}bit", "burst", "512k", "latency", "100ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "link0", "root", *shaping], check=True)


def sent():
    return psutil.net_io_counters(pernic=True)["link0"].bytes_sent


def step_seconds(train, steps):
    """Returns the time of each step but the first. `train` calls its second argument after each."""
    ends = []
    train(steps + 1, lambda: ends.append(time.perf_counter()))
    return np.diff(ends).tolist()


def measure_model(trainer, sizes, links):
    """The machine's speed drifts, so a worker of the pair also trains by itself, in turns."""
    limit(LINKS["2 Gbit/s"])
    train, weights = trainer(sizes, shared=bool(CLUSTER))
    step_seconds(train, STEPS)
    record = {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
    if not links:
        return record
    train_alone, _ = trainer(sizes, shared=False)
    times, before = {name: [] for name in ("alone", *links)}, sent()
    for _ in range(ROUNDS):
        times["alone"] += step_seconds(train_alone, STEPS)
        for link in links:
            limit(LINKS[link])
            times[link] += step_seconds(train, STEPS)
    return record | {
        "seconds": {name: statistics.median(seconds) for name, seconds in times.items()},
        "sent": (sent() - before) / (ROUNDS * len(links) * (STEPS + 1)),
        "weight_bytes": 4 * weights,
    }


def measure(trainer):
    """`trainer(sizes, shared)` gives a function that trains, and the number of weights."""
    output, models, links = json.loads(sys.argv[1])
    records = {name: measure_model(trainer, ALL_MODELS[name], links) for name in models}
    Path(output).write_text(json.dumps(records))
