"""The tensors that a replica holds, and resharding them from one placement into another.

Narrow shards travel as a sum, between zeros, so that all that is due together is one collective.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from strategy_utils._compat.types import Count
from strategy_utils.partition import collectives, sizes
from strategy_utils.partition.collectives import Collectives, all_reduce
from strategy_utils.partition.placements import (
    Division,
    Length,
    LocalSize,
    Partial,
    Placement,
    Shard,
    TensorInfo,
    Wanted,
    is_divided,
    needs_combining,
    needs_exchange,
)
from strategy_utils.partition.row_range import (
    RowRange,
    checked,
    first_row,
    neutral,
    size_of,
    with_static_shape,
)

_WIDE = 16  # Values in a row, from which a shard is gathered by itself, and so sent only once.


@dataclasses.dataclass(eq=False)
class LocalTensor:
    """One replica's form of a tensor.

    Attributes:
        traced: The tensor in the graph that was traced for one device.
        local: What the replica has computed, in the placement of `info`.
        whole: The whole tensor, once the replica has that.
    """

    traced: tf.Tensor
    info: TensorInfo
    local: tf.Tensor
    whole: tf.Tensor | None = None
    cuts: dict[Shard, tf.Tensor] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not is_divided(self.info.placement):
            self.whole = self.local


@dataclasses.dataclass(frozen=True)
class Mesh:
    """The replicas and their row ranges, as one replica sees them.

    Attributes:
        ranges: This replica's rows of each division.
        counts: Every replica's number of rows, for a division that is not as even as can be.
        leads_process: Whether this is the replica that acts for all those of its process.
        devices: This replica's device, by that of the replica whose variables were traced.
        keeps_bits: Whether shards of floats travel as integers. Adding zero to a float may change
            its bits, which matters if they stand for another type's value.
    """

    group: Collectives
    ranges: dict[Division, RowRange]
    counts: dict[Division, tf.Tensor | None]
    leads_process: bool
    devices: dict[str, str | None]
    keeps_bits: bool

    def device_for(self, op: tf.Operation) -> str | None:
        """Returns the device that this replica pins a traced op to, if any."""
        return self.devices.get(op.device, op.device)

    def local_shape(self, traced: tf.Tensor, placement: Placement) -> tf.TensorShape:
        """Returns the static shape of what this replica holds of a tensor."""
        if needs_combining(placement):
            return tf.TensorShape(None)
        if not isinstance(placement, Shard) or not traced.shape.rank:
            return traced.shape
        shape, rows = traced.shape.as_list(), self.ranges[placement.division]
        is_known = rows.is_even and placement.length.factor
        shape[placement.axis] = rows.count * placement.length.factor if is_known else None
        return tf.TensorShape(shape)

    def reshard(self, tensor: LocalTensor, wanted: Wanted) -> tf.Tensor:
        """Returns the tensor in the wanted placement. Any exchange must have been made."""
        placement, whole = tensor.info.placement, tensor.whole
        if wanted is None or tensor.traced.dtype == tf.variant:
            return tensor.local
        if is_divided(placement) and not needs_exchange(placement, wanted):
            return tensor.local
        if isinstance(wanted, LocalSize):
            return self._with_local_size(whole, tensor.info, wanted)
        if isinstance(wanted, Partial):  # The replica with the first row takes it.
            rows = self.ranges[wanted.division]
            is_first = tf.equal(rows.start, 0) & rows.contributes
            return tf.compat.v1.where(is_first, whole, tf.zeros_like(whole))
        if not isinstance(wanted, Shard):
            return whole
        if wanted not in tensor.cuts:
            rows = self.ranges[wanted.division]
            tensor.cuts[wanted] = rows.cut(whole, wanted.axis, wanted.blocks, wanted.or_broadcast)
        return tensor.cuts[wanted]

    def exchange(self, tensors: Sequence[LocalTensor], in_background: bool = False) -> None:
        """Makes each of the tensors whole."""
        group = self.group.in_background() if in_background else self.group
        due = [tensor for tensor in tensors if tensor.whole is None]
        for tensor in due:
            if tensor.local.dtype == tf.string:
                tensor.whole = self._gather_strings(group, tensor)
            elif self._is_wide(tensor) and not self._travels_as_bits(tensor):
                tensor.whole = self._gather(group, tensor)
        numbers = [tensor for tensor in due if tensor.whole is None]
        sums = all_reduce(group, list(map(self._contribution, numbers)))
        for tensor, total in zip(numbers, sums, strict=True):
            if tensor.local.dtype.is_complex:
                total = tf.complex(total[..., 0], total[..., 1])
            elif self._travels_as_bits(tensor):
                total = tf.bitcast(total, tensor.local.dtype)
            placement = tensor.info.placement
            tensor.whole = placement.combine(total) if needs_combining(placement) else total  # type: ignore[union-attr,misc]
        for tensor in due:
            tensor.whole = with_static_shape(tensor.whole, tensor.traced.shape)

    def _with_local_size(self, shape: tf.Tensor, info: TensorInfo, wanted: LocalSize) -> tf.Tensor:
        """Returns a shape argument in which one entry is the replica's share."""
        rows = self.ranges[wanted.division]
        known = sizes.entries(info.value)
        size = known[wanted.index] if known and wanted.index < len(known) else None

        def share(whole_size: Count) -> Count:
            if isinstance(size, Length) and size.division is wanted.division and size.factor:
                return rows.local_count * size.factor
            if isinstance(whole_size, int):
                return whole_size if whole_size <= 0 else rows.local_size(whole_size)
            return tf.minimum(whole_size, 0) + rows.local_size(tf.maximum(whole_size, 0))

        return with_entry(shape, known, wanted.index, share)

    def _travels_as_bits(self, tensor: LocalTensor) -> bool:
        is_shard = isinstance(tensor.info.placement, Shard)
        return self.keeps_bits and is_shard and tensor.local.dtype.is_floating

    def _is_wide(self, tensor: LocalTensor) -> bool:
        shard, shape = tensor.info.placement, tensor.traced.shape
        if not isinstance(shard, Shard) or shard.blocks > 1 or not shape.rank:
            return False
        if self.group.is_tpu or self.group.size == 1 or tensor.local.dtype.is_complex:
            return False
        others = (size for axis, size in enumerate(shape) if axis != shard.axis)
        return math.prod(size or _WIDE for size in (shard.length.factor, *others)) >= _WIDE

    def _gather(self, group: Collectives, tensor: LocalTensor) -> tf.Tensor:
        """Gathers a shard. Each replica pads its rows to the largest count while they travel."""
        shard, rows, local = tensor.info.placement, self._rows_of(tensor), tensor.local
        assert isinstance(shard, Shard)
        local = tf.experimental.numpy.swapaxes(local, 0, shard.axis) if shard.axis else local
        rest = [size_of(local, axis) for axis in range(1, tensor.traced.shape.rank)]
        shape, flat = [rows.per_row(size_of(local, 0)) * rows.total, *rest], tf.reshape(local, [-1])
        if rows.is_even:
            gathered = group.gather(flat)
        else:
            counts = self.counts.get(shard.division)
            if counts is None:
                bounds = first_row(rows.total, tf.range(group.size + 1), group.size)
                counts = bounds[1:] - bounds[:-1]
            most, width = tf.maximum(tf.reduce_max(counts), 1), rows.per_row(tf.size(flat))
            padding = neutral([most * width - tf.size(flat)], flat.dtype)
            gathered = group.gather(tf.concat([flat, padding], 0))
            real = tf.where(tf.reshape(tf.sequence_mask(counts, most), [-1]))[:, 0]
            gathered = tf.gather(tf.reshape(gathered, [group.size * most, width]), real)
        whole = tf.reshape(gathered, shape)
        return tf.experimental.numpy.swapaxes(whole, 0, shard.axis) if shard.axis else whole

    def _gather_strings(self, group: Collectives, tensor: LocalTensor) -> tf.Tensor:
        shard, rows = tensor.info.placement, self._rows_of(tensor)
        assert isinstance(shard, Shard)
        longest = tf.maximum(tf.reduce_max(tf.strings.length(tensor.local)), 0)
        (widths,) = all_reduce(group, [collectives.in_own_slot(group, longest)])
        parts = collectives.strings_as_numbers(tensor.local, tf.reduce_max(widths))
        placed = [rows.place(part, shard.axis, shard.blocks) for part in parts]
        return collectives.numbers_as_strings(*all_reduce(group, placed))

    def _rows_of(self, tensor: LocalTensor) -> RowRange:
        return self.ranges[tensor.info.placement.division]  # type: ignore[union-attr]

    def _contribution(self, tensor: LocalTensor) -> tf.Tensor:
        placement, rows, local = tensor.info.placement, self._rows_of(tensor), tensor.local
        shape = tensor.traced.shape
        if local.dtype.is_complex:
            local = tf.stack([tf.math.real(local), tf.math.imag(local)], -1)
            shape = shape.concatenate([2])
        elif self._travels_as_bits(tensor):
            local = tf.bitcast(local, f"int{8 * local.dtype.size}")
        if needs_combining(placement):
            return local
        if isinstance(placement, Shard):
            return with_static_shape(rows.place(local, placement.axis, placement.blocks), shape)
        return with_static_shape(rows.if_any(local), shape)


