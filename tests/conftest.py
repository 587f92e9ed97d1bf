import os
import signal

import pytest

pytest.register_assert_rewrite("tests.harness")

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster or a trained model go to one pytest-xdist process."""
    for item in items:
        if {"cases", "limited", "trained"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
