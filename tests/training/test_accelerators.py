"""The code paths of GPUs and TPUs, on stand-ins. No accelerator takes part."""

import sys

import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime import devices
from tests.harness import CLI, cases_fixture, on, run, under
from tests.training.replicas.test_agreement import assert_same

AGREEING = ["embeddings_gathered_and_inference", "masked_recurrence_on_an_idle_replica"]
MORE = ["custom_train_step", "synchronised_batch_norm", "sharded_embedding"]
cases = cases_fixture("accelerators", AGREEING + MORE)


@on(
    ["collective"],
    AGREEING,
    core=["collective"],
    core_names=AGREEING[:1],
    extra=["workers2x2"],
)
@pytest.mark.slow
def test_the_collectives_of_gpus_give_stock_keras_model(cases, setting, case):
    for result in cases(setting, case):
        assert_same(result, cases("stock", case)[0], 1e-5)


@pytest.mark.system
@pytest.mark.parametrize(
    ("setting", "case"), [("hierarchical", AGREEING[0]), *(("workers2x2", name) for name in MORE)]
)
def test_so_do_the_rarer_ones(cases, setting, case):
    for result in cases(setting, case):
        assert_same(result, cases("stock", case)[0], 1e-5)


@on(["tpu"], "on_a_tpu", core=["tpu"])
def test_on_a_tpu_every_gradient_crosses_the_replicas_in_shapes_and_types_it_takes(
    cases, setting, case
):
    (programs,) = cases(setting, case)
    assert len(programs) == 9
    for name, found in programs.items():
        assert found["updates"], name
        assert found["unsummed"] == found["unknown shapes"] == [], name
        assert found["summed types"] in ({"float32"}, {"float32", "int32"}), name
        assert not found["types"] & {"float64", "string"}, name
        assert (found["inputs"], found["collectives"]) == ({True}, set()), name


@on(["tpu"], "refused_on_a_tpu", core=["tpu"])
def test_what_a_tpu_cannot_do_is_refused(cases, setting, case):
    (errors,) = cases(setting, case)
    assert len(errors) == 5
    for expected, error in errors.items():
        assert error.startswith("UsageError"), error
        assert expected in error


@on(["tpu"], "metric_restored_on_a_tpu", core=["tpu"])
def test_a_metric_is_restored_whole_on_a_tpu(cases, setting, case):
    assert cases(setting, case) == [[8, 8]]


@on(["collective"], "without_gpu_kernel", core=[])
@pytest.mark.slow
def test_every_op_on_a_replica_has_a_gpu_kernel(cases, setting, case):
    (programs,) = cases(setting, case)
    assert len(programs) == 9
    for name, (count, lacking) in programs.items():
        assert count > 50, name
        assert lacking == [], name


HINTS = {"collective": b"ring", "gpu_worker": b"nccl", "gpu_worker_ring": b"ring"}


@on(HINTS, "collectives_of_a_step", core=[], slow=["gpu_worker", "gpu_worker_ring"])
def test_collectives_are_stocks_kind_in_one_chain_within_the_backward_pass(cases, setting, case):
    (found,) = cases(setting, case)
    assert found["hints"] == [{HINTS[setting]}] * 2
    assert found["tokens"] == 1
    assert len(found["chained"]) >= 4
    assert all(found["chained"])
    waited, products = found["products"]
    assert len({count for count in waited[1:] if count < products}) >= 3
    assert found["compiled"] == [{False}, {True}]


@on(["one_device", "collective"], "xla_on_a_gpu_machine", core=[], slow=["one_device"])
def test_auto_means_xla_on_one_gpu_as_it_does_with_no_strategy(cases, setting, case):
    assert cases(setting, case) == [{"auto": setting == "one_device", True: True, False: False}]


@on(["collective"], "cudnn", core=[])
def test_cudnn_gets_only_the_replicas_rows(cases, setting, case):
    ((lines, rows),) = cases(setting, case)
    assert lines == ["Each step is split over 2 replicas."]
    assert rows == [4] * 12  # Three RNNs, forward and backward, on two replicas.


@on(["collective"], "placement_of_input", core=[])
@pytest.mark.slow
def test_input_is_read_on_the_host_and_waits_on_its_own_device(cases, setting, case):
    assert cases(setting, case) == [({"CPU:0"}, {"CPU:0", "CPU:1"})]


def test_hierarchical_copy_is_refused_on_an_odd_number_of_devices():
    with pytest.raises(su.UsageError, match="even number of devices"):
        devices.mirrored_reduction("hierarchical_copy", True, 3)
    assert isinstance(
        devices.mirrored_reduction("hierarchical_copy", True, 4), tf.distribute.CrossDeviceOps
    )


UNEQUAL = """
import json, os, sys
import strategy_utils as su
from absl import flags
from tests.programs import stand_ins
su.define_flags(); flags.FLAGS(sys.argv)
stand_ins.with_devices(1 + json.loads(os.environ["TF_CONFIG"])["task"]["index"])
"""


@pytest.mark.slow
def test_workers_with_unequal_numbers_of_devices_are_refused():
    output = run(under("workers2", [sys.executable, "-c", UNEQUAL]), 1)
    assert "the number of devices: worker 0 has 1, worker 1 has 2" in output


@pytest.mark.system
@pytest.mark.parametrize("setting", ["workers2", "ps"])
def test_the_selftest_passes(setting):
    output = run(under(setting, [*CLI, "doctor", "--selftest"]))
    assert output.split().count("pass") == 6
    assert ("GB/s" in output) == ("by TensorFlow's ring" in output) == (setting == "workers2")


BROKEN = """
import sys
from strategy_utils import selftest
from strategy_utils.cli import main
from strategy_utils.runtime.collectives import MergingGroup
selftest._CASES = dict(list(selftest._CASES.items())[:1])
MergingGroup._sum = lambda self, vector: vector
sys.exit(main(["doctor", "--selftest", "--num_cpu_devices=2"]))
"""


@pytest.mark.system
def test_the_selftest_fails_on_a_broken_all_reduce():
    assert "FAIL" in run([sys.executable, "-c", BROKEN], 1)
