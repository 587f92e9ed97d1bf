"""Reads, writes and moves files on a disk, in a mounted bucket or in an object store.

A bucket may be unable to rename anything, and may take a file only once, from its start.
"""

import contextlib
import errno
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import tensorflow as tf

from strategy_utils.errors import UsageError

ERRORS = (OSError, tf.errors.OpError)

_Result = TypeVar("_Result")
# NFS's stale handle is an `AbortedError`, and a disk's EIO an `UnknownError`.
_TRANSIENT_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
    tf.errors.UnknownError,
)
_RETRY_SECONDS = (0.2, 0.5, 1, 2)
_CHUNK_BYTES = 4 << 20
# A reader takes a SavedModel or a checkpoint for complete once these are there.
_MARKERS = ("saved_model.pb", "saved_model.pbtxt", ".index", "checkpoint", "state.json")


def cause_of(error: BaseException) -> str:
    """Returns the first line of an error's message, or else the name of its type."""
    return str(getattr(error, "message", error)).split("\n")[0] or type(error).__name__


def is_full(error: BaseException) -> bool:
    """Returns whether a write has failed for lack of space."""
    is_no_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    return is_no_room or isinstance(error, tf.errors.ResourceExhaustedError)


def are_on_one_disk(first: str, second: str) -> bool:
    """Returns whether two existing folders share their free space."""
    return "://" not in first + second and os.stat(first).st_dev == os.stat(second).st_dev


def require_file_system(path: str) -> None:
    """Refuses a URL whose scheme TensorFlow cannot read or write."""
    scheme, is_url, _ = path.partition("://")
    if is_url and scheme not in tf.io.gfile.get_registered_schemes():
        raise UsageError(
            f"{path} cannot be used: this TensorFlow has no file system for {scheme}://. Mount the "
            "store and give a path in the mount, or first import a plug-in that registers the "
            "scheme, such as a tensorflow_io that matches this TensorFlow."
        )


def with_retries(read: Callable[[], _Result]) -> _Result:
    """Returns `read()`, trying again a few times after a transient error."""
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(*_TRANSIENT_ERRORS):
            return read()
        time.sleep(seconds)
    return read()


def size_of(path: str) -> int | None:
    """Returns a file's size, or None only if nothing is there.

    `gfile.exists` and `isdir` would report any error as absence.
    """
    try:
        return with_retries(lambda: tf.io.gfile.stat(path)).length
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):  # Or below a file.
        return None


def names_in(folder: str) -> list[str]:
    """Lists a folder. An absent folder is empty, and one that cannot be read is an error."""

    def list_folder() -> list[str]:
        try:
            return tf.io.gfile.listdir(folder)
        except tf.errors.NotFoundError:  # Which it raises whenever `isdir` is false.
            if size_of(folder) is None or not tf.io.gfile.stat(folder).is_directory:
                return []
            raise tf.errors.UnavailableError(None, None, f"{folder} cannot be listed") from None

    names = sorted({name.rstrip("/") for name in with_retries(list_folder)} - {""})
    if folder.startswith("ram://"):  # It also lists "2" for a "folder2" beside the folder.
        return [name for name in names if tf.io.gfile.exists(f"{folder}/{name}")]
    return names


def read(path: str) -> bytes:
    def read_all() -> bytes:
        with tf.io.gfile.GFile(path, "rb") as file:
            return file.read()

    return with_retries(read_all)


