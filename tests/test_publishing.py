"""`output_path` beside other writers, and beside the user's own files."""

import contextlib
import shutil
import subprocess
import sys
import threading
import uuid

import pytest
import tensorflow as tf

import strategy_utils as su
from strategy_utils import publishing
from tests.programs.common import X, Y, dense
from tests.test_publishing_in_buckets import NEW, OLD, contents, export


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"ram://{uuid.uuid4().hex}"


def test_writers_whose_blocks_overlap_each_publish_their_own_result(folder):
    with su.output_path(f"{folder}/model", None) as path:
        tf.io.write_file(f"{path}/first", "outer")
        export(f"{folder}/model", {"first": "inner", "second": "inner"})
        assert set(contents(f"{folder}/model").values()) == {"inner"}
        tf.io.write_file(f"{path}/second", "outer")
    assert contents(folder) == {"model/first": "outer", "model/second": "outer"}


def test_a_writer_waits_while_another_moves_its_files(folder, monkeypatch):
    def rename(*paths, real=tf.io.gfile.rename, **options):
        real(*paths, **options)
        if second.ident is None:
            second.start()
            second.join(0.7)
            waited.append(second.is_alive())

    waited, second = [], threading.Thread(target=export, args=(f"{folder}/model", NEW))
    monkeypatch.setattr(tf.io.gfile, "rename", rename)
    export(f"{folder}/model", OLD)
    second.join(30)
    assert waited == [True]
    assert contents(f"{folder}/model") == NEW


@pytest.mark.parametrize("name", ["assets/mine.txt", "variables/deeper/mine.txt"])
def test_a_users_file_in_a_sub_folder_is_never_deleted(folder, name):
    export(f"{folder}/model", OLD)
    tf.io.write_file(f"{folder}/model/{name}", "mine")
    with pytest.raises(su.UsageError, match=f"it holds {name}.*is kept in"):
        export(f"{folder}/model", NEW)
    assert contents(f"{folder}/model") == OLD | {name: "mine"}


def test_what_a_killed_job_left_is_removed_and_another_machines_work_is_not(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    here, now = publishing._machine(), 2**40
    killed, elsewhere = (f"{machine}-{ended.pid}-{now}-00000000" for machine in (here, here + 1))
    for name in (".model.partial", f".model.partial-{killed}", f".model.partial-{elsewhere}"):
        tf.io.write_file(f"{tmp_path}/{name}/.unfinished", "1")
    for name in (f".model.moving-{killed}", f".model.moving-{here + 1}-1-0-00000000"):
        (tmp_path / name).touch()
    export(tmp_path / "model", NEW)
    assert {path.name for path in tmp_path.iterdir()} == {"model", f".model.partial-{elsewhere}"}


def test_a_result_that_has_lost_a_part_is_not_published(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.raises(su.StrategyUtilsError, match="removed in the meantime"))
        path = stack.enter_context(su.output_path(tmp_path / "model", None))
        tf.io.write_file(f"{path}/first", "1")
        shutil.rmtree(*tmp_path.iterdir())
        tf.io.write_file(f"{path}/second", "1")
    assert not list(tmp_path.iterdir())


def test_checkpoints_in_the_block_are_refused_before_the_first_step(tmp_path):
    model = dense()
    model.compile("sgd", "mse")
    with su.output_path(tmp_path / "run", None) as path:
        backup = tf.keras.callbacks.BackupAndRestore(f"{path}/backup")
        for options in ({"model_dir": path}, {"callbacks": [backup]}):
            with pytest.raises(su.UsageError, match="Call fit before the block"):
                su.fit(model, X, Y, **options)
    assert model.optimizer.iterations.numpy() == 0
