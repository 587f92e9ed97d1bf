"""The code paths of GPUs and TPUs, on simulated GPUs and stand-ins. No accelerator takes part."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime import devices
from tests.comparing import assert_same
from tests.harness import (
    CLI,
    DATA,
    KERAS_3,
    cases_fixture,
    needs_data,
    needs_gpus,
    on,
    on_gpus,
    run,
    under,
)

AGREEING = [
    "embeddings_gathered_and_inference",
    "masked_recurrence_on_an_idle_replica",
    "wide_rows_in_order",
    "resumed_and_validated_on_the_cpu",
    "ranker",
]
ON_GPUS = {
    "gpu": ["embeddings_gathered_and_inference", "ranker"],
    "gpus4": ["masked_recurrence_on_an_idle_replica", "resumed_and_validated_on_the_cpu"],
    "gpu_workers": ["embeddings_gathered_and_inference", "wide_rows_in_order"],
}
cases = cases_fixture("accelerators", shared=True)


def assert_equals_stock(cases, setting, case):
    for result in cases(setting, case):
        assert_same(result, cases("stock", case)[0], 1e-5)


@on([], AGREEING, some=ON_GPUS)
def test_gpus_give_stock_keras_model(cases, setting, case):
    assert_equals_stock(cases, setting, case)


@on(["gpus_hierarchical", "collective"], AGREEING[0], core=["collective"])
def test_so_do_their_other_reductions(cases, setting, case):
    assert_equals_stock(cases, setting, case)


@on([], "sharded_embedding", extra=["gpu_workers"])  # `wide_rows_in_order` has one too.
def test_so_does_a_sharded_table_on_workers_with_gpus(cases, setting, case):
    assert_equals_stock(cases, setting, case)


@on(["workers12"], "wide_rows_in_order", core=[])
@pytest.mark.system
def test_so_do_twelve_workers_which_tensorflow_ranks_as_text(cases, setting, case):
    assert len(cases(setting, case)) == 12
    assert_equals_stock(cases, setting, case)


@on(["gpu", "gpus4"], "costs_of_a_step", extra=["gpu_workers"])
def test_a_step_on_a_gpu_has_few_collectives_and_copies_to_the_host(cases, setting, case):
    for (model, is_static), costs in cases(setting, case)[0].items():
        # Five layers of BatchNorm have one forward and one backward each.
        collectives = 0 if setting == "gpu" else 11 if model == "residual_network" else 1
        assert costs["collectives"] <= collectives, model
        # As in stock, the seed of each of three dropout layers goes to the host.
        # On one GPU the loop over the steps is there too, and sends the host four scalars.
        # With unknown rows, so do five of TensorFlow's own ops on shapes.
        copies = 3 * (model == "transformer") + (4 + 5 * (not is_static)) * (setting == "gpu")
        assert costs["copies to the host"] <= copies, (
            model,
            costs["names"],
        )


@pytest.mark.skipif(not KERAS_3, reason="Keras 2's own optimizers call tf.unique")
@on(["one_device", "tpu"], "loops_in_hlo", core=[])
def test_xla_gets_no_loop_over_a_tables_ids(cases, setting, case):
    (tables,) = cases(setting, case)
    assert len(tables) == (2 if setting == "tpu" else 1)
    for name, counts in tables.items():
        assert counts["scatters"] >= 2, name
        assert counts["loops"] == 0, name


@pytest.mark.skipif(KERAS_3, reason="Keras 3 has no fused kernels on TensorFlow")
@on(["collective"], "fused_kernels", core=["collective"])
def test_keras_2_keeps_its_fused_kernels_where_they_are_exact(cases, setting, case):
    # In fit and in evaluate, on two replicas. In fit each has a gradient.
    assert cases(setting, case) == [
        {"LayerNormalization": [4, 2], "BatchNormalization": [0, 2], "per_replica": [4, 2]}
    ]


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
    assert cases(setting, case) == [{"written": 8, "copies": [8, 8]}]


@on(["gpus4", "gpu_workers_ring"], "collectives_of_a_step", extra=["gpu_workers"])
def test_gradients_travel_in_buckets_for_the_back_end_beside_batch_norms_sums(cases, setting, case):
    step = cases(setting, case)[0]
    moments, their_gradient, largest_weight = 4 * 3 * 8, 2 * 8, 1024 * 4400
    assert step["chained"]
    assert step["compiled"] == [{False}, {True}]
    assert any(0 < count < step["products"] - 2 for count in step["waits for products"][1:])
    if setting == "gpu_workers_ring":
        waited_for, in_background = step["sizes"]
        assert step["hints"] == {b"ring"}
        assert waited_for[:2] == [moments, their_gradient]
        assert max(in_background) < largest_weight
    else:
        (chain,) = step["sizes"]
        assert step["hints"] == {b"nccl"}
        assert sorted(chain)[:2] == [their_gradient, moments]
        assert len(chain) == 4
        assert max(chain) >= 25 * 2**20 / 4


@on(["gpu", "gpus4"], "xla_by_default")
def test_auto_means_xla_on_one_gpu_and_several_say_that_they_lose_it(cases, setting, case):
    (results,) = cases(setting, case)
    is_compiled, lines = results.pop("auto")
    assert is_compiled == (setting == "gpu")
    assert ["jit_compile=True" in line for line in lines] == [True] * (setting == "gpus4")
    assert results == {True: (True, []), False: (False, [])}


@on(["collective"], "cudnn", core=[])
def test_cudnn_gets_only_the_replicas_rows(cases, setting, case):
    ((lines, rows),) = cases(setting, case)
    assert lines == ["Each step is split over 2 replicas."]
    assert rows == [4] * 12  # Three RNNs, forward and backward, on two replicas.


def test_hierarchical_copy_is_refused_on_an_odd_number_of_devices():
    with pytest.raises(su.UsageError, match="even number of devices"):
        devices.mirrored_reduction("hierarchical_copy", True, 3)
    assert isinstance(
        devices.mirrored_reduction("hierarchical_copy", True, 4), tf.distribute.CrossDeviceOps
    )


UNEQUAL = """
import json, os
import strategy_utils as su
from tests import simulated_gpus
simulated_gpus.install(2 + 2 * json.loads(os.environ["TF_CONFIG"])["task"]["index"])
su.get_strategy("auto")
"""


@needs_gpus
@pytest.mark.slow
def test_workers_with_unequal_numbers_of_devices_are_refused():
    output = run(under("workers2", [sys.executable, "-c", UNEQUAL]), 1)
    assert "the number of devices: worker 0 has 1, worker 1 has 2" in output


@needs_data
@needs_gpus
@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_the_ranker_ends_at_one_devices_scores_on_gpus_and_on_twelve_workers(tmp_path):
    def scores(name, command):
        inputs = [f"--train_input_pattern={DATA}/mq2008/S[123].txt", "--num_epochs=2"]
        inputs += [f"--test_input_pattern={DATA}/mq2008/S5.txt", "--dropout=0"]
        run([*command, *inputs, f"--model_dir={tmp_path / name}"], seconds=600)
        test = json.loads((tmp_path / name / "metrics.json").read_text())["test"]
        return [test["ndcg_10"], test["map"], test["mrr"]]

    expected = scores("one", under("off", [*CLI, "train"]))
    np.testing.assert_allclose(scores("gpus", on_gpus(4, "train")), expected, atol=2e-3)
    np.testing.assert_allclose(
        scores("many", under("workers12", [*CLI, "train"])), expected, atol=2e-3
    )
