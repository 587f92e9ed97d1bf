"""What a replica runs for the ops that it cannot simply copy."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.runtime.collectives import TPUGroup
from strategy_utils.training import marks
from strategy_utils.training.planning import sizes
from strategy_utils.training.planning.placements import WHOLE, Division, Fact, How, Length, Rows
from strategy_utils.training.replicas import runs
from strategy_utils.training.replicas.held import Held, Peers
from strategy_utils.training.shards import Shard

_Value = tf.compat.v1.AttrValue


@dataclasses.dataclass
class Site:
    """One op on one replica.

    Attributes:
        given, made: What is known of its inputs, before they were brought in, and of its outputs.
    """

    op: tf.Operation
    inputs: list[tf.Tensor]
    given: list[Fact]
    made: list[Fact]
    peers: Peers

    @property
    def shard(self) -> Shard:
        """That of its first output."""
        return self.peers.shards[self.made[0].placement.division]  # type: ignore[union-attr]

    @property
    def is_on_tpu(self) -> bool:
        return isinstance(self.peers.group, TPUGroup)

    def copy(self, inputs: list[tf.Tensor] | None = None, **changed: Any) -> list[tf.Tensor]:
        return graphs.copy_op(self.op, inputs or self.inputs, **changed).outputs

    def held(self, outputs: list[tf.Tensor], **options: Any) -> list[Held]:
        places = zip(self.op.outputs, self.made, outputs, strict=True)
        return [Held(traced, fact, own, **options) for traced, fact, own in places]

    def in_own_slot(self, value: tf.Tensor) -> tf.Tensor:
        """A summand whose sum has every replica's `value`, one after another."""
        group = self.peers.group
        return runs.placed(value[None], 0, Shard(group.index, 1, group.size))


def _whole_then_cut(site: Site) -> list[Held]:
    (whole,), rows = site.copy(), site.made[0].placement
    assert isinstance(rows, Rows)
    differs = graphs.is_stateful(site.op) and site.is_on_tpu  # Each core has a stream of its own.
    return site.held([runs.cut(whole, rows.axis, site.shard)], whole=None if differs else whole)


def _shape(site: Site) -> list[Held]:
    """The whole tensor's, as the step's code would see it on one device."""
    found = []
    for x, given, made, traced in zip(
        site.inputs, site.given, site.made, site.op.outputs, strict=True
    ):
        if site.op.type == "TensorListElementShape":
            (own,) = site.copy()
        else:
            own = (tf.size if site.op.type == "Size" else tf.shape)(x, out_type=traced.dtype)
        if isinstance(rows := given.placement, Rows):
            shard = site.peers.shards[rows.division]
            old, new = runs.own_count(shard), shard.total
            if site.op.type == "Size":
                own = runs.for_each_row(own, shard) * tf.cast(new, own.dtype)
            else:
                own = runs.resized(own, made.value, rows.axis, rows.division, old, new)
        found.append(own)
    return site.held(found)


def _mean(site: Site) -> list[Held]:
    (mean,), shard = site.copy(), site.shard
    share = tf.cast(shard.count, tf.float32 if mean.dtype.size <= 4 else mean.dtype)
    share = tf.math.divide_no_nan(share, tf.cast(shard.total, share.dtype))
    return site.held([mean * tf.cast(share, mean.dtype)])


def _extreme(site: Site) -> list[Held]:
    """Each replica's maximum, say, is sent to all, which take the maximum of those."""
    (own,), kind = site.copy(), site.op.type
    if kind in ("Max", "Min") and own.dtype.is_floating:
        neutral = -math.inf if kind == "Max" else math.inf
    elif kind in ("Max", "Min"):
        neutral = own.dtype.min if kind == "Max" else own.dtype.max
    else:
        neutral = {"Prod": 1, "All": True, "Any": False}[kind]
    own = site.shard.if_any(own, tf.constant(neutral, own.dtype))
    reduce = getattr(tf, f"reduce_{kind.lower()}")
    return site.held([site.in_own_slot(own)], finish=lambda slots: reduce(slots, 0))


def _moments(site: Site) -> list[Held]:
    """By Chan's formula. Plain sums of squares would cancel where the mean is large."""
    x, axes = site.inputs[0], sizes.integers(site.given[1].value)
    mean = tf.reduce_mean(x, axes, keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, mean), axes, keepdims=True)
    count = tf.fill(tf.shape(mean), tf.cast(site.shard.count, x.dtype))
    own = site.shard.if_any(tf.stack([count, mean, variance]))

    def finish(slots: tf.Tensor) -> tf.Tensor:
        counts, means, variances = tf.unstack(slots, 3, axis=1)
        shares = counts / tf.reduce_sum(counts, 0)
        mean = tf.reduce_sum(shares * means, 0)
        return tf.stack([mean, tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)])

    return site.held([site.in_own_slot(own)], finish=finish)


