"""What the partitioner needs of a group of devices, and the collectives that it builds on that."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils.partition.row_range import RowRange, neutral

_MOST_AXES = 32


class Collectives(Protocol):
    """A group of `size` replicas, as replica `index` sees it. All make the same calls in order.

    Attributes:
        is_tpu: Whether the replicas share one trace, and can only sum.
        bucket_values: How many values should travel together.
    """

    index: Count
    size: int

    @property
    def is_tpu(self) -> bool: ...

    @property
    def bucket_values(self) -> int: ...

    def carrier(self, dtype: tf.DType) -> tf.DType:
        """Returns the type in which values of this type travel."""

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns the sum of the replicas' vectors, which have one size."""

    def gather(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns a matrix whose row `i` is the vector of replica `i`."""

    def in_background(self) -> "Collectives":
        """Returns the group for collectives that the usual ones need not wait for."""


def all_reduce(group: Collectives, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns each tensor's sum over the replicas, with one collective for each carrier type."""
    sums = list(tensors)
    if group.size == 1:
        return sums
    for carrier in dict.fromkeys(group.carrier(x.dtype) for x in tensors):
        together = {i: x for i, x in enumerate(tensors) if group.carrier(x.dtype) == carrier}
        flat = [tf.cast(_as_vector(x), carrier) for x in together.values()]
        fused, start = group.sum(tf.concat(flat, 0)), 0
        for i, x in together.items():
            is_static = x.shape.is_fully_defined()
            size = x.shape.num_elements() if is_static else tf.size(x)
            part = fused if len(together) == 1 else tf.slice(fused, [start], [size])
            part = tf.reshape(tf.cast(part, x.dtype), x.shape if is_static else tf.shape(x))
            sums[i], start = part if is_static else tf.ensure_shape(part, x.shape), start + size
    return sums


def _as_vector(x: tf.Tensor) -> tf.Tensor:
    return x if x.shape.rank == 1 else tf.reshape(x, [-1])


def in_own_slot(group: Collectives, value: tf.Tensor) -> tf.Tensor:
    """Returns a tensor whose sum over the replicas has each one's `value`, one after another."""
    return RowRange(group.index, 1, group.size).place(value[None])


def broadcast(
    group: Collectives, value: tf.Tensor | None, dtype: tf.DType, shape: tf.TensorShape
) -> tf.Tensor:
    """Returns replica 0's `value`, of any type and shape. The others may give None."""
    if group.size == 1:
        return value
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        text = tf.constant("") if value is None else tf.io.serialize_tensor(value)
        codes, length = strings_as_numbers(text)
        codes = broadcast(group, codes[:length], tf.int32, tf.TensorShape([None]))
        return tf.io.parse_tensor(numbers_as_strings(codes, tf.size(codes)), dtype)

    def from_first(x: tf.Tensor) -> tf.Tensor:
        return all_reduce(group, [tf.where(group.index == 0, x, neutral([], x.dtype))])[0]

    if shape.is_fully_defined():
        return from_first(tf.zeros(shape, dtype) if value is None else tf.reshape(value, shape))
    value = tf.zeros([0], dtype) if value is None else value
    header = tf.concat([[tf.rank(value)], tf.shape(value), [0] * _MOST_AXES], 0)[: _MOST_AXES + 1]
    header = from_first(tf.reshape(header, [_MOST_AXES + 1]))
    sizes = header[1 : 1 + header[0]]
    flat = tf.reshape(value, [-1]) if group.index == 0 else tf.zeros([tf.reduce_prod(sizes)], dtype)
    return tf.reshape(from_first(tf.compat.v1.placeholder_with_default(flat, [None])), sizes)


def strings_as_numbers(strings: tf.Tensor, width: Count | None = None) -> list[tf.Tensor]:
    """Returns the bytes of each string along a new last axis, and the strings' lengths."""
    lengths = tf.strings.length(strings)
    width = tf.maximum(tf.reduce_max(lengths) if width is None else width, 1)
    return [tf.cast(tf.io.decode_raw(strings, tf.uint8, fixed_length=width), tf.int32), lengths]


def numbers_as_strings(codes: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns the strings whose bytes and lengths `strings_as_numbers` has given."""
    letters = tf.gather([bytes([code]) for code in range(256)], codes)
    return tf.strings.substr(tf.strings.reduce_join(letters, -1), 0 * lengths, lengths)
