"""What every way of sharing a step does: running a function on each replica."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat import distribute, graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Logs, Metric, Nest, Variable
from strategy_utils._patches import model_calls, replica_context, tracing, variable_access
from strategy_utils.data import batches
from strategy_utils.runtime.collectives import Group, InstanceKeys, MergingGroup, TPUGroup
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import replica
from strategy_utils.training.planning.plan import Plan
from strategy_utils.training.replicas import running_state
from strategy_utils.training.shards import Shard
from strategy_utils.training.step import Step

# XLA would lay a draw out otherwise. A function, a branch or a loop may hold one, or a collective.
_OUTSIDE_XLA = re.compile(
    "Collective|Nccl|Random|TruncatedNormal|Multinomial|Call$|If$|Case$|While$"
)


class Part(NamedTuple):
    """A replica's input. A replica with no rows has a real example, which does not count.

    Attributes:
        place: Its shard's start, count and total. None if all replicas have equally many rows.
        counts: With an input function, every replica's number of rows.
    """

    batch: batches.Batch
    place: tf.Tensor | None = None
    counts: tf.Tensor | None = None

    def shard(self, group: Group) -> Shard:
        if self.place is not None:
            return Shard(*tf.unstack(self.place))
        rows = batches.static_rows(self.batch)
        return Shard(group.index * rows, rows, group.size * rows)  # type: ignore[operator]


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
        predicts_own_rows: Whether each replica returns its rows of a prediction, or all of it.
    """

    predicts_own_rows = True
    replica_kind: type[replica.Replica] = replica.Replica

    def __init__(self, step: Step, plan: Plan, seeds: Seeds) -> None:
        self.step, self.plan, self._seeds = step, plan, seeds
        self.model, self.strategy = step.model, step.strategy
        self._size = distribute.replica_count(self.strategy)
        summed = set(map(id, plan.summed_metrics))
        others = [m for m in keras_compat.metrics(self.model) if id(m) not in summed]
        whole = set(map(id, state_of(others)))
        self.sums = [v for v in state_of(plan.summed_metrics) if id(v) not in whole]

    def begin(self) -> None:
        """Before the steps of a call."""
        if self.sums:
            self._on_replicas(lambda group: running_state.spread(group, self.sums))

    def end(self, own_logs: Logs) -> Logs:
        """After them. Returns the logs."""

        def finish(group: Group) -> Logs:
            running_state.collect(group, self.sums)
            with replica.acting_as(replica.Replica(group), self.model):
                return self.step.logs(own_logs)

        return self._on_replicas(finish)[0]

    def __call__(self, parts: Sequence[Part]) -> list[Nest]:
        """What the step returns on each of this task's replicas."""

        def replica_step(group: Group, part: Part) -> Nest:
            me = self.replica_kind(group)
            with (
                replica.acting_as(me, self.model),
                model_calls.own_global_seeds(self.model, self.step),
            ):
                return self._run(me, part)

        self._top_level = graphs.current_graph()
        with self.step.updating(), self._tracing(), self._compiling():
            return self._on_replicas(replica_step, parts)

    def _tracing(self) -> AbstractContextManager[Any]:
        """A context around the trace of every replica."""
        return contextlib.nullcontext()

    def _compiling(self) -> AbstractContextManager[Any]:
        """With `jit_compile`, XLA gets the stretches of ops between the collectives."""
        wants_xla = keras_compat.wants_xla(self.model, self.step.method)
        if not wants_xla or is_tpu(self.strategy) or tf.executing_eagerly():
            return contextlib.nullcontext()
        return tf.xla.experimental.jit_scope(lambda node: not _OUTSIDE_XLA.search(node.op))

    def _run(self, me: replica.Replica, part: Part) -> Nest:
        """One replica's step."""
        raise NotImplementedError

    def _seeded(self, seed: int, first_op: int | None = None) -> AbstractContextManager[Any]:
        return (
            contextlib.nullcontext() if tf.executing_eagerly() else tracing.seeded(seed, first_op)
        )

    def group_for_gradients(self) -> Group:
        """One that honours --all_reduce_alg, where the strategy's own reduction can run."""
        group = replica.me().group
        is_mirrored = isinstance(self.strategy, tf.distribute.MirroredStrategy)
        at_top = graphs.current_graph() is self._top_level
        if is_mirrored and at_top and distribute.has_own_reduction(self.strategy):
            return MergingGroup(group.index, group.size)
        return group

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


def state_of(metrics: Sequence[Metric]) -> list[Variable]:
    return keras_compat.distinct(v for metric in metrics for v in metric.variables)
