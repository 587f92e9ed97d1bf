"""The outputs of `predict`'s steps, joined as they come, so that they are in memory only once."""

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils.data import batches

_BYTES_PER_CALL = 4 << 20  # A call's outputs are copied several times on their way here.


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
    """Collects one output. Numbers of one width go into an array; the rest is joined at the end."""

    def __init__(self) -> None:
        self._array: np.ndarray | None = None
        self._rest: list[AnyTensor] = []

    def add(self, part: AnyTensor) -> None:
        is_dense = isinstance(part, tf.Tensor) and part.dtype != tf.string and part.shape.rank
        array = self._array
        if self._rest or not is_dense or (array is not None and part.shape[1:] != array.shape[1:]):
            self._rest.append(part)
        elif array is None:
            self._array = np.array(part.numpy())
        else:
            start = len(array)
            # The allocator extends a large block, or moves its pages, without copying it.
            array.resize((start + len(part), *array.shape[1:]), refcheck=False)
            array[start:] = part.numpy()

    def result(self) -> np.ndarray | AnyTensor:
        if not self._rest:
            return self._array
        with tf.device("/device:CPU:0"):
            first = [] if self._array is None else [tf.constant(self._array)]
            joined = batches.concatenate(first + self._rest)
        return joined.numpy() if isinstance(joined, tf.Tensor) else joined
