"""Who writes where."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils import storage
from strategy_utils.errors import ClusterError, StrategyUtilsError, UsageError
from strategy_utils.runtime.jobs import job_of, task_context
from strategy_utils.storage import remove

_FILE_SUFFIXES = (".keras", ".h5", ".hdf5", ".ckpt", ".tflite", ".onnx")
_UNFINISHED = ".unfinished"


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
    """Yields where to write a file or folder. Every task enters.

    If the block succeeds everywhere, the chief's result replaces `path`, whole, before any task
    goes on. Otherwise `path` is left as it was.

    Only an earlier result is replaced. A folder that holds checkpoints, or anything at its top
    level that the new result lacks, is refused. The new result is then kept, as it is when it
    cannot be moved into place, and the error says where.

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
    scratch = _Scratch(parent or ".", name, job.context.is_chief)
    with job.health.guard(f"saving {name}"), contextlib.closing(scratch):
        try:
            yield os.path.join(scratch.folder, name)
        except Exception as error:
            if not isinstance(error, (ClusterError, tf.errors.OpError)):
                with contextlib.suppress(UsageError, tf.errors.OpError):
                    failure = f"{type(error).__name__}: {error}"
                    job.communicator.all_gather_object("output_path", failure)
            raise
        for rank, failure in enumerate(job.communicator.all_gather_object("output_path")):
            if failure:
                raise ClusterError(
                    f"{path} was not written. On {job.context.name(rank)}: {failure}"
                )
        job.communicator.on_chief("output_path done", scratch.move_into_place)


class _Scratch:
    """The folder in which a result is written: beside its place, so that a rename moves it there.

    It is a local one on the other tasks, and for a mounted bucket, whose rules writers break.
    """

    def __init__(self, parent: str, name: str, is_chief: bool) -> None:
        self._parent, self._name, self._holds_result = parent, name, False
        try:
            if is_chief:
                tf.io.gfile.makedirs(parent)
            self._is_local = not is_chief or storage.is_mounted_bucket(parent)
            self.folder = tempfile.mkdtemp("", "strategy_utils-") if self._is_local else self._new()
        except storage.ERRORS as error:
            cause = storage.cause_of(error)
            raise UsageError(f"{name} cannot be written in {parent}: {cause}") from None

    def _new(self) -> str:
        """What a killed job left is removed. A result that was kept is not."""
        first = folder = os.path.join(self._parent, f".{self._name}.partial")
        numbers = itertools.count(1)
        while (names := storage.names_in(folder)) and _UNFINISHED not in names:
            folder = f"{first}-{next(numbers)}"
        remove(folder)
        tf.io.gfile.makedirs(folder)
        storage.write(os.path.join(folder, _UNFINISHED), [b"\n"])
        return folder

    def move_into_place(self) -> None:
        self._holds_result = True
        target = os.path.join(self._parent, self._name)
        kept = f"The new result is kept in {self.folder}."
        try:
            remove(os.path.join(self.folder, _UNFINISHED))
            for name in storage.names_in(self.folder):
                old = os.path.join(self._parent, name)
                if found := _would_be_lost(old, os.path.join(self.folder, name)):
                    raise UsageError(
                        f"{old} is not an earlier result: it holds {found}, which output_path "
                        f"would delete. Give a path of its own, such as {old}/export, or remove "
                        f"the folder first. {kept}"
                    )
            backup = os.path.join(self._parent, f".{self._name}.replaced")
            storage.move_contents(self.folder, self._parent, backup, by_copying=self._is_local)
        except storage.ERRORS as error:
            cause = storage.cause_of(error)
            raise StrategyUtilsError(f"{target} could not be written: {cause}. {kept}") from error
        self._holds_result = False

    def close(self) -> None:
        if not self._holds_result:
            with contextlib.suppress(*storage.ERRORS):
                remove(self.folder)


def _would_be_lost(old: str, new: str) -> str | None:
    """What shows that `old` is a folder with more than an earlier result in it."""
    if os.path.islink(old):  # Only the link is replaced.
        return None
    if any(name.startswith("ckpt-") for name in storage.names_in(f"{old}/checkpoints")):
        return "checkpoints"
    for name in sorted({*storage.names_in(old)} - {*storage.names_in(new)}):
        path = f"{old}/{name}"  # A bucket does not keep an empty folder, such as assets/.
        if not tf.io.gfile.isdir(path) or storage.names_in(path):
            return name
    return None
