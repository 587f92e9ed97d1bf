"""The command and the explanations, on a stand-in machine with a stand-in TensorFlow."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from strategy_utils import cli, doctor
from strategy_utils.cluster import peers
from strategy_utils.cluster.spec import Task
from strategy_utils.doctor import build, machine

T4 = "0, GPU-aa, Tesla T4, 550.54.15, 7.5"
HEADER = """#define TF_CUDA_VERSION "12.5.1"
#define TF_CUDNN_VERSION "99"
#define TF_CUDA_COMPUTE_CAPABILITIES 60, 70, 100
"""
TENSORFLOW = """
import os
from types import SimpleNamespace as Namespace

assert "TF_CONFIG" not in os.environ
__version__ = "2.22.0"
sysconfig = Namespace(get_build_info=lambda: {"is_cuda_build": True})
config = Namespace(list_logical_devices=list, set_soft_device_placement=bool)
keras = Namespace(backend=Namespace(backend=lambda: "tensorflow"))
"""


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine with nothing on it, and ways to add things."""

    def write(path, text=""):
        file = tmp_path / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def pci(vendor, kind):
        write(f"sys/bus/pci/devices/{vendor}{kind}/vendor", f"{vendor}\n")
        write(f"sys/bus/pci/devices/{vendor}{kind}/class", f"{kind}\n")

    def tensorflow(source=TENSORFLOW):
        write("site/tensorflow/include/cuda/cuda_config.h", HEADER)
        file = write("site/tensorflow/__init__.py", source)
        monkeypatch.syspath_prepend(tmp_path / "site")
        return file

    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in list(os.environ):
        if name.startswith(("CUDA_", "KUBERNETES_", "TF_", "TPU_", "SLURM_", "OMPI_", "JOB_")):
            monkeypatch.delenv(name)
    return SimpleNamespace(
        write=write,
        pci=pci,
        tensorflow=tensorflow,
        smi=lambda script: write("bin/nvidia-smi", f"#!/bin/sh\n{script}\n").chmod(0o755),
    )


@pytest.fixture
def imported(host, monkeypatch):
    """The stand-in, as the TensorFlow that this process has imported."""
    module = SimpleNamespace(**runpy.run_path(str(host.tensorflow())))
    monkeypatch.setitem(sys.modules, "tensorflow", module)
    return module


