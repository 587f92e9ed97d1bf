"""The tensors that a replica holds, and bringing them from one placement into another.

Narrow rows travel as a sum, between zeros, so that all that is due together is one collective.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from strategy_utils.runtime.collectives import Group, TPUGroup
from strategy_utils.training.planning.placements import (
    Division,
    Fact,
    OwnSize,
    Placement,
    Rows,
    Summand,
    Wanted,
    is_divided,
    needs_exchange,
)
from strategy_utils.training.replicas import operations, runs
from strategy_utils.training.replicas.nests import gather_nest
from strategy_utils.training.shards import Shard

_WIDE = 16  # Values in a row, from which rows are gathered by themselves, and so sent only once.


@dataclasses.dataclass(eq=False)
class Held:
    """This replica's form of a tensor.

    Attributes:
        traced: The tensor in the step that was traced for one device.
        own: What the replica has computed, in the placement of `fact`.
        whole: All of it, once the replica has that.
        finish: For a summand that is not linear, the function from the sum to the tensor.
    """

    traced: tf.Tensor
    fact: Fact
    own: tf.Tensor
    whole: tf.Tensor | None = None
    finish: Callable[[tf.Tensor], tf.Tensor] = lambda total: total
    cuts: dict[Rows, tf.Tensor] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not is_divided(self.fact.placement):
            self.whole = self.own


@dataclasses.dataclass(frozen=True)
class Peers:
    """The replicas, as one of them sees them.

    Attributes:
        shards: This replica's rows of each division.
        counts: Every replica's number of rows, for a division that is not as even as can be.
        group_for_floats: The group in which to sum floats of a fixed size, just now.
        is_alone: Whether the others may not run this code, so that nothing can be exchanged.
    """

    group: Group
    shards: dict[Division, Shard]
    counts: dict[Division, tf.Tensor | None]
    group_for_floats: Callable[[], Group]
    is_alone: bool = False

    def shape_of(self, traced: tf.Tensor, placement: Placement) -> tf.TensorShape:
        """The static shape of what this replica holds of a tensor."""
        if isinstance(placement, Summand) and not placement.is_linear:
            return tf.TensorShape(None)
        if not isinstance(placement, Rows) or not traced.shape.rank:
            return traced.shape
        shape, shard = traced.shape.as_list(), self.shards[placement.division]
        is_known = shard.is_even and placement.length.factor
        shape[placement.axis] = shard.count * placement.length.factor if is_known else None
        return tf.TensorShape(shape)

    def brought(self, held: Held, wanted: Wanted) -> tf.Tensor:
        """The tensor in that placement, once any exchange that this needs has been made."""
        placement = held.fact.placement
        if wanted is None or held.traced.dtype == tf.variant:
            return held.own
        if is_divided(placement) and not needs_exchange(placement, wanted):
            return held.own
        whole = self._estimate(held) if held.whole is None else held.whole
        if isinstance(wanted, OwnSize):
            shard = self.shards[wanted.division]
            sizes = shard.total, runs.own_count(shard)
            return runs.resized(whole, held.fact.value, wanted.index, wanted.division, *sizes)
        if isinstance(wanted, Summand):  # The replica with the first row takes it.
            shard = self.shards[wanted.division]
            is_first = tf.equal(shard.start, 0) & tf.greater(shard.count, 0)
            return tf.where(is_first, whole, tf.zeros_like(whole))
        if not isinstance(wanted, Rows):
            return whole
        if wanted.division not in self.shards:
            self.shards[wanted.division] = Shard.of(whole, self.group.index, self.group.size)
        cuts = {} if self.is_alone else held.cuts
        if wanted not in cuts:
            cuts[wanted] = runs.in_blocks(runs.cut, whole, wanted, self.shards[wanted.division])
        return cuts[wanted]

    def exchange(self, due: Sequence[Held]) -> None:
        """Makes each of them whole."""
        due = [held for held in due if held.whole is None and not self.is_alone]
        for held in due:
            if held.own.dtype == tf.string:
                held.whole = gather_nest(self.group, held.own, self._shard_of(held))
            elif self._is_wide(held):
                held.whole = self._gathered(held)
        numbers = [held for held in due if held.whole is None]
        own = list(map(self._contribution, numbers))
        is_plain = all(x.dtype.is_floating and x.shape.is_fully_defined() for x in own)
        sums = operations.all_reduce(self.group_for_floats() if is_plain else self.group, own)
        for held, total in zip(numbers, sums, strict=True):
            if held.own.dtype.is_complex:
                total = tf.complex(total[0], total[1])
            held.whole = held.finish(total)
        for held in due:
            held.whole.set_shape(held.traced.shape)  # type: ignore[union-attr]

    def _is_wide(self, held: Held) -> bool:
        rows, shape = held.fact.placement, held.traced.shape
        if not isinstance(rows, Rows) or rows.blocks > 1 or not shape.rank:
            return False
        if isinstance(self.group, TPUGroup) or self.group.size == 1 or held.own.dtype.is_complex:
            return False
        others = (size for axis, size in enumerate(shape) if axis != rows.axis)
        return math.prod(size or _WIDE for size in (rows.length.factor, *others)) >= _WIDE

    def _gathered(self, held: Held) -> tf.Tensor:
        """Each replica sends as many rows as the one with most, and the spare ones are dropped."""
        rows, shard, size = held.fact.placement, self._shard_of(held), self.group.size
        assert isinstance(rows, Rows)
        own = tf.experimental.numpy.swapaxes(held.own, 0, rows.axis) if rows.axis else held.own
        length = runs.for_each_row(runs.size_of(own, 0), shard) * shard.total
        shape = [length, *(runs.size_of(own, axis) for axis in range(1, held.traced.shape.rank))]
        flat = tf.reshape(own, [-1])
        if shard.is_even:
            found = self.group.gathered(flat)
        else:
            counts = self.counts.get(rows.division)
            if counts is None:
                bounds = (shard.total * tf.range(size + 1) + size - 1) // size  # As in `Shard.of`.
                counts = bounds[1:] - bounds[:-1]
            most, width = (
                tf.maximum(tf.reduce_max(counts), 1),
                runs.for_each_row(tf.size(own), shard),
            )
            padding = tf.zeros([most * width - tf.size(own)], own.dtype)
            found = tf.reshape(
                self.group.gathered(tf.concat([flat, padding], 0)), [size * most, width]
            )
            found = tf.gather(
                found, tf.where(tf.reshape(tf.sequence_mask(counts, most), [-1]))[:, 0]
            )
        whole = tf.reshape(found, shape)
        return tf.experimental.numpy.swapaxes(whole, 0, rows.axis) if rows.axis else whole

    def _shard_of(self, held: Held) -> Shard:
        return self.shards[held.fact.placement.division]  # type: ignore[union-attr]

    def _contribution(self, held: Held) -> tf.Tensor:
        placement, shard, own = held.fact.placement, self._shard_of(held), held.own
        if isinstance(placement, Rows):
            own = runs.in_blocks(runs.placed, own, placement, shard)
        elif isinstance(placement, Summand) and placement.is_linear:
            own = shard.if_any(own)
        return tf.stack([tf.math.real(own), tf.math.imag(own)]) if own.dtype.is_complex else own

    def _estimate(self, held: Held) -> tf.Tensor:
        """For a summary that only this task writes: as if all rows were like this replica's."""
        assert self.is_alone, f"{held.traced} has not been exchanged"
        placement, shard, own = held.fact.placement, self._shard_of(held), held.own
        if isinstance(placement, Rows):
            length = runs.size_of(own, placement.axis)
            total = runs.for_each_row(length, shard) * shard.total
            return tf.gather(own, tf.range(total) % length, axis=placement.axis)
        if isinstance(placement, Summand) and placement.is_linear:
            return own * tf.cast(shard.total / runs.own_count(shard), own.dtype)
        return held.finish(tf.repeat(own[self.group.index][None], self.group.size, 0))