def _own_part_of_draw(site: Site) -> list[Held]:
    """Philox counts: value `i` of a draw comes from block `counter + i // values in a block`."""
    shape, key, counter, algorithm = site.inputs
    shard, rows = site.shard, site.made[0].placement
    assert isinstance(rows, Rows)
    count = runs.own_count(shard)
    own_shape = runs.resized(shape, site.given[0].value, 0, rows.division, shard.total, count)
    if site.is_on_tpu:  # XLA lays a draw out otherwise.
        key = tf.bitcast(
            tf.bitcast(key, tf.int64) ^ tf.cast(site.peers.group.index, tf.int64), key.dtype
        )
        return site.held(site.copy([own_shape, key, counter, algorithm]))
    size = tf.reduce_prod(tf.cast(own_shape, tf.int64))
    first = runs.for_each_row(size, shard) * tf.cast(runs.own_start(shard), tf.int64)
    in_block = 2 if site.op.outputs[0].dtype == tf.float64 else 4
    low, high = tf.unstack(tf.bitcast(counter, tf.int64)[:2], 2)
    moved = low + first // in_block
    carry = tf.cast((low < 0) & (moved >= 0), tf.int64)
    counter = tf.bitcast(tf.stack([moved, high + carry]), counter.dtype)
    skipped = first % in_block
    (flat,) = graphs.copy_op(
        site.op,
        [(skipped + size)[None], key, counter, algorithm],
        Tshape=_Value(type=tf.int64.as_datatype_enum),
    ).outputs
    return site.held([tf.reshape(flat[skipped:], own_shape)])


def _own_stream(site: Site) -> list[Held]:
    number, seed = site.peers.group.index, site.op.get_attr("seed2")
    if site.is_on_tpu:  # Each core of a TPU has a stream of its own.
        return site.held(site.copy())
    return site.held(site.copy(seed2=_Value(i=seed + (number << 32))))


def _own_segments(site: Site) -> list[Held]:
    values, ids, count = site.inputs
    first = runs.for_each_row(tf.cast(count, ids.dtype), site.shard)
    first *= tf.cast(runs.own_start(site.shard), ids.dtype)
    return site.held(site.copy([values, ids - first, count]))


def _own_code(site: Site) -> list[Held]:
    mark, rows = marks.own_rows_of(site.op), site.given[0].placement
    assert mark and isinstance(rows, Rows)
    return site.held(mark.divided(site.peers.shards[rows.division], *site.inputs[: mark.inputs]))


def _from_one_replica(site: Site) -> list[Held]:
    made = graphs.copy_op(site.op, site.inputs)
    own = [
        site.peers.brought(Held(traced, Fact(WHOLE), whole), fact.placement)
        for traced, fact, whole in zip(site.op.outputs, site.made, made.outputs, strict=True)
    ]
    return site.held(own)


def _loose_shape(site: Site) -> list[Held]:
    """For an op that states its output's shape."""
    shape = site.peers.shape_of(site.op.outputs[0], site.made[0].placement).as_proto()
    if site.op.type == "OptionalGetValue":
        return site.held(site.copy(output_shapes=_Value(list=_Value.ListValue(shape=[shape]))))
    return site.held(site.copy(shape=_Value(shape=shape)))


def _empty_list(site: Site) -> list[Held]:
    """It may come to hold rows, so its elements' shape must not fix their number."""
    shape, count = site.inputs
    known = sizes.integers(site.given[0].value) if shape.shape.rank else None
    multiples = [division.multiple for division in site.peers.shards if division.multiple]
    if known and multiples:
        loose = [-1 if any(size % each == 0 for each in multiples) else size for size in known]
        shape = tf.constant(loose, shape.dtype)
    return site.held(site.copy([shape, count]))


def _own_values(site: Site) -> list[Held]:
    """A print shows this replica's rows, and their number."""

    def shown(x: tf.Tensor, fact: Fact) -> tf.Tensor:
        for index, size in enumerate(sizes.entries(fact.value) or ()):
            if isinstance(size, Length):
                x = _for_own_rows(x, fact, index, size.division, site.peers)
        return x

    return site.held(site.copy(list(map(shown, site.inputs, site.given))))


def _for_own_rows(
    x: tf.Tensor, fact: Fact, index: int, division: Division, peers: Peers
) -> tf.Tensor:
    shard = peers.shards[division]
    return runs.resized(x, fact.value, index, division, shard.total, runs.own_count(shard))


RUN: dict[How, Callable[[Site], list[Held]]] = {
    How.WHOLE_THEN_CUT: _whole_then_cut,
    How.IDENTITY: lambda site: site.held([tf.identity(site.inputs[0])]),
    How.SHAPE: _shape,
    How.MEAN: _mean,
    How.EXTREME: _extreme,
    How.KEEPING_AXES: lambda site: site.held(site.copy(keep_dims=_Value(b=True))),
    How.LOOSE_SHAPE: _loose_shape,
    How.EMPTY_LIST: _empty_list,
    How.OWN_PART_OF_DRAW: _own_part_of_draw,
    How.OWN_STREAM: _own_stream,
    How.OWN_SEGMENTS: _own_segments,
    How.OWN_CODE: _own_code,
    How.FROM_ONE_REPLICA: _from_one_replica,
    How.MOMENTS: _moments,
    How.OWN_VALUES: _own_values,
}
