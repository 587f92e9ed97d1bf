"""A pipeline split into its order and its maps.

The order is a pipeline of batches of cheap elements, such as file names or raw records. A `map`
that treats each example by itself can be put off until after it, because shuffling, repeating,
zipping and batching do not look at values. A worker then maps only its own rows, and a resumed run
finds its place without mapping any.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.dataset_functions import runs_ops_in_one_order
from strategy_utils._compat.datasets import Stage, flat_specs
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Spec
from strategy_utils.data import batches, pipelines
from strategy_utils.data.sources import LocalReplicas
from strategy_utils.partition import keeps_rows_apart


class BatchInfo(NamedTuple):
    """Describes, for each of a task's rows, the global batch that the row is from.

    Attributes:
        held: The rows that the task holds. One with no rows holds the batch's first.
        size_and_hash: The batch's number of rows, and a hash of its cheap elements.
    """

    held: tf.Tensor
    size_and_hash: tf.Tensor


_INFO_TENSORS = 2


class _Map(NamedTuple):
    """Holds a `map` that was put off. It takes an element's flat tensors from `offset` on."""

    stage: Stage
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Split:
    """Holds a pipeline as an order of cheap elements, and the work that remains to do on them.

    Attributes:
        order: Cheap rows, or cheap batches once `is_batched`.
        row_maps: What is done to each row.
        batch: The stage that groups the rows of `row_maps`, if there are any.
        rows: The specs of the flat tensors that those maps are given.
        batch_maps: What is done to each batch.
        end: The last stage that could not be put off, though it or an earlier one computes.
    """

    order: Stage
    is_batched: bool = False
    row_maps: tuple[_Map, ...] = ()
    batch: Stage | None = None
    rows: tuple[tf.TensorSpec, ...] = ()
    batch_maps: tuple[_Map, ...] = ()
    end: Stage | None = None

    @property
    def maps(self) -> list[Stage]:
        return [each.stage for each in (*self.row_maps, *self.batch_maps)]


def split(pipeline: Stage, divides: bool) -> Split:
    """Puts off every `map` that can be. With `divides`, it must also work on a part of a batch."""
    stage, kind = pipeline, pipeline.kind
    if stage.arguments is None or not stage.inputs:
        return _ended(stage)
    if kind == "Zip":
        return _zipped(stage, [split(source, divides) for source in stage.inputs])
    before = split(stage.inputs[0], divides)
    if kind in pipelines.ORDERING:
        order = _ordered(stage, before.order) if before.maps else stage
        return dataclasses.replace(before, order=order)
    if kind in pipelines.BATCHES and not before.is_batched:
        if not before.maps:
            return dataclasses.replace(before, order=stage, is_batched=True)
        sizes, rows = (stage["batch_size"], stage["drop_remainder"]), flat_specs(before.order.spec)
        order = _boxed(before.order).then(lambda data: data.batch(*sizes))
        return dataclasses.replace(before, order=order, is_batched=True, batch=stage, rows=rows)
    if kind in pipelines.BATCHES:  # The batches are the rows of larger ones.
        return dataclasses.replace(_ended(stage), is_batched=True)
    if kind in pipelines.MAPS and _can_be_put_off(stage):
        if not before.is_batched and not _repeats_a_constant(before.order):
            return dataclasses.replace(before, row_maps=(*before.row_maps, _Map(stage)))
        if before.is_batched and (not divides or _works_on_a_part(stage, before)):
            return dataclasses.replace(before, batch_maps=(*before.batch_maps, _Map(stage)))
    return dataclasses.replace(_ended(stage), is_batched=before.is_batched and kind == "Cache")


def _ended(stage: Stage) -> Split:
    computes = pipelines.kinds_in(stage) & pipelines.MAPS or pipelines.runs_python(stage)
    return Split(stage, end=stage if computes else None)


def _ordered(stage: Stage, cheap: Stage) -> Stage:
    """Returns an ordering stage on cheap elements."""
    if stage.kind == "Prefetch":
        return cheap
    if (stage.kind, cheap.kind) == ("Repeat", "Shuffle") and stage.inputs[0].kind != "Shuffle":
        # tf.data would fuse the two, and a fused shuffle is started at other times.
        cheap = cheap.then(lambda data: data.with_options(tf.data.Options()))
    return stage.rebuilt([cheap], cheap.spec)


