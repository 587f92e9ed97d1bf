"""Decides which task writes a result, and where."""

import contextlib
import os
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils import storage
from strategy_utils.errors import UsageError
from strategy_utils.publishing import Scratch
from strategy_utils.runtime.jobs import job_of, task_context
from strategy_utils.storage import remove as remove

_FILE_SUFFIXES = (".keras", ".h5", ".hdf5", ".ckpt", ".tflite", ".onnx")
_scratch_folders: list[str] = []  # One for each open `output_path` block.


def is_chief(strategy: tf.distribute.Strategy | None) -> bool:
    """Returns True on exactly one task of a job: its `chief`, or worker 0 where there is none.

    Args:
        strategy: What `get_strategy` returned.

    >>> is_chief(None)
    True
    """
    return task_context(strategy).is_chief


def get_output_filepath(filepath: str, strategy: tf.distribute.Strategy | None) -> str:
    """Returns `filepath` on the chief. On other tasks it creates and returns a folder in it.

    For a model or checkpoint file name, `out/model.keras` becomes
    `out/workertemp_1/model.keras`. Nothing removes these folders; `output_path` leaves none.

    Args:
        filepath: Where the job's result belongs.
        strategy: What `get_strategy` returned.

    >>> get_output_filepath("out/model.keras", None)
    'out/model.keras'
    """
    context = task_context(strategy)
    if context.is_chief or not context.cluster:
        return filepath
    storage.require_file_system(os.fspath(filepath))
    me = context.cluster.me
    scratch = (
        f"workertemp_{me.index}" if me.role == "worker" else f"workertemp_{me.role}_{me.index}"
    )
    path = os.fspath(filepath)
    parent, name = os.path.split(path) if path.lower().endswith(_FILE_SUFFIXES) else (path, "")
    folder = os.path.join(parent, scratch)
    tf.io.gfile.makedirs(folder)
    return os.path.join(folder, name) if name else folder


@contextlib.contextmanager
def output_path(
    path: str | os.PathLike[str], strategy: tf.distribute.Strategy | None
) -> Iterator[str]:
    """Yields the path at which to write a file or folder. Every task must enter the block.

    If the block succeeds everywhere, the chief's result replaces `path`, whole, before any task
    goes on. Otherwise `path` is left as it was.

    Only an earlier result is replaced. A folder is refused if it holds checkpoints, anything at
    its top level that the new result lacks, or further down such a file that `output_path` did not
    write, as `.written.json` in it tells. The new result is then kept, as it is when it cannot be
    moved into place, and the error says where. Of two jobs that write one path, the later wins.

    A bucket cannot replace a folder at once. There the old files leave before the new ones
    arrive, and the one by which readers know a model, such as `saved_model.pb`, arrives last.

    Args:
        path: Where the job's result belongs.
        strategy: What `get_strategy` returned.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with output_path(f"{folder}/result.txt", None) as path:
    ...         _ = pathlib.Path(path).write_text("done")
    ...     os.listdir(folder)
    ['result.txt']
    """
    target = os.fspath(path).removeprefix("file://").rstrip("/")
    storage.require_file_system(target)
    parent, name = os.path.split(target)
    if name in ("", ".", "..") or ("://" in target and "://" not in parent):  # A whole bucket.
        raise UsageError(f"output_path replaces what is at its path, so {path!r} cannot be one.")
    job = job_of(strategy)
    with job.communicator.failing_together(), job.health.guard(f"saving {name}"):
        scratch = Scratch(parent or ".", name, job.context.is_chief)
        _scratch_folders.append(scratch.folder)
        try:
            yield os.path.join(scratch.folder, name)
            job.communicator.all_gather_object("output_path")
            job.communicator.on_chief("output_path done", scratch.move_into_place)
        finally:
            _scratch_folders.remove(scratch.folder)
            scratch.close()


def require_lasting(model_dir: str) -> None:
    """Refuses a folder for checkpoints that an open `output_path` block would delete."""
    folder = os.path.realpath(model_dir.removeprefix("file://"))
    if any(f"{folder}/".startswith(f"{os.path.realpath(path)}/") for path in _scratch_folders):
        raise UsageError(
            f"{model_dir} cannot take checkpoints: output_path deletes it if the block does not "
            "end, as at a preemption. Call fit before the block, with a folder that stays, and "
            "write only the result in the block."
        )
