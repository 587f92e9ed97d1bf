"""Batches of any shapes, packed into a few tensors for one call on a remote worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.types import DataIterator, Spec
from strategy_utils.data import batches

_MAX_BYTES = 32 << 20
_MAX_RANK = 16


class PackedBatches(NamedTuple):
    """Values keep their types: as serialised strings they would be copied several times more.

    Attributes:
        values: For each component of a batch, its values in every batch, flat and end to end.
        layout: [batches, components, 3 + _MAX_RANK]: start, stop, rank, and the padded shape.
    """

    values: tuple[tf.Tensor, ...]
    layout: tf.Tensor


def spec_for(batch_spec: Spec) -> PackedBatches:
    values = tuple(tf.TensorSpec([None], part.dtype) for part in batches.components(batch_spec))
    return PackedBatches(values, tf.TensorSpec([None, len(values), 3 + _MAX_RANK], tf.int64))


def pack(
    iterator: DataIterator,
    count: tf.Tensor,
    may_begin: Callable[[tf.Tensor], bool | tf.Tensor] = lambda index: True,
) -> tuple[PackedBatches, tf.Tensor]:
    """Packs up to `count` batches, fewer if they are large or late, and counts their examples."""
    spec = spec_for(iterator.element_spec)

    def append(held: dict[str, Any], batch: batches.Batch) -> dict[str, Any]:
        parts, lists, index = batches.components(batch), held["lists"], held["batches"]
        stops = held["stops"] + tf.stack([tf.size(part, tf.int64) for part in parts])
        layout = [_describe(part, held["stops"][i], stops[i]) for i, part in enumerate(parts)]
        flat = [tf.reshape(part, [-1]) for part in parts] + [tf.stack(layout)[None]]
        return {
            "lists": [each.write(index, new) for each, new in zip(lists, flat, strict=True)],
            "stops": stops,
            "batches": index + 1,
            "rows": held["rows"] + batches.rows(batch),
            "bytes": held["bytes"] + tf.add_n([_bytes(part) for part in parts]),
        }

    def advance(held: dict[str, Any], _: tf.Tensor) -> Any:
        optional = iterator.get_next_as_optional()
        more = optional.has_value()
        return tf.cond(more, lambda: append(held, optional.get_value()), lambda: held), more

    start = {
        "lists": [
            tf.TensorArray(s.dtype, 0, dynamic_size=True, infer_shape=False, element_shape=s.shape)
            for s in (*spec.values, spec.layout)
        ],
        "stops": tf.zeros(len(spec.values), tf.int64),
        "batches": 0,
        "rows": 0,
        "bytes": tf.constant(0, tf.int64),
    }

    def has_room(held: dict[str, Any], more: tf.Tensor) -> tf.Tensor:
        fits = (held["batches"] < count) & (held["bytes"] < _MAX_BYTES)
        return more & fits & may_begin(held["batches"])

    held, _ = tf.while_loop(
        has_room,
        advance,
        (start, True),
    )
    *values, layout = (each.concat() for each in held["lists"])
    return PackedBatches(tuple(values), layout), held["rows"]


def unpack(packed: PackedBatches, index: tf.Tensor, batch_spec: Spec) -> batches.Batch:
    """Returns batch number `index`."""
    parts = [
        tf.ensure_shape(tf.reshape(values[row[0] : row[1]], row[3 : 3 + row[2]]), part.shape)
        for values, row, part in zip(
            packed.values,
            tf.unstack(packed.layout[index]),
            batches.components(batch_spec),
            strict=True,
        )
    ]
    return batches.from_components(batch_spec, parts)


def _describe(part: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    rank = tf.cast(tf.rank(part), tf.int64)
    shape = tf.pad(tf.shape(part, tf.int64), [[0, _MAX_RANK - rank]])
    return tf.concat([[start, stop, rank], shape], 0)


def _bytes(part: tf.Tensor) -> tf.Tensor:
    if part.dtype == tf.string:
        return tf.reduce_sum(tf.cast(tf.strings.length(part), tf.int64))
    return tf.size(part, tf.int64) * part.dtype.size
