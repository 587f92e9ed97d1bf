"""Keeps a `CSVLogger`'s file free of repeated rows across a restart."""

import contextlib
import io
import os

import tensorflow as tf

from strategy_utils import storage


def size_of(path: str) -> int | None:
    with contextlib.suppress(*storage.ERRORS):
        return storage.size_of(os.fspath(path))
    return None


def drop_repeated_rows(path: str, separator: str, epoch: int, saved_size: int | None) -> None:
    """Drops what an interrupted run logged after its checkpoint: the last rows, from `epoch` on.

    The file had `saved_size` then. If another call has logged to it since, every row stays.
    """

    def epoch_of(line: bytes) -> int | None:
        first = line.partition(separator.encode())[0]
        return int(first) if first.isdigit() else None

    contents = storage.read(os.fspath(path))
    if saved_size is not None:
        later = map(epoch_of, io.BytesIO(contents[saved_size:]))
        if any(number is not None and number < epoch for number in later):
            return
    lines = io.BytesIO(contents).readlines()
    while lines:
        number = epoch_of(lines[-1])
        if lines[-1].endswith(b"\n") and (number is None or number < epoch):
            break
        lines.pop()
    if (kept := b"".join(lines)) != contents:
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(kept)
