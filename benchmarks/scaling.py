"""Examples a second on two workers: ours beside tf-keras and PyTorch DDP, over a real link.

Run as root from the repository root, after `make stacks .venv/torch/installed`:

    python -m benchmarks.scaling [--models dense-wide] [--peers ours DDP] [--links Unlimited]
    python -m benchmarks.scaling --memory

Each worker has one core and a network namespace of its own. TensorFlow's trainers run with oneDNN
and without, and the faster counts.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cost_model import Work
from benchmarks.scaling_models import ALL_MODELS, MODELS, TINY_MODELS
from benchmarks.scaling_worker import LINKS
from benchmarks.tiny import or_tiny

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


def run_workers(peer, models, links, onednn, together=True):
    """Returns two workers' records for each model. They run at once, as a pair or each alone."""
    stack, module = PEERS[peer]
    with tempfile.TemporaryDirectory() as folder:
        workers = []
        for rank in (0, 1):
            variables = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
            variables["TF_USE_LEGACY_KERAS"] = "1" if peer == "tf-keras" else "0"
            variables["TF_ENABLE_ONEDNN_OPTS"] = "1" if onednn == "on" else "0"
            if together:
                task = {"type": "worker", "index": rank}
                variables["TF_CONFIG"] = json.dumps(
                    {"cluster": {"worker": ADDRESSES}, "task": task}
                )
            placed = ["ip", "netns", "exec", f"w{rank}", "taskset", "-c", str(rank)]
            command = [f".venv/{stack}/bin/python", "-m", f"benchmarks.{module}"]
            task = json.dumps([f"{folder}/{rank}", models, links])
            workers.append(subprocess.Popen([*placed, *command, task], env=os.environ | variables))
        if any(worker.wait(900) for worker in workers):
            raise SystemExit(f"{peer} failed.")
        records = [json.loads(Path(folder, str(rank)).read_text()) for rank in (0, 1)]
    return {model: [record[model] for record in records] for model in models}


def seconds(pair, link):
    return statistics.mean(record["seconds"][link] for record in pair)


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def time_steps(trainers, models, links):
    """Prints each trainer's milliseconds a step, and returns its records."""
    print_row("Model", "Trainer", "oneDNN", "Alone", *links, "Sent a step")
    runs = {}
    for peer, onednn in trainers:
        runs[peer, onednn] = run_workers(peer, models, links, onednn)
        for model, pair in runs[peer, onednn].items():
            steps = [f"{seconds(pair, link) * 1000:.0f} ms" for link in ("alone", *links)]
            print_row(model, peer, onednn, *steps, f"{pair[0]['sent'] / 1e6:.1f} MB")
    return runs


def print_examples_a_second(runs, models, link):
    peers = list(dict.fromkeys(peer for peer, _ in runs))
    print(f"\nExamples a second, {link}:")
    print_row("Model", *peers, *(f"Against {peer}" for peer in peers[1:]))
    for model in models:
        rates = []
        for peer in peers:
            best = min(seconds(run[model], link) for (name, _), run in runs.items() if name == peer)
            rates.append(2 * ALL_MODELS[model].rows / best)
        ratios = [f"{rates[0] / rate:.2f}" for rate in rates[1:]]
        print_row(model, *(f"{rate:,.0f}" for rate in rates), *ratios)


def print_predictions(run, links):
    for model, pair in run.items():
        batch_norms = len(getattr(ALL_MODELS[model], "channels", ()))
        work = Work(seconds(pair, "alone"), pair[0]["weight_bytes"], batch_norms)
        for link in links:
            predicted, step = work.step(2, (LINKS[link] or math.inf) / 8), seconds(pair, link)
            print(f"{model}, {link}: {predicted * 1e3:.0f} ms predicted, {step * 1e3:.0f} measured")
        for workers in (2, 8, 64):
            slow, fast = (work.compute / work.step(workers, bits / 8) for bits in (2e9, 10e9))
            print(f"{model}, {workers} workers: {slow:.2f} at 2 Gbit/s, {fast:.2f} at 10")


def print_memory(trainers, models):
    """Prints a worker's peak over that of a process that trains alone."""
    print_row("Model", "Trainer", "oneDNN", "More memory")
    for model, (peer, onednn) in itertools.product(models, trainers):
        pairs = (run_workers(peer, [model], [], onednn, each)[model] for each in (False, True))
        alone, together = (max(record["memory"] for record in pair) for pair in pairs)
        print_row(model, peer, onednn, f"{(together - alone) / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=ALL_MODELS, default=list(or_tiny(MODELS, TINY_MODELS))
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["2 Gbit/s"])
    parser.add_argument(
        "--onednn", nargs="+", choices=("on", "off"), default=or_tiny(["on", "off"], ["on"])
    )
    parser.add_argument("--memory", action="store_true", help="Measure memory in place of speed.")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        unshare = ["unshare", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]
        again = [sys.executable, "-m", "benchmarks.scaling", "--isolated", *sys.argv[1:]]
        os.execvp("unshare", [*unshare, "bash", "-ec", NETWORK, "bash", *again])
    trainers = [
        (peer, onednn)
        for peer in args.peers
        for onednn in (["on"] if peer == "DDP" else args.onednn)
    ]
    if args.memory:
        print_memory(trainers, args.models)
        return
    runs = time_steps(trainers, args.models, args.links)
    for link in args.links:
        print_examples_a_second(runs, args.models, link)
    for (peer, onednn), run in runs.items():
        if peer == "ours":
            print(f"\nThe cost model, with oneDNN {onednn}:")
            print_predictions(run, args.links)


if __name__ == "__main__":
    main()
