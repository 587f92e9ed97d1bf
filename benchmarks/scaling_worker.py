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

ROWS = {"dense": 256, "convolutional": 32, "transformer": 8}  # For each model, on each worker.
LINKS = {"Unlimited": None, "2 Gbit/s": 2 * 10**9, "500 Mbit/s": 500 * 10**6}
CHANNELS, TOKENS, WORDS, WIDTH = (32, 32, 64, 64, 128, 128, 256, 256), 128, 4000, 256
CLUSTER = json.loads(os.environ.get("TF_CONFIG", "null"))
STEPS, ROUNDS = 4, 3


def limit(rate):
    subprocess.run(["tc", "qdisc", "del", "dev", "link0", "root"], capture_output=True, check=False)
    if rate:
        shaping = ["tbf", "rate", f"{rate}bit", "burst", "512k", "latency", "100ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "link0", "root", *shaping], check=True)


def sent():
    return psutil.net_io_counters(pernic=True)["link0"].bytes_sent


def step_seconds(train, steps):
    """Those of each step but the first. `train` calls its second argument after each."""
    ends = []
    train(steps + 1, lambda: ends.append(time.perf_counter()))
    return np.diff(ends).tolist()


def measure(trainer):
    """`trainer(shared)` gives a function that trains, and the number of weights.

    The machine's speed drifts, so a worker of the pair also trains a model by itself, in turns.
    """
    output, *links = sys.argv[2:]
    limit(LINKS["2 Gbit/s"])
    train, weights = trainer(shared=bool(CLUSTER))
    step_seconds(train, 2 * STEPS)
    found = {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
    if CLUSTER:
        train_alone, _ = trainer(shared=False)
        times, before = {name: [] for name in ("alone", *links)}, sent()
        for _ in range(ROUNDS):
            times["alone"] += step_seconds(train_alone, STEPS)
            for link in links:
                limit(LINKS[link])
                times[link] += step_seconds(train, STEPS)
        found["seconds"] = {name: statistics.median(own) for name, own in times.items()}
        found["sent"] = (sent() - before) / (ROUNDS * len(links) * (STEPS + 1))
        found["weight_bytes"] = 4 * weights
    Path(output).write_text(json.dumps(found))
