"""The snippets of the README and the manual, but for those that have tests of their own."""

import argparse
import gzip
import importlib
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags

import strategy_utils as su
from strategy_utils.cli import main
from strategy_utils.ranking.data import read_lists
from tests.harness import KERAS_3, ROOT, cases_fixture, on, run
from tests.ranking.data import writers
from tests.snippets import PAGES, blocks, sides_of

pytestmark = pytest.mark.skipif(not KERAS_3, reason="the manual is written for Keras 3")
cases = cases_fixture("manual", shared=True)
# Each case has 17 rows, unless its page makes its own.
EXPECTED = {
    "readme": {"steps": 5},
    "clusters": {"steps": 5 * 1024 // 64},
    "embeddings": {"steps": 1},
    "fit": {"steps": 1},
    "loops": {"steps": 3},
    "input_page": {"steps on images": 10, "steps on shards": 2, "has own rows": True},
    "same_model": {
        "logged": ["hardest"],
        "application": "mobilenetv2",
        "is centred": True,
        "has the chief's weights": True,
    },
}
# The test that runs each page's Python.
PYTHON_TESTS = {
    **dict.fromkeys(["README", "clusters", "embeddings", "fit", "input", "loops"], __file__),
    **dict.fromkeys(["same-model", "data-formats", "migration", "contributing"], __file__),
    "faults": "tests/manual/test_faults.py",
    "notebooks": "tests/launcher/test_function_in_notebooks.py",
    "quick-start": "tests/manual/test_quick_start.py",
    "ranking": "tests/manual/test_ranking.py",
    "recipes": "tests/test_examples.py",
}


def commands_in(block):
    """Returns the words of each line, or of each line with a prompt."""
    lines = block.replace("\\\n", "").splitlines()
    if block.startswith("$ "):
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_our_commands(block):
    for program, *arguments in commands_in(block):
        assert (program, main(arguments)) == ("strategy-utils", 0), arguments


def test_every_page_with_python_has_a_test():
    pages = {Path(page).stem for page in PAGES if blocks(page, "(?:python|diff)")}
    assert pages == PYTHON_TESTS.keys()
    assert all((ROOT / path).exists() for path in PYTHON_TESTS.values())


@on(["workers2"], list(EXPECTED), core=[])
def test_a_pages_python_runs_on_two_workers(cases, setting, case):
    assert cases(setting, case) == [{**EXPECTED[case], "is split": True}] * 2


def test_lists_are_read_as_the_page_on_formats_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (letor,), (snippet,) = (blocks("docs/data-formats.md", kind) for kind in ("text", "python"))
    Path("clicks.csv").write_text("search,query,title,label\n1,red,red hat,1\n1,red,blue hat,0\n")
    Path("train-0.txt.gz").write_bytes(gzip.compress(letor.encode()))
    writers.write_elwc(tmp_path / "test.tfrecord", read_lists("train-0.txt.gz"))
    exec(snippet, names := {})
    assert len(names["table"]) == 1
    assert names["features"].shape == (2, 2, 3)
    assert names["labels"].tolist() == [[2, 0], [1, -1]]


def test_the_guide_quotes_a_rule_and_a_sample_that_the_partitioners_tests_run():
    files = ["strategy_utils/partition/rules/reductions.py", "tests/partition/samples.py"]
    for quoted, file in zip(blocks("docs/contributing.md", "python"), files, strict=True):
        code = quoted.partition("\ndef ")[2].splitlines(True)
        source = (ROOT / file).read_text()
        assert code and all(line in source for line in code if '"""' not in line)


def test_the_import_that_replaces_tf_rankings_works():
    (diff,) = blocks("docs/migration.md", "diff")
    exec(sides_of(diff)[1], names := {})
    assert names["strategy_utils"].MIRRORED_STRATEGY == "MirroredStrategy"


@pytest.mark.slow
def test_a_ranker_is_compared_with_lightgbms_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("rank.train", "rank.test"):
        Path(name).write_text("".join(f"{n % 2} 1:{n % 2} 2:{n}\n" for n in range(16)))
        Path(f"{name}.query").write_text("4\n" * 4)
    Path("lightgbm_scores.txt").write_text("0\n1\n" * 8)
    (block,) = blocks("docs/migration.md", "bash")
    run_our_commands(block)
    assert "lightgbm_scores.txt\n  ndcg_1   1.0000" in capsys.readouterr().out


@pytest.mark.slow
def test_the_readmes_ranker_is_compared_with_a_feature(tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    (block,) = [each for each in blocks("README.md", "bash") if "strategy-utils train" in each]
    run_our_commands(block)
    assert "minus feature stars" in capsys.readouterr().out


@pytest.mark.slow
def test_the_readmes_script_trains_with_micro_batches():
    (block,) = [each for each in blocks("README.md", "bash") if "--micro_batch_size" in each]
    ((_, *arguments),) = commands_in(block)
    output = run([sys.executable, *arguments], cwd=ROOT)
    assert float(re.search(r"^accuracy: (\S+)", output, re.MULTILINE)[1]) > 0.9


class Parsed(Exception):
    """Stops a command once it has accepted its flags."""


def check_flags(words, monkeypatch):
    """Gives the flags of each of our programs among a command's words to its own parser."""

    def stopping(parse):
        def parse_and_stop(*arguments):
            parse(*arguments)
            raise Parsed

        return parse_and_stop

    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if word == "strategy-utils":
            command = importlib.import_module(f"strategy_utils.cli.{rest[0]}")
            with monkeypatch.context() as patch, pytest.raises(Parsed):
                for kind, name in (
                    (argparse.ArgumentParser, "parse_args"),
                    (flags.FlagValues, "__call__"),
                ):
                    patch.setattr(kind, name, stopping(getattr(kind, name)))
                command.main(rest[1:])
        elif word.endswith("python") and rest[0] == "-m":
            assert importlib.util.find_spec(rest[1]), words
        elif word == "python" and rest[0].endswith(".py"):
            assert rest[0] == "train.py" or (ROOT / rest[0]).exists(), words
            su.define_flags(values := flags.FlagValues())
            assert values(rest) == rest[:1], words


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:bash|console)")])
def test_a_pages_commands_are_valid_shell_with_flags_that_exist(page, monkeypatch):
    """Many need a scheduler, several machines or minutes, so here they are only parsed."""
    for block in blocks(page, "bash"):
        subprocess.run(["bash", "-n", "-c", block], check=True, timeout=60)
    for block in blocks(page, "(?:bash|console)"):
        for words in commands_in(block):
            check_flags(words, monkeypatch)


@pytest.mark.parametrize(
    "block", [each for page in PAGES for each in blocks(page, "yaml")], ids=len
)
def test_a_manifest_is_yaml_that_starts_the_script(block):
    import yaml

    assert "train.py" in str(list(yaml.safe_load_all(block)))
