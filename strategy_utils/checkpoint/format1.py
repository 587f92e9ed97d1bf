"""Reads format 1: a zip of `state.json` and one `.npy` file for each array."""

import contextlib
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import tensorflow as tf

from strategy_utils.runtime import variable_io

DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OverflowError,
    NotImplementedError,
    RuntimeError,
)


class ZipCheckpoint:
    def __init__(self, path: str) -> None:
        self.path = path
        with self._entry("state.json") as entry:
            self.state: dict[str, Any] = json.load(entry)

    def damage_in_state(self) -> str | None:
        """Returns None, since the zip's checksum was verified when the state was read."""
        return None

    def damage_in_arrays(self) -> str | None:
        """Reads every byte, and returns any damage. Format 1 may hold weights that are NaN."""
        with tf.io.gfile.GFile(self.path, "rb") as file, zipfile.ZipFile(file) as archive:
            if archive.testzip():
                return "a checksum does not match"
        for place in self.state["model"]["trainable weights"]:
            for piece in self.pieces(self.state["weights"][place]["__array__"]):
                if not np.all(np.asarray(piece) < np.inf):
                    return "its weights are not finite"
        return None

    def pieces(self, number: int) -> Iterator[tf.Tensor]:
        with self._entry(f"{number}.npy") as entry:
            np.lib.format.read_magic(entry)
            shape, by_columns, dtype = np.lib.format.read_array_header_1_0(entry)
            if by_columns or not shape or not shape[0] or dtype.kind == "S":
                yield tf.constant(self.array(number))
                return
            rows = variable_io.rows_per_piece(list(shape), tf.as_dtype(dtype))
            for start in range(0, shape[0], rows):
                piece_shape = (min(rows, shape[0] - start), *shape[1:])
                data = entry.read(math.prod(piece_shape) * dtype.itemsize)
                yield tf.constant(np.frombuffer(data, dtype).reshape(piece_shape))

    def array(self, number: int) -> np.ndarray:
        with self._entry(f"{number}.npy") as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)

    def close(self) -> None:
        """Does nothing, since no array is kept in memory."""

    @contextlib.contextmanager
    def _entry(self, name: str) -> Iterator[IO[bytes]]:
        with (
            tf.io.gfile.GFile(self.path, "rb") as file,
            zipfile.ZipFile(file) as archive,
            archive.open(name) as entry,
        ):
            yield entry
