"""Each rule gives one device's values and gradients, in the placement that its samples state."""

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils._compat.graphs import without_identities
from strategy_utils.partition.placements import Partial, Shard
from strategy_utils.partition.rules import RULES
from tests.partition.samples import SAMPLES, op_types
from tests.partition.simulation import Simulation, with_gradients

# Whether the trace knows the rows, and for each run the rows and the replicas. Those are a number,
# or each one's rows, which take one build for even, uneven and empty shards.
UNKNOWN = False, [(6, [2, 2, 2]), (5, [2, 2, 1]), (2, [1, 1, 0]), (1, [1, 0, 0])]
STATIC = True, [(4, 2), (4, [3, 1]), (4, [0, 4])]
MORE_BUILDS = [(True, [(5, 2)]), (True, [(2, 3)]), (False, [(6, 3), (5, 3), (1, 3)])]
ALL_RULES = {rule for rules in RULES.values() for rule in rules}
DISTINCT = {sample.function: name for name, sample in SAMPLES.items()}.values()


def simulated(sample, static, rows, micro_batch_size=None):
    def function(*inputs):
        """Returns the sample's outputs, and its gradients."""
        if sample.gradients:
            return with_gradients(sample.function, inputs)
        return tf.nest.flatten(sample.function(*inputs)), []

    return Simulation(function, sample.inputs(rows), sample.sharded, static, micro_batch_size)


def described(placement):
    if isinstance(placement, Shard):
        return f"Shard({placement.axis})" + (f" in {placement.blocks}" * (placement.blocks > 1))
    return "Partial" if isinstance(placement, Partial) else "Replicate"


@pytest.mark.parametrize(
    ("static", "runs"),
    [
        pytest.param(*UNKNOWN, id="unknown"),
        pytest.param(*STATIC, id="static", marks=pytest.mark.slow),
        *(pytest.param(*setting, marks=pytest.mark.exhaustive) for setting in MORE_BUILDS),
    ],
)
@pytest.mark.parametrize("name", DISTINCT)
def test_a_sample_equals_one_device(name, static, runs):
    sample = SAMPLES[name]
    simulation = simulated(sample, static, runs[0][0])
    if not static or not sample.needs_unknown_rows:
        outputs = simulation.plan.program.outputs[: len(simulation.whole.structured_outputs[0])]
        placements = [simulation.plan.info(without_identities(x)).placement for x in outputs]
        assert set(map(described, placements)) == {sample.placement}
        assert bool(simulation.gathers()) == sample.gathers, simulation.gathers()
    for rows, replicas in runs if sample.has_cpu_kernel else ():
        if sample.equals_one_device:
            simulation.assert_agrees(sample.inputs(rows), replicas)
        else:
            first, *others = simulation.run(sample.inputs(rows), replicas)
            for outputs in others:
                np.testing.assert_equal(list(map(np.array, outputs)), list(map(np.array, first)))


@pytest.mark.parametrize(
    ("static", "counts", "replicas", "size"),
    [
        pytest.param(True, [4], 1, 2, marks=pytest.mark.slow),
        pytest.param(False, [5, 1], 2, 1, marks=pytest.mark.exhaustive),  # Some parts are empty.
    ],
)
@pytest.mark.parametrize("name", [name for name in DISTINCT if SAMPLES[name].has_cpu_kernel])
def test_a_sample_equals_one_device_in_micro_batches(name, static, counts, replicas, size):
    sample = SAMPLES[name]
    simulation = simulated(sample, static, counts[0], size)
    assert not simulation.partitioned.obstacle
    for inputs in map(sample.inputs, counts):
        if sample.equals_one_device:
            simulation.assert_agrees(inputs, replicas)
        else:
            expected = tf.nest.flatten(simulation.whole(*map(tf.constant, inputs)))
            assert [x.shape for x in simulation.run(inputs, replicas)[0]] == [
                x.shape for x in expected
            ]


@pytest.mark.parametrize(
    "rule",
    sorted(ALL_RULES | {x.rule for x in SAMPLES.values()}, key=lambda rule: rule.__name__),
    ids=lambda rule: rule.__name__,
)
def test_a_rule_has_a_sample_for_each_of_its_ops(rule):
    divided = set()
    for sample in (sample for sample in SAMPLES.values() if sample.rule is rule):
        ops = simulated(sample, static=False, rows=4).plan.all_ops()
        divided |= {op.type for op, op_plan in ops if op_plan.rule is rule}
    assert divided, "Add a sample to tests/partition/samples.py."
    assert divided >= op_types(rule), op_types(rule) - divided
