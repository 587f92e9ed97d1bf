"""Who writes where."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils.errors import ClusterError, UsageError
from strategy_utils.runtime.jobs import job_of, task_context
from strategy_utils.storage import move_contents, remove, require_file_system

_FILE_SUFFIXES = (".keras", ".h5", ".hdf5", ".ckpt", ".tflite", ".onnx")


def is_chief(strategy: tf.distribute.Strategy | None) -> bool:
    """True on exactly one task of a job: its `chief`, or worker 0 where there is none.

    Args:
        strategy: What `get_strategy` returned.

    >>> is_chief(None)
    True
    """
    return task_context(strategy).is_chief


def get_output_filepath(filepath: str, strategy: tf.distribute.Strategy | None) -> str:
    """`filepath` for the chief; for other tasks a folder of their own in it, created.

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
    require_file_system(os.fspath(filepath))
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
    """Yields where to write a file or folder. Every task enters.

    If the block succeeds everywhere, the chief's result replaces `path`, whole, before any task
    goes on. Otherwise `path` is left as it was. Scratch is always removed.

    An object store cannot replace a folder at once. There the old files leave before the new ones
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
    require_file_system(target)
    parent, name = os.path.split(target)
    if name in ("", ".", "..") or ("://" in target and "://" not in parent):  # A whole bucket.
        raise UsageError(f"output_path replaces what is at its path, so {path!r} cannot be one.")
    job = job_of(strategy)
    if job.context.is_chief:
        scratch = os.path.join(parent, f".{name}.partial")
        remove(scratch)
        tf.io.gfile.makedirs(scratch)
    else:
        scratch = tempfile.mkdtemp(prefix="strategy_utils-")
    with job.health.guard(f"saving {name}"):
        try:
            try:
                yield os.path.join(scratch, name)
            except Exception as error:
                if not isinstance(error, (ClusterError, tf.errors.OpError)):
                    with contextlib.suppress(UsageError, tf.errors.OpError):
                        job.communicator.all_gather_object(
                            "output_path", f"{type(error).__name__}: {error}"
                        )
                raise
            for rank, failure in enumerate(job.communicator.all_gather_object("output_path")):
                if failure:
                    raise ClusterError(
                        f"{path} was not written. On {job.context.name(rank)}: {failure}"
                    )
            if job.context.is_chief:
                move_contents(scratch, parent or ".", os.path.join(parent, f".{name}.replaced"))
        finally:
            remove(scratch)
        job.communicator.all_gather_object("output_path done")
