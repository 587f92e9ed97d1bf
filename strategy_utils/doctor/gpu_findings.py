"""Works out why TensorFlow does not use an NVIDIA GPU, by pure functions of the facts."""

from collections.abc import Iterator

from strategy_utils.doctor.build import DRIVER_LIBRARY, Build
from strategy_utils.doctor.finding import Finding
from strategy_utils.doctor.machine import Gpu, Machine

# The oldest driver for each major version of CUDA, from
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_MIN_DRIVER = {"11": 450, "12": 525, "13": 580}
_MISMATCH_ERRORS = (
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
)


def gpu_findings(
    machine: Machine, build: Build | None, usable: int, cuda_error: str | None = None
) -> list[Finding]:
    """Returns why only `usable` GPUs work. `build` is None if TensorFlow did not start."""
    if not machine.has_nvidia_gpu:
        return list(_idle_driver_findings(machine)) if usable == 0 else []
    visible = visible_gpus(machine)
    if usable >= max(len(visible), 1):
        return list(_hidden_gpu_findings(machine, visible))
    if machine.system == "Windows":
        return [
            Finding(
                "native-windows",
                "TensorFlow has no GPU support on native Windows after version 2.10.",
                "Run it under WSL2, with pip install 'tensorflow[and-cuda]'.",
            )
        ]
    findings = [*_driver_findings(machine, cuda_error), *_hidden_gpu_findings(machine, visible)]
    if build is not None:
        findings += _build_findings(build, machine, visible)
        if all(finding.severity == "note" for finding in findings):
            findings.append(_last_resort(build, machine, usable, cuda_error))
    return sorted(findings, key=lambda finding: finding.severity == "note")


def visible_gpus(machine: Machine) -> list[Gpu]:
    """Returns the GPUs in CUDA_VISIBLE_DEVICES, up to the first entry that CUDA cannot match."""
    if machine.cuda_visible_devices is None:
        return list(machine.gpus)
    visible: list[Gpu] = []
    for entry in map(str.strip, machine.cuda_visible_devices.split(",")):
        if entry.startswith("MIG-"):  # A slice of some GPU; nvidia-smi's list does not say which.
            return visible or list(machine.gpus[:1])
        matches = [
            gpu
            for gpu in machine.gpus
            if entry == str(gpu.index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if len(matches) != 1 or matches[0] in visible:
            break
        visible += matches
    return visible


def _hidden_gpu_findings(machine: Machine, visible: list[Gpu]) -> Iterator[Finding]:
    total = len(machine.gpus)
    if len(visible) < total:
        yield Finding(
            "gpus-hidden",
            f"CUDA_VISIBLE_DEVICES={machine.cuda_visible_devices!r} hides"
            f" {total - len(visible)} of this machine's {total} NVIDIA GPU(s).",
            "Unset it or list the GPUs to use; if a scheduler set it, ask that for more GPUs.",
            "note" if visible else "problem",
        )


def _idle_driver_findings(machine: Machine) -> Iterator[Finding]:
    if machine.smi_error:
        yield Finding(
            "no-gpu-found",
            f"nvidia-smi is installed ({machine.smi_error}), but this machine shows no NVIDIA GPU.",
            "If it should have one, check that the GPU is attached and its driver is loaded.",
            "note",
        )


def _driver_findings(machine: Machine, cuda_error: str | None) -> Iterator[Finding]:
    if machine.driver_mismatch or cuda_error in _MISMATCH_ERRORS:
        yield Finding(
            "driver-mismatch",
            "The NVIDIA kernel module and the driver's libraries have different versions,"
            " as happens after an upgrade.",
            "Reboot; if that does not help, reinstall the driver and take any other libcuda off"
            " LD_LIBRARY_PATH.",
        )
    elif machine.gpus:
        return
    elif machine.container and not machine.device_files:
        yield Finding(
            "container-without-gpu",
            "The host has an NVIDIA GPU, but this container was not given it.",
            "Start it with docker run --gpus all (which needs the NVIDIA Container Toolkit),"
            " apptainer --nv, or a Kubernetes limit of nvidia.com/gpu.",
        )
    elif machine.smi_error or not machine.device_files:
        detail = f"nvidia-smi: {machine.smi_error}" if machine.smi_error else "no nvidia-smi"
        yield Finding(
            "driver-unavailable",
            f"This machine has an NVIDIA GPU, but no driver offers it to this process ({detail}).",
            "Install the NVIDIA driver and reboot; under a scheduler, ask for a GPU instead.",
        )


def _build_findings(build: Build, machine: Machine, visible: list[Gpu]) -> Iterator[Finding]:
    """Yields what keeps this TensorFlow build from using the visible GPUs."""
    name = f"TensorFlow {build.version}"
    install = f"pip install 'tensorflow[and-cuda]=={build.version}'"
    if not build.cuda:
        yield Finding(
            "cpu-only-build",
            f"This machine has an NVIDIA GPU, but this {name} was built without CUDA.",
            f"Run pip uninstall tensorflow tensorflow-cpu, then {install}.",
        )
        return
    needed = _MIN_DRIVER.get((build.cuda_version or "").partition(".")[0], 0)
    if machine.driver and int(machine.driver.partition(".")[0]) < needed:
        yield Finding(
            "driver-too-old",
            f"NVIDIA driver {machine.driver} is too old for {name}, which uses CUDA"
            f" {build.cuda_version}.",
            f"Install driver {needed} or later, and reboot.",
        )
    oldest = build.min_compute_capability or 0
    for gpu in visible:
        if gpu.compute_capability and gpu.compute_capability < oldest:
            yield Finding(
                "gpu-too-old",
                f"GPU {gpu.index} ({gpu.name}) has compute capability {gpu.compute_capability},"
                f" and {name} needs {oldest} or later.",
                "Use a newer GPU, or a TensorFlow built for this one, such as an older release.",
            )
    if missing := [library for library in build.missing_libraries if library != DRIVER_LIBRARY]:
        yield Finding(
            "cuda-libraries-missing",
            f"{name} cannot find the CUDA and cuDNN libraries it needs: {', '.join(missing)}.",
            f"Run {install}.",
        )


def _last_resort(build: Build, machine: Machine, usable: int, cuda_error: str | None) -> Finding:
    """Returns a cause that other faults imitate, so it counts only if nothing else is wrong."""
    if DRIVER_LIBRARY in build.missing_libraries:
        return Finding(
            "driver-library-missing",
            f"The NVIDIA driver's {DRIVER_LIBRARY} cannot be loaded.",
            "Reinstall the driver; in a container, add compute to NVIDIA_DRIVER_CAPABILITIES.",
        )
    if build.unloaded_libraries and not cuda_error:
        return Finding(
            "cuda-libraries-not-loaded",
            f"TensorFlow did not load what pip installed: {', '.join(build.unloaded_libraries)}.",
            "Add the nvidia/*/lib folders in site-packages to LD_LIBRARY_PATH.",
        )
    detail = f" (CUDA reports {cuda_error})" if cuda_error else ""
    return Finding(
        "gpu-unused",
        f"TensorFlow can use {usable} of the {len(visible_gpus(machine)) or 1} NVIDIA GPU(s) here,"
        f" for no known reason{detail}.",
        "Check for a call to tf.config.set_visible_devices, and read TensorFlow's own log with"
        " TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=dso_loader=1.",
    )
