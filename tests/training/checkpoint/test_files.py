"""The checkpoint files, with no model and no cluster."""

import json
import os
import threading
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils import CheckpointError
from strategy_utils.runtime import variable_io
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training.checkpoint import files, format2, saver
from strategy_utils.training.checkpoint.saved import Saved

pytestmark = pytest.mark.stack


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(variable_io, "PIECE_BYTES", 64)
    return files.Checkpoints(str(tmp_path))


def save(store, step, pinned=(), **contents):
    writer = saver.Saver(store, job_of(None), None)
    writer.save(step, 0, contents, list(pinned))
    writer.wait()
    return writer


def names(store):
    return [os.path.basename(path)[5:].lstrip("0") for path in store.paths()]


@pytest.mark.parametrize("background_bytes", [0, 1 << 30])
def test_variables_and_arrays_come_back_from_pieces(store, monkeypatch, background_bytes):
    monkeypatch.setattr(saver, "BACKGROUND_BYTES", background_bytes)
    values = [
        np.arange(90.0).reshape(30, 3),
        np.int32(7),
        np.zeros((0, 2)),
        tf.ones(70, tf.bfloat16),
    ]
    arrays = {
        "text": np.array(["é", "b"]),
        "columns": np.eye(9)[:, :4].T,
        "none": np.zeros(0, bool),
    }
    save(store, 1, weights=list(map(tf.Variable, values)), extra=arrays)
    stored = files.open_checkpoint(store.newest())
    assert len(stored.state["arrays"][0]["bundles"]) == 10
    for number, value in enumerate(values):
        variable, start = tf.Variable(tf.zeros_like(value)), 0
        for piece in stored.pieces(number):
            variable_io.write_piece(variable, start, piece)
            start += len(piece) if piece.shape.rank else 0
        assert tf.reduce_all(variable == value)
    for name, array in Saved(store.newest(), job_of(None)).get("extra").items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


def test_three_are_kept_besides_the_pinned_and_a_step_saved_twice_counts_once(store):
    for step in (1, 2, 3, 4, 5, 6, 6):
        save(store, step, ["ckpt-000000002-00000"])
    assert names(store) == ["2-00000", "4-00000", "5-00000", "6-00000-1"]


@pytest.mark.parametrize("name", ["state.json", "tensors-0.index", "tensors-0.data-00000-of-00001"])
@pytest.mark.parametrize("harm", ["changed", "cut", "removed"])
def test_damage_in_any_file_is_noticed(store, tmp_path, name, harm):
    for step in (1, 2):
        save(store, step, weights=[tf.Variable(np.arange(8.0))], epoch=1234)
    path = tmp_path / "checkpoints/ckpt-000000002-00000" / name
    old = path.read_bytes()
    changed = old.replace(b"1234", b"1235") if b"1234" in old else old[:9] + b"?" + old[10:]
    path.unlink()
    if harm != "removed":
        path.write_bytes(changed if harm == "changed" else old[: len(old) // 2])
    assert store.newest().endswith("1-00000")


def test_a_write_goes_on_behind_training_with_the_values_of_its_step(store):
    variable, may_finish = tf.Variable(np.ones(4)), threading.Event()
    writer = saver.Saver(store, job_of(None), None)
    slow = {"first": lambda: np.array(may_finish.wait(60)), "weights": [variable]}
    writer.save(1, 0, slow, [])
    variable.assign_add(np.ones(4))
    variable.scatter_add(tf.IndexedSlices(tf.ones(1, tf.float64), [0]))
    assert store.paths() == []
    may_finish.set()
    writer.wait()
    np.testing.assert_array_equal(*files.open_checkpoint(store.newest()).pieces(1), np.ones(4))


def test_a_stale_nfs_handle_is_tried_again_and_never_ends_training(store, monkeypatch):
    def stale_once(real):
        errors = [tf.errors.AbortedError(None, None, "Stale file handle")]

        def call(*args, **kwargs):
            if errors:
                raise errors.pop()
            return real(*args, **kwargs)

        return call

    save(store, 1)
    monkeypatch.setattr(tf.io.gfile, "listdir", stale_once(tf.io.gfile.listdir))
    assert store.newest().endswith("1-00000")
    monkeypatch.setattr(tf.io.gfile, "rename", stale_once(tf.io.gfile.rename))
    assert save(store, 2).failure == "Stale file handle"


def test_files_are_synced_through_a_handle_that_windows_accepts(store, monkeypatch):
    written = []
    monkeypatch.setattr(format2.os, "fsync", lambda handle: written.append(os.write(handle, b"")))
    assert save(store, 1, weights=[tf.Variable(1.0)]).failure is None
    assert len(written) == 3


def test_an_object_store_holds_checkpoints(request):
    store = files.Checkpoints(f"ram://{request.node.name}")
    for step in range(1, 5):
        assert save(store, step, weights=[tf.Variable(1.0)]).failure is None
    assert names(store) == ["2-00000", "3-00000", "4-00000"]
    assert store.newest().endswith("4-00000")


def test_a_diverged_checkpoint_of_format_1_is_not_resumed_from(store, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    state = {
        "format_version": 1,
        "model": {"trainable weights": [0]},
        "weights": [{"__array__": 0}],
    }
    for step, value in enumerate([-np.inf, np.nan, np.nan]):
        with zipfile.ZipFile(tmp_path / f"checkpoints/ckpt-{step}-0.zip", "w") as archive:
            archive.writestr("state.json", json.dumps(state))
            with archive.open("0.npy", "w") as entry:
                np.save(entry, np.r_[np.zeros(20), value])
    assert store.newest().endswith("ckpt-0-0.zip")
    os.remove(store.paths()[0])
    with pytest.raises(CheckpointError, match="not finite"):
        store.newest()
