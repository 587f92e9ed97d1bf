import pytest

from tests.partition.quick_tracing import quick_tracing, unoptimised


@pytest.fixture(autouse=True, scope="module")
def _quick_graphs():
    with quick_tracing(), unoptimised():
        yield
