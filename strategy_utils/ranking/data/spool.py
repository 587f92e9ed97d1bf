"""Provides temporary files for data that need not fit in memory."""

import itertools
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strategy_utils.errors import StrategyUtilsError

_ROWS_AT_ONCE = 1 << 14


class Spool:
    """Stores bytes in a file with no name, which goes when the process does.

    Reads are positional, so threads can share it, and are copied rather than mapped, so they do
    not add to resident memory.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self.size = 0

    def write(self, array: np.ndarray, offset: int | None = None) -> None:
        """Writes a contiguous array at a byte offset, or at the end."""
        offset = self.size if offset is None else offset
        data = array.reshape(-1).view(np.uint8)
        try:
            while data.size:
                written = os.pwrite(self._file.fileno(), data.data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            raise StrategyUtilsError(
                f"The parsed data cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "It takes 8 bytes for each feature of each document. Set TMPDIR to a larger disk."
            ) from None
        self.size = max(self.size, offset)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def read_into(self, array: np.ndarray, offset: int) -> np.ndarray:
        """Fills a contiguous array from a byte offset, and returns it."""
        data = array.reshape(-1).view(np.uint8).data
        while data:
            if not (count := os.preadv(self._file.fileno(), [data], offset)):
                raise EOFError(f"The temporary file ends at byte {offset}.")
            data, offset = data[count:], offset + count
        return array


class RaggedSpool:
    """Stores a string of bytes for each row, with both the data and its index on disk."""

    def __init__(self) -> None:
        self._data, self._offsets = Spool(), Spool()
        self._offsets.write(np.zeros(1, np.int64))

    def __len__(self) -> int:
        return self._offsets.size // 8 - 1

    def write(self, values: np.ndarray, lengths: ArrayLike) -> None:
        """Appends rows of `lengths` items each, from a contiguous array."""
        self._offsets.write(self._data.size + np.cumsum(lengths, dtype=np.int64) * values.itemsize)
        self._data.write(values)

    def extend(self, rows: Sequence[bytes]) -> None:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        self.write(np.frombuffer(b"".join(rows), np.uint8), lengths)

    def strings(self, start: int, count: int) -> list[bytes]:
        """Returns `count` consecutive rows."""
        data, offsets = self._read(start, count)
        joined = data.tobytes()
        return [joined[low:high] for low, high in itertools.pairwise(offsets.tolist())]

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self.strings(start, min(_ROWS_AT_ONCE, len(self) - start))

    def take(self, rows: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
        """Returns the items of `rows`, end to end, and each row's count. It reads runs at once."""
        breaks = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        runs = [self._read(int(rows[low]), high - low) for low, high in itertools.pairwise(breaks)]
        values = np.concatenate([data for data, _ in runs]).view(dtype)
        return values, np.concatenate([ends[1:] - ends[:-1] for _, ends in runs]) // values.itemsize

    def offsets(self) -> np.ndarray:
        """Returns the byte at which each row starts, and at which the last ends."""
        return self._offsets.read_into(np.empty(len(self) + 1, np.int64), 0)

    def select(self, kept: np.ndarray) -> "RaggedSpool":
        result = RaggedSpool()
        for start in range(0, len(kept), _ROWS_AT_ONCE):
            mask = kept[start : start + _ROWS_AT_ONCE]
            data, offsets = self._read(start, len(mask))
            lengths = np.diff(offsets)
            result.write(data[np.repeat(mask, lengths)], lengths[mask])
        return result

    def reorder(self, order: np.ndarray) -> "RaggedSpool":
        if not self._data.size:
            return self
        offsets, result = self.offsets(), RaggedSpool()
        for start in range(0, len(order), _ROWS_AT_ONCE):
            rows = order[start : start + _ROWS_AT_ONCE]
            places = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
            result.extend([self._data.read(low, high - low) for low, high in places])
        return result

    def _read(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        offsets = self._offsets.read_into(np.empty(count + 1, np.int64), 8 * start)
        data = self._data.read_into(np.empty(offsets[-1] - offsets[0], np.uint8), int(offsets[0]))
        return data, offsets - offsets[0]
