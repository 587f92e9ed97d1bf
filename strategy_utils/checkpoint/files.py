"""Names, lists, validates and removes the checkpoints in one folder.

Nothing is renamed or written over, and only files with our own names are removed.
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
Reader = ZipCheckpoint | FolderCheckpoint
DAMAGE = (
    *format1.DAMAGE,
    *(KeyError, TypeError, ValueError),
    *(tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError),
    *(tf.errors.NotFoundError, tf.errors.FailedPreconditionError),
)

_NAME = re.compile(r"ckpt-(\d+)-(\d+)(?:-(\d+))?(?:\.zip)?")
_OUR_FILE = re.compile(r"tensors-\d+\.(index|data-00000-of-00001)(\.tempstate\d+)?")
_NOTE = ".damaged.txt"  # Beside a checkpoint that is set aside, and neither used nor removed.


class Checkpoints:
    """The checkpoints in a folder, as one call of `fit` sees them. Only the chief uses it.

    Attributes:
        is_shared: Whether several calls may keep checkpoints there, as in a backup folder.
        keep: How many of the call's newest checkpoints are kept, besides the one with which an
            unfinished epoch began. None keeps each epoch's, and the newest.
        owned: The paths of the checkpoints that this call may remove, oldest first.
        damage: By path, what has been found wrong with a checkpoint.
        writer: An id that is stored in each checkpoint which this call writes.
    """

    def __init__(self, model_dir: str, is_shared: bool = False, keep: int | None = KEEP) -> None:
        self.is_shared, self.writer, self._lock = is_shared, uuid.uuid4().hex, FolderLock(model_dir)
        self.folder = os.path.join(model_dir.removeprefix("file://"), "checkpoints")
        self.keep = keep
        self.owned: list[str] = []
        self._opened: dict[str, Reader] = {}
        self.damage: dict[str, str] = {}
        self._has_made_room = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def keep_locked(self) -> None:
        """Renews a lost lock before a save, or raises if another job has used the folder."""
        if self._lock.is_held():
            return
        for path in self.paths():
            state = open_checkpoint(path).state
            was_there = path in self._opened and self._opened[path].state == state
            if not was_there and state.get("writer") != self.writer:
                raise self._lock.taken_by(f"which has written {os.path.basename(path)}")
        self._lock.renew()

    def paths(self) -> list[str]:
        """Returns the checkpoints that are complete and not set aside, oldest first."""
        return [path for path in self._candidates() if _is_complete(path)]

    def open(self, path: str) -> Reader:
        if path not in self._opened:
            self._opened[path] = open_checkpoint(path)
        return self._opened[path]

    def readable(self) -> list[Reader]:
        """Returns a reader for each complete checkpoint whose `state.json` is undamaged."""
        paths = self.paths()
        sound = [path for path in paths if self._passes(path, lambda s: s.damage_in_state())]
        return list(map(self.open, sound))

    def newest_whole(self, paths: Sequence[str]) -> str | None:
        """Returns the last of `paths` whose arrays are undamaged."""
        for path in reversed(paths):
            if self._passes(path, lambda stored: stored.damage_in_arrays()):
                return path
        return None

    def take_over(self, own_paths: Sequence[str], has_found_one: bool) -> None:
        """Sets the damaged checkpoints aside, and makes the rest of `own_paths` this call's."""
        if len(self.damage) > 1 and not has_found_one:
            raise CheckpointError(
                f"Every checkpoint of this run in {self.folder} is damaged "
                f"({next(iter(self.damage.values()))}). Restore one from a copy, or remove the "
                "folder to start again."
            )
        for path, damage in self.damage.items():
            self.set_aside(path, damage)
        self.owned = [path for path in own_paths if path not in self.damage]

    def set_aside(self, path: str, damage: str) -> None:
        log.warning("Skipping the damaged checkpoint %s: %s. It is kept aside.", path, damage)
        with contextlib.suppress(*storage.ERRORS):
            note = f"Not used, because {damage}. Remove this note to try it again.\n"
            storage.write(path + _NOTE, [note.encode()])

    def require_writable(self) -> None:
        """Refuses a place in which a checkpoint could not be written, or later removed."""
        trial = os.path.join(self.folder, "ckpt-0-0")  # If left behind, it counts as unfinished.

        def write() -> None:
            _remove(trial)
            tf.io.gfile.makedirs(trial)
            storage.write(os.path.join(trial, "tensors-0.index"), [b"\n"])

        try:
            self._remove_unfinished()
            self.making_room(write)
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

        This call's surplus checkpoints are then removed, except those with the `pinned` names.
        """
        self._remove_unfinished()
        stem = f"ckpt-{step:09d}-{epoch:05d}"
        taken = (_NAME.match(name) for name in storage.names_in(self.folder))
        serials = [int(match[3] or 0) for match in taken if match and match[0].startswith(stem)]
        path = os.path.join(self.folder, f"{stem}-{max(serials) + 1}" if serials else stem)
        try:
            self.making_room(lambda: tf.io.gfile.makedirs(path), pinned)
            yield path
        except BaseException:
            _try_to_remove(path)
            raise
        earlier = [old for old in self.owned if not os.path.basename(old).startswith(stem)]
        kept = _ends_of_epochs(earlier) if self.keep is None else earlier[::-1][: self.keep - 1]
        kept += [old for old in _ends_of_epochs(earlier) if _numbers(old)[1] == epoch]
        spare = [
            old for old in self.owned if old not in kept and os.path.basename(old) not in pinned
        ]
        removed = set(filter(_try_to_remove, spare))
        self.owned = [old for old in self.owned if old not in removed] + [path]

    def making_room(self, write: Callable[[], object], pinned: Sequence[str] = ()) -> None:
        """Calls `write`. While the disk is full, removes an older checkpoint and calls it again.

        The newest always stays, and so does each epoch's if the call has asked for that.
        """
        while True:
            try:
                write()
                return
            except storage.ERRORS as error:
                promised = _ends_of_epochs(self.owned) if self.keep is None else []
                spare = [old for old in self.owned[:-1] if old not in promised]
                start_of_epoch = _ends_of_epochs(self.owned)[:1]
                spare.sort(key=lambda old: (os.path.basename(old) in pinned, old in start_of_epoch))
                if not storage.is_full(error) or not spare or not _try_to_remove(spare[0]):
                    raise
            self.owned.remove(spare[0])
            if not self._has_made_room:
                log.warning("The disk is full, so %s keeps fewer checkpoints.", self.folder)
            self._has_made_room = True

    def remove_own(self) -> None:
        self.owned = [path for path in self.owned if not _try_to_remove(path)]

    def _remove_unfinished(self) -> None:
        for path in set(self._candidates()).difference(self.owned):
            if not _is_complete(path):
                _try_to_remove(path)

    def _candidates(self) -> list[str]:
        names = set(storage.names_in(self.folder))
        usable = [name for name in names if _NAME.fullmatch(name) and name + _NOTE not in names]
        return [os.path.join(self.folder, name) for name in sorted(usable, key=_numbers)]

    def _passes(self, path: str, check: Callable[[Reader], str | None]) -> bool:
        if damage := damage_in(lambda: check(self.open(path))):
            self.damage[path] = damage
        return not damage


def is_checkpoint_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def open_checkpoint(path: str) -> Reader:
    is_zip = path.endswith(".zip")
    stored = storage.with_retries(lambda: ZipCheckpoint(path)) if is_zip else FolderCheckpoint(path)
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
    """Returns the damage that `check` reports or runs into, or None."""
    try:
        return storage.with_retries(check)
    except CheckpointError:
        raise
    except DAMAGE as error:
        return storage.cause_of(error)


def _numbers(path: str) -> list[int]:
    """Returns the step, the finished epochs and the serial number in a checkpoint's name."""
    return [*map(int, re.findall(r"\d+", os.path.basename(path))), 0][:3]


def _ends_of_epochs(paths: list[str]) -> list[str]:
    """Given checkpoints oldest first, returns the first after each epoch, newest first."""
    firsts = {_numbers(path)[1]: path for path in reversed(paths)}
    return [path for epoch, path in firsts.items() if epoch]


def _is_complete(path: str) -> bool:
    return path.endswith(".zip") or bool(storage.size_of(os.path.join(path, STATE)))


def _remove(path: str) -> None:
    """Removes `state.json` first, then the bundles. Files that others have put there stay."""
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
