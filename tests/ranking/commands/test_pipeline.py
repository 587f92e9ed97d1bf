"""`train`'s pipeline under every strategy."""

import numpy as np
import pytest

from tests.harness import cases_fixture, on

cases = cases_fixture("ranker")


@on(
    ["off", "workers2"],
    "every_flag",
    core=["off"],
    extra=["mirrored3", "ps"],
)
def test_every_flag_gives_one_model_on_every_synchronous_strategy(cases, setting, case):
    (alone,) = cases("off", case)
    assert alone["report"]["test"]["map"] > 0.75  # Random scores give 0.55.
    for result in cases(setting, case):
        assert result["last checkpoint"] == "ckpt-000000026-00003"
        assert result["report"]["valid"]["queries"] == 64
        assert "--dropout was 0.2 and is 0.5" in result["refusal"]
        assert "--train_input_pattern gives other data" in result["refusal"]
        if setting == "ps":
            assert result["report"]["test"]["map"] > alone["report"]["test"]["map"] - 0.1
        else:
            np.testing.assert_allclose(result["weights"], alone["weights"], atol=1e-5)
            assert result["report"]["test"] == pytest.approx(alone["report"]["test"], abs=1e-4)


@pytest.mark.system
@pytest.mark.parametrize(
    ("setting", "case"),
    [
        ("workers2", "every_role"),
        ("ps", "large_vocabulary"),
        pytest.param("workers2", "large_vocabulary", marks=pytest.mark.exhaustive),
        pytest.param("mirrored3", "every_role", marks=pytest.mark.exhaustive),
    ],
)
def test_a_table_gives_one_model_on_every_synchronous_strategy(cases, setting, case):
    ((alone, expected),) = cases("off", case)
    assert alone["valid"]["ndcg_10"] > 0.95 * (1 - alone["valid"]["queries_without_relevant"] / 9)
    for report, scores in cases(setting, case):
        assert report["valid"] == pytest.approx(
            alone["valid"], abs=0.1 if setting == "ps" else 1e-4
        )
        if setting != "ps":
            np.testing.assert_allclose(scores, expected, atol=1e-4)


@on(["off"], "host_only_operations", core=["off"])
def test_every_operation_of_a_step_has_a_gpu_kernel(cases, setting, case):
    (result,) = cases(setting, case)
    if not result["checked"]:
        pytest.skip("this build of TensorFlow has no GPU kernels")
    assert {"GatherV2", "Pad", "UnsortedSegmentSum", "TopKV2"} <= result["checked"]
    assert not result["without"]
    assert result["inputs"] == {"bool", "float32", "int64"}


@on(["off"], ["padding_and_xla", "tables_padding_and_xla"], core=["off"])
def test_the_step_compiles_with_xla_and_padding_reaches_no_statistic(cases, setting, case):
    ((packed, padded),) = cases(setting, case)
    np.testing.assert_allclose(padded[0], packed[0], atol=1e-5)
    np.testing.assert_allclose(padded[1], packed[1], atol=1e-5)


@on(["off"], "stock_layers", core=["off"])
def test_the_ranker_equals_keras_layers_on_the_documents_alone(cases, setting, case):
    ((ours, stock),) = cases(setting, case)
    for mine, reference in zip(ours, stock, strict=True):
        np.testing.assert_allclose(mine, reference, atol=1e-5)


@on(["mirrored3"], "mixed_precision")
def test_mixed_precision_follows_float32(cases, setting, case):
    ((exact, *mixed),) = cases(setting, case)
    for losses in mixed:
        assert losses != exact
        np.testing.assert_allclose(losses, exact, rtol=0.1)