def within_limits(division: Division, total: Count, value: tf.Tensor) -> tf.Tensor:
    """Returns `value`, which cannot be used unless the division's plan holds for `total` rows."""
    if division.fewest_rows:
        message = "The step reshapes a batch of no rows with a size of -1. Leave out empty batches."
        value = checked(value, total >= division.fewest_rows, message)
    if division.most_rows < tf.int32.max:
        message = (
            "The step multiplies its number of rows beyond what tf.int32 holds. Compute that size "
            "in tf.int64, or use fewer rows. Their number and the limit are"
        )
        value = checked(value, total <= division.most_rows, message, total, division.most_rows)
    return value


def with_entry(
    shape: tf.Tensor,
    known: list[sizes.Size] | None,
    index: int,
    change: Callable[[Count], Count],
) -> tf.Tensor:
    """Returns a shape with one entry changed. Entries that are `known` stay Python numbers."""
    if shape.shape.rank == 0 and tf.get_static_value(shape) == -1:
        return shape  # That of a list's elements, whose rank is unknown.
    if known is None or shape.shape.rank != 1 or shape.shape[0] != len(known):
        is_entry = tf.reshape(tf.range(tf.size(shape)) == index, tf.shape(shape))
        is_entry &= shape >= 0  # An unknown size or rank stays so.
        entry = tf.cast(tf.reduce_sum(tf.where(is_entry, shape, 0)), tf.int32)
        return tf.where(is_entry, tf.cast(change(entry), shape.dtype), shape)
    static = tf.get_static_value(shape)
    parts = [
        size if isinstance(size, int) else shape[place] if static is None else int(static[place])
        for place, size in enumerate(known)
    ]
    entry = parts[index]
    parts[index] = change(entry if isinstance(entry, int) else tf.cast(entry, tf.int32))
    return tf.stack(
        [
            tf.constant(x, shape.dtype) if isinstance(x, int) else tf.cast(x, shape.dtype)
            for x in parts
        ]
    )