def write(path: str, chunks: Iterable[bytes]) -> None:
    """Writes a new file from its start, and waits until the disk or the store has it."""
    if "://" in path:
        with tf.io.gfile.GFile(path, "wb") as remote:
            for chunk in chunks:
                remote.write(chunk)
        return
    with open(path, "xb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def copy(source: str, target: str) -> None:
    """Copies a file that has a local path to a new file on any file system."""
    with open(source, "rb") as file:
        write(target, iter(functools.partial(file.read, _CHUNK_BYTES), b""))


def remove(path: str) -> None:
    """Removes a file, link or folder, if it is there, and never what a link points to."""
    if os.path.islink(path):
        os.unlink(path)
    elif os.path.isdir(path):
        shutil.rmtree(path)  # gfile's would follow the links in it.
    else:
        with contextlib.suppress(tf.errors.NotFoundError):
            (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)


def remove_if_empty(folder: str) -> None:
    with contextlib.suppress(*ERRORS):
        if "://" not in folder:
            os.rmdir(folder)
        elif not names_in(folder):
            tf.io.gfile.rmtree(folder)


def is_mounted_bucket(folder: str) -> bool:
    """Returns whether a local folder refuses to rename a sub-folder, as a mounted bucket does."""
    if "://" in folder:
        return False
    trial = tempfile.mkdtemp(prefix=".trial-", dir=folder)
    try:
        write(os.path.join(trial, "file"), [b"\n"])
        try:
            os.rename(trial, f"{trial}.moved")
        except OSError:
            return True
        trial = f"{trial}.moved"
        return False
    finally:
        remove(trial)


def move_contents(source: str, target: str, backup: str, by_copying: bool = False) -> None:
    """Moves what the folder `source` holds into `target`, replacing whatever has the same name.

    What is replaced waits in `backup`. After an error everything is moved back, as far as it can.
    """
    names = sorted(names_in(source), key=_arrival_order)
    in_the_way = [name for name in names if _is_in_the_way(source, target, name, by_copying)]
    by_file = by_copying or "://" in source  # A bucket has no folders.
    leaving = [move for name in in_the_way for move in _moves(target, backup, name, by_file)][::-1]
    arriving = [move for name in names for move in _moves(source, target, name, by_file)]
    move = _move_by_copying if by_copying else _rename
    if in_the_way:
        remove(backup)
    undo: list[Callable[[], None]] = []
    try:
        for old, new in leaving:
            move(old, new)
            undo.append(functools.partial(move, new, old))
        for old, new in arriving:
            if by_copying:  # The source stays whole, whatever happens to the bucket.
                _copy_into_place(old, new)
                undo.append(functools.partial(os.remove, new))
            else:
                move(old, new)
                undo.append(functools.partial(move, new, old))
    except BaseException:
        with contextlib.suppress(*ERRORS):
            for step in reversed(undo):
                step()
            if in_the_way:
                remove(backup)
        raise
    with contextlib.suppress(*ERRORS):
        remove(backup)


def _is_in_the_way(source: str, target: str, name: str, by_copying: bool) -> bool:
    """Returns whether `name` must leave `target` first. A rename replaces only a file by a file."""
    new, old = f"{source}/{name}", f"{target}/{name}"
    is_taken = tf.io.gfile.exists(old) or os.path.islink(old)
    return is_taken and (by_copying or tf.io.gfile.isdir(new) or tf.io.gfile.isdir(old))


def _moves(source: str, target: str, name: str, by_file: bool) -> list[tuple[str, str]]:
    paths = sorted(files_in(source, name), key=_arrival_order) if by_file else [name]
    return [(f"{source}/{path}", f"{target}/{path}") for path in paths]


def _arrival_order(path: str) -> tuple[bool, int, str]:
    """Returns a sort key that puts the `_MARKERS` last, and the outermost at the very end."""
    return path.endswith(_MARKERS), -path.count("/"), path


def files_in(folder: str, name: str) -> Iterator[str]:
    """Yields `name` if it is a file or a link in `folder`, or else the path of each below it."""
    if os.path.islink(f"{folder}/{name}") or not tf.io.gfile.isdir(f"{folder}/{name}"):
        yield name
        return
    for child in names_in(f"{folder}/{name}"):
        yield from files_in(folder, f"{name}/{child}")


def _rename(old: str, new: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(new))
    tf.io.gfile.rename(old, new, overwrite=True)


def _move_by_copying(old: str, new: str) -> None:
    _copy_into_place(old, new)
    os.remove(old)


def _copy_into_place(old: str, new: str) -> None:
    os.makedirs(os.path.dirname(new), exist_ok=True)
    if os.path.isdir(new):  # Its files have left.
        remove(new)
    try:
        copy(old, new)
    except FileExistsError:
        raise
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(new)
        raise
