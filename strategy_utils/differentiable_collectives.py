"""Provides collectives with gradients, for code that each replica runs on its own rows.

A tensor is *whole* if every replica holds the same value, and otherwise *partial*. Two operations
cross between the two, and each is the other's gradient, so gradients of any order are right:

    all_sum(x)     partial to whole   forward: the sum over replicas   backward: broadcast(g)
    broadcast(x)   whole to partial   forward: x                       backward: all_sum(g)

The rest is padding, which TensorFlow differentiates itself:

    gather(x) = all_sum(x, with zeros in the other replicas' rows)
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat.types import Gradient
from strategy_utils.data import batches
from strategy_utils.partition import RowRange, all_reduce, in_own_slot
from strategy_utils.runtime.collectives import Group


def all_sum(group: Group, values: Sequence[Gradient]) -> list[Gradient]:
    """Sums each dense value over the replicas, in one all-reduce for each dtype.

    None stays None.
    """
    return _with_gradient(group, values, all_reduce, broadcast)


def broadcast(group: Group, values: Sequence[Gradient]) -> list[Gradient]:
    """Returns whole values unchanged, but sums their gradients over the replicas."""
    return _with_gradient(
        group, values, lambda _, tensors: list(map(tf.identity, tensors)), all_sum_gradients
    )


def _with_gradient(
    group: Group,
    values: Sequence[Gradient],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
) -> list[Gradient]:
    """Applies `forward` to the dense tensors among `values`, with `backward` as its gradient."""
    places = [i for i, value in enumerate(values) if isinstance(value, tf.Tensor)]

    @tf.custom_gradient
    def apply(*tensors: tf.Tensor) -> Any:
        def gradient(*upstream: Gradient) -> list[Gradient]:
            return backward(group, [None if _is_absent(g) else g for g in upstream])

        return forward(group, tensors), gradient

    results = dict(zip(places, apply(*(values[i] for i in places)) if places else (), strict=True))
    return [results.get(i, value) for i, value in enumerate(values)]


def _is_absent(gradient: Gradient) -> bool:
    """Returns whether a gradient is None, or the zeros that TensorFlow gives an unused output.

    Optimizers treat zeros and None differently.
    """
    if not tf.is_symbolic_tensor(gradient):
        return gradient is None
    op = gradient.op
    if op.type in ("Fill", "Const"):
        value = tf.get_static_value(op.inputs[1] if op.type == "Fill" else gradient)
        return value is not None and not value.any()
    return op.type == "ZerosLike"


def all_sum_gradients(
    group: Group,
    gradients: Sequence[Gradient],
    rows: RowRange | None = None,
    for_dense: Group | None = None,
) -> list[Gradient]:
    """Sums each gradient over the replicas.

    Sparse gradients stay sparse, because optimizers treat a repeated row differently from its sum.
    """
    sparse = {i: g for i, g in enumerate(gradients) if isinstance(g, tf.IndexedSlices)}
    pairs = all_concat(group, [x for g in sparse.values() for x in (g.values, g.indices)], rows)
    sums = all_sum(for_dense or group, gradients)
    for (i, gradient), values, indices in zip(sparse.items(), pairs[::2], pairs[1::2], strict=True):
        sums[i] = tf.IndexedSlices(values, indices, gradient.dense_shape)
    return sums


def gather(group: Group, rows: RowRange, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns each tensor with all replicas' rows, given that this replica holds `rows`."""
    return all_sum(group, [_place(rows, part) for part in parts])


def all_concat(group: Group, parts: Sequence[tf.Tensor], batch: RowRange | None) -> list[tf.Tensor]:
    """Concatenates all replicas' tensors, of any sizes, padding later axes with zeros.

    A replica with no rows of `batch` contributes nothing.
    """
    ranges, padded = row_ranges(group, parts, batch)
    return all_sum(group, [_place(rows, part) for rows, part in zip(ranges, padded, strict=True)])


def row_ranges(
    group: Group, parts: Sequence[tf.Tensor], batch: RowRange | None
) -> tuple[list[RowRange], list[tf.Tensor]]:
    """Returns each part's rows among all replicas', and the part padded to their common width."""
    same_on_all = (batch and batch.is_even) or not isinstance(group.index, int)
    if not parts or (same_on_all and all(x.shape.is_fully_defined() and x.shape[0] for x in parts)):
        counts = [part.shape[0] for part in parts]
        return [RowRange(group.index * n, n, group.size * n) for n in counts], list(parts)
    local_shapes = tf.concat([tf.shape(part) for part in parts], 0)
    slots = in_own_slot(group, batch.if_any(local_shapes) if batch else local_shapes)
    all_shapes = tf.split(all_reduce(group, [slots])[0], [x.shape.rank for x in parts], axis=1)
    ranges, padded = [], []
    for part, shapes in zip(parts, all_shapes, strict=True):
        counts = shapes[:, 0]
        start, total = tf.reduce_sum(counts[: group.index]), tf.reduce_sum(counts)
        ranges.append(RowRange(start, counts[group.index], total))
        padded.append(batches.widened(part, tf.reduce_max(shapes, 0)))
    return ranges, padded


def _place(rows: RowRange, part: tf.Tensor) -> tf.Tensor:
    shape = [rows.total if rows.is_even else None, *part.shape[1:]]
    return tf.ensure_shape(rows.place(part, factor=1), shape)
