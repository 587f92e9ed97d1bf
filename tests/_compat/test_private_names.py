"""Private names stay in `_compat/`, and one that has moved is one clear error."""

import doctest
import importlib
import types

import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils._patches.attributes import overridden, patched
from tests.harness import ROOT
from tools.check_private_names import private_names


@pytest.mark.parametrize(
    "line",
    [
        "model._loss_tracker",
        "getattr(model, '_value', None)",
        "patched(variable, _aggregation=1)",
        "tf.__internal__.FuncGraph",
        "from tensorflow.python.eager import context",
        "import keras.src.backend",
        "self._flatten_layers()",
    ],
)
def test_the_lint_check_finds_each_form(line):
    assert list(private_names(line))


def test_the_lint_check_allows_a_files_own_names():
    assert not list(private_names("self._own = 1\nother._own, os._exit"))


@pytest.mark.parametrize("patch", [patched, overridden])
def test_patching_what_is_not_there_is_an_error(patch):
    with pytest.raises(su.UsageError, match="needs SimpleNamespace.gone"):  # noqa: RUF043
        patch(types.SimpleNamespace(), gone=1).__enter__()


def test_a_name_that_has_moved_gives_the_versions_in_use_and_the_tested_ones():
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
    for name in {"_distribute_strategy", "_distribution_strategy"} & set(vars(model)):
        del vars(model)[name]
    with pytest.raises(su.UsageError, match=f"tensorflow {tf.__version__}.* tested on TensorFlow"):
        su.predict(model, tf.ones([1, 1]))


@pytest.mark.parametrize(
    "module",
    sorted(
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in (ROOT / "strategy_utils").rglob("*.py")
        # The ranker's examples follow on from each other, so its own tests run them.
        if ">>> " in path.read_text() and path.parts[-2:] != ("ranking", "api.py")
    ),
)
def test_docstring_examples_run(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed
