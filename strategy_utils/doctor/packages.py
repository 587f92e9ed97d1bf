"""Reads the installed packages' versions and requirements, without importing them."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "tf-nightly", "tf-nightly-cpu")
_OTHERS = ("keras", "tf-keras", "tensorflow-ranking", "numpy", "ml-dtypes", "protobuf", "libtpu")


@dataclass(frozen=True)
class Package:
    version: str
    requires: tuple[str, ...] = ()


def read_packages() -> dict[str, Package]:
    """Returns the installed packages among those whose versions must suit each other."""
    packages = {}
    for name in TENSORFLOWS + _OTHERS:
        with suppress(metadata.PackageNotFoundError):
            distribution = metadata.distribution(name)
            if distribution.version:  # An interrupted install leaves none.
                packages[name] = Package(distribution.version, tuple(distribution.requires or ()))
    return packages
