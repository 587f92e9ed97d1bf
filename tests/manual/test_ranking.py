"""docs/ranking.md, run as it is written."""

import doctest
import inspect
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils import ranking
from strategy_utils.cli import main
from strategy_utils.ranking.data import read_lists
from tests.harness import ROOT
from tests.snippets import blocks

PAGE = "docs/ranking.md"


@pytest.mark.system
def test_the_manual_goes_from_a_table_to_a_served_model(tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(PAGE, "bash")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        code = 1 if line.endswith("# Exits with 1.") else 0
        assert (program, main(arguments)) == ("strategy-utils", code), line
    printed, errors = capsys.readouterr()
    missing, refusal = blocks(PAGE, "text")[1:3]
    assert missing in printed
    assert refusal.removesuffix("...\n") in errors
    assert [path.name for path in Path("serving/shop").iterdir()] == ["1"]
    assert re.search(r"tuesday minus feature stars\n.*\n.*\n  ndcg_10  \S+ \[\+0\.[1-9]", printed)
    assert set(re.findall(r"^  (\w+) ", printed.split("shuffled")[1], re.MULTILINE)[:2]) == {
        "query",
        "title",
    }
    assert len(Path("queries.csv").read_text().splitlines()) == 1 + 60
    assert len(np.loadtxt("scores.txt")) == len(Path("run.txt").read_text().splitlines()) == 480

    (program,) = blocks(PAGE, "python")
    exec(program, names := {})
    assert names["report"]["ndcg_10"] > 0.9
    assert names["report"]["differences"][0]["ndcg_10"]["low"] > 0

    (request,) = map(json.loads, blocks(PAGE, "json"))
    for path in blocks(PAGE, "text")[-1].split():
        assert Path(path).exists()
    signature = tf.saved_model.load("serving/shop/1").signatures[request["signature_name"]]
    served = signature(**{name: tf.constant(v) for name, v in request["inputs"].items()})["outputs"]
    scores = names["ranking"].predict("runs/tuesday", "examples/shop/monday.csv")
    np.testing.assert_allclose(served, scores[:2], atol=1e-5)
    assert served[0] > served[1]


def test_the_examples_in_the_docstrings_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    functions = (ranking.train, ranking.evaluate, ranking.predict, read_lists)
    text = "\n".join(inspect.getdoc(function) + "\n" for function in functions)
    names = {function.__name__: function for function in functions}
    examples = doctest.DocTestParser().get_doctest(text, names, "ranking", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert not failed and attempted > 10
