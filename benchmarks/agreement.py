"""How far stock `Model.fit` and ours end from stock `fit` on one device.

Run as `python -m benchmarks.agreement`. The cases are those of the agreement tests.
"""

import pickle
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.tiny import or_tiny
from tests.harness import Process, program, under
from tests.training.replicas.test_divided_step import CORE


def results(setting, names, *flags):
    with tempfile.TemporaryDirectory() as folder:
        with Process(
            under(setting, [*program("cases"), "agreement", folder, *names, *flags])
        ) as job:
            job.wait(900)
        return {name: pickle.loads(Path(folder, f"{name}.0.pickle").read_bytes()) for name in names}


def distance(outcome, reference):
    """The largest difference in a weight, or the name of the error."""
    failure, result = outcome
    if failure:
        return (
            next(line for line in failure.splitlines()[1:] if not line.startswith(" "))
            .split(":")[0]
            .split(".")[-1]
        )
    ours, stock = (
        r[0] if isinstance(r, list) else r for r in (result["result"], reference[1]["result"])
    )
    pairs = zip(ours["weights"], stock["weights"], strict=True)
    return f"{np.max([np.abs(a - b).max() for a, b in pairs]):.0e}"


if __name__ == "__main__":
    names = or_tiny(CORE, CORE[:1])
    reference = results("off", names, "--stock")
    stock, ours = results("mirrored2", names, "--stock"), results("mirrored3", names)
    print("| Case | Stock, 2 devices | Ours, 3 devices |\n|---|--:|--:|")
    for name in names:
        distances = (distance(each[name], reference[name]) for each in (stock, ours))
        print(f"| `{name}` | {' | '.join(distances)} |")
    first = CORE[0]
    for setting in or_tiny(("mirrored3", "workers2", "ps"), ()):
        outcome = results(setting, [first], "--stock")[first]
        print(f"Stock, {setting}:", distance(outcome, reference[first]))
