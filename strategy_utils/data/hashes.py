"""Hashes of data, computed on the host, which are equal in every process."""

import contextlib
import heapq
import itertools
import zlib
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils.data import batches
from strategy_utils.runtime.replicated import hash_of

_HOST = "/device:CPU:0"
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 1 << 16


def of_values(nest: Nest) -> int:
    """Of every value and shape, in their order."""
    found = []
    for part in batches.components(nest):
        is_large = part.dtype != tf.string and part.shape.num_elements() > 1 << 16
        with tf.device(_HOST):
            values = tf.fingerprint(tf.reshape(part, [1, -1])) if is_large else part
        found += [hash_of(values), *part.shape]
    return hash(tuple(found))


def of_rows(parts: Iterable[AnyTensor]) -> np.ndarray:
    """One for each row of tensors that share a first axis."""
    total = np.zeros(1, np.uint64)
    with tf.device(_HOST):
        for part in parts:
            if isinstance(part, (tf.SparseTensor, tf.RaggedTensor)):
                total = total * np.uint64(31) + _of_sparse_rows(part)
            elif part.shape.num_elements():
                total = total * np.uint64(31) + tf.fingerprint(part).numpy().view(np.uint64)[:, 0]
    return total


def _of_sparse_rows(part: tf.SparseTensor | tf.RaggedTensor) -> np.ndarray:
    """From the entries: the dense tensor may be far too large."""
    sparse = part.to_sparse() if isinstance(part, tf.RaggedTensor) else part
    found = np.zeros(int(sparse.dense_shape[0]), np.uint64)
    if len(sparse.indices):
        entries = of_rows([sparse.indices[:, 1:], sparse.values])
        mixed = entries * (entries >> np.uint64(32) | np.uint64(1))
        np.add.at(found, sparse.indices[:, 0].numpy(), mixed)
    return found


def in_any_order(rows: np.ndarray) -> int:
    """Of the hashes of rows. Those of several sets of rows add up, modulo 2**64."""
    return int(np.sum(rows * (rows >> np.uint64(32) | np.uint64(1)), dtype=np.uint64))


def of_examples(read: Iterable[batches.Batch]) -> int:
    """Of the examples in some batches, whichever batch each is in."""
    return sum(in_any_order(of_rows(batches.leaves(batch))) for batch in read) % 2**64


def of_files(paths: list[bytes]) -> tuple[list[bytes], int]:
    """The paths without the folder that they share, and a hash of a sample of the files.

    It covers their sizes and first bytes. Asking for every file would take hours in a bucket.
    Strings of which the sample names no file are returned as they are.
    """
    first, last = min(paths).split(b"/")[:-1], max(paths).split(b"/")[:-1]
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    folder = b"/".join(part for part, _ in shared)
    names = [path[len(folder) :] for path in paths]
    found = []
    for name in heapq.nsmallest(_SAMPLED_FILES, set(names), key=zlib.crc32):
        with contextlib.suppress(tf.errors.OpError, ValueError):
            path = (folder + name).decode()
            with tf.io.gfile.GFile(path, "rb") as file:
                found += [file.size(), zlib.crc32(file.read(_SAMPLED_BYTES))]
    return (names if found else paths), hash(tuple(found))