def _zipped(stage: Stage, parts: list[Split]) -> Split:
    if any(part.is_batched for part in parts) or not any(part.maps for part in parts):
        return _ended(stage)
    maps, offset = list[_Map](), 0
    for part, source in zip(parts, stage.inputs, strict=True):
        maps += [_Map(each.stage, each.offset + offset) for each in part.row_maps]
        offset += len(flat_specs(source.spec))
    orders = [part.order for part in parts]
    order = stage.rebuilt(orders, tuple(order.spec for order in orders))
    if _repeats_a_constant(order):
        return _ended(stage)
    return Split(order, row_maps=tuple(maps), end=next((x.end for x in parts if x.end), None))


def _can_be_put_off(stage: Stage) -> bool:
    """Tells whether a `map` may run after the stages that order its elements.

    Seeded draws in sequence are the same in each run, and must stay with their examples.
    """
    function = stage.functions["f"]
    nests = batches.leaves(stage.inputs[0].spec) + batches.leaves(stage.spec)
    if function.other_state or any(isinstance(spec, tf.data.DatasetSpec) for spec in nests):
        return False
    is_parallel = stage.kind == "ParallelMap" and int(stage["num_parallel_calls"]) != 1
    return (is_parallel and not runs_ops_in_one_order()) or not function.draws_with_a_seed


def _repeats_a_constant(stage: Stage) -> bool:
    """Tells whether each element holds a whole array, of which a batch would hold many copies."""
    if stage.kind == "Zip" or stage.kind in pipelines.ORDERING:
        return any(map(_repeats_a_constant, stage.inputs))
    return stage.kind == "Tensor"


def _works_on_a_part(stage: Stage, before: Split) -> bool:
    """Tells whether a `map` over batches gives the same rows when it gets only some of them.

    A function that was traced for a number of rows, or for padded ones, takes no others.
    """
    is_padded = before.batch is not None and before.batch.kind == "PaddedBatch"
    if is_padded or batches.static_rows(stage.inputs[0].spec) is not None:
        return False
    return keeps_rows_apart(stage.functions["f"].traced)


def _is_boxed(spec: tf.TensorSpec) -> bool:
    return spec.dtype != tf.variant and not spec.shape.is_fully_defined()


def _boxed(rows: Stage) -> Stage:
    """Returns flat elements that can be batched: each part of varying shape becomes a string."""
    boxes = list(map(_is_boxed, flat_specs(rows.spec)))

    def box(*parts: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(
            tf.io.serialize_tensor(x) if b else x for x, b in zip(parts, boxes, strict=True)
        )

    return _mapped(rows.flattened(), box) if any(boxes) else rows.flattened()


def _unboxed(rows: Stage, specs: tuple[tf.TensorSpec, ...]) -> Stage:
    def unbox(
        held: tf.Tensor, size_and_hash: tf.Tensor, *parts: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        pairs = zip(parts, specs, strict=True)
        opened = (
            tf.ensure_shape(tf.io.parse_tensor(x, spec.dtype), spec.shape) if _is_boxed(spec) else x
            for x, spec in pairs
        )
        return held, size_and_hash, *opened

    return _mapped(rows, unbox) if any(map(_is_boxed, specs)) else rows


def joined(
    parts: Split, replicas: LocalReplicas, spec: Spec, salt: int | None, has_folder: bool
) -> Stage:
    """Returns a pipeline of `(BatchInfo, rows)`, with a task's rows of each of the split's batches.

    Args:
        spec: The spec of the whole batches.
        salt: Changes what the maps draw, unless it is None.
        has_folder: Whether the hash covers the folders of paths, or only the files' names.
    """

    def select(batch: batches.Batch) -> tuple[BatchInfo, batches.Batch]:
        total = tf.cast(batches.rows(batch), tf.int64)
        start, stop = (replicas.start_of(x, total) for x in (replicas.first, replicas.stop))
        start, held = tf.where(stop > start, start, 0), tf.maximum(stop - start, 1)
        digest = _digest(batch, has_folder) if replicas.count > 1 else tf.zeros_like(total)
        info = BatchInfo(tf.fill([held], held), tf.tile(tf.stack([total, digest])[None], [held, 1]))
        return info, batches.slice_rows(batch, start, start + held)

    stage = _mapped(parts.order.typed((parts.order.spec,)), select)
    if parts.batch:
        stage = _applied(_unboxed(stage.unbatched(), parts.rows), parts.row_maps, salt)
        stage = _regrouped(stage, parts.batch, _rows_held(parts.order, replicas))
    stage = _applied(stage.flattened(), parts.batch_maps, salt)
    info = BatchInfo(tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2], tf.int64))
    rows_spec = tf.nest.map_structure(lambda part: batches.any_size(part) or part, spec)
    stage = stage.typed((info, rows_spec))
    return stage.then(lambda data: data.prefetch(tf.data.AUTOTUNE))


