"""Reads facts about this machine's accelerators from the operating system and nvidia-smi."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
SMI_TIMEOUT = 10.0

# PCI vendors, and the classes that tell accelerators from their other devices.
_NVIDIA_GPU = "0x10de", ("0x03",)
_GOOGLE_TPU = "0x1ae0", ("0x12", "0xff")


@dataclass(frozen=True)
class Gpu:
    """Describes a GPU that nvidia-smi lists. Old drivers do not give the compute capability."""

    index: int
    uuid: str
    name: str
    compute_capability: float | None = None


@dataclass(frozen=True)
class Machine:
    """Holds what is known of the machine without TensorFlow.

    Attributes:
        system: "Linux", "Darwin" or "Windows".
        pci_gpus: NVIDIA GPUs on the PCI bus. They show there without a driver, and in a container.
        device_files: Whether a GPU's file is in /dev.
        smi_error: Why nvidia-smi listed nothing, if it is installed.
    """

    system: str = "Linux"
    container: bool = False
    pci_gpus: int = 0
    device_files: bool = False
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    smi_error: str | None = None
    cuda_visible_devices: str | None = None

    @property
    def driver_mismatch(self) -> bool:
        return "version mismatch" in (self.smi_error or "")

    @property
    def has_nvidia_gpu(self) -> bool:
        return bool(self.gpus or self.pci_gpus or self.device_files or self.driver_mismatch)


def read_machine() -> Machine:
    gpus, driver, smi_error = _ask_nvidia_smi()
    return Machine(
        system=platform.system(),
        container=_in_container(),
        pci_gpus=_count_pci(*_NVIDIA_GPU),
        device_files=any(ROOT.glob("dev/nvidia[0-9]*")),
        gpus=gpus,
        driver=driver,
        smi_error=smi_error,
        cuda_visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def has_tpu() -> bool:
    return _count_pci(*_GOOGLE_TPU) > 0 or any(ROOT.glob("dev/accel[0-9]*"))


def _in_container() -> bool:
    markers = (".dockerenv", "run/.containerenv", ".singularity.d")
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(
        os.path.exists(ROOT / marker) for marker in markers
    )


def _count_pci(vendor: str, classes: tuple[str, ...]) -> int:
    return sum(
        _text(device / "vendor") == vendor and _text(device / "class").startswith(classes)
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _ask_nvidia_smi() -> tuple[tuple[Gpu, ...], str | None, str | None]:
    """Returns the GPUs, the driver's version, and the error if there is one."""
    program = shutil.which("nvidia-smi") or shutil.which(str(ROOT / "usr/lib/wsl/lib/nvidia-smi"))
    if program is None:
        return (), None, None
    try:
        output = _query(program, "index,uuid,name,driver_version,compute_cap")
        if "not a valid field" in output:
            output = _query(program, "index,uuid,name,driver_version")
    except subprocess.TimeoutExpired:
        return (), None, f"no answer within {SMI_TIMEOUT:g} s"
    except OSError as error:
        return (), None, str(error)
    rows = re.findall(r"^(\d+), (.+?), (.+?), (\d+[\d.]*)(?:, (\d+\.\d+)?.*)?$", output, re.M)
    if not rows:
        return (), None, output.partition("\n")[0].rstrip(".") or "no output"
    gpus = tuple(
        Gpu(int(index), uuid, name, float(capability) if capability else None)
        for index, uuid, name, _, capability in rows
    )
    return gpus, rows[0][3], None


def _query(program: str, fields: str) -> str:
    process = subprocess.run(
        [program, f"--query-gpu={fields}", "--format=csv,noheader"],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=SMI_TIMEOUT,
    )
    return (process.stdout + process.stderr).strip()
