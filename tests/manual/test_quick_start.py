"""docs/quick-start.md, followed as it is written."""

import re
import shlex
import sys

import pytest

from tests.harness import CLI, KERAS_3, Process, run
from tests.snippets import blocks, sides_of

PAGE = "docs/quick-start.md"


def patched(script, diff):
    before, after = sides_of(diff)
    assert script.count(before) == 1
    return script.replace(before, after)


def command_of(session):
    programs = {"python": [sys.executable], "strategy-utils": CLI}
    words = shlex.split(session.splitlines()[0].removeprefix("$ "))
    return [part for word in words for part in programs.get(word, [word])]


def assert_shown(session, output):
    """Processors round differently, so the error need only be near the page's."""
    for line in session.splitlines()[1:]:
        words, *error = line.removesuffix("...").split("Error: ")
        assert words in output, output
        if error:
            found = re.search(re.escape(f"{words}Error: ") + r"([\d.]+)", output)
            assert float(found[1]) == pytest.approx(float(error[0]), abs=3e-4), output


@pytest.mark.skipif(not KERAS_3, reason="model.fit is ours on Keras 3")
@pytest.mark.system
@pytest.mark.waits
def test_the_page_gives_the_output_that_it_shows(tmp_path):
    (script,), (plain, workers, killed, resumed) = blocks(PAGE, "python"), blocks(PAGE, "console")
    (tmp_path / "train.py").write_text(script)
    assert_shown(plain, run(command_of(plain), cwd=tmp_path))
    for diff in blocks(PAGE, "diff"):
        script = patched(script, diff)
    (tmp_path / "train.py").write_text(script)
    assert_shown(workers, run(command_of(workers), cwd=tmp_path))
    with Process(command_of(killed), cwd=tmp_path) as job:
        job.wait_for("Epoch 4/10")
        job.task("worker", 1).kill()
        assert job.wait() == 1
        assert_shown(killed, job.output)
    assert_shown(resumed, run(command_of(resumed), cwd=tmp_path))