@pytest.fixture
def run(capsys):
    def run(*flags):
        code = cli.main(["doctor", "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert code == (0 if report["healthy"] else 1)
        return report

    return run


def causes(report):
    return {finding["id"]: finding["cause"] for finding in report["findings"]}


@pytest.mark.stack
def test_the_real_tensorflow_is_healthy(host, run):
    report = run()
    assert report["findings"] == []
    keys = "format_version healthy findings versions machine tensorflow cluster"
    assert list(report) == keys.split()
    assert report["format_version"] == 1
    facts = report["tensorflow"]
    assert [matmul for matmul in facts["matmuls"] if matmul["device"] == "CPU:0"] == [
        {"device": "CPU:0", "dtype": dtype, "ran_on": "CPU:0", "error": None}
        for dtype in ("float32", "float16", "float64")
    ]
    known = ("cuda_version", "cudnn_version", "min_compute_capability")
    assert all(facts["build"][key] for key in known) == facts["build"]["cuda"]


def test_help_does_not_import_tensorflow(host):
    host.tensorflow("raise SystemExit(9)")
    done = subprocess.run(
        [sys.executable, "-m", "strategy_utils", "doctor", "--help"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0
    assert "--json" in done.stdout


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('https://me:hunter2@proxy/x')", "ImportError: https://proxy/x."),
        ("import os; print('oh', flush=True); os.kill(os.getpid(), 9)", "after: oh."),
        ("raise SystemExit(0)", "exit status 0."),
    ],
)
def test_crash_on_import(host, run, source, cause):
    host.tensorflow(source)
    message = causes(run())["tensorflow-crashes"]
    assert message.startswith("TensorFlow failed while importing TensorFlow")
    assert message.endswith(cause)


def test_hang_on_import(host, run):
    host.tensorflow("import time; time.sleep(60)")
    before = psutil.Process().children()
    assert "no answer within 1 s" in causes(run("--timeout=1"))["tensorflow-hangs"]
    assert set(psutil.Process().children()) <= set(before)


def test_text_report_of_an_unused_gpu(host, capsys):
    host.tensorflow()
    host.smi("echo '0, GPU-aa, Tesla K80, 470.82.01, 3.7'")
    assert cli.main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "Tesla K80, compute capability 3.7, driver 470.82.01" in out
    assert "problem [driver-too-old]" in out
    assert "needs 6.0 or later" in out
    assert "libcudnn.so.99.\n  Fix: Run pip install 'tensorflow[and-cuda]==2.22.0'." in out
    assert out.endswith("3 problem(s) found.\n")


def test_cuda_error_is_taken_from_the_log(host, run):
    host.tensorflow(
        TENSORFLOW + "print('failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH')"
    )
    host.smi(f"echo '{T4}'")
    assert "driver-mismatch" in causes(run())


def test_peers_and_no_secrets(host, run, monkeypatch):
    host.tensorflow()
    with socket.socket() as closed, socket.socket() as spare:
        closed.bind(("127.0.0.1", 0))
        spare.bind(("127.0.0.1", 0))
        dead, live = (f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, spare))
        spare.close()
        config = {
            "cluster": {"worker": ["127.0.0.1:1", dead, live]},
            "task": {"type": "worker", "index": 0},
            "job": {"key": "hunter2"},
        }
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        monkeypatch.setenv("https_proxy", "http://me:hunter2@127.0.0.1:1")
        with peers.placeholder(Task("worker", 2, live)):
            report = run()
    assert [peer["answers"] for peer in report["cluster"]["peers"]] == [False, True]
    assert causes(report) == {
        "peer-unreachable": f"Cannot reach worker 1 ({dead}): connection refused."
    }
    assert "hunter2" not in json.dumps(report)


def test_bad_cluster_is_a_finding(host, run):
    host.tensorflow()
    (finding,) = run("--worker_hosts=127.0.0.1:1", "--task_index=3")["findings"]
    assert finding["id"] == "cluster-invalid"
    assert "out of range" in finding["cause"]
    assert finding["fix"].startswith("Use an index")


def test_what_a_real_driver_and_bus_gave(host, capsys):
    recorded = Path(__file__).parent / "h200"
    host.smi(f"exec /bin/cat '{recorded / 'nvidia-smi.csv'}'")
    for line in (recorded / "pci.txt").read_text().splitlines():
        host.pci(*line.split()[1:])
    found = machine.read_machine()
    assert (found.pci_gpus, found.smi_error, machine.has_tpu()) == (1, None, False)
    host.tensorflow()
    cli.main(["doctor"])
    out = capsys.readouterr().out
    assert "GPU 0     NVIDIA H200, compute capability 9.0, driver 580.178.04\n" in out
    assert re.findall(r"problem \[(.+)\]", out) == ["cuda-libraries-missing"]


def test_old_nvidia_smi_has_no_compute_capability(host):
    host.smi("""case "$1" in
        *compute_cap) echo 'Field "compute_cap" is not a valid field to query.'; exit 2;;
        *) echo '0, GPU-aa, Tesla K80, 450.80.02';;
    esac""")
    found = machine.read_machine()
    assert (found.gpus, found.driver) == ((machine.Gpu(0, "GPU-aa", "Tesla K80"),), "450.80.02")


def test_nvidia_smi_that_hangs(host, monkeypatch):
    host.smi("exec /bin/sleep 60")
    monkeypatch.setattr(machine, "SMI_TIMEOUT", 0.2)
    assert machine.read_machine().smi_error == "no answer within 0.2 s"


def test_library_from_pip_is_not_missing(host, imported):
    assert "libcudnn.so.99" in build.read_build(imported).missing_libraries
    host.write("site/nvidia/cudnn/lib/libcudnn.so.99")
    found = build.read_build(imported)
    assert "libcudnn.so.99" not in found.missing_libraries
    assert found.unloaded_libraries == ("libcudnn.so.99",)


def test_explanations_without_a_gpu(host):
    host.pci("0x10de", "0x040300")  # An audio device.
    assert doctor.unused_gpu() is None
    assert doctor.explain_gpus(0).startswith("This machine has no NVIDIA GPU.")


def test_explanations_with_a_gpu(host, imported, monkeypatch):
    host.pci("0x10de", "0x030200")
    assert "Install the NVIDIA driver" in doctor.unused_gpu()
    host.write(".dockerenv")
    assert "--gpus all" in doctor.unused_gpu()
    host.smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "Reboot" in doctor.unused_gpu()
    host.smi(f"echo '{T4}'; echo '1, GPU-ab, Tesla T4, 550.54.15, [N/A]'")
    assert "libcudnn.so.99" in doctor.unused_gpu()
    assert doctor.explain_gpus(0) == doctor.unused_gpu()
    assert "only 2 GPU(s)" in doctor.explain_gpus(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "hides 1 of this machine's 2" in doctor.explain_gpus(1)


def test_explain_no_tpu(host, monkeypatch):
    host.pci("0x1ae0", "0x020000")  # A network card.
    assert "has no TPU" in doctor.explain_no_tpu()
    host.pci("0x1ae0", "0xff0000")
    assert "libtpu is not installed" in doctor.explain_no_tpu()
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")
    assert "holds the TPU" in doctor.explain_no_tpu()
    metadata = "Name: tensorflow_tpu\nVersion: 2.20.0\n"
    written = host.write("site/tensorflow_tpu-2.20.0.dist-info/METADATA", metadata)
    monkeypatch.syspath_prepend(written.parent.parent)
    assert "tensorflow-tpu and tensorflow are installed over" in doctor.explain_no_tpu()
