"""The split way: each replica runs the step on its own rows, as if they were the batch.

A mean over `n` of the batch's `N` examples then counts `n / N`, the replica's share. Whatever is
not a mean is brought into that form where it arises. Gradients are summed before the optimizer
sees them, so clipping, accumulation and loss scaling act on the whole batch's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute, graphs, keras_metrics
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Gradient, Loss, Metric, Optimizer
from strategy_utils._patches import compiled_losses, model_calls, optimizer_updates
from strategy_utils._patches.attributes import patched
from strategy_utils.runtime.collectives import Group, MergingGroup
from strategy_utils.training import replica
from strategy_utils.training.data import batches
from strategy_utils.training.data.shards import Shard
from strategy_utils.training.planning import known
from strategy_utils.training.planning.plan import Plan
from strategy_utils.training.planning.terms import Reduction
from strategy_utils.training.replicas import operations, running_state
from strategy_utils.training.replicas.exchange import with_gradient_times
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part
from strategy_utils.training.step import outputs_weighted_by_rows


class SplitStep(ParallelStep):
    """Each part has a replica's own rows, or a real example that does not count."""

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        self._top_level = graphs.current_graph()
        with (
            model_calls.calls_wrapped(self.model, replica.marking_call),
            compiled_losses.losses_wrapped(
                self.model, functools.partial(_whole_batch_loss, self.plan)
            ),
            optimizer_updates.intercepted(self.model, self._update, plain_only=True),
            outputs_weighted_by_rows(self.model, lambda: _shard().count),
        ):
            yield

    def _run(self, me: replica.Replica, part: Part) -> Any:
        if part.counts is None:
            rows = batches.static_rows(part.batch)
            shard = Shard(me.group.index * rows, rows, self._size * rows)  # type: ignore[operator]
        else:
            shard = Shard(None, *tf.unstack(part.counts))
        me.is_split = True
        state = self._running_state(self.step.written)
        with (
            self._holding(shard),
            running_state.kept_unless(shard.is_even or shard.count > 0, self.sums),
            running_state.changes_combined(me.group, shard, state),
        ):
            result = self.step(part.batch)
        if self.step.method == "predict_step":
            return result
        means = operations.all_reduce(me.group, list(map(shard.weighted, result.values())))
        return dict(zip(result, means, strict=True))

    def _update(
        self, optimizer: Optimizer, gradients: list[Gradient], weights: Any, apply: Any
    ) -> Any:
        me, shard = replica.me(), _shard()
        factor = self._size if me.counts.pop(("scaled", id(optimizer)), 0) else 1

        def contribution(gradient: Gradient) -> Any:
            if not isinstance(gradient, tf.IndexedSlices):
                weighted = shard.weighted(tf.convert_to_tensor(gradient))
                return weighted * factor if factor > 1 else weighted
            values = contribution(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

        own = batches.map_parts(contribution, gradients)
        sums = operations.summed_gradients(me.group, own, shard, self._group_for_gradients())
        with me.holding(None):
            return apply(sums)

    def _group_for_gradients(self) -> Group:
        """One that honours --all_reduce_alg, where the strategy's own reduction can run."""
        group = replica.me().group
        is_mirrored = isinstance(self.strategy, tf.distribute.MirroredStrategy)
        at_top = graphs.current_graph() is self._top_level
        if is_mirrored and at_top and distribute.has_own_reduction(self.strategy):
            return MergingGroup(group.index, group.size)
        return group

    def _add_loss(self, term: tf.Tensor, reduction: Reduction) -> tf.Tensor:
        return _as_mean(term) if reduction is Reduction.SUM else term

    def _method_patches(self) -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
        yield from super()._method_patches()
        for optimizer in self.step.optimizers:
            if name := optimizer_compat.loss_scaling_method(optimizer):
                yield optimizer, name, lambda scale, o=optimizer: self._scaling_loss(o, scale)  # type: ignore[misc]
        for metric in keras_metrics.per_example_loss_trackers(self.model):
            yield metric, "update_state", _weighing_by_batch
        for metric in self.plan.summed_metrics:
            if keras_metrics.is_plain_tracker(self.model, metric):
                yield metric, "update_state", lambda f, m=metric: self._tracking(m, f)  # type: ignore[misc]
            elif known.is_declared_loss_or_metric(metric) and (
                function := keras_metrics.metric_function(self.model, metric)
            ):
                yield metric, "update_state", lambda f, g=function: _weighing_means(g, f)  # type: ignore[misc]

    def _scaling_loss(self, optimizer: Optimizer, scale: Callable[..., Any]) -> Callable[..., Any]:
        """A mean over fewer examples has larger float16 gradients, which would overflow sooner."""

        def scale_loss(loss: tf.Tensor) -> tf.Tensor:
            replica.me().counts["scaled", id(optimizer)] = 1
            return scale(loss / self._size)

        return scale_loss

    def _tracking(self, metric: Metric, update: Callable[..., Any]) -> Callable[..., Any]:
        """For a tracker that may get one value a step, such as a loss."""

        def update_state(values: Any, sample_weight: Any = None) -> Any:
            given = batches.tensors_in((values, sample_weight))
            reductions = [self._reduction(metric) for x in given if x.shape.rank == 0]
            if replica.me().shard and getattr(values, "shape", ()) == ():
                is_sum = tf.is_tensor(values) and reductions[:1] == [Reduction.SUM]
                values = _as_mean(values) if is_sum else values
                sample_weight = _shard().fraction() if sample_weight is None else sample_weight
            return update(values, sample_weight=sample_weight)

        return update_state


def _shard() -> Shard:
    shard = replica.me().shard
    assert shard
    return shard


def _as_mean(total: tf.Tensor) -> tf.Tensor:
    """A sum over this replica's rows, in the form that its share will turn back into that sum."""
    total = total if total.dtype.is_floating else tf.cast(total, tf.float32)
    return tf.math.divide_no_nan(total, _shard().fraction(total.dtype))


def _weighing_by_batch(update: Callable[..., Any]) -> Callable[..., Any]:
    def update_state(values: Any, sample_weight: Any) -> Any:
        is_unreduced = values.shape.rank != 0
        return update(values, _as_mean(sample_weight) if is_unreduced else sample_weight)

    return update_state


def _weighing_means(function: Any, update: Callable[..., Any]) -> Callable[..., Any]:
    """For a metric function that may take the mean itself."""

    def update_state(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if sample_weight is None and function(y_true, y_pred).shape.rank == 0:
            sample_weight = _shard().fraction()
        return update(y_true, y_pred, sample_weight=sample_weight)

    return update_state


def _whole_batch_loss(
    plan: Plan, loss: Loss, run: Any, y_pred: Any, sample_weight: Any
) -> tf.Tensor:
    """Keras's reductions of a value for each example. A plain mean needs nothing.

    A mean over valid steps or over weights costs one more all-reduce, for its divisor.
    """
    (value, values), shard = run(), _shard()
    reduction = str(loss.reduction).lower()
    if not isinstance(values, tf.Tensor) or values.shape.rank == 0:
        return value
    if reduction == "none":
        return with_gradient_times(value, tf.math.divide_no_nan(1.0, shard.fraction()))
    if reduction == "sum":
        return _as_mean(value)
    masks = [mask for mask in map(keras_compat.mask_of, (y_pred, values)) if mask is not None]
    by_weight = reduction == "mean_with_sample_weight"
    weights = [sample_weight] * (by_weight and sample_weight is not None)
    widths_may_differ = plan.widths_may_differ and not values.shape[1:].is_fully_defined()
    if not (masks or weights or widths_may_differ):
        return value
    with patched(loss, reduction="sum"):
        total, _ = run()
    factors = [tf.cast(part, total.dtype) for part in masks + weights]
    divisor = _divisor(factors, tf.cast(tf.size(values), total.dtype), by_weight)
    everyones = operations.all_reduce(replica.me().group, [shard.if_any(divisor)])[0]
    return _as_mean(tf.math.divide_no_nan(total, tf.stop_gradient(everyones)))


def _divisor(factors: list[tf.Tensor], size: tf.Tensor, by_weight: bool) -> tf.Tensor:
    """What Keras divides this replica's sum by."""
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
