"""Finds and opens the files that a user names, local or remote, gzipped or not."""

import contextlib
import dataclasses
import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import IO, Any, TypeAlias, TypeGuard, cast

from strategy_utils.errors import InputError
from strategy_utils.logs import log

Path = str | os.PathLike[str]
DataFrame = Any  # Of polars or pandas.
Input: TypeAlias = "Path | DataFrame"  # A path may be several globs, separated by commas.

# What Spark, Hadoop and file managers leave beside the data.
_NOT_DATA = re.compile(
    r"\..+|_SUCCESS|_(committed|started)_.*|_(common_|spark_)?metadata|_temporary"
)
_HEAD_BYTES = 262  # Up to the mark of a tar archive.
_PACKINGS = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"[^\n]{99}\x00.{157}ustar": "a tar archive",
}
# With the byte of extra flags, which tells it from a TFRecord whose length begins the same.
_GZIP_HEADER = re.compile(rb"\x1f\x8b\x08.{5}[\x00\x02\x04]", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class InputFile:
    """Holds an open file. `stream` gives its bytes decompressed, and `head` the first few."""

    path: str
    stream: IO[bytes]
    head: bytes
    gzipped: bool

    @property
    def is_tfrecord(self) -> bool:
        """Returns whether the file starts with a record's length: 8 bytes, the last four 0."""
        return self.head[4:8] == bytes(4) and not self.packing

    @property
    def packing(self) -> str | None:
        """Returns words for the file's archive or compression, other than gzip, or None."""
        kinds = (kind for mark, kind in _PACKINGS.items() if re.match(mark, self.head, re.DOTALL))
        return next(kinds, None)


def is_pattern(source: object) -> TypeGuard[Path]:
    """Returns whether an input names files, rather than being a DataFrame."""
    return isinstance(source, (str, os.PathLike))


def find_files(patterns: str) -> list[str]:
    """Returns the data files of comma-separated globs and folders, in order, each one's sorted."""
    paths: dict[str, str] = {}
    for pattern in [patterns] if _is_local_file(patterns) else patterns.split(","):
        if pattern := os.path.expanduser(pattern.strip()):
            for path in _match(pattern):
                identity = path if _has_scheme(path) else os.path.realpath(path)
                if identity in paths:
                    log.warning("%s is named more than once, and is read once.", path)
                paths.setdefault(identity, path)
    if not paths:
        raise InputError(f"The input pattern {patterns!r} is empty. Give a file name or a glob.")
    side_files = {name for path in paths.values() for name in side_file_names(path)}
    return [path for path in paths.values() if path not in side_files]


def side_file_names(path: str, *suffixes: str) -> list[str]:
    """Returns the paths that side files of `path` may have, by default those of every kind."""
    stems = dict.fromkeys([path, path.removesuffix(".gz")])
    suffixes = suffixes or (".query", ".group", ".weight", ".position")
    return [stem + suffix + end for suffix in suffixes for stem in stems for end in ("", ".gz")]


def side_file(path: str, *suffixes: str) -> str | None:
    """Returns the first side file of `path` that exists with one of `suffixes`, or None."""
    return next(filter(exists, side_file_names(path, *suffixes)), None)


def exists(path: str) -> bool:
    if _has_scheme(path):
        with _reading(path):
            return _remote(lambda gfile: gfile.exists(path))
    return os.path.exists(path)


@contextlib.contextmanager
def open_input(path: str) -> Iterator[InputFile]:
    """Opens `path`. A failure to open or to read it is an `InputError`."""
    with _reading(path), contextlib.ExitStack() as stack:
        raw = _RemoteFile(path) if _has_scheme(path) else io.FileIO(path)
        file = stack.enter_context(io.BufferedReader(raw))
        head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        if not _GZIP_HEADER.match(head):
            yield InputFile(path, file, head, gzipped=False)
        else:
            inner = stack.enter_context(gzip.GzipFile(fileobj=file))
            head = inner.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            yield InputFile(path, cast(IO[bytes], inner), head, gzipped=True)


def _has_scheme(path: str) -> bool:
    return "://" in path


def _is_local_file(path: str) -> bool:
    return not _has_scheme(path) and os.path.isfile(path)


def _match(pattern: str) -> list[str]:
    if _has_scheme(pattern):
        with _reading(pattern):
            paths = _remote(lambda gfile: gfile.glob(pattern))
    else:
        paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    named = set(pattern.split("/"))
    files = {
        file
        for path in paths
        for file in _files_in(path)
        if not any(map(_NOT_DATA.fullmatch, set(file.split("/")) - named))
    }
    if not files:
        raise InputError(f"No file matches {pattern!r}. Check the path.")
    return sorted(files)


def _files_in(path: str) -> list[str]:
    """Returns every file below a folder, or else `path` itself."""
    with _reading(path):
        if _has_scheme(path) and _remote(lambda gfile: gfile.isdir(path)):
            tree = _remote(lambda gfile: list(gfile.walk(path)))
        elif os.path.isdir(path):
            tree = os.walk(path, onerror=_raise, followlinks=True)
        else:
            return [path]
        return [os.path.join(folder, name) for folder, _, names in tree for name in names]


def _raise(error: OSError) -> None:
    raise error


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is cut short or corrupt ({error}).") from None
    except UnicodeError as error:
        raise InputError(f"{path} is cut short, or is not text ({error}).") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def _remote(operation: Callable[[ModuleType], Any]) -> Any:
    """Applies `operation` to `tf.io.gfile`, and raises its errors as `OSError`."""
    import tensorflow as tf

    try:
        return operation(tf.io.gfile)
    except tf.errors.OpError as error:
        raise OSError(error.message) from None


class _RemoteFile(io.RawIOBase):
    """Gives a `GFile` the interface that Python's buffers and decoders expect."""

    def __init__(self, path: str) -> None:
        self._file = _remote(lambda gfile: gfile.GFile(path, "rb"))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        _remote(lambda _: self._file.seek(offset, whence))
        return self._file.tell()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = _remote(lambda _: self._file.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)
