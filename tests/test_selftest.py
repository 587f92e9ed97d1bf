"""`doctor --selftest` passes where all is well, and fails on each fault."""

import re

import pytest

from tests.harness import CLI, needs_gpus, on_gpus, run, under


@pytest.mark.system
@pytest.mark.parametrize("setting", [pytest.param("workers2", marks=pytest.mark.exhaustive), "ps"])
def test_the_selftest_passes(setting):
    output = run(under(setting, [*CLI, "doctor", "--selftest"]))
    assert output.split().count("pass") == (9 if setting == "workers2" else 8)
    assert ("GB/s" in output) == ("by TensorFlow's ring" in output) == (setting == "workers2")


@needs_gpus
@pytest.mark.system
@pytest.mark.parametrize(
    ("count", "workers"),
    [(4, True), *(pytest.param(count, False, marks=pytest.mark.exhaustive) for count in (1, 4))],
)
def test_the_selftest_passes_on_gpus_and_claims_no_back_end(count, workers):
    output = run(on_gpus(count, "doctor", "--selftest", workers=workers))
    assert output.split().count("pass") == (10 if count > 1 else 8)
    assert "CPU and GPU" in output
    assert ("may use NCCL and do not say" in output) == (count > 1)
    assert "by NCCL" not in output


BREAKING = """
from strategy_utils import selftest
from strategy_utils.runtime.collectives import Group
selftest._CASES = {{name: selftest._CASES[name] for name in {cases}}}
{fault}
"""
FAULTS = {
    "no sum": ("Group._sum = lambda self, vector: vector", ["Dense layers"], "FAIL"),
    "assumed order": (
        "Group._reordered = lambda self, rows, permute: rows",
        ["A layer that mixes examples"],
        "FAIL",
    ),
    "NCCL's all-to-all": (
        "import tensorflow as tf; real = tf.raw_ops.CollectiveAllToAllV2\n"
        "tf.raw_ops.CollectiveAllToAllV2 = lambda **x: real(**x | {'communication_hint': 'nccl'})",
        ["Embedding", "ShardedEmbedding"],
        "reaches no other process",
    ),
}


@needs_gpus
@pytest.mark.system
@pytest.mark.parametrize("name", FAULTS)
def test_the_selftest_fails_on_a_fault(name):
    fault, cases, words = FAULTS[name]
    before = BREAKING.format(cases=cases, fault=fault)
    command = on_gpus(4, "doctor", "--selftest", before=before, workers="NCCL" in name)
    assert words in run(command, 1)


SLOW_STEPS = """
import tensorflow as tf
from strategy_utils.embedding import row_updates
from strategy_utils.partition.buckets import Buckets
from strategy_utils.runtime import collectives
add, scatter = Buckets.add, row_updates._add
Buckets.add = lambda self, tensor, due: add(self, tensor, self._round + 1)
collectives.Group.uses_nccl = False
row_updates._add = lambda table, ids, values: scatter(table, tf.gather(*tf.unique(ids)), values)
selftest._differences = lambda strategy: []
"""


@needs_gpus
@pytest.mark.system
def test_so_it_does_on_each_that_only_costs_time():
    before = BREAKING.format(cases=[], fault=SLOW_STEPS)
    output = run(on_gpus(4, "doctor", "--selftest", before=before), 1)
    for words in ("a loop over ids", "no weight's gradient", "sized for NCCL"):
        assert re.search(f"{words} +FAIL", output), output
