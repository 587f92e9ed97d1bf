"""Works out what is wrong with the packages, TensorFlow or the cluster, by pure functions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from strategy_utils._compat.versions import OLDEST_KERAS_3, keras_refusal
from strategy_utils.cluster.spec import Task
from strategy_utils.doctor.finding import Finding
from strategy_utils.doctor.packages import TENSORFLOWS, Package
from strategy_utils.doctor.probe import Probe

# A TensorFlow outside the first range needs a NumPy in the second, and its metadata may not say so.
_UNDECLARED_NUMPY_LIMITS = ((">=2.18.0.dev0", "<2"), (">2.22.1", "<2.6"))


def package_findings(packages: Mapping[str, Package], legacy_keras: bool) -> Iterator[Finding]:
    """Yields the conflicts among the packages. `legacy_keras` is TF_USE_LEGACY_KERAS."""
    versions = {name: package.version for name, package in packages.items()}
    tensorflows = {name: versions[name] for name in TENSORFLOWS if name in versions}
    if overwritten := tpu_build_overwritten(packages):
        yield overwritten
    elif len(set(tensorflows.values())) > 1:
        listed = " and ".join(f"{name} {version}" for name, version in tensorflows.items())
        yield Finding(
            "several-tensorflows",
            f"{listed} are installed over each other.",
            f"Run pip uninstall {' '.join(tensorflows)}, then install one of them.",
        )
    if tensorflows:
        versions["tensorflow"] = next(iter(tensorflows.values()))
    tensorflow, numpy = versions.get("tensorflow"), versions.get("numpy")
    if _outside(tensorflow, ">=2.15.1"):
        yield Finding(
            "tensorflow-too-old",
            f"TensorFlow {tensorflow} is older than 2.15.1, the oldest supported.",
            "Run pip install 'tensorflow>=2.15.1'.",
        )
    keras = versions.get("keras")
    if keras and not legacy_keras and _outside(keras, "<3") and (refusal := keras_refusal(keras)):
        yield Finding("keras-too-old", refusal, f"Run pip install 'keras>={OLDEST_KERAS_3}'.")
    conflicts = list(_conflicts(packages, versions))
    yield from (_conflict(name, requirement, versions) for name, requirement in conflicts)
    if not any(requirement.name == "numpy" for _, requirement in conflicts):
        for newer_tensorflows, numpys in _UNDECLARED_NUMPY_LIMITS:
            if _outside(tensorflow, newer_tensorflows) and _outside(numpy, numpys):
                yield _conflict("tensorflow", Requirement(f"numpy{numpys}"), versions)
                break
    if legacy_keras and "tf-keras" not in versions:
        yield Finding(
            "tf-keras-missing",
            "TF_USE_LEGACY_KERAS is set, but tf-keras is not installed.",
            "Unset it, or install the tf-keras with TensorFlow's major and minor version.",
        )


def tpu_build_overwritten(packages: Mapping[str, Package]) -> Finding | None:
    """Returns a finding if another build is installed over tensorflow-tpu's files."""
    others = [name for name in TENSORFLOWS if name in packages and name != "tensorflow-tpu"]
    if not others or "tensorflow-tpu" not in packages:
        return None
    return Finding(
        "tpu-build-overwritten",
        f"tensorflow-tpu and {' and '.join(others)} are installed over each other, and only the"
        " first can use a TPU.",
        f"Run pip uninstall {' '.join(others)} tensorflow-tpu, then pip install"
        f" tensorflow-tpu=={packages['tensorflow-tpu'].version}.",
    )


def _conflicts(
    packages: Mapping[str, Package], versions: Mapping[str, str]
) -> Iterator[tuple[str, Requirement]]:
    for name, package in packages.items():
        for line in package.requires:
            with suppress(InvalidRequirement):
                requirement = Requirement(line)
                requirement.name = canonicalize_name(requirement.name)
                applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
                if applies and _outside(versions.get(requirement.name), str(requirement.specifier)):
                    yield name, requirement


