"""Facts in, findings out."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from strategy_utils import doctor
from strategy_utils.cluster.spec import Task
from strategy_utils.doctor.build import Build
from strategy_utils.doctor.gpu_findings import gpu_findings, visible_gpus
from strategy_utils.doctor.machine import Gpu, Machine
from strategy_utils.doctor.packages import Package
from strategy_utils.doctor.probe import Matmul, Probe
from strategy_utils.doctor.setup_findings import cluster_findings, package_findings, probe_findings

GPUS = (Gpu(0, "GPU-aa", "Tesla T4", 7.5), Gpu(1, "GPU-ab", "Tesla T4", 7.5))
MACHINE = Machine(pci_gpus=2, device_files=True, gpus=GPUS, driver="525.60.13")
BUILD = Build("2.22.0", True, "12.5.1", "9", 6.0)
NO_DRIVER = {"gpus": (), "driver": None, "device_files": False}


def only(findings):
    (finding,) = findings
    assert finding.cause and finding.fix
    return f"{finding.severity} {finding.id}: {finding}"


@pytest.mark.parametrize(
    ("machine", "build", "expected"),
    [
        ({}, {"cuda": False}, r"cpu-only-build.*and-cuda\]==2.22.0"),
        ({}, {"missing_libraries": ("libcudnn.so.9",)}, "cuda-libraries-missing.*libcudnn.so.9"),
        ({}, {"unloaded_libraries": ("libcudnn.so.9",)}, "cuda-libraries-not-loaded.*LD_LIB"),
        ({}, {"missing_libraries": ("libcuda.so.1",)}, "driver-library-missing"),
        ({"driver": "470.82"}, {}, "driver-too-old.*470.82.*CUDA 12.5.1.*driver 525"),
        ({}, {"cuda_version": "13.0"}, "driver-too-old.*driver 580"),
        ({"gpus": (), "smi_error": "Driver/library version mismatch"}, {}, "driver-mismatch"),
        ({"gpus": (Gpu(0, "GPU-a", "K80", 3.7),)}, {}, "gpu-too-old.*K80.*3.7.*6.0"),
        ({"cuda_visible_devices": ""}, {}, "gpus-hidden.*hides 2"),
        (NO_DRIVER | {"container": True}, {}, "container-without-gpu.*--gpus all"),
        (NO_DRIVER, {"missing_libraries": ("libcuda.so.1",)}, "driver-unavailable"),
        ({"system": "Windows"}, {"cuda": False}, "native-windows.*WSL2"),
        ({}, {}, "gpu-unused.*0 of the 2"),
    ],
)
def test_unused_gpu(machine, build, expected):
    found = gpu_findings(replace(MACHINE, **machine), replace(BUILD, **build), 0)
    assert re.match(f"problem {expected}", only(found))


def test_mismatch_that_only_cuda_reports():
    found = gpu_findings(MACHINE, BUILD, 0, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")
    assert only(found).startswith("problem driver-mismatch")


@pytest.mark.parametrize("system", ["Linux", "Darwin", "Windows"])
def test_no_gpu_is_healthy(system):
    machine = Machine(system=system, container=True, cuda_visible_devices="")
    assert gpu_findings(machine, replace(BUILD, missing_libraries=("libcudnn.so.9",)), 0) == []


def test_gpus_that_work_are_healthy():
    assert gpu_findings(MACHINE, BUILD, 2) == []


def test_notes():
    some_hidden = replace(MACHINE, cuda_visible_devices="1")
    assert only(gpu_findings(some_hidden, BUILD, 1)).startswith("note gpus-hidden")
    assert gpu_findings(some_hidden, BUILD, 0)[0].severity == "problem"
    assert only(gpu_findings(Machine(smi_error="failed"), BUILD, 0)).startswith("note no-gpu-found")


@pytest.mark.parametrize(
    ("setting", "indices"),
    [("1,0", [1, 0]), ("-1", []), ("0,5,1", [0]), ("GPU-ab", [1]), ("GPU-a", []), ("MIG-x", [0])],
)
def test_visible_gpus(setting, indices):
    visible = visible_gpus(replace(MACHINE, cuda_visible_devices=setting))
    assert [gpu.index for gpu in visible] == indices


TENSORFLOW = Package("2.22.0", ("keras>=3.12", "ml_dtypes>=0.5", 'numpy<1; extra == "x"', "?"))
PACKAGES = {"tensorflow": TENSORFLOW, "keras": Package("3.16.0.dev1"), "numpy": Package("2.4.6")}


def test_packages_that_agree():
    assert list(package_findings(PACKAGES | {"tensorflow-cpu": TENSORFLOW}, False)) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"keras": Package("2.15.0")}, "version-conflict.*needs keras>=3.12, but 2.15.0"),
        ({"ml-dtypes": Package("0.3.2")}, "version-conflict.*ml-dtypes>=0.5"),
        ({"tf-keras": Package("2.16.0", ("tensorflow<2.17",))}, "version-conflict: tf-keras"),
        (
            {"tensorflow-ranking": Package("0.5.5", ("tensorflow <2.16.0",))},
            "version-conflict.*tensorflow==2.15.1",
        ),
        ({"tensorflow": Package("2.15.1", ("numpy (<2.0.0)",))}, "version-conflict.*numpy<2"),
        ({"tensorflow": Package("2.16.1")}, "version-conflict.*numpy<2"),
        ({"numpy": Package("2.6.0")}, "version-conflict.*numpy<2.6, but 2.6.0"),
        ({"tensorflow": Package("2.14.0"), "numpy": Package("1.26")}, "tensorflow-too-old"),
        ({"tensorflow": Package("2.19.0"), "keras": Package("3.9.2")}, "keras-too-old.*3.9.2"),
        ({"tensorflow-cpu": Package("2.19.0")}, "several-tensorflows"),
        ({"tensorflow-tpu": TENSORFLOW}, "tpu-build-overwritten.*install tensorflow-tpu==2.22.0"),
    ],
)
def test_packages_that_conflict(changes, expected):
    assert re.match(f"problem {expected}", only(package_findings(PACKAGES | changes, False)))


def test_the_tpu_build_is_a_tensorflow():
    packages = {"tensorflow-tpu": Package("2.20.0", ("libtpu~=0.0.14",))}
    assert list(package_findings(packages | {"libtpu": Package("0.0.14")}, False)) == []
    assert "needs libtpu" in only(package_findings(packages | {"libtpu": Package("0.1")}, False))
    tf_keras = {"tf-keras": Package("2.22.0", ("tensorflow>=2.22",))}
    assert "but 2.20.0 is installed" in only(package_findings(packages | tf_keras, False))


def test_legacy_keras_needs_tf_keras():
    assert only(package_findings(PACKAGES, True)).startswith("problem tf-keras-missing")
    assert list(package_findings(PACKAGES | {"tf-keras": Package("2.22.0")}, True)) == []


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"error": "No module named 'tensorflow'"}, "problem tensorflow-missing"),
        ({"error": "Illegal instruction"}, "problem tensorflow-crashes.*This CPU"),
        ({"keras_backend": "jax"}, "problem keras-backend.*KERAS_BACKEND"),
        ({"matmuls": (Matmul("GPU:0", "float32", "CPU:0"),)}, "problem matmul-failed.*on CPU:0"),
        ({"matmuls": (Matmul("GPU:0", "float64", error="x"),)}, "note dtype-unsupported"),
        (
            {"build": BUILD, "matmuls": (Matmul("GPU:0", "float64", error="no kernel"),) * 2},
            "problem matmul-failed.*no kernel",
        ),
    ],
)
def test_probe(facts, expected):
    assert re.match(expected, only(probe_findings(Probe(**facts))))


def test_silent_peers_are_grouped_by_cause():
    peers = {Task("worker", n, f"w{n}:1"): "name does not resolve" if n else None for n in range(8)}
    assert re.search(
        r"reach worker 1 \(w1:1\).* and 2 more: name does not resolve. Check the host name",
        only(cluster_findings(None, peers)),
    )


def test_the_manual_lists_every_finding():
    source = "".join(path.read_text() for path in Path(doctor.__file__).parent.glob("*.py"))
    manual = (Path(__file__).parents[2] / "docs" / "doctor.md").read_text()
    ids = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    assert ids == set(re.findall(r"^\| `([a-z]+(?:-[a-z]+)+)`", manual, re.M))
