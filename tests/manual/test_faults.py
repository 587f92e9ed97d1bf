"""The snippets of docs/faults.md."""

import sys

import pytest

from tests.harness import KERAS_3, run
from tests.snippets import blocks


@pytest.mark.skipif(not KERAS_3, reason="model.fit is ours on Keras 3")
@pytest.mark.slow
def test_the_snippets_run_as_written_and_again(tmp_path):
    script = "".join(blocks("docs/faults.md", "python"))
    first, second = run(
        [sys.executable, "-c", f"{script}print('AGAIN')\n{script}"], cwd=tmp_path
    ).split("AGAIN")
    assert "A new phase begins with epoch 3" in first
    assert (first.count("Nothing is trained"), second.count("Nothing is trained")) == (0, 5)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "bucket",
        "every_epoch",
        "phases",
        "run",
    ]
    assert (tmp_path / "bucket/run/model.keras").exists()
