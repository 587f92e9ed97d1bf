import pytest

from tests.partition.simulation import unoptimised


@pytest.fixture(autouse=True)
def _unoptimised():
    with unoptimised():
        yield
