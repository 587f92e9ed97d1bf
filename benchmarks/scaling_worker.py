"""What every worker of `scaling.py` does, whichever library trains."""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROWS = {"dense": 256, "convolutional": 32, "transformer": 8}  # For each model, on each worker.
LINKS = {"Unlimited": None, "2 Gbit/s": 2 * 10**9, "500 Mbit/s": 500 * 10**6}
CHANNELS, TOKENS, WORDS, WIDTH = (32, 32, 64, 64, 128, 128, 256, 256), 128, 4000, 256
CLUSTER = json.loads(os.environ.get("TF_CONFIG", "null"))
WARM_UP, TIMED = 3, 12
RATES = {name: LINKS[name] for name in sys.argv[3:]} if CLUSTER else {"alone": None}
STEPS = WARM_UP + TIMED * len(RATES)


def limit(rate):
    subprocess.run(["tc", "qdisc", "del", "dev", "link0", "root"], capture_output=True, check=False)
    if rate:
        shaping = ["tbf", "rate", f"{rate}bit", "burst", "512k", "latency", "100ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "link0", "root", *shaping], check=True)


def sent():
    return psutil.net_io_counters(pernic=True)["link0"].bytes_sent


class Clock:
    """Times `STEPS` steps, and changes the link between them."""

    def __init__(self):
        self._ends, self._sent = [], []
        limit(None)

    def tick(self):
        self._ends.append(time.perf_counter())
        self._sent.append(sent())
        for number, rate in enumerate(RATES.values()):
            if len(self._ends) == WARM_UP + number * TIMED:
                limit(rate)

    def write(self, weights):
        times = [end - start for start, end in itertools.pairwise(self._ends[WARM_UP - 1 :])]
        medians = [statistics.median(times[at : at + TIMED]) for at in range(0, len(times), TIMED)]
        found = {
            "seconds": dict(zip(RATES, medians, strict=True)),
            "sent": (self._sent[-1] - self._sent[WARM_UP - 1]) / len(times),
            "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "weight_bytes": 4 * weights,
        }
        Path(sys.argv[2]).write_text(json.dumps(found))
