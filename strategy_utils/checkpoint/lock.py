"""Allows only one live job in each `model_dir`.

A lock keeps a second job out, where the file system has locks. Everywhere, the job that came last
names itself in a note, and a job that finds another's note there stops before it saves.
"""

import contextlib
import os
import re
import socket
import sys
import time
import uuid

import filelock
import tensorflow as tf

from strategy_utils import storage
from strategy_utils.errors import UsageError
from strategy_utils.logs import log

_PATIENCE = 3.0  # Seconds for a killed chief to exit, which releases its lock.


class FolderLock:
    """The chief's lock on a `model_dir`. The system releases it if the process dies."""

    def __init__(self, model_dir: str) -> None:
        self._folder = model_dir.removeprefix("file://")
        self._lock_path = os.path.join(self._folder, "job.lock")
        self._note_path = os.path.join(self._folder, "job.txt")
        self._lock: filelock.BaseFileLock | None = None
        self._note: str | None = None

    def acquire(self) -> None:
        """Creates the folder if needed, takes the lock, and writes this job's note."""
        storage.require_file_system(self._folder)
        try:
            tf.io.gfile.makedirs(os.path.join(self._folder, "checkpoints"))
        except tf.errors.OpError as error:
            raise UsageError(f"model_dir cannot be written: {error.message}") from None
        with contextlib.suppress(*storage.ERRORS):
            if (holder := self._holder()) and not re.match(r"process \d+ on ", holder):
                raise UsageError(
                    f"A job names itself in {self._note_path}, and the file that is there is not "
                    "such a note. Rename it, or use another model_dir."
                )
        if "://" not in self._folder:
            self._take_lock()
        started = time.strftime("%Y-%m-%d %H:%M:%S")
        note = f"process {os.getpid()} on {socket.gethostname()} ({sys.argv[0]}), since {started}"
        note += f"\n{uuid.uuid4()}\n"
        with contextlib.suppress(*storage.ERRORS):  # A finished run may be read-only.
            storage.remove(self._note_path)
            storage.write(self._note_path, [note.encode(errors="replace")])
            self._note = self._holder()

    def is_held(self) -> bool:
        """Returns False if the lock's files are gone. Raises if another job has the folder."""
        try:
            holder = self._holder()
        except storage.ERRORS:  # The save will then fail, and say why.
            return True
        if self._note is None:
            return True
        if holder not in (None, self._note):
            raise self.taken_by(_first_line(holder))
        return holder is not None and (not self._lock or os.path.exists(self._lock_path))

    def renew(self) -> None:
        """Takes the lock again after its files have been removed."""
        self._drop_lock()
        self.acquire()
        log.warning(
            "%s, or the lock in it, was removed during training. This job has taken the folder "
            "again, and goes on saving there.",
            self._folder,
        )

    def taken_by(self, other: str) -> UsageError:
        return UsageError(
            f"This job has lost {self._folder} to another ({other}), so it stops without saving. "
            "Give each job a model_dir of its own."
        )

    def release(self) -> None:
        with contextlib.suppress(*storage.ERRORS):
            if self._note and self._holder() == self._note:
                storage.remove(self._note_path)
                storage.remove(self._lock_path)
        self._drop_lock()
        self._note = None

    def _take_lock(self) -> None:
        lock = filelock.FileLock(self._lock_path, _PATIENCE, fallback_to_soft=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"Another job is training in {self._folder}: {_first_line(self._holder())}. Wait "
                "for it or stop it, or use another model_dir."
            ) from None
        except (OSError, NotImplementedError) as error:
            log.info(
                "%s cannot be locked (%s), so a second job there would end this one.",
                self._lock_path,
                error,
            )
        else:
            self._lock = lock

    def _drop_lock(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def _holder(self) -> str | None:
        try:
            return storage.read(self._note_path).decode(errors="replace")
        except tf.errors.NotFoundError:
            return None


def _first_line(note: str | None) -> str:
    return (note or "it has left no note").partition("\n")[0]
