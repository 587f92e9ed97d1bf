"""Reads and writes a variable piece by piece, so that no task needs room for a second copy."""

import math
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.types import Variable
from strategy_utils._patches.virtual_variable import VirtualVariable

# From this size up, glibc gives a freed block back to the system. Smaller ones fragment its heap.
PIECE_BYTES = 32 << 20
_HOST = "/device:CPU:0"


def size_in_bytes(variable: Variable) -> int:
    shards = distribute.partitions_of(variable)
    return sum(math.prod(_shape(shard)) for shard in shards) * tf.as_dtype(variable.dtype).size


def rows_per_piece(shape: list[int], dtype: tf.DType) -> int:
    return math.ceil(PIECE_BYTES / max(1, math.prod(shape[1:]) * dtype.size))


def read_pieces(variable: Variable) -> Iterator[tf.Tensor]:
    """Yields blocks of rows on this task's CPU, which keep their values if the variable changes."""
    if isinstance(variable, VirtualVariable):
        yield from variable.read_pieces()
        return
    for shard in distribute.partitions_of(variable):  # Keras 2 may have partitioned it.
        value, shape = value_of(shard), _shape(shard)
        rows = rows_per_piece(shape, value.dtype)
        for start in range(0, max(shape[0], 1), rows) if shape else [0]:
            with tf.device(value.device):
                piece = value[start : start + rows] if shape and shape[0] > rows else value
            with tf.device(own_host()):
                piece = tf.identity(piece)
            yield piece


def write_piece(variable: Variable, start: int, piece: tf.Tensor) -> None:
    """Sets the rows from `start` on, in each of this task's copies."""
    piece = tf.cast(piece, variable.dtype) if piece.dtype != variable.dtype else piece
    if isinstance(variable, VirtualVariable):
        variable.write_piece(start, piece)
    elif len(shards := distribute.partitions_of(variable)) > 1:
        for shard in shards:
            low, high = max(-start, 0), min(shard.shape[0] - start, len(piece))
            if low < high:
                write_piece(shard, start + low, piece[low:high])
            start -= shard.shape[0]
    else:
        for copy in distribute.copies_of(variable):
            if not piece.shape.rank or copy.shape[0] in (None, len(piece)):
                copy.assign(piece)
                continue
            with tf.device(copy.device):
                tf.raw_ops.ResourceStridedSliceAssign(
                    ref=copy.handle,
                    begin=[start],
                    end=[start + len(piece)],
                    strides=[1],
                    value=piece,
                )
                tf.raw_ops.DisableCopyOnRead(resource=copy.handle)  # The op above turned it on.


def magnitude(variable: Variable) -> float:
    """Returns the sum of squares, computed on the device. Any NaN or infinity shows in it."""
    total = 0.0
    for shard in distribute.partitions_of(variable):
        value = value_of(shard)
        with tf.device(value.device):
            is_wide = value.dtype in (tf.float32, tf.float64)
            total += 2 * float(tf.nn.l2_loss(value if is_wide else tf.cast(value, tf.float32)))
    return total


def value_of(variable: Variable) -> tf.Tensor:
    """Returns the value of this task's first copy, on its device."""
    copy = distribute.copies_of(variable)[0]
    with tf.device(copy.device):
        if tf.DeviceSpec.from_string(copy.device).device_type == "TPU":
            return copy.read_value()
        return distribute.read_without_copy(copy)


def _shape(variable: Variable) -> list[int]:
    is_static = variable.shape.is_fully_defined()
    return variable.shape.as_list() if is_static else value_of(variable).shape.as_list()


def own_host() -> str:
    with tf.device(None), tf.device(_HOST):
        return tf.constant(0).device
