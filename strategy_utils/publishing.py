"""Moves a finished result into place, whole, without harming other writers or the user's files."""

import contextlib
import itertools
import json
import os
import random
import re
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator

import psutil
import tensorflow as tf

from strategy_utils import storage
from strategy_utils.errors import StrategyUtilsError, UsageError
from strategy_utils.logs import log

_UNFINISHED = ".unfinished"
_MANIFEST = ".written.json"  # In a result with sub-folders: the files that we put in them.
# After these times, what a process on another machine has left counts as abandoned.
_WRITING_SECONDS, _MOVING_SECONDS = 24 * 3600, 600


class Scratch:
    """Holds a result while it is written: beside its target, so that a rename moves it there.

    Other tasks use a local folder. So does the chief for a mounted bucket, whose rules savers
    break.
    """

    def __init__(self, parent: str, name: str, is_chief: bool) -> None:
        self._parent, self._name, self._holds_result = parent, name, False
        try:
            if is_chief:
                tf.io.gfile.makedirs(parent)
            self._is_local = not is_chief or storage.is_mounted_bucket(parent)
            self.folder = (
                tempfile.mkdtemp("", "strategy_utils-") if self._is_local else self._new_folder()
            )
            storage.write(os.path.join(self.folder, _UNFINISHED), [b"\n"])
        except storage.ERRORS as error:
            cause = storage.cause_of(error)
            raise UsageError(f"{name} cannot be written in {parent}: {cause}") from None

    def _new_folder(self) -> str:
        """Creates the folder, and removes killed jobs' folders, unless they hold a kept result."""
        for other in self._sibling_paths("partial"):
            if _is_abandoned(other, _WRITING_SECONDS) and _UNFINISHED in storage.names_in(other):
                with contextlib.suppress(*storage.ERRORS):  # Another writer may be doing the same.
                    storage.remove(other)
        folder = self._unique_path("partial")
        tf.io.gfile.makedirs(folder)
        return folder

    def move_into_place(self) -> None:
        """Replaces an earlier result. If that fails or is refused, the new one is kept."""
        target, marker = os.path.join(self._parent, self._name), f"{self.folder}/{_UNFINISHED}"
        note = f"The new result is kept in {self.folder}."
        if storage.size_of(marker) is None:
            raise StrategyUtilsError(
                f"{target} was not written, because {self.folder} was removed in the meantime, and "
                "a part of the result with it. Write it again."
            )
        self._holds_result = True
        try:
            storage.remove(marker)
            with self._sole_writer():
                for name in storage.names_in(self.folder):
                    old, new = os.path.join(self._parent, name), os.path.join(self.folder, name)
                    if lost := _would_be_lost(old, new):
                        raise UsageError(
                            f"{old} is not an earlier result: it holds {lost}, which output_path "
                            f"would delete. Give a path of its own, such as {old}/export, or "
                            f"remove that first. {note}"
                        )
                    _write_manifest(new)
                backup = os.path.join(self._parent, f".{self._name}.replaced")
                storage.move_contents(self.folder, self._parent, backup, by_copying=self._is_local)
        except storage.ERRORS as error:
            cause = storage.cause_of(error)
            raise StrategyUtilsError(f"{target} could not be written: {cause}. {note}") from error
        self._holds_result = False

    def close(self) -> None:
        if not self._holds_result:
            with contextlib.suppress(*storage.ERRORS):
                storage.remove(self.folder)

    @contextlib.contextmanager
    def _sole_writer(self) -> Iterator[None]:
        """Waits until no other job is moving a result to this place. A bucket has no locks.

        Each writer makes a file and then looks for the others', so of two at least one steps back.
        """
        for attempt in itertools.count():
            claim = self._unique_path("moving")
            storage.write(claim, [b"\n"])
            try:
                others = [other for other in self._sibling_paths("moving") if other != claim]
                if all(_is_abandoned(other, _MOVING_SECONDS) for other in others):
                    for other in others:
                        storage.remove(other)
                    yield
                    return
            finally:
                storage.remove(claim)
            if attempt == 10:
                log.warning("Waiting for the job that made %s to finish with it.", others[0])
            time.sleep(random.SystemRandom().uniform(0.05, 0.5))

    def _unique_path(self, kind: str) -> str:
        """Returns a new path beside the result, whose name says who made it, and when."""
        signature = f"{_machine()}-{os.getpid()}-{int(time.time())}-{uuid.uuid4().hex[:8]}"
        return os.path.join(self._parent, f".{self._name}.{kind}-{signature}")

    def _sibling_paths(self, kind: str) -> list[str]:
        """Returns the paths of this kind that any writer has made beside the result."""
        pattern = re.compile(re.escape(f".{self._name}.{kind}") + r"(-\d+-\d+-\d+-\w{8})?")
        names = filter(pattern.fullmatch, storage.names_in(self._parent))
        return [os.path.join(self._parent, name) for name in names]


def _machine() -> int:
    """Returns a number that is the same for processes which can see each other."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.islink("/proc/self/ns/pid") else ""
    return zlib.crc32(f"{socket.gethostname()} {namespace}".encode())


def _is_abandoned(path: str, seconds: float) -> bool:
    if not (signature := re.search(r"-(\d+)-(\d+)-(\d+)-\w{8}$", path)):
        return True
    machine, pid, made_at = map(int, signature.groups())
    has_ended = machine == _machine() and not psutil.pid_exists(pid)
    return has_ended or time.time() - made_at > seconds


def _files_below(folder: str) -> set[str]:
    """Returns the relative path of each file and link in a folder, at any depth."""
    if os.path.islink(folder):  # Only the link is ever replaced.
        return set()
    return {path for name in storage.names_in(folder) for path in storage.files_in(folder, name)}


def _write_manifest(result: str) -> None:
    if nested := sorted(path for path in _files_below(result) if "/" in path):
        storage.remove(f"{result}/{_MANIFEST}")  # The result may be a copy of an earlier one.
        storage.write(f"{result}/{_MANIFEST}", [json.dumps(nested).encode()])


def _would_be_lost(old: str, new: str) -> str | None:
    """Returns something in the folder `old` that is no part of an earlier result, or None."""
    old_files, new_names = _files_below(old), storage.names_in(new)
    if any(re.search(r"(^|/)checkpoints/ckpt-\d+-\d+", path) for path in old_files):
        return "checkpoints"
    written: set[str] = set()
    if _MANIFEST in old_files:
        with contextlib.suppress(ValueError, TypeError):
            written.update(json.loads(storage.read(f"{old}/{_MANIFEST}")))
    for path in sorted(old_files - _files_below(new) - {_MANIFEST}):
        top, is_nested, _ = path.partition("/")
        if top not in new_names or (is_nested and path not in written):
            return path
    return None
