"""The checkpoint files, with no model and no cluster."""

import errno
import json
import os
import threading
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils import CheckpointError, UsageError, storage
from strategy_utils.checkpoint import files, saver
from strategy_utils.checkpoint.saved import SavedCheckpoint
from strategy_utils.runtime import variable_io
from strategy_utils.runtime.jobs import job_of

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


def newest(store):
    """As a new call finds it."""
    store = files.Checkpoints(os.path.dirname(store.folder))
    paths = [stored.path for stored in store.readable()]
    found = store.newest_whole(paths)
    store.take_over(paths, has_found_one=bool(found))
    return found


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
    stored = files.open_checkpoint(newest(store))
    assert len(stored.state["arrays"][0]["bundles"]) == 10
    for number, value in enumerate(values):
        variable, start = tf.Variable(tf.zeros_like(value)), 0
        for piece in stored.pieces(number):
            variable_io.write_piece(variable, start, piece)
            start += len(piece) if piece.shape.rank else 0
        assert tf.reduce_all(variable == value)
    for name, array in SavedCheckpoint(store, newest(store), job_of(None)).get("extra").items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


def test_three_are_kept_besides_the_pinned_and_a_step_saved_twice_counts_once(store):
    for step in (1, 2, 3, 4, 5, 6, 6):
        save(store, step, ["ckpt-000000002-00000"])
    assert names(store) == ["2-00000", "4-00000", "5-00000", "6-00000-1"]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [(1, ["6-00003", "7-00003"]), (None, ["2-00001", "4-00002", "6-00003", "7-00003"])],
)
def test_as_many_are_kept_as_were_asked_for_and_the_start_of_the_epoch(store, keep, kept):
    store.keep, writer = keep, saver.Saver(store, job_of(None), None)
    for step in range(1, 8):
        writer.save(step, step // 2, {}, [])
    writer.wait()
    assert names(store) == kept


@pytest.mark.parametrize("background_bytes", [0, 1 << 30])
@pytest.mark.parametrize(("room", "kept"), [(2.2, ["4-00000", "5-00000"]), (1.5, ["1-00000"])])
def test_a_small_disk_always_holds_a_whole_one(
    store, tmp_path, monkeypatch, background_bytes, room, kept
):
    def used():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    def write(path, chunks, real=storage.write):
        real(path, chunks)
        assert store.paths()
        if used() > room * size:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(saver, "BACKGROUND_BYTES", background_bytes)
    weights = [tf.Variable(np.arange(32.0))]
    save(store, 1, weights=weights)
    size = used()
    monkeypatch.setattr(storage, "write", write)
    failures = [save(store, step, weights=weights).failure for step in range(2, 6)]
    assert list(map(bool, failures)) == [room < 2] * 4
    assert names(store) == kept
    assert newest(store).endswith(kept[-1])


def test_the_cost_of_a_listing_grows_only_as_the_folder_does(store, monkeypatch):
    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    compared, others = [], [Counted(f"{number}.weights.h5") for number in range(1000)]
    monkeypatch.setattr(storage, "names_in", lambda folder: others)
    assert store.paths() == []
    assert len(compared) <= len(others)


def test_a_users_file_with_the_name_of_our_note_stays(store, tmp_path):
    (tmp_path / "job.txt").write_text("to do")
    with pytest.raises(UsageError, match="not such a note"), store.locked():
        pass
    assert (tmp_path / "job.txt").read_text() == "to do"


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
    assert newest(store).endswith("1-00000")


def test_a_lone_damaged_checkpoint_and_a_users_files_outlast_pruning(store, tmp_path):
    save(store, 1, weights=[tf.Variable(1.0)])
    damaged = tmp_path / "checkpoints/ckpt-000000001-00000"
    (damaged / "tensors-0.index").unlink()
    assert newest(store) is None
    store = files.Checkpoints(str(tmp_path))
    for step in range(1, 6):
        save(store, step)
        if step == 2:
            (tmp_path / "checkpoints/ckpt-000000002-00000/notes.txt").write_text("mine")
    assert names(store) == ["3-00000", "4-00000", "5-00000"]
    assert (damaged / "state.json").exists()
    assert os.listdir(tmp_path / "checkpoints/ckpt-000000002-00000") == ["notes.txt"]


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
    np.testing.assert_array_equal(*files.open_checkpoint(newest(store)).pieces(1), np.ones(4))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("listdir", tf.errors.AbortedError),  # NFS's stale handle.
        ("listdir", tf.errors.NotFoundError),  # How it reports any error in `isdir`.
        ("stat", tf.errors.UnavailableError),
    ],
)
def test_a_passing_error_is_not_taken_for_an_empty_folder(store, monkeypatch, call, error):
    def fail_once(*args, real=getattr(tf.io.gfile, call)):  # noqa: B008
        if errors:
            raise errors.pop()
        return real(*args)

    save(store, 1)
    errors = [error(None, None, "try later")]
    monkeypatch.setattr(tf.io.gfile, call, fail_once)
    assert newest(store).endswith("1-00000")
    assert not errors


def test_files_are_synced_through_a_handle_that_windows_accepts(store, monkeypatch):
    written = []
    monkeypatch.setattr(storage.os, "fsync", lambda handle: written.append(os.write(handle, b"")))
    assert save(store, 1, weights=[tf.Variable(1.0)]).failure is None
    assert len(written) == 3


def test_a_format_version_that_no_release_wrote_is_damage(store, tmp_path):
    for step in (1, 2):
        save(store, step, weights=[tf.Variable(1.0)])
    older, newer = store.paths()
    state = tmp_path / newer / "state.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "format_version": 0}))
    assert newest(store) == older


def test_an_object_store_shows_only_whole_checkpoints_and_renames_nothing(request, monkeypatch):
    def write(path, chunks, real=storage.write):
        real(path, chunks)
        listed.append(len(store.paths()))

    store, listed = files.Checkpoints(f"ram://{request.node.name}"), []
    store.require_writable()
    monkeypatch.delattr(tf.io.gfile, "rename")
    monkeypatch.setattr(storage, "write", write)
    for step in range(1, 5):
        assert save(store, step, weights=[tf.Variable(1.0)]).failure is None
    assert listed == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4]
    assert names(store) == ["2-00000", "3-00000", "4-00000"]
    assert newest(store).endswith("4-00000")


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
    assert newest(store).endswith("ckpt-0-0.zip")
    for path in [*store.paths(), *tmp_path.glob("checkpoints/*.damaged.txt")]:
        os.remove(path)
    with pytest.raises(CheckpointError, match="not finite"):
        newest(store)