def _conflict(name: str, requirement: Requirement, versions: Mapping[str, str]) -> Finding:
    wanted = f"{requirement.name}{requirement.specifier}"
    fix = f"Run pip install '{wanted}', or install a {name} that suits this {requirement.name}."
    if name == "tensorflow-ranking" and requirement.name == "tensorflow":
        fix = "Run pip install tensorflow==2.15.1 on Python 3.11, or uninstall tensorflow-ranking."
    return Finding(
        "version-conflict",
        f"{name} {versions[name]} needs {wanted}, but {versions[requirement.name]} is installed.",
        fix,
    )


def _outside(version: str | None, specifier: str) -> bool:
    """Returns whether `version` is known and does not meet `specifier`."""
    try:
        return not SpecifierSet(specifier).contains(Version(version or ""), prereleases=True)
    except InvalidVersion:
        return False


def probe_findings(probe: Probe) -> Iterator[Finding]:
    if probe.timed_out:
        yield Finding(
            "tensorflow-hangs",
            f"TensorFlow hung while {probe.stage}: {probe.error}.",
            "On a slow disk, try a longer --timeout; otherwise check that nvidia-smi answers and"
            " that no network file system is stuck.",
        )
    elif "No module named 'tensorflow'" in (probe.error or ""):
        yield Finding(
            "tensorflow-missing",
            "TensorFlow is not installed for this Python.",
            "Run pip install tensorflow, or 'tensorflow[and-cuda]' for NVIDIA GPUs, or"
            " tensorflow-tpu on a TPU VM.",
        )
    elif probe.error:
        fix = "Fix any other problem listed here, or reinstall it in a new virtual environment."
        if probe.error.startswith("Illegal instruction"):
            fix = "This CPU or emulator lacks instructions that the build uses: build from source."
        yield Finding(
            "tensorflow-crashes", f"TensorFlow failed while {probe.stage}: {probe.error}.", fix
        )
    if probe.keras_backend not in (None, "tensorflow"):
        yield Finding(
            "keras-backend",
            f"Keras uses its {probe.keras_backend} backend, which tf.distribute cannot run.",
            "Set KERAS_BACKEND=tensorflow.",
        )
    yield from _matmul_findings(probe)


def _matmul_findings(probe: Probe) -> Iterator[Finding]:
    cuda = probe.build is not None and probe.build.cuda
    reported = set()
    for matmul in probe.matmuls:
        if (matmul.ran_on == matmul.device and not matmul.error) or matmul.device in reported:
            continue
        cause = (
            f"A {matmul.dtype} matmul failed on {matmul.device}:"
            f" {matmul.error or f'it ran on {matmul.ran_on}'}."
        )
        # Accelerators from plug-ins need not support every type.
        if matmul.dtype != "float32" and not cuda and not matmul.device.startswith("CPU"):
            yield Finding("dtype-unsupported", cause, "Use float32 on this device.", "note")
            continue
        reported.add(matmul.device)
        yield Finding(
            "matmul-failed",
            cause,
            "Fix any other problem listed here, stop any process that fills the device's memory,"
            " or upgrade TensorFlow if the device is newer than it.",
        )


def cluster_findings(error: str | None, peers: Mapping[Task, str | None]) -> Iterator[Finding]:
    """Yields findings for a cluster that could not be read, and for peers that did not answer."""
    if error:
        cause, stop, fix = error.partition(". ")
        yield Finding("cluster-invalid", cause + stop.strip(), fix or "Correct the description.")
    silent = defaultdict(list)
    for task, why in peers.items():
        if why:
            silent[why].append(str(task))
    for why, tasks in silent.items():
        more = f" and {len(tasks) - 5} more" if len(tasks) > 5 else ""
        fix = "Check that the machine is up, and that no firewall or other program has the port."
        if "refused" in why:
            fix = "Start the task, or check its port; this is expected until the job has started."
        elif "resolve" in why:
            fix = (
                "Check the host name; on Kubernetes it needs a headless Service and a running pod."
            )
        yield Finding("peer-unreachable", f"Cannot reach {', '.join(tasks[:5])}{more}: {why}.", fix)
