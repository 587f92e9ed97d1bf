"""Gathers any nest. Masked, ragged, sparse and string tensors travel as dense numbers."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils import differentiable_collectives, partition
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils.data import batches
from strategy_utils.data.reader import Reader, StepInput
from strategy_utils.partition import RowRange
from strategy_utils.runtime.collectives import Group
from strategy_utils.runtime.jobs import Job

_Rebuild = Callable[[Iterator[tf.Tensor]], Any]


def gather_nest(group: Group, nest: Nest, batch: RowRange | None = None) -> Nest:
    """Returns every replica's rows, in the order of the replicas, with gradients."""
    packed = [_pack(part) for part in batches.leaves(nest)]
    dense = [tensor for tensors, _ in packed for tensor in tensors]
    gathered = iter(differentiable_collectives.all_concat(group, dense, batch))
    rebuilt = iter([rebuild(gathered) for _, rebuild in packed])
    return batches.map_parts(lambda _: next(rebuilt), nest)


def without_scalars(nest: Nest) -> list[AnyTensor]:
    """Returns the parts of a batch or a spec that have rows. Every replica gets a scalar whole."""
    return [part for part in batches.leaves(nest) if part.shape.rank != 0]


def take_rows(nest: Nest, rows: RowRange) -> Nest:
    """Returns one replica's rows of a whole batch. One that has none gets the first row."""

    def take(part: AnyTensor) -> AnyTensor:
        if part.shape.rank == 0:
            return part
        if rows.is_even and not isinstance(rows.start, int):  # A TPU's replicas share one trace.
            return rows.cut(part)
        return batches.slice_rows(part, rows.local_start, rows.local_start + rows.local_count)

    return batches.map_parts(take, nest)


def _pack(part: AnyTensor) -> tuple[list[tf.Tensor], _Rebuild]:
    """Returns dense tensors whose concatenations make up the concatenation of such parts."""
    tensors, rebuild = _pack_unmasked(part)
    if (mask := keras_compat.mask_of(part)) is None:
        return tensors, rebuild
    masks, rebuild_mask = _pack_unmasked(mask)
    return tensors + masks, lambda got: keras_compat.with_mask(rebuild(got), rebuild_mask(got))


def _pack_unmasked(part: AnyTensor) -> tuple[list[tf.Tensor], _Rebuild]:
    if isinstance(part, tf.RaggedTensor):
        values, rebuild = _pack_unmasked(part.values)

        def ragged(got: Iterator[tf.Tensor]) -> tf.RaggedTensor:
            return tf.RaggedTensor.from_row_lengths(rebuild(got), next(got), validate=False)

        return [*values, part.row_lengths()], ragged
    if isinstance(part, tf.SparseTensor):
        return _pack_sparse(part)
    if part.dtype == tf.string:
        return _pack_strings(part)
    if part.dtype.is_complex:
        return [tf.math.real(part), tf.math.imag(part)], lambda got: tf.complex(
            next(got), next(got)
        )
    return [part], next


def _pack_sparse(part: tf.SparseTensor) -> tuple[list[tf.Tensor], _Rebuild]:
    values, rebuild = _pack_unmasked(part.values)

    def sparse(got: Iterator[tf.Tensor]) -> tf.SparseTensor:
        values, indices, shapes, counts = rebuild(got), next(got), next(got), next(got)
        offsets = tf.repeat(tf.cumsum(shapes[:, 0], exclusive=True), counts)
        whole = tf.SparseTensor(
            indices + tf.pad(offsets[:, None], [[0, 0], [0, part.shape.rank - 1]]),
            values,
            tf.concat([[tf.reduce_sum(shapes[:, 0])], tf.reduce_max(shapes, 0)[1:]], 0),
        )
        whole.set_shape([None, *part.shape[1:]])
        return whole

    count = tf.shape(part.values, tf.int64)
    return [*values, part.indices, part.dense_shape[None], count], sparse


def _pack_strings(part: tf.Tensor) -> tuple[list[tf.Tensor], _Rebuild]:
    codes, lengths = partition.strings_as_numbers(part)
    codes = tf.ensure_shape(codes, [*part.shape, None])
    return [codes, lengths], lambda got: partition.numbers_as_strings(next(got), next(got))


def global_batch(reader: Reader, read: StepInput, job: Job) -> batches.Batch:
    """Returns a step's whole batch. An input function's batches are joined."""
    if not reader.per_replica:
        return read.batches[0]
    own = batches.concatenate_padded(read.batches)
    return gather_nest(job.communicator.group, own) if job.context.size > 1 else own
