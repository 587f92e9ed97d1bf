"""How much of a second machine is gained: ours beside tf-keras and PyTorch DDP, over a real link.

Run as root from the repository root, after `make stacks .venv/torch/installed`:

    python -m benchmarks.scaling [--models dense] [--peers ours DDP]

Each worker has one core and a network namespace of its own. Efficiency is a worker's step time
alone, over its time in the pair, for as many rows a worker.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cost_model import Work
from benchmarks.scaling_worker import CHANNELS, LINKS, ROWS

PEERS = {
    "ours": ("current", "scaling_keras"),
    "tf-keras": ("keras2", "scaling_keras"),
    "DDP": ("torch", "scaling_torch"),
}
ADDRESSES = ["10.77.0.1:2222", "10.77.0.2:2222"]
NETWORK = """
mount -t tmpfs none /run
ip netns add w0; ip netns add w1
ip link add link0 netns w0 type veth peer name link0 netns w1
for i in 0 1; do
  ip -n w$i address add 10.77.0.$((i + 1))/24 dev link0
  ip -n w$i link set link0 up; ip -n w$i link set lo up
done
exec "$@"
"""


def measured(peer, model, links, together):
    """Each of two workers' records. They run at the same time, as a pair or, for memory, alone."""
    stack, module = PEERS[peer]
    with tempfile.TemporaryDirectory() as folder:
        workers = []
        for rank in (0, 1):
            variables = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
            variables["TF_USE_LEGACY_KERAS"] = "1" if peer == "tf-keras" else "0"
            if together:
                task = {"type": "worker", "index": rank}
                variables["TF_CONFIG"] = json.dumps(
                    {"cluster": {"worker": ADDRESSES}, "task": task}
                )
            placed = ["ip", "netns", "exec", f"w{rank}", "taskset", "-c", str(rank)]
            command = [f".venv/{stack}/bin/python", "-m", f"benchmarks.{module}", model]
            workers.append(
                subprocess.Popen(
                    [*placed, *command, f"{folder}/{rank}", *links], env=os.environ | variables
                )
            )
        if any(worker.wait(900) for worker in workers):
            raise SystemExit(f"{peer} failed on {model}.")
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in (0, 1)]


def compare(peer, model, links):
    """Prints a row. Returns the work, and the pair's step time on each link."""
    alone, pair = (measured(peer, model, links, together) for together in (False, True))
    by_itself = statistics.mean(record["seconds"]["alone"] for record in pair)
    steps = {link: statistics.mean(record["seconds"][link] for record in pair) for link in links}
    more = max(record["memory"] for record in pair) - max(record["memory"] for record in alone)
    cells = [f"{by_itself / step:.2f} ({step * 1000:.0f} ms)" for step in steps.values()]
    cells += [f"{more / 1e6:.0f} MB", f"{pair[0]['sent'] / 1e6:.1f} MB"]
    print(f"| {model} | {peer} | {by_itself * 1000:.0f} ms | {' | '.join(cells)} |", flush=True)
    batch_norms = len(CHANNELS) if model == "convolutional" else 0
    return Work(by_itself, pair[0]["weight_bytes"], batch_norms), steps


def print_predictions(model, work, steps):
    for link, step in steps.items():
        predicted = work.step(2, (LINKS[link] or math.inf) / 8)
        print(f"{model}, {link}: {predicted * 1000:.0f} ms predicted, {step * 1000:.0f} measured")
    for workers in (2, 8, 64):
        found = [work.compute / work.step(workers, bits / 8) for bits in (2e9, 10e9)]
        print(f"{model}, {workers} workers: {found[0]:.2f} at 2 Gbit/s, {found[1]:.2f} at 10")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        unshare = ["unshare", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]
        again = [sys.executable, "-m", "benchmarks.scaling", "--isolated", *sys.argv[1:]]
        os.execvp("unshare", [*unshare, "bash", "-ec", NETWORK, "bash", *again])
    print(f"| Model | Trainer | Alone | {' | '.join(args.links)} | More memory | Sent a step |")
    print("|---|---|" + "--:|" * (len(args.links) + 3))
    found = {(m, peer): compare(peer, m, args.links) for m in args.models for peer in args.peers}
    for (model, peer), (work, steps) in found.items():
        if peer == "ours":
            print_predictions(model, work, steps)


if __name__ == "__main__":
    main()
