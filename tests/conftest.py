import gc
import os
import signal

import pytest

pytest.register_assert_rewrite("tests.comparing", "tests.harness")

from tests import harness  # noqa: E402

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# A test run inside a scheduler's job must not take that job for its own cluster.
SCHEDULERS = ("SLURM_", "OMPI_", "PMI_", "TPU_NAME", "SM_", "PET_", "SKYPILOT_", "AWS_BATCH_")
for name in list(os.environ):
    if name in ("TF_CONFIG", "WORLD_SIZE", "RANK") or name.startswith(SCHEDULERS):
        del os.environ[name]
# Children would inherit a signal that nohup or `&` has ignored. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


# The fixtures that take long to make, for the tests of one file.
COSTLY_FIXTURES = {"trained", "crashed", "first", "killed_scripts"}


def setting_of(item):
    """Returns the setting whose cluster runs the test's case, if it has one."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("setting") if "case" in params else None


def place_in_order(item):
    """Long work goes first, so that no core idles at the end."""
    if setting_of(item) == "workers2":
        return 0, 0
    if item.get_closest_marker("waits"):
        return 1, 0  # Beside the cases of two workers, which can use both cores.
    if setting_of(item):
        return 2, list(harness.SETTINGS).index(setting_of(item))
    if COSTLY_FIXTURES & set(item.fixturenames):
        return 3, 0
    return (4, 0) if item.get_closest_marker("system") else (5, 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster or a trained model run together, in one pytest-xdist process."""
    items.sort(key=place_in_order)
    for item in items:
        if setting_of(item):
            item.add_marker(pytest.mark.xdist_group(setting_of(item)))
        elif COSTLY_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


def pytest_collection_finish():
    gc.freeze()  # Or every collection goes through all of TensorFlow's modules.
    gc.set_threshold(50_000)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """A shared cluster ends with its setting's last test. That of stock Keras serves them all."""
    if nextitem is None or setting_of(nextitem) is None:
        harness.end_clusters(harness.SHARED_CLUSTERS)
    elif setting_of(nextitem) != setting_of(item):
        harness.end_clusters(harness.SHARED_CLUSTERS, but=["stock"])


def pytest_sessionfinish():
    """After an interrupt, some are left."""
    while harness.SHARED_CLUSTERS:
        harness.SHARED_CLUSTERS.popitem()[1].kill()
