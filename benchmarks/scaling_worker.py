"""What every worker of `scaling.py` does, whichever library trains."""

import json
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import psutil

MODELS = ["dense", "convolutional", "transformer", "mobilenet", "mobilenet_per_replica"]
ROWS = dict(zip(MODELS, (256, 32, 8, 16, 16), strict=True))  # For each worker.
LINKS = {"Unlimited": None, "2 Gbit/s": "2gbit", "500 Mbit/s": "500mbit"}
CHANNELS, TOKENS, WORDS, WIDTH = (32, 32, 64, 64, 128, 128, 256, 256), 128, 4000, 256
STEPS, ROUNDS = 3, 3
CLUSTER = json.loads(os.environ.get("TF_CONFIG", "null"))


def limit(rate):
    subprocess.run(["tc", "qdisc", "del", "dev", "link0", "root"], capture_output=True, check=False)
    if rate:
        shaping = ["tbf", "rate", rate, "burst", "512k", "latency", "100ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "link0", "root", *shaping], check=True)


def sent():
    return psutil.net_io_counters(pernic=True)["link0"].bytes_sent


def record(timed_steps, weights):
    """`timed_steps()` runs `STEPS` steps, and returns their seconds."""
    limit(None)
    timed_steps()
    seconds, start = {}, sent()
    for name, rate in (LINKS if CLUSTER else {"alone": None}).items():
        limit(rate)
        seconds[name] = statistics.median(timed_steps() for _ in range(ROUNDS)) / STEPS
    found = {
        "seconds": seconds,
        "sent": (sent() - start) / (len(seconds) * ROUNDS * STEPS),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "weight_bytes": 4 * weights,
    }
    Path(sys.argv[2]).write_text(json.dumps(found))
