"""Runs a step that is declared with `per_example` on each replica's own rows alone.

A mean over `n` of the batch's `N` examples then counts `n / N`, the replica's share. Keras's
other reductions of a loss are brought into that form. Gradients are summed before the optimizer
sees them, so clipping, accumulation and loss scaling act on the whole batch's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils import differentiable_collectives, partition
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import keras_metrics
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import AnyTensor, Gradient, Loss, Nest, Optimizer, Variable
from strategy_utils._patches import compiled_losses, optimizer_updates
from strategy_utils._patches.attributes import patched
from strategy_utils.data import batches
from strategy_utils.partition import RowRange
from strategy_utils.runtime import replica
from strategy_utils.training import batch_statistics
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.declared_replica import DeclaredReplica, with_gradient_times
from strategy_utils.training.replicas.nests import gather_nest
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds, state_of
from strategy_utils.training.replicas.plan import Plan
from strategy_utils.training.step import Step, outputs_weighted_by_rows


class DeclaredStep(ParallelStep):
    """Runs the model's step on each replica's own rows, and weighs the results by their share."""

    replica_kind = DeclaredReplica

    def __init__(self, step: Step, seeds: Seeds, plan: Plan) -> None:
        super().__init__(step, seeds, plan.summed_metrics)
        self.plan = plan

    @contextlib.contextmanager
    def _around_replicas(self) -> Iterator[None]:
        self._scaled: set[tuple[int, int]] = set()  # Each replica and optimizer, until it updates.
        loss = functools.partial(_whole_batch_loss, self.plan)
        with contextlib.ExitStack() as stack:
            stack.enter_context(super()._around_replicas())
            for instance, name, wrap in self._method_patches():
                method = do_not_convert(wrap(getattr(instance, name)))
                stack.enter_context(patched(instance, **{name: method}))
            stack.enter_context(batch_statistics.synchronised(self.model))
            stack.enter_context(compiled_losses.losses_wrapped(self.model, loss))
            stack.enter_context(
                optimizer_updates.intercepted(self.model, self._update, plain_only=True)
            )
            stack.enter_context(outputs_weighted_by_rows(self.model, lambda: _own_rows().count))
            yield

    def _run(self, me: replica.Replica, part: Part) -> Nest:
        rows = part.rows(me.group)
        of_metrics = set(map(id, state_of(keras_compat.metrics(self.model))))
        written = (v for v in self.step.written if id(v) not in of_metrics)
        state = [v for v in written if running_state.is_running_state(v)]
        number = me.group.index if isinstance(me.group.index, int) else 0
        with (
            me.holding(rows),
            self._seeded(self._seeds.partial + number),
            running_state.kept_unless(rows.is_even or rows.count > 0, self.sums),
            running_state.changes_combined(me.group, rows, state),
        ):
            result = self.step(part.batch)
        if self.step.method == "predict_step":
            return result
        means = partition.all_reduce(me.group, list(map(rows.weighted, result.values())))
        return dict(zip(result, means, strict=True))

    def _update(
        self,
        optimizer: Optimizer,
        gradients: list[Gradient],
        weights: list[Variable],
        apply: Callable[..., Any],
    ) -> Any:
        me, rows = replica.required(), _own_rows()
        factor = self._size if (id(me), id(optimizer)) in self._scaled else 1
        self._scaled.discard((id(me), id(optimizer)))

        def contribution(gradient: Gradient) -> Gradient:
            if not isinstance(gradient, tf.IndexedSlices):
                weighted = rows.weighted(tf.convert_to_tensor(gradient))
                return weighted * factor if factor > 1 else weighted
            values = contribution(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

        own = batches.map_parts(contribution, gradients)
        sums = differentiable_collectives.all_sum_gradients(
            me.group, own, rows, self.group_for_gradients()
        )
        with me.holding(None):
            return apply(sums)

    def _method_patches(self) -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
        """Gives each object to patch, its method's name, and a function that wraps the method."""
        for generator in (*keras_compat.seed_generators(self.model), self.step.seed_generator):
            if generator is not None:
                yield generator, "next", _own_stream
        for optimizer in self.step.optimizers:
            if name := optimizer_compat.loss_scaling_method(optimizer):
                yield optimizer, name, functools.partial(self._scaling_loss, optimizer)
        summed = set(map(id, self.plan.summed_metrics))
        for metric in keras_compat.metrics(self.model):
            if id(metric) not in summed:
                yield metric, "update_state", _on_whole_batch
        for metric in keras_metrics.per_example_loss_trackers(self.model):
            yield metric, "update_state", _weighing_by_batch
        for metric in self.plan.summed_metrics:
            if keras_metrics.is_plain_tracker(self.model, metric):
                yield metric, "update_state", _tracking
            elif function := keras_metrics.metric_function(self.model, metric):
                yield metric, "update_state", functools.partial(_weighing_means, function)

    def _scaling_loss(self, optimizer: Optimizer, scale: Callable[..., Any]) -> Callable[..., Any]:
        """Scales the loss down, as a mean over fewer rows would overflow float16 sooner."""

        def scale_loss(loss: tf.Tensor) -> tf.Tensor:
            self._scaled.add((id(replica.required()), id(optimizer)))
            return scale(loss / self._size)

        return scale_loss


