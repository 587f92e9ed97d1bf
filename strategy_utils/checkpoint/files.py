"""The checkpoints in one folder: their names, which are whole, and which are kept.

Nothing is renamed or written twice, and only files with our own names are removed.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from strategy_utils import storage
from strategy_utils.checkpoint import format1
from strategy_utils.checkpoint.bundles import FORMAT_VERSION, STATE, FolderCheckpoint
from strategy_utils.checkpoint.format1 import ZipCheckpoint
from strategy_utils.checkpoint.lock import FolderLock
from strategy_utils.errors import CheckpointError, UsageError
from strategy_utils.logs import log

KEEP = 3
Stored = ZipCheckpoint | FolderCheckpoint
DAMAGE = (
    *format1.DAMAGE,
    *(KeyError, TypeError, ValueError),
    *(tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError),
    *(tf.errors.NotFoundError, tf.errors.FailedPreconditionError),
)

_NAME = re.compile(r"ckpt-(\d+)-(\d+)(?:-(\d+))?(?:\.zip)?")
_OUR_FILE = re.compile(r"tensors-\d+\.(index|data-00000-of-00001)(\.tempstate\d+)?")
_NOTE = ".damaged.txt"  # Beside a checkpoint that is set aside: it is neither used nor removed.


class Checkpoints:
    """One call's view of the folder. Only the chief's is used.

    Attributes:
        is_shared: Whether several calls may each keep their own there, as in a backup folder.
        own: The paths, oldest first, of those that this call may remove.
        writer: Marks those that this call has written.
    """

    def __init__(self, model_dir: str, is_shared: bool = False) -> None:
        self.is_shared, self.writer, self._lock = is_shared, uuid.uuid4().hex, FolderLock(model_dir)
        self.folder = os.path.join(model_dir.removeprefix("file://"), "checkpoints")
        self.own: list[str] = []
        self._opened: dict[str, Stored] = {}
        self._damage: dict[str, str] = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def keep_locked(self) -> None:
        """Before a save. Raises if another job has come into the folder."""
        if self._lock.is_held():
            return
        for path in self.paths():
            state = open_checkpoint(path).state
            was_there = path in self._opened and self._opened[path].state == state
            if not was_there and state.get("writer") != self.writer:
                raise self._lock.taken_by(f"which has written {os.path.basename(path)}")
        self._lock.renew()

    def paths(self) -> list[str]:
        """Those that are complete and not set aside, oldest first."""
        return [path for path in self._candidates() if _is_complete(path)]

    def open(self, path: str) -> Stored:
        if path not in self._opened:
            self._opened[path] = open_checkpoint(path)
        return self._opened[path]

    def readable(self) -> list[Stored]:
        """Those of `paths` whose `state` is sound."""
        paths = self.paths()
        sound = [path for path in paths if self._passes(path, lambda s: s.damage_in_state())]
        return list(map(self.open, sound))

    def newest_whole(self, paths: Sequence[str]) -> str | None:
        """The last of `paths` whose arrays are sound."""
        for path in reversed(paths):
            if self._passes(path, lambda stored: stored.damage_in_arrays()):
                return path
        return None

    def take_over(self, own: Sequence[str], has_found_one: bool) -> None:
        """Once the call has chosen: sets aside what it saw to be damaged, and notes its own."""
        if len(self._damage) > 1 and not has_found_one:
            raise CheckpointError(
                f"Every checkpoint of this run in {self.folder} is damaged "
                f"({next(iter(self._damage.values()))}). Restore one from a copy, or remove the "
                "folder to start again."
            )
        for path, damage in self._damage.items():
            self.set_aside(path, damage)
        self.own = [path for path in own if path not in self._damage]

    def set_aside(self, path: str, damage: str) -> None:
        log.warning("Skipping the damaged checkpoint %s: %s. It is kept aside.", path, damage)
        with contextlib.suppress(*storage.ERRORS):
            note = f"Not used, because {damage}. Remove this note to try it again.\n"
            storage.write(path + _NOTE, [note.encode()])

    def require_writable(self) -> None:
        """Refuses a place in which a checkpoint could not be written, or later removed."""
        trial = os.path.join(self.folder, "ckpt-0-0")  # If it stays, it is an unfinished one.
        try:
            _remove(trial)
            tf.io.gfile.makedirs(trial)
            storage.write(os.path.join(trial, "tensors-0.index"), [b"\n"])
            _remove(trial)
        except storage.ERRORS as error:
            raise UsageError(
                f"{self.folder} cannot take checkpoints, which need files to be written and "
                f"deleted: {storage.cause_of(error)}. Use another folder, or mount this one with "
                "those rights, as Mountpoint's --allow-delete gives."
            ) from None

    @contextlib.contextmanager
    def writing(self, step: int, epoch: int, pinned: list[str]) -> Iterator[str]:
        """Yields a folder to fill, with `state.json` last.

        All but the newest few of `own` are then removed, except those with the `pinned` names.
        """
        for old in self._candidates():
            if old not in self.own and not _is_complete(old):
                _try_to_remove(old)
        stem = f"ckpt-{step:09d}-{epoch:05d}"
        taken = (_NAME.match(name) for name in storage.names_in(self.folder))
        serials = [int(match[3] or 0) for match in taken if match and match[0].startswith(stem)]
        path = os.path.join(self.folder, f"{stem}-{max(serials) + 1}" if serials else stem)
        try:
            tf.io.gfile.makedirs(path)
            yield path
        except BaseException:
            _try_to_remove(path)
            raise
        older = [old for old in self.own if os.path.basename(old) not in pinned]
        kept = [old for old in older if not os.path.basename(old).startswith(stem)][1 - KEEP :]
        removed = [old for old in older if old not in kept and _try_to_remove(old)]
        self.own = [old for old in self.own if old not in removed] + [path]

    def remove_own(self) -> None:
        self.own = [path for path in self.own if not _try_to_remove(path)]

    def _candidates(self) -> list[str]:
        names = storage.names_in(self.folder)
        matches = [_NAME.fullmatch(name) for name in names if name + _NOTE not in names]
        found = sorted(([int(n or 0) for n in m.groups()], m[0]) for m in matches if m)
        return [os.path.join(self.folder, name) for _, name in found]

    def _passes(self, path: str, check: Callable[[Stored], str | None]) -> bool:
        if damage := damage_in(lambda: check(self.open(path))):
            self._damage[path] = damage
        return not damage


def open_checkpoint(path: str) -> Stored:
    is_zip = path.endswith(".zip")
    stored = storage.retried(lambda: ZipCheckpoint(path)) if is_zip else FolderCheckpoint(path)
    version = stored.state["format_version"]
    oldest, newest = (1, 1) if is_zip else (2, FORMAT_VERSION)
    if version < oldest:  # No release wrote that, so it is damage.
        raise ValueError(f"its format version reads {version}")
    if version > newest:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade strategy_utils."
        )
    return stored


def damage_in(check: Callable[[], str | None]) -> str | None:
    """What `check` finds wrong with a checkpoint, or fails to read in it."""
    try:
        return storage.retried(check)
    except CheckpointError:
        raise
    except DAMAGE as error:
        return storage.cause_of(error)


def _is_complete(path: str) -> bool:
    return path.endswith(".zip") or bool(storage.size_of(os.path.join(path, STATE)))


def _remove(path: str) -> None:
    """It stops being a checkpoint first. What someone else has put in it stays."""
    if path.endswith(".zip"):
        storage.remove(path)
        return
    names = storage.names_in(path)
    for name in sorted(names, key=lambda name: name != STATE):
        if name == STATE or _OUR_FILE.fullmatch(name):
            storage.remove(os.path.join(path, name))
    storage.remove_if_empty(path)


def _try_to_remove(path: str) -> bool:
    try:
        _remove(path)
    except storage.ERRORS:  # A reader may hold it open.
        return False
    return True
