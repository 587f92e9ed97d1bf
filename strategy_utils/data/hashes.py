"""Hashes of data, computed on the host, which are equal in every process."""

import hashlib
import heapq
import itertools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils.data import batches
from strategy_utils.runtime.replicated import hash_of

_HOST = "/device:CPU:0"
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 1 << 16


def of_values(nest: Nest) -> int:
    """Returns a hash of every value and shape in `nest`, in their order."""
    terms = []
    for part in batches.components(nest):
        is_large = part.dtype != tf.string and part.shape.num_elements() > 1 << 16
        with tf.device(_HOST):
            values = tf.fingerprint(tf.reshape(part, [1, -1])) if is_large else part
        terms += [hash_of(values), *part.shape]
    return hash(tuple(terms))


def of_rows(parts: Iterable[AnyTensor]) -> np.ndarray:
    """Returns a hash for each row of tensors that share a first axis."""
    total = np.zeros(1, np.uint64)
    with tf.device(_HOST):
        for part in parts:
            if isinstance(part, (tf.SparseTensor, tf.RaggedTensor)):
                total = total * np.uint64(31) + _of_sparse_rows(part)
            elif part.shape.num_elements():
                total = total * np.uint64(31) + tf.fingerprint(part).numpy().view(np.uint64)[:, 0]
    return total


def _of_sparse_rows(part: tf.SparseTensor | tf.RaggedTensor) -> np.ndarray:
    """Hashes each row from its entries, since the dense tensor may be far too large."""
    sparse = part.to_sparse() if isinstance(part, tf.RaggedTensor) else part
    by_row = np.zeros(int(sparse.dense_shape[0]), np.uint64)
    if len(sparse.indices):
        entries = of_rows([sparse.indices[:, 1:], sparse.values])
        mixed = entries * (entries >> np.uint64(32) | np.uint64(1))
        np.add.at(by_row, sparse.indices[:, 0].numpy(), mixed)
    return by_row


def in_any_order(rows: np.ndarray) -> int:
    """Joins hashes of rows in any order. The results for several sets add up, modulo 2**64."""
    return int(np.sum(rows * (rows >> np.uint64(32) | np.uint64(1)), dtype=np.uint64))


def in_order(rows: np.ndarray) -> int:
    """Joins hashes of rows into one that depends on their order."""
    return int.from_bytes(hashlib.blake2b(rows.tobytes(), digest_size=7).digest())


def short(value: Any) -> str:
    """Returns a hash of a value's `repr`, as text."""
    return f"{zlib.crc32(repr(value).encode()):08x}"


def of_examples(read: Iterable[batches.Batch]) -> int:
    """Returns a hash of the examples in some batches, whichever batch each is in."""
    return sum(in_any_order(of_rows(batches.leaves(batch))) for batch in read) % 2**64


class Files(NamedTuple):
    """Describes strings that may be paths by a sample, since opening all could take hours.

    Attributes:
        names: The paths without the folder that they share, or as they are if none names a file.
        folder: That folder.
        sample: What `of_file` gives for up to 16 of them, by a hash of the name.
    """

    names: list[bytes]
    folder: bytes
    sample: dict[str, list[int]]

    @classmethod
    def of(cls, paths: list[bytes]) -> "Files":
        pairs = zip(min(paths).split(b"/")[:-1], max(paths).split(b"/")[:-1], strict=False)
        folder = b"/".join(a for a, _ in itertools.takewhile(lambda x: x[0] == x[1], pairs))
        names = [path[len(folder) :] for path in paths]
        chosen = heapq.nsmallest(_SAMPLED_FILES, set(names), key=zlib.crc32)
        sample = {_of_name(name): held for name in chosen if (held := of_file(folder + name))}
        return cls(names, folder, sample) if sample else cls(paths, b"", {})

    def digest(self) -> int:
        """Returns a hash of the sample."""
        return hash(tuple(itertools.chain(*self.sample.values())))

    def by_hash(self) -> dict[str, bytes]:
        """Returns each path, by the hash that `sample` has for its name."""
        return {_of_name(name): self.folder + name for name in self.names}


def of_file(path: bytes) -> list[int] | None:
    """Returns a file's size and a hash of its first bytes, or None if there is no such file."""
    try:
        with tf.io.gfile.GFile(path.decode(), "rb") as file:
            return [file.size(), zlib.crc32(file.read(_SAMPLED_BYTES))]
    except (tf.errors.OpError, ValueError):
        return None


def _of_name(name: bytes) -> str:
    return hashlib.blake2b(name, digest_size=8).hexdigest()