def _own_stream(draw: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Gives each replica its own random numbers, or all would drop the same units."""

    def next_seed(*args: Any, **kwargs: Any) -> tf.Tensor:
        seed = draw(*args, **kwargs)
        number = tf.cast(replica.required().group.index, seed.dtype)
        return tf.bitwise.bitwise_xor(seed, tf.stack([number * 65537, tf.zeros_like(number)]))

    return next_seed


def _on_whole_batch(update: Callable[..., Any]) -> Callable[..., Any]:
    """Shows a metric every row on every replica, so that its state may be of any kind."""

    def update_state(*args: Any, **kwargs: Any) -> Any:
        me, given = replica.required(), batches.tensors_in((args, kwargs))
        if me.rows is None:
            return update(*args, **kwargs)
        own = [me.rows.weighted(_as_float(x)) for x in given if x.shape.rank == 0]
        means = iter(partition.all_reduce(me.group, own))
        gathered = iter(gather_nest(me.group, [x for x in given if x.shape.rank != 0], me.rows))
        wholes = [next(means if x.shape.rank == 0 else gathered) for x in given]
        args, kwargs = batches.with_tensors((args, kwargs), wholes)
        with me.holding(None):
            return update(*args, **kwargs)

    return update_state


def _tracking(update: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the update of a tracker that may get one mean a step, such as a loss."""

    def update_state(values: Any, sample_weight: Any = None) -> Any:
        if replica.required().rows and getattr(values, "shape", ()) == () and sample_weight is None:
            sample_weight = _own_rows().fraction()
        return update(values, sample_weight=sample_weight)

    return update_state


def _as_float(x: tf.Tensor) -> tf.Tensor:
    return x if x.dtype.is_floating else tf.cast(x, tf.float32)


def _own_rows() -> RowRange:
    rows = replica.required().rows
    assert rows
    return rows


def _as_mean(total: tf.Tensor) -> tf.Tensor:
    """Scales a sum over this replica's rows, so that weighing it by its share gives that sum."""
    total = _as_float(total)
    return tf.math.divide_no_nan(total, _own_rows().fraction(total.dtype))


def _weighing_by_batch(update: Callable[..., Any]) -> Callable[..., Any]:
    def update_state(values: Any, sample_weight: Any) -> Any:
        is_unreduced = values.shape.rank != 0
        return update(values, _as_mean(sample_weight) if is_unreduced else sample_weight)

    return update_state


def _weighing_means(function: Any, update: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the update of a metric whose function may take the mean itself."""

    def update_state(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if sample_weight is None and function(y_true, y_pred).shape.rank == 0:
            sample_weight = _own_rows().fraction()
        return update(y_true, y_pred, sample_weight=sample_weight)

    return update_state


def _whole_batch_loss(
    plan: Plan,
    loss: Loss,
    run: Callable[..., Any],
    y_pred: AnyTensor,
    sample_weight: tf.Tensor | None,
) -> tf.Tensor:
    """Reduces a loss as Keras does over the whole batch. A plain mean needs no change.

    A mean over valid steps or over weights costs one more all-reduce, for its divisor.
    """
    (value, values), rows = run(), _own_rows()
    reduction = str(loss.reduction).lower()
    if not isinstance(values, tf.Tensor) or values.shape.rank == 0:
        return value
    if reduction == "none":
        return with_gradient_times(value, tf.math.divide_no_nan(1.0, rows.fraction()))
    if reduction == "sum":
        return _as_mean(value)
    masks = [mask for mask in map(keras_compat.mask_of, (y_pred, values)) if mask is not None]
    by_weight = reduction == "mean_with_sample_weight"
    weights = [sample_weight] if by_weight and sample_weight is not None else []
    widths_may_differ = plan.widths_may_differ and not values.shape[1:].is_fully_defined()
    if not (masks or weights or widths_may_differ):
        return value
    with patched(loss, reduction="sum"):
        total, _ = run()
    factors = [tf.cast(part, total.dtype) for part in masks + weights]
    divisor = _divisor(factors, tf.cast(tf.size(values), total.dtype), by_weight)
    everyones = partition.all_reduce(replica.required().group, [rows.if_any(divisor)])[0]
    return _as_mean(tf.math.divide_no_nan(total, tf.stop_gradient(everyones)))


def _divisor(factors: list[tf.Tensor], size: tf.Tensor, by_weight: bool) -> tf.Tensor:
    """Returns what Keras divides this replica's sum by."""
    if not factors:
        return size
    rank = max(factor.shape.rank for factor in factors)
    product = 1
    for factor in factors:
        product *= factor[(..., *[None] * (rank - factor.shape.rank))]
    total = tf.reduce_sum(product)
    if by_weight:
        return total
    return size * tf.math.divide_no_nan(total, tf.cast(tf.size(product), size.dtype))
