"""Compares variables of which every task has a copy, and sends the chief's value."""

import itertools
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from strategy_utils._compat.types import Variable
from strategy_utils.runtime import variable_io
from strategy_utils.runtime.communicator import Communicator

_COLUMNS = 1024
_SMALL_BYTES = 1 << 20  # Up to here, fetching a value is quicker than the ops that would reduce it.


def checksum(variable: Variable) -> int:
    """Returns a hash of this task's copy of a variable, which depends on the values' order too."""
    value = variable_io.value_of(variable)
    return hash(tuple(map(hash_of, _summary(value))))


def digest_of(variables: list[Variable]) -> Callable[[], int]:
    """Returns a function that hashes this task's copies of them all, in one call of a graph."""
    host = variable_io.own_host()

    def fingerprints() -> tf.Tensor:
        values = map(variable_io.value_of, variables)
        parts = [part for x in values for part in ([x] if "CPU" in x.device else _summary(x))]
        with tf.device(host):
            rows = [tf.reshape(part, [1, -1]) for part in parts if 0 not in list(part.shape)]
            return tf.concat([tf.zeros([0, 8], tf.uint8), *map(tf.fingerprint, rows)], 0)

    compute = tf.function(fingerprints, autograph=False).get_concrete_function()
    return lambda: hash_of(compute())


def _summary(value: tf.Tensor) -> list[tf.Tensor | np.ndarray]:
    """Returns small arrays that change when the value does.

    A large value stays on its device. Its bits are read as a matrix of integers, and only the
    sums of that matrix's rows and columns are fetched. They are exact in any order of addition.
    """
    count, size = value.shape.num_elements(), value.dtype.size
    is_number = value.dtype.is_floating or value.dtype.is_integer
    if not is_number or count is None or count * size <= _SMALL_BYTES:
        return [value]
    per_word = 8 // size
    in_matrix = count - count % (_COLUMNS * per_word)
    with tf.device(value.device):
        flat = tf.reshape(value, [-1])
        words = tf.reshape(flat[:in_matrix], [-1, per_word] if per_word > 1 else [-1])
        matrix = tf.reshape(tf.bitcast(words, tf.int64), [-1, _COLUMNS])
        # On a CPU, TensorFlow sums columns at a tenth of NumPy's speed.
        columns = np.asarray(matrix).sum(0) if "CPU" in value.device else tf.reduce_sum(matrix, 0)
        return [columns, tf.reduce_sum(matrix, 1), flat[in_matrix:]]


def hash_of(value: tf.Tensor | np.ndarray) -> int:
    """Returns a hash of a whole array, computed on the host, which is equal in every process."""
    array = np.asarray(value)
    if array.dtype == object:
        return zlib.crc32(b"\0".join(array.flat))
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def take_chiefs_value(communicator: Communicator, topic: str, variable: Variable) -> float:
    """Overwrites a variable with the chief's value. Every task calls it.

    Returns how far this task's value was from the chief's, as a fraction of the latter's norm.
    """
    start, distance, norm = 0, 0.0, 0.0
    for piece in _chiefs_pieces(communicator, topic, variable):
        if communicator.rank == 0:
            continue
        if piece.dtype.is_floating:
            chiefs = np.asarray(piece, np.float32)
            with np.errstate(all="ignore"):
                gap = np.asarray(_rows_like(piece, variable, start), np.float32) - chiefs
                distance += float(np.vdot(gap, gap))
                norm += float(np.vdot(chiefs, chiefs))
        variable_io.write_piece(variable, start, piece)
        start += len(piece) if piece.shape.rank else 0
    return (distance / max(norm, 1e-30)) ** 0.5


def _chiefs_pieces(
    communicator: Communicator, topic: str, variable: Variable
) -> Iterator[tf.Tensor]:
    pieces = variable_io.read_pieces(variable) if communicator.rank == 0 else iter(())
    while piece := communicator.all_gather_tensors(topic, [*itertools.islice(pieces, 1)])[0]:
        yield piece[0]


def _rows_like(piece: tf.Tensor, variable: Variable, start: int) -> tf.Tensor:
    value = variable_io.value_of(variable)
    with tf.device(value.device):
        return value[start : start + len(piece)] if piece.shape.rank else value
