"""The outputs of `predict`'s steps, joined as they come, so that they are in memory only once."""

import collections
import mmap

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils.data import batches

_BYTES_PER_CALL = 4 << 20  # A call's outputs are copied several times on their way here.
_BYTES_PER_BLOCK = 1 << 20


def steps_per_call(outputs: Nest) -> int:
    """Returns how many steps with such outputs a call may take."""
    return max(1, _BYTES_PER_CALL // max(1, batches.size_in_bytes(outputs)))


class Predictions:
    """Joins the outputs of `predict`'s steps as they are added."""

    def __init__(self) -> None:
        self._columns: Nest = None
        self._steps = 1

    def add(self, outputs: Nest) -> None:
        if self._columns is None:
            self._columns = batches.map_parts(lambda _: _Column(), outputs)
        batches.map_parts(_Column.add, self._columns, outputs)
        self._steps = steps_per_call(outputs)

    def steps_per_call(self) -> int:
        return self._steps

    def result(self) -> Nest:
        """Returns arrays, or ragged or sparse tensors where the outputs need them."""
        return batches.map_parts(_Column.result, self._columns)


class _Column:
    """Collects one output. Numbers of one width are kept as rows; the rest is joined at the end."""

    def __init__(self) -> None:
        self._rows: _Rows | None = None
        self._rest: list[AnyTensor] = []

    def add(self, part: AnyTensor) -> None:
        is_dense = isinstance(part, tf.Tensor) and part.dtype != tf.string and part.shape.rank
        if self._rest or not is_dense or (self._rows and part.shape[1:] != self._rows.row_shape):
            self._rest.append(part)
        elif self._rows:
            self._rows.add(part.numpy())
        else:
            self._rows = _Rows(part.numpy())

    def result(self) -> np.ndarray | AnyTensor:
        array = self._rows.take_all() if self._rows else None
        if not self._rest:
            return array
        with tf.device("/device:CPU:0"):
            first = [] if array is None else [tf.constant(array)]
            joined = batches.concatenate(first + self._rest)
        return joined.numpy() if isinstance(joined, tf.Tensor) else joined


class _Rows:
    """Holds rows in blocks that return to the system one by one, as they are joined.

    The blocks are mapped from the system, because the allocator may keep what is freed. For the
    same reason, an array that grows in place can leave a whole copy of itself behind.
    """

    def __init__(self, first: np.ndarray) -> None:
        self.row_shape, self._dtype = first.shape[1:], first.dtype
        self._blocks: collections.deque[np.ndarray] = collections.deque()
        self._latest: list[np.ndarray] = []
        self._latest_bytes = 0
        self.add(first)

    def add(self, rows: np.ndarray) -> None:
        self._latest.append(rows)
        self._latest_bytes += rows.nbytes
        if self._latest_bytes >= _BYTES_PER_BLOCK:
            memory = mmap.mmap(-1, self._latest_bytes, access=mmap.ACCESS_COPY)
            block = np.frombuffer(memory, self._dtype).reshape(-1, *self.row_shape)
            self._blocks.append(np.concatenate(self._latest, out=block))
            self._latest, self._latest_bytes = [], 0

    def take_all(self) -> np.ndarray:
        """Returns the rows as one array, and holds none afterwards."""
        self._blocks.extend(self._latest)
        self._latest, self._latest_bytes = [], 0
        joined = np.empty((sum(map(len, self._blocks)), *self.row_shape), self._dtype)
        start = 0
        while self._blocks:
            block = self._blocks.popleft()
            joined[start : start + len(block)] = block
            start += len(block)
        return joined
