"""Reads how an imported TensorFlow was built, and which of its CUDA libraries do not load."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DRIVER_LIBRARY = "libcuda.so.1"

# TensorFlow ignores every GPU unless all of these load. Each has a version in cuda_config.h.
_LIBRARIES = {
    "cudart": "CUDART",
    "cublas": "CUBLAS",
    "cublasLt": "CUBLAS",
    "cufft": "CUFFT",
    "cusolver": "CUSOLVER",
    "cusparse": "CUSPARSE",
    "cudnn": "CUDNN",
}


@dataclass(frozen=True)
class Build:
    """Describes a TensorFlow build.

    Attributes:
        cuda: Whether it supports NVIDIA GPUs.
        min_compute_capability: The oldest GPU that it has kernels for.
        missing_libraries: The libraries that a GPU needs, and that are nowhere to be found.
        unloaded_libraries: The libraries that pip installed, but that are not on the path.
    """

    version: str
    cuda: bool = False
    cuda_version: str | None = None
    cudnn_version: str | None = None
    min_compute_capability: float | None = None
    missing_libraries: tuple[str, ...] = ()
    unloaded_libraries: tuple[str, ...] = ()


def read_build(tf: Any) -> Build:
    """Describes the build. Call it after TensorFlow has listed devices, which loads libraries."""
    info = tf.sysconfig.get_build_info()
    if not info.get("is_cuda_build"):
        return Build(tf.__version__)
    folder = Path(tf.__file__).parent
    # Recent releases leave the versions out of the build info, but still ship the header.
    header = _cuda_config(folder)
    capabilities = info.get("cuda_compute_capabilities") or header.get("CUDA_COMPUTE_CAPABILITIES")
    needed = [DRIVER_LIBRARY] + [
        f"lib{name}.so.{version}"
        for name, key in _LIBRARIES.items()
        if (version := header.get(f"{key}_VERSION"))
    ]
    failed = [library for library in needed if not _loads(library)]
    from_pip = {path.name for path in folder.parent.glob("nvidia/*/lib/*")}
    return Build(
        version=tf.__version__,
        cuda=True,
        cuda_version=info.get("cuda_version") or header.get("CUDA_VERSION"),
        cudnn_version=info.get("cudnn_version") or header.get("CUDNN_VERSION"),
        min_compute_capability=min(
            (int(digits) / 10 for digits in re.findall(r"\d{2,}", str(capabilities))), default=None
        ),
        missing_libraries=tuple(library for library in failed if library not in from_pip),
        unloaded_libraries=tuple(library for library in failed if library in from_pip),
    )


def _cuda_config(folder: Path) -> dict[str, str]:
    """Returns the TF_ definitions in the build's cuda_config.h."""
    header = next(folder.glob("include/**/cuda_config.h"), None)
    text = header.read_text() if header else ""
    return dict(re.findall(r'^#define TF_(\w+) "?([^"\n]*)"?$', text, re.M))


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
