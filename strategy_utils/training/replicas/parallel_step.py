"""What both ways of sharing a step do: running a function on every replica."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Layer, Logs, Metric, Variable
from strategy_utils._patches import (
    batch_norm,
    model_calls,
    replica_context,
    tracing,
    variable_access,
)
from strategy_utils._patches.attributes import patched
from strategy_utils.runtime.collectives import Group, InstanceKeys, MergingGroup, TPUGroup
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import replica
from strategy_utils.training.data import batches, shards
from strategy_utils.training.planning.plan import Plan
from strategy_utils.training.planning.terms import Reduction
from strategy_utils.training.replicas import operations, running_state
from strategy_utils.training.replicas.exchange import ExchangingReplica
from strategy_utils.training.replicas.nests import gather_nest
from strategy_utils.training.step import Step


class Part(NamedTuple):
    """A replica's input. `counts` are its rows and the batch's, unless all hold equally many."""

    batch: batches.Batch
    counts: Any = None


@dataclasses.dataclass(frozen=True)
class Seeds:
    """For stateful random ops. The same on every task.

    Attributes:
        whole, first_op: The global seed, and the first op's own, where replicas must draw alike.
        partial: Each replica adds its number to this where they must not.
    """

    whole: int
    first_op: int
    partial: int


class ParallelStep:
    """A step on all of this task's replicas.

    Attributes:
        sums: Metric variables that each replica adds to by itself during a call.
    """

    def __init__(self, step: Step, plan: Plan, seeds: Seeds) -> None:
        self.step, self.plan, self._seeds = step, plan, seeds
        self.model, self.strategy = step.model, step.strategy
        self._size = distribute.replica_count(self.strategy)
        self._summed = set(map(id, plan.summed_metrics))
        metrics = keras_compat.metrics(self.model)
        whole = {id(v) for m in metrics if id(m) not in self._summed for v in self._state_of([m])}
        self.sums = [v for v in self._state_of(plan.summed_metrics) if id(v) not in whole]
        self._metric_state = set(map(id, self._state_of(metrics)))

    def begin(self) -> None:
        """Before the steps of a call."""
        if self.sums:
            self._on_replicas(lambda group: running_state.spread(group, self.sums))

    def end(self, own_logs: Logs) -> dict[str, Any]:
        """After them. Returns the logs."""

        def finish(group: Group) -> dict[str, Any]:
            running_state.collect(group, self.sums)
            with replica.acting_as(replica.Replica(group), self.model):
                return self.step.logs(own_logs)

        return self._on_replicas(finish)[0]

    def __call__(self, parts: Sequence[Part], around: Any = contextlib.nullcontext) -> Any:
        """What the step returns on each of this task's replicas. Each runs within `around()`."""

        def replica_step(group: Group, part: Part) -> Any:
            me = ExchangingReplica(group, rows=batches.rows(part.batch))
            with (
                replica.acting_as(me, self.model),
                model_calls.own_global_seeds(self.model, self.step),
                self._seeded(self._seeds.whole, self._seeds.first_op),
                around(),
            ):
                return self._run(me, part)

        with contextlib.ExitStack() as stack:
            for instance, name, wrap in self._method_patches():
                hook = do_not_convert(wrap(getattr(instance, name)))
                stack.enter_context(patched(instance, **{name: hook}))
            stack.enter_context(self.step.by_rows())
            stack.enter_context(batch_norm.masked_moments_synchronised(self.model))
            stack.enter_context(self._tracing())
            return self._on_replicas(replica_step, parts)

    def _tracing(self) -> AbstractContextManager[Any]:
        """A context around the trace of every replica."""
        raise NotImplementedError

    def _run(self, me: replica.Replica, part: Part) -> Any:
        """One replica's step."""
        raise NotImplementedError

    def _add_loss(self, term: tf.Tensor, reduction: Reduction) -> tf.Tensor:
        """What to add for a term that was computed from some of the rows."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _holding(self, shard: shards.Shard) -> Iterator[None]:
        """The code in the block has these rows, and random draws of its own."""
        me = replica.me()
        number = me.group.index if isinstance(me.group.index, int) else 0
        with me.holding(shard), self._seeded(self._seeds.partial + number):
            yield

    def _seeded(self, seed: int, first_op: int | None = None) -> AbstractContextManager[Any]:
        return (
            contextlib.nullcontext() if tf.executing_eagerly() else tracing.seeded(seed, first_op)
        )

    def _on_replicas(self, function: Callable[..., Any], parts: Sequence[Part] = ()) -> Any:
        """`function(group)`, or `function(group, part)`, on each replica."""
        strategy, first_key = self.strategy, InstanceKeys.unused
        mine = distribute.local_replicas(strategy)
        assert strategy
        are_hosts = len(mine) == 1 and "CPU" in strategy.extended.worker_devices[0]

        def run(*tensors: Any) -> Any:
            context = tf.distribute.get_replica_context()
            group: Any
            if is_tpu(strategy):
                place, group = 0, TPUGroup(context.replica_id_in_sync_group, self._size)
            else:
                place = distribute.place_of(context)
                kind = MergingGroup if tf.executing_eagerly() else Group  # Raw ops would block.
                wiring = distribute.collective_group(strategy, place)
                keys = InstanceKeys(first_key)
                group = kind(mine[place], self._size, *wiring, keys, are_hosts=are_hosts)
            if not parts:
                return function(group)
            return function(group, batches.from_components(parts[place], list(tensors)))

        columns = zip(*map(batches.components, parts), strict=True)
        arguments = [
            strategy.experimental_distribute_values_from_function(
                lambda context, column=column: column[context.replica_id_in_sync_group - mine[0]]
            )
            for column in columns
        ]
        slots = [v for each in self.step.optimizers for v in optimizer_compat.variables_of(each)]
        written = [*self.step.variables, *keras_compat.all_variables(self.model), *slots]
        options = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)
        with (
            replica_context.replicas_kept_apart(strategy),
            variable_access.written_locally(written),
        ):
            results = strategy.run(do_not_convert(run), arguments, options=options)
        return strategy.experimental_local_results(results)

    def _method_patches(self) -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
        """Each object, the name of a method, and a function from that to its replacement."""
        for layer in keras_compat.layers(self.model):
            yield layer, "add_loss", lambda add, layer=layer: self._adding_terms(layer, add)  # type: ignore[misc]
        for generator in (*keras_compat.seed_generators(self.model), self.step.seed_generator):
            if generator is not None:
                yield generator, "next", _own_stream
        for metric in keras_compat.metrics(self.model):
            if id(metric) not in self._summed:
                yield metric, "update_state", lambda f, m=metric: self._on_whole_batch(m, f)  # type: ignore[misc]

    def _reduction(self, owner: Any) -> Reduction:
        """That of the next scalar that a layer or metric is given."""
        me, found = replica.me(), self.plan.terms.get(id(owner))
        if not found or not me.in_call:
            return Reduction.MEAN
        me.counts[id(owner)] += 1
        return found[(me.counts[id(owner)] - 1) % len(found)]

    def _total(self, term: tf.Tensor, reduction: Reduction) -> tf.Tensor:
        """The value on the whole batch of a scalar that was computed from this replica's rows."""
        me = replica.me()
        assert me.shard
        term = term if term.dtype.is_floating else tf.cast(term, tf.float32)
        own = me.shard.if_any(term) if reduction is Reduction.SUM else me.shard.weighted(term)
        return operations.summed(me.group, [own])[0]

    def _adding_terms(self, layer: Layer, add: Callable[..., Any]) -> Callable[..., Any]:
        def adjusted(term: Any) -> Any:
            if not tf.is_tensor(term):
                return term
            reduction = self._reduction(layer)
            return self._add_loss(term, reduction) if replica.me().shard else term

        return lambda loss, **options: add(tf.nest.map_structure(adjusted, loss), **options)

    def _on_whole_batch(self, metric: Metric, update: Callable[..., Any]) -> Callable[..., Any]:
        """The metric sees every row on every replica, so its state may be of any kind."""

        def update_state(*args: Any, **kwargs: Any) -> Any:
            me, given = replica.me(), batches.tensors_in((args, kwargs))
            reductions = [self._reduction(metric) for x in given if x.shape.rank == 0]
            if me.shard is None:
                return update(*args, **kwargs)
            scalars = map(self._total, (x for x in given if x.shape.rank == 0), reductions)
            rows = iter(gather_nest(me.group, [x for x in given if x.shape.rank != 0], me.shard))
            wholes = [next(scalars if x.shape.rank == 0 else rows) for x in given]
            args, kwargs = batches.with_tensors((args, kwargs), wholes)
            with me.holding(None):
                return update(*args, **kwargs)

        return update_state

    def _running_state(self, written: Sequence[Variable]) -> list[Any]:
        state = (v for v in written if id(v) not in self._metric_state)
        return [
            v for v in state if distribute.is_distributed(v) and running_state.is_running_state(v)
        ]

    @staticmethod
    def _state_of(metrics: Sequence[Metric]) -> list[Any]:
        return keras_compat.distinct(v for metric in metrics for v in metric.variables)


def _own_stream(draw: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Otherwise every replica would drop the same units of its different examples."""

    def next_seed(*args: Any, **kwargs: Any) -> tf.Tensor:
        seed, me = draw(*args, **kwargs), replica.me()
        if me.shard is None:
            return seed
        number = tf.cast(me.group.index, seed.dtype)
        return tf.bitwise.bitwise_xor(seed, tf.stack([number * 65537, tf.zeros_like(number)]))

    return next_seed
