"""Writes and reads formats 2 to 4: a folder of `state.json` and TensorFlow's tensor bundles.

`{"__array__": N}` in the JSON stands for an array, and `arrays[N]` lists the bundles that hold its
runs of rows, as the tensors `N/0`, `N/1` and so on. From format 3 on, it lists each file's size.
"""

import collections
import functools
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils import storage
from strategy_utils.runtime import variable_io

FORMAT_VERSION = 4
STATE = "state.json"  # It is written last, so a folder without it is not a checkpoint yet.
HELD_BYTES = 400_000_000  # Up to this size, the chief may hold a copy of a whole state.


class BundleWriter:
    """Writes a checkpoint's folder, with no more than about two pieces in memory at a time."""

    def __init__(self, folder: str, making_room: Callable[[Callable[[], object]], None]) -> None:
        """Prepares to write. `making_room(write)` calls `write`, and retries on a full disk."""
        self._folder, self._count, self._making_room = folder, 0, making_room
        self._arrays: list[dict[str, Any]] = []
        self._sizes: dict[str, int] = {}
        self._held: dict[str, tf.Tensor] = {}
        self._bytes = 0

    def add(self, pieces: Iterable[tf.Tensor], **notes: Any) -> None:
        """Appends an array, given as consecutive blocks of rows. `notes` go into its JSON entry."""
        entry: dict[str, Any] = {"bundles": [], **notes}
        for piece in pieces:
            self._held[f"{len(self._arrays)}/{len(entry['bundles'])}"] = piece
            entry["bundles"].append(self._count)
            entry["dtype"] = piece.dtype.name
            self._bytes += piece.shape.num_elements() * piece.dtype.size
            if self._bytes >= variable_io.PIECE_BYTES:
                self._flush()
        self._arrays.append(entry)

    def add_numpy(self, array: np.ndarray) -> None:
        """Appends a NumPy array as raw bytes, since TensorFlow lacks some of NumPy's types."""
        array = array.astype(bytes) if array.dtype == object else array
        array = array.astype(np.float32) if array.dtype.kind == "V" else array  # Such as bfloat16.
        data, step = array.reshape(-1).view(np.uint8), variable_io.PIECE_BYTES
        pieces = (tf.constant(data[at : at + step]) for at in range(0, len(data) or 1, step))
        self.add(pieces, numpy=[array.dtype.str, array.shape])

    def finish(self, state: dict[str, Any]) -> None:
        """Writes `state.json`, which makes the folder a checkpoint."""
        self._flush()
        state = {"format_version": FORMAT_VERSION, **state}
        state |= {"arrays": self._arrays, "files": self._sizes}
        text = json.dumps({**state, "checksum": _checksum(state)})
        self._write(STATE, functools.partial(storage.write, chunks=[text.encode()]))

    def _flush(self) -> None:
        """Writes a bundle by way of a local folder, since TensorFlow renames what it writes."""
        if not self._held:
            return
        with tempfile.TemporaryDirectory(prefix="strategy_utils-") as local:
            save = functools.partial(
                tf.raw_ops.SaveV2,
                prefix=os.path.join(local, f"tensors-{self._count}"),
                tensor_names=list(self._held),
                shape_and_slices=[""] * len(self._held),
                tensors=list(self._held.values()),
            )
            with tf.device(next(iter(self._held.values())).device):
                if storage.are_on_one_disk(local, self._folder):
                    self._making_room(save)
                else:
                    save()
            for file in list(os.scandir(local)):
                self._sizes[file.name] = file.stat().st_size
                self._write(file.name, functools.partial(storage.copy, file.path))
        self._held, self._bytes, self._count = {}, 0, self._count + 1

    def _write(self, name: str, write: Callable[[str], None]) -> None:
        path = os.path.join(self._folder, name)

        def whole_or_nothing() -> None:
            try:
                write(path)
            except storage.ERRORS:
                storage.remove(path)
                raise

        self._making_room(whole_or_nothing)


class FolderCheckpoint:
    """Reads a checkpoint by whole bundles, since object stores read far ahead in each open file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.state: dict[str, Any] = json.loads(storage.read(os.path.join(path, STATE)))
        self._held: dict[int, dict[str, tf.Tensor]] = {}

    def damage_in_state(self) -> str | None:
        rest = {key: value for key, value in self.state.items() if key != "checksum"}
        return None if self.state["checksum"] == _checksum(rest) else "a checksum does not match"

    def damage_in_arrays(self) -> str | None:
        """Returns what is wrong with the arrays' files, or None.

        A small state is read, which checks every byte, and is kept for `pieces`. Of a large one
        only the files' sizes are checked now, and the bytes when `pieces` reads them.
        """
        bundles, total = self._contents(), 0
        for bundle in bundles:
            for name in (f"tensors-{bundle}.index", f"tensors-{bundle}.data-00000-of-00001"):
                size = storage.size_of(os.path.join(self.path, name))
                if size is None or size != self.state.get("files", {}).get(name, size):
                    return f"{name} is missing or cut short"
                total += size
        if total < HELD_BYTES:
            self._held = {bundle: self._read(bundle, types) for bundle, types in bundles.items()}
        return None

    def pieces(self, number: int) -> Iterator[tf.Tensor]:
        for place, bundle in enumerate(self.state["arrays"][number]["bundles"]):
            if bundle not in self._held:
                self._held.clear()
                self._held[bundle] = self._read(bundle, self._contents()[bundle])
            yield self._held[bundle][f"{number}/{place}"]

    def array(self, number: int) -> np.ndarray:
        dtype, shape = self.state["arrays"][number]["numpy"]
        array = np.empty(shape, dtype)
        data, at = array.reshape(-1).view(np.uint8), 0
        for piece in self.pieces(number):
            data[at : at + len(piece)], at = piece, at + len(piece)
        return array

    def close(self) -> None:
        """Frees the bundles that have been read."""
        self._held = {}

    def _contents(self) -> dict[int, dict[str, str]]:
        """Returns the dtype of each tensor in each bundle."""
        dtypes: dict[int, dict[str, str]] = collections.defaultdict(dict)
        for number, entry in enumerate(self.state["arrays"]):
            for place, bundle in enumerate(entry["bundles"]):
                dtypes[bundle][f"{number}/{place}"] = entry["dtype"]
        return dtypes

    def _read(self, bundle: int, types: dict[str, str]) -> dict[str, tf.Tensor]:
        def restore() -> list[tf.Tensor]:
            return tf.raw_ops.RestoreV2(
                prefix=os.path.join(self.path, f"tensors-{bundle}"),
                tensor_names=list(types),
                shape_and_slices=[""] * len(types),
                dtypes=list(map(tf.as_dtype, types.values())),
            )

        with tf.device(variable_io.own_host()):
            return dict(zip(types, storage.with_retries(restore), strict=True))


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())
