"""Lets a layer that holds only some rows reduce and gather over the other replicas."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils import differentiable_collectives, partition
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import AnyTensor, Nest
from strategy_utils._patches.attributes import patched
from strategy_utils.data import batches
from strategy_utils.partition import RowRange
from strategy_utils.runtime.replica import Replica
from strategy_utils.training.replicas.nests import gather_nest, take_rows


@dataclasses.dataclass
class DeclaredReplica(Replica):
    """A replica whose `all_reduce` and `all_gather` reach its peers."""

    _gathered: RowRange | None = None

    def holding(self, rows: RowRange | None) -> AbstractContextManager[Any]:
        return patched(self, rows=rows, _gathered=None)

    def all_reduce(self, operation: Any, value: Nest, options: Any = None) -> Nest:
        """Reduces over the replicas, for layers such as synchronised BatchNorm."""
        if self.rows is None:
            return value
        parts = [self.rows.if_any(tf.convert_to_tensor(x)) for x in tf.nest.flatten(value)]
        sums = self._exchanged(
            parts, lambda own: differentiable_collectives.all_sum(self.group, own)
        )
        if str(getattr(operation, "name", operation)).upper() == "MEAN":
            holders = partition.all_reduce(self.group, [self.rows.if_any(tf.constant(1.0))])[0]
            sums = [x / tf.cast(holders, x.dtype) for x in sums]
        return tf.nest.pack_sequence_as(value, sums)

    def all_gather(self, value: Nest, axis: int = 0, options: Any = None) -> Nest:
        if self.rows is None:
            return value
        if axis:
            moved = batches.map_parts(lambda x: tf.experimental.numpy.swapaxes(x, 0, axis), value)
            whole = self.all_gather(moved)
            return batches.map_parts(lambda x: tf.experimental.numpy.swapaxes(x, 0, axis), whole)
        value = batches.map_parts(batches.as_tensor, value)
        first = batches.leaves(value)[0]
        count = batches.static_rows(first) or batches.rows(first)
        self._gathered = differentiable_collectives.row_ranges(
            self.group, [tf.zeros([count])], self.rows
        )[0][0]
        return self._exchanged(value, lambda own: gather_nest(self.group, own, self.rows))

    def own_rows(self, value: Nest) -> Nest:
        if self.rows is None:
            return value
        if self._gathered is None:
            like = tf.zeros([self.rows.count])
            self._gathered = differentiable_collectives.row_ranges(self.group, [like], self.rows)[
                0
            ][0]
        take = functools.partial(take_rows, rows=self._gathered)
        return batches.map_parts(lambda x: keras_compat.mapped_with_mask(take, x), value)

    def _exchanged(self, nest: Nest, make_whole: Callable[[Nest], Nest]) -> Nest:
        """Applies `make_whole`, with a gradient in which each replica's use of it counts."""
        assert self.rows

        def each(function: Callable[[tf.Tensor], tf.Tensor], parts: Nest) -> Nest:
            def apply(part: AnyTensor) -> AnyTensor:
                values = batches.values_of(part)
                changed = function(values) if values.dtype.is_floating else values
                mask = keras_compat.mask_of(part)
                return keras_compat.with_mask(batches.with_values(part, changed), mask)

            return batches.map_parts(apply, parts)

        # In a declared step a gradient leaves out the share, which differs between replicas.
        share = self.rows.fraction()
        nest = each(lambda x: with_gradient_times(x, tf.math.divide_no_nan(1.0, share)), nest)
        whole = each(
            lambda x: differentiable_collectives.broadcast(self.group, [x])[0], make_whole(nest)
        )
        return each(lambda x: with_gradient_times(x, share), whole)


def with_gradient_times(value: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Returns `value`, with its gradient multiplied by `factor`."""

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return tf.math.multiply_no_nan(upstream, tf.cast(factor, upstream.dtype))

    return tf.custom_gradient(lambda x: (tf.identity(x), gradient))(value)