def whole(parts: Split, spec: Spec, salt: int | None) -> Stage:
    """Returns a pipeline of the split's whole batches, which have this spec."""
    stage = parts.order
    if parts.batch:
        rows = dataclasses.replace(parts, batch_maps=())
        stage = joined(rows, LocalReplicas(), parts.batch.spec, salt, True).flattened()
        stage = _mapped(stage, lambda held, size_and_hash, *batch: batch).typed(parts.batch.spec)
    for each in parts.batch_maps:
        stage = each.stage.rebuilt([stage])
        stage = stage if salt is None else pipelines.redrawn(stage, salt)
    return stage.then(lambda data: data.prefetch(tf.data.AUTOTUNE)).typed(spec)


def _mapped(stage: Stage, function: Callable[..., Any], **options: Any) -> Stage:
    return stage.then(lambda data: data.map(do_not_convert(function), **options))


def _digest(batch: batches.Batch, has_folder: bool) -> tf.Tensor:
    def hashable(part: tf.Tensor) -> tf.Tensor:
        if part.dtype == tf.variant:
            return tf.io.serialize_tensor(part)
        if part.dtype == tf.string and not has_folder:
            return tf.strings.regex_replace(part, "^.*/", "")
        return part

    return batches.fingerprint(list(map(hashable, batches.components(batch))))


def _applied(stage: Stage, maps: Sequence[_Map], salt: int | None) -> Stage:
    """Returns flat elements after the maps. They begin with the tensors of a `BatchInfo`.

    Neighbours that are equally parallel become one `map`, which hands no element between threads.
    """
    for calls, run in itertools.groupby(maps, _parallel_calls):
        stage = _mapped(stage, functools.partial(_after, list(run)), num_parallel_calls=calls)
        stage = stage if salt is None else pipelines.redrawn(stage, salt)
    return stage


def _parallel_calls(put_off: _Map) -> int | None:
    calls = put_off.stage["num_parallel_calls"]
    return None if calls is None else int(calls)


def _after(maps: list[_Map], *parts: tf.Tensor) -> tuple[tf.Tensor, ...]:
    for stage, offset in maps:
        start = _INFO_TENSORS + offset
        stop = start + len(flat_specs(stage.inputs[0].spec))
        parts = *parts[:start], *stage.functions["f"](parts[start:stop]), *parts[stop:]
    return parts


def _rows_held(order: Stage, replicas: LocalReplicas) -> int | None:
    """Returns how many rows a task holds of each batch, if at most the last one gives it fewer."""
    stage, later = order, set[str]()
    while stage.kind not in pipelines.BATCHES:
        stage, later = stage.inputs[0], later | {stage.kind}
    size, rows = int(stage["batch_size"]), int(stage.inputs[0].dataset.cardinality())
    is_multiple = rows == tf.data.INFINITE_CARDINALITY or (rows >= 0 and rows % size == 0)
    are_full = is_multiple or bool(stage["drop_remainder"])
    is_even = size * (replicas.stop - replicas.first) % replicas.count == 0
    if not are_full and (not is_even or {"Repeat", "Shuffle"} & later):
        return None
    return max(1, replicas.start_of(replicas.stop, size) - replicas.start_of(replicas.first, size))


def _regrouped(rows: Stage, batch: Stage, held: int | None) -> Stage:
    """Returns the rows in batches of `held`, or else of the length in their `BatchInfo`.

    The latter takes three more functions, each of which tf.data compiles anew for every pass.
    """

    def batched(run: tf.data.Dataset, size: int | tf.Tensor) -> tf.data.Dataset:
        if batch.kind != "PaddedBatch":
            return run.batch(size)
        shapes = ([], [2], *batch["padded_shapes"])
        zero = tf.constant(0, tf.int64)
        return run.padded_batch(size, shapes, (zero, zero, *batch["padding_values"]))

    if held:
        return rows.then(lambda data: batched(data, held))
    length_of_row = do_not_convert(lambda length, *_: length)
    length_of_run = do_not_convert(lambda length: length)
    group = do_not_convert(lambda _, run: batched(run, batch["batch_size"]))
    return rows.then(
        lambda data: data.group_by_window(length_of_row, group, window_size_func=length_of_run)
    )
