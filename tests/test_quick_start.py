"""docs/quick-start.md, followed as it is written."""

import re
import shlex
import sys

import pytest

from tests.harness import CLI, KERAS_3, ROOT, Process, run

PAGE = (ROOT / "docs/quick-start.md").read_text()


def blocks(language):
    return re.findall(f"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def patched(script, diff):
    before, after = (
        "".join(line[1:] or "\n" for line in diff.splitlines(True) if not line.startswith(other))
        for other in "+-"
    )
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
def test_the_page_gives_the_output_that_it_shows(tmp_path):
    (script,), (plain, workers, killed, resumed) = blocks("python"), blocks("console")
    (tmp_path / "train.py").write_text(script)
    assert_shown(plain, run(command_of(plain), cwd=tmp_path))
    for diff in blocks("diff"):
        script = patched(script, diff)
    (tmp_path / "train.py").write_text(script)
    assert_shown(workers, run(command_of(workers), cwd=tmp_path))
    with Process(command_of(killed), cwd=tmp_path) as job:
        job.wait_for("Epoch 4/10")
        job.task("worker", 1).kill()
        assert job.wait() == 1
        assert_shown(killed, job.output)
    assert_shown(resumed, run(command_of(resumed), cwd=tmp_path))
