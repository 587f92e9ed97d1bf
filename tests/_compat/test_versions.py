"""Releases of Keras that cannot work."""

import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from strategy_utils._compat.versions import NEWEST_KERAS_3, OLDEST_KERAS_3, require_supported
from strategy_utils.errors import UsageError
from tests.harness import ROOT

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
(INSTALLABLE,) = (r.specifier for r in map(Requirement, DEPENDENCIES) if r.name == "keras")


@pytest.mark.parametrize("version", ["3.0.0", "3.1.1", "3.6.0", "3.8.0", "3.9.2"])
def test_refused_by_name_and_never_installed(version):
    with pytest.raises(UsageError, match=rf"Keras {version} is not supported.*'keras>=3\.10'"):
        require_supported(SimpleNamespace(__version__=version))
    assert version not in INSTALLABLE


@pytest.mark.parametrize("version", ["2.15.0", "2.22.0", "3.10.0", "3.17.0.dev2026120103"])
def test_accepted(version):
    keras = SimpleNamespace(__version__=version)
    assert require_supported(keras) is keras
    assert INSTALLABLE.contains(version, prereleases=True)


def test_a_newer_keras_than_the_tested_one_gets_one_line(caplog):
    for version in ("2.22.0", f"{NEWEST_KERAS_3}.7", "3.99.0", "3.99.0"):
        require_supported(SimpleNamespace(__version__=version))
    (line,) = caplog.messages
    assert line.startswith(f"Keras 3.99.0 is newer than the tested {NEWEST_KERAS_3}.")


def test_the_oldest_stack_has_the_oldest_accepted():
    assert f"keras=={OLDEST_KERAS_3}.0 " in (ROOT / "Makefile").read_text()
