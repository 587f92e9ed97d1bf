"""Outputs on `ram://`, which like any object store has no folders to rename."""

import re
import uuid

import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils.cli import main

pytestmark = pytest.mark.stack
OLD = dict.fromkeys(["saved_model.pb", "assets/old", "variables/v.data", "variables/v.index"], "1")
NEW = dict.fromkeys(["saved_model.pb", "assets/new", "variables/v.data", "variables/v.index"], "2")


@pytest.fixture
def bucket():
    return f"ram://{uuid.uuid4().hex}"


def export(target, files):
    with su.output_path(target, None) as path:
        for name, text in files.items():
            tf.io.write_file(f"{path}/{name}", text)


def contents(folder):
    """Without our list of what we wrote, and without the signatures in the names of our folders."""
    paths = [path for depth in range(1, 5) for path in tf.io.gfile.glob(folder + "/*" * depth)]
    return {
        re.sub(r"-[\d-]+-\w{8}", "", path.removeprefix(f"{folder}/")): tf.io.read_file(path)
        .numpy()
        .decode()
        for path in paths
        if not tf.io.gfile.isdir(path) and not path.endswith(".written.json")
    }


def test_a_folder_is_replaced_and_never_looks_complete_too_soon(bucket, monkeypatch):
    def rename(*paths, real=tf.io.gfile.rename, **options):
        real(*paths, **options)
        seen.append(contents(f"{bucket}/model"))

    seen = []
    export(f"{bucket}/model", OLD)
    export(f"{bucket}/model2", {"other": "3"})
    monkeypatch.setattr(tf.io.gfile, "rename", rename)
    export(f"{bucket}/model", NEW)
    assert [files for files in seen if "saved_model.pb" in files] == [NEW]
    assert contents(bucket) == {"model2/other": "3"} | {f"model/{n}": "2" for n in NEW}


@pytest.mark.parametrize("failing", range(len(OLD) + len(NEW) + 2))
def test_the_old_folder_comes_back_whichever_move_fails(bucket, monkeypatch, failing):
    def rename(*paths, real=tf.io.gfile.rename, **options):
        calls.append(paths)
        if len(calls) == failing + 1:
            raise tf.errors.UnavailableError(None, None, "try later")
        real(*paths, **options)

    calls = []
    export(f"{bucket}/model", OLD)
    monkeypatch.setattr(tf.io.gfile, "rename", rename)
    with pytest.raises(su.StrategyUtilsError, match=rf"try later.*kept in {bucket}/.model.partial"):
        export(f"{bucket}/model", NEW)
    kept = {f".model.partial/model/{name}": "2" for name in NEW}
    assert contents(bucket) == {f"model/{name}": "1" for name in OLD} | kept


def test_the_old_folder_is_kept_if_it_cannot_come_back(tmp_path, monkeypatch):
    def rename(source, target, real=tf.io.gfile.rename, **options):
        if target == f"{tmp_path}/model":
            raise tf.errors.UnavailableError(None, None, "try later")
        real(source, target, **options)

    export(tmp_path / "model", OLD)
    monkeypatch.setattr(tf.io.gfile, "rename", rename)
    with pytest.raises(su.StrategyUtilsError, match="try later"):
        export(tmp_path / "model", NEW)
    assert contents(f"{tmp_path}/.model.replaced/model") == OLD
    assert contents(f"{next(tmp_path.glob('.model.partial*'))}/model") == NEW


@pytest.mark.parametrize("on_disk", [True, False])
@pytest.mark.parametrize(
    ("held", "named"), [("notes.txt", "notes.txt"), ("checkpoints/ckpt-1-1/a", "checkpoints")]
)
def test_only_an_earlier_result_is_replaced(bucket, tmp_path, on_disk, held, named):
    folder = str(tmp_path) if on_disk else bucket
    export(f"{folder}/run", OLD | {held: "mine"})
    kept = []
    for _ in range(2):
        with pytest.raises(su.UsageError, match=f"it holds {named}") as refusal:
            export(f"{folder}/run", NEW | {"checkpoints/new": "2"})
        kept += re.findall(r"kept in (.*)\.$", str(refusal.value))
    assert contents(f"{folder}/run") == OLD | {held: "mine"}
    assert [contents(f"{path}/run") for path in kept] == [NEW | {"checkpoints/new": "2"}] * 2


def test_a_folder_replaces_a_file(bucket):
    with su.output_path(f"{bucket}/model", None) as path:
        tf.io.write_file(path, "3")
    assert contents(bucket) == {"model": "3"}
    export(f"{bucket}/model", NEW)
    assert contents(bucket) == {f"model/{name}": "2" for name in NEW}


def test_trains_export_can_be_loaded(bucket, tmp_path):
    (tmp_path / "data.txt").write_text("1 qid:1 1:0.9\n0 qid:1 1:0.1\n")
    model, data = f"--model_dir={bucket}/ranker", tmp_path / "data.txt"
    train = ["train", model, f"--train_input_pattern={data}", "--num_epochs=1", "--strategy=off"]
    assert main(train) == 0
    assert main(["predict", model, f"--input_pattern={data}", f"--output={bucket}/scores"]) == 0
    assert len(tf.io.read_file(f"{bucket}/scores").numpy().splitlines()) == 2


@pytest.mark.parametrize(
    ("path", "message"),
    [("s3://bucket/model", "no file system for s3://. Mount"), ("ram://bucket/", "cannot be one")],
)
def test_refusals_write_nothing(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(su.UsageError, match=message):
        export(path, NEW)
    assert not list(tmp_path.iterdir())
