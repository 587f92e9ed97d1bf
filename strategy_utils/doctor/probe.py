"""Tries TensorFlow in a child process, so that a crash or a hang is a fact like any other."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from strategy_utils.doctor.build import Build, read_build

DTYPES = ("float32", "float16", "float64")
_PROGRAM = f"from {__name__} import _main; _main()"


@dataclass(frozen=True)
class Matmul:
    """Records the outcome of one small matrix product that was pinned to `device`."""

    device: str
    dtype: str
    ran_on: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Probe:
    """Records how far TensorFlow got in the child process.

    Attributes:
        stage: What it was doing when it stopped, or None if it finished.
        error: Why it stopped.
        cuda_error: The error with which CUDA failed to start, such as CUDA_ERROR_NO_DEVICE.
    """

    stage: str | None = None
    error: str | None = None
    timed_out: bool = False
    build: Build | None = None
    keras_backend: str | None = None
    devices: tuple[str, ...] = ()
    matmuls: tuple[Matmul, ...] = ()
    cuda_error: str | None = None


def run_probe(timeout: float) -> Probe:
    """Runs this file in a child that imports what this process would, and joins no cluster."""
    environ = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
    environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # Leaves the memory to any job that is running.
    with tempfile.TemporaryDirectory() as folder:
        progress, log = Path(folder, "progress.json"), Path(folder, "log")
        _save(Probe(stage="starting Python"), progress)
        with log.open("wb") as output:
            try:
                status = subprocess.run(
                    [sys.executable, "-P", "-c", _PROGRAM, str(progress)],
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=timeout,
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
        probe, text = _load(progress), log.read_text(errors="replace")
    if cuda_error := re.search(r"cuInit.*?(CUDA_ERROR_\w+|UNKNOWN ERROR \(\d+\))", text):
        probe = replace(probe, cuda_error=cuda_error[1])
    if probe.stage is None or probe.error:
        return probe
    if status is None:
        return replace(probe, timed_out=True, error=f"no answer within {timeout:g} s")
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last_line = text.strip().rpartition("\n")[2]
    return replace(probe, error=_one_line(f"{ending}, after: {last_line}" if last_line else ending))


def _save(probe: Probe, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(probe)))
    partial.replace(path)


def _load(path: Path) -> Probe:
    def tuples(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}

    fields = json.loads(path.read_text(), object_hook=tuples)
    fields["build"] = fields["build"] and Build(**fields["build"])
    fields["matmuls"] = tuple(Matmul(**matmul) for matmul in fields["matmuls"])
    return Probe(**fields)


def _one_line(message: object) -> str:
    """Returns another program's message on one line, without the credentials of any URL in it."""
    text = f"{type(message).__name__}: {message}" if isinstance(message, Exception) else message
    return re.sub(r"://\S*@", "://", " ".join(str(text).split()))[:400].rstrip(".")


def _stages() -> Iterator[Probe]:
    """Runs the checks in the child, and yields the facts so far before each step that may hang."""
    yield Probe(stage="importing TensorFlow")
    import tensorflow as tf

    yield Probe(stage="listing devices")
    devices = tuple(device.name.partition(":")[2] for device in tf.config.list_logical_devices())
    probe = Probe(build=read_build(tf), devices=devices)
    tf.config.set_soft_device_placement(False)
    # A TPU runs nothing until it is initialised, which would reset it under a running job.
    for device in (device for device in devices if not device.startswith("TPU")):
        for dtype in DTYPES:
            yield replace(probe, stage=f"running a {dtype} matmul on {device}")
            probe = replace(probe, matmuls=(*probe.matmuls, _matmul(tf, device, dtype)))

    yield replace(probe, stage="importing Keras")
    yield replace(probe, keras_backend=tf.keras.backend.backend())


def _matmul(tf: Any, device: str, dtype: str) -> Matmul:
    try:
        with tf.device(device):
            matrix = tf.constant([[1.0, 2.0], [3.0, 4.0]], dtype=dtype)
            # The product comes from cuBLAS, and the sum from one of the build's own kernels.
            result = tf.matmul(matrix, matrix) + matrix
        right = result.numpy().tolist() == [[8, 12], [18, 26]]
    except Exception as error:
        return Matmul(device, dtype, error=_one_line(error))
    ran_on = result.device.rpartition("device:")[2]
    return Matmul(device, dtype, ran_on, None if right else "the result was wrong")


def _main() -> None:
    progress = Path(sys.argv[1])
    probe = Probe()
    try:
        for probe in _stages():
            _save(probe, progress)
    except Exception as error:
        _save(replace(probe, error=_one_line(error)), progress)
