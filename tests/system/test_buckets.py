"""Checkpoints, exports and the evaluator in mounted buckets: see programs/mounted_bucket.py."""

import ctypes.util
import os
import pickle
import shlex

import numpy as np
import pytest

from tests.harness import program, under
from tests.system.namespaces import isolated

pytestmark = pytest.mark.system


def with_mounts(folder, command, *rules):
    """Mounts `folder/RULES` for each of the rules, over a store in `folder/RULES.store`."""
    if not os.path.exists("/dev/fuse") or not ctypes.util.find_library("fuse"):
        assert not os.environ.get("CI"), "CI must run this test, with /dev/fuse and libfuse2"
        pytest.skip("needs /dev/fuse and libfuse2")
    script = f"cd {folder}\n"
    for name in rules:
        script += f"""
            mkdir {name} {name}.store
            {shlex.join(program("mounted_bucket"))} {name} {folder}/{name}.store {name} &
            for _ in $(seq 100); do mountpoint -q {name} && break; sleep 0.1; done
            mountpoint -q {name}
        """
    return isolated(script + shlex.join(map(str, command)), "mountpoint")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    command = under("off", [*program("cases"), "buckets", folder, "everywhere"])
    with_mounts(folder, command, "gcsfuse", "mountpoint", "no_delete")
    failure, results = pickle.loads((folder / "everywhere.0.pickle").read_bytes())
    assert not failure, failure
    return results


@pytest.mark.parametrize("rules", ["gcsfuse", "mountpoint"])
def test_a_job_resumes_reading_each_file_once_and_replaces_its_exports(trained, rules):
    found = trained[rules]
    assert "could not be" not in found["log"]
    assert "Resuming from" in found["log"]
    np.testing.assert_array_equal(found["weights"], trained["disk"]["weights"])
    assert found["names"] == trained["disk"]["names"] == ["checkpoints", "export", "model.keras"]
    assert found["checkpoints"] == trained["disk"]["checkpoints"]
    assert len(found["checkpoints"]) == 3
    assert len(found["reads"]) >= 3
    assert max(found["reads"].values()) == 1
    for loaded in found["loaded"]:
        np.testing.assert_allclose(loaded, found["predicted"], atol=1e-6)


def test_a_place_that_cannot_take_checkpoints_is_refused_before_the_first_step(trained):
    error, steps = trained["no_delete"]
    assert error.startswith("UsageError")
    assert "cannot take checkpoints" in error
    assert steps == 0


@pytest.mark.exhaustive
def test_an_evaluator_reads_each_checkpoint_in_a_bucket(tmp_path):
    job = [*program("job"), "--model_dir=mountpoint/run", "--epochs=2", "--pause=0.7"]
    launcher = under("workers2", job, "--evaluator")
    output = with_mounts(tmp_path, launcher, "mountpoint")
    assert "damaged" not in output
    assert all(f'Step {step}: {{"loss"' in output for step in (6, 8, 12)), output
