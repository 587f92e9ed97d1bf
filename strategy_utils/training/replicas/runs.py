"""Cutting a replica's run out of any axis of a tensor, and putting it back.

The axis may have several entries for each of the shard's rows. Sizes are Python numbers where the
trace knows them, so that shapes stay static, as a TPU needs.
"""

from collections.abc import Callable

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils.training.planning import sizes
from strategy_utils.training.planning.placements import Division, Length, Rows, Value
from strategy_utils.training.shards import Shard


def own_count(shard: Shard) -> Count:
    """The rows that the replica computes on. One stands in for none, if the whole has any."""
    return shard.count if shard.is_even else tf.minimum(tf.maximum(shard.count, 1), shard.total)


def for_each_row(size: Count, shard: Shard) -> Count:
    """Of the replica's run, which has this size."""
    count = _at_least_one(own_count(shard))
    return size // (
        count if isinstance(count, int) else tf.cast(count, getattr(size, "dtype", tf.int32))
    )


def own_start(shard: Shard) -> Count:
    return shard.start if shard.is_even else tf.where(shard.count > 0, shard.start, 0)


def size_of(x: tf.Tensor, axis: int) -> Count:
    static = x.shape[axis] if x.shape.rank is not None else None
    return tf.shape(x)[axis] if static is None else static


def _at_least_one(count: Count) -> Count:
    return max(count, 1) if isinstance(count, int) else tf.maximum(count, 1)


def _on_axis(x: tf.Tensor, axis: int, size: Count, others: int | None) -> list[Count] | tf.Tensor:
    """A vector with an entry for each axis of `x`. `others` is a number, or None for its size."""
    if x.shape.rank is None:
        return tf.where(
            tf.range(tf.rank(x)) == axis, size, tf.shape(x) if others is None else others
        )
    vector = [size_of(x, i) if others is None else others for i in range(x.shape.rank)]
    vector[axis] = size
    return vector


def cut(whole: tf.Tensor, axis: int, shard: Shard) -> tf.Tensor:
    """An axis that is no multiple of the rows stays whole: it broadcasts, or its op fails."""
    size, total = size_of(whole, axis), _at_least_one(shard.total)
    factor = size // total
    begin, length = own_start(shard) * factor, own_count(shard) * factor
    if isinstance(size, int) and isinstance(total, int):
        if size % total:
            return whole
    else:
        divides = tf.equal(size % total, 0)
        begin, length = tf.where(divides, begin, 0), tf.where(divides, length, size)
    return tf.slice(whole, _on_axis(whole, axis, begin, 0), _on_axis(whole, axis, length, -1))


def placed(own: tf.Tensor, axis: int, shard: Shard) -> tf.Tensor:
    """The run where it stands in the whole, between zeros."""
    length = size_of(own, axis)
    factor = for_each_row(length, shard)
    before, total = own_start(shard) * factor, shard.total * factor
    if shard.is_even and not isinstance(shard.start, int):  # A TPU's replicas share one trace.
        repeated = tf.concat([own] * (shard.total // shard.count), axis)
        is_own = tf.range(total) // length == shard.start // shard.count
        is_own = tf.reshape(is_own, _on_axis(own, axis, -1, 1))
        return tf.where(is_own, repeated, tf.zeros_like(repeated))
    first, last = (
        tf.zeros(_on_axis(own, axis, size, None), own.dtype)
        for size in (before, total - before - length)
    )
    return tf.concat([first, shard.if_any(own), last], axis)


def in_blocks(
    function: Callable[..., tf.Tensor], x: tf.Tensor, rows: Rows, shard: Shard
) -> tf.Tensor:
    """`cut` or `placed`, in each block of the axis."""
    if rows.blocks == 1:
        return function(x, rows.axis, shard)
    return tf.concat(
        [function(block, rows.axis, shard) for block in tf.split(x, rows.blocks, rows.axis)],
        rows.axis,
    )


def resized(
    shape: tf.Tensor, value: Value, index: int, division: Division, old: Count, new: Count
) -> tf.Tensor:
    """`shape`, whose entry `index` is for `old` rows, for `new` rows. `value` is what is known."""

    def rescaled(size: Count) -> Count:
        scaled = size // _at_least_one(old) * new
        if isinstance(size, int):
            return size if size < 0 else scaled
        return tf.where(size < 0, size, scaled)

    known, given = sizes.entries(value), tf.cast(shape, tf.int32)
    if known is None or shape.shape.rank != 1 or shape.shape[0] != len(known):
        is_entry = tf.reshape(tf.range(tf.size(given)) == index, tf.shape(given))
        return tf.cast(tf.where(is_entry, rescaled(given), given), shape.dtype)
    static = tf.get_static_value(shape)
    parts = [
        size if isinstance(size, int) else given[place] if static is None else int(static[place])
        for place, size in enumerate(known)
    ]
    length = known[index]
    if isinstance(length, Length) and length.division is division and length.factor:
        parts[index] = new * length.factor
    else:
        parts[index] = rescaled(parts[index])
    return tf.cast(tf.stack(parts), shape.dtype)
