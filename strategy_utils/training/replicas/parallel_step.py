"""Defines the base class of the ways to share a step, which runs a function on each replica."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat import distribute, graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Logs, Metric, Nest, Variable
from strategy_utils._patches import draw_seeds, model_calls, replica_context, variable_access
from strategy_utils._patches.effect_order import chained_by_replica
from strategy_utils.data import batches
from strategy_utils.partition import RowRange, compiles_with_xla
from strategy_utils.runtime import replica
from strategy_utils.runtime.collectives import Group, MergingGroup
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.groups import local_groups, on_replicas
from strategy_utils.training.replicas.nests import without_scalars
from strategy_utils.training.step import Step, outputs_weighted_by_rows


class Part(NamedTuple):
    """A replica's input. A replica with no rows has a real example, which does not count.

    Attributes:
        place: Its range's start, count and total. None if all replicas have equally many rows.
        counts: With an input function, every replica's number of rows.
    """

    batch: batches.Batch
    place: tf.Tensor | None = None
    counts: tf.Tensor | None = None

    def rows(self, group: Group, total: int | None = None) -> RowRange:
        """Returns its range of the global batch, whose `total` of rows the caller may know."""
        if self.place is not None:
            start, count, found = tf.unstack(self.place)
            return RowRange(start, count, total or found, group.index == 0)
        count = batches.static_rows(without_scalars(self.batch))
        return RowRange(group.index * count, count, group.size * count)  # type: ignore[operator]

    def real_rows_of(self, outputs: Nest) -> Nest:
        """Returns a replica's outputs, without those for an example that does not count."""
        return outputs if self.place is None else batches.slice_rows(outputs, 0, self.place[1])


@dataclasses.dataclass(frozen=True)
class Seeds:
    """Holds the seeds of stateful random ops, which are the same on every task.

    Attributes:
        whole: The global seed, where replicas must draw alike.
        first_op: The first op's own seed, or None if the user has set the global one.
        partial: Each replica adds its number to this where they must not.
    """

    whole: int
    first_op: int | None
    partial: int


class ParallelStep:
    """Runs a step on all of this task's replicas.

    Attributes:
        sums: Metric variables that each replica adds to by itself during a call.
        predicts_own_rows: Whether each replica returns its rows of a prediction, or all of it.
    """

    predicts_own_rows = True
    replica_kind: type[replica.Replica] = replica.Replica

    def __init__(self, step: Step, seeds: Seeds, summed_metrics: Sequence[Metric] = ()) -> None:
        self.step, self._seeds = step, seeds
        self.model, self.strategy = step.model, step.strategy
        self._size = distribute.replica_count(self.strategy)
        summed = set(map(id, summed_metrics))
        others = [m for m in keras_compat.metrics(self.model) if id(m) not in summed]
        whole = set(map(id, state_of(others)))
        self.sums = [v for v in state_of(summed_metrics) if id(v) not in whole]

    def begin(self) -> None:
        """Prepares the replicas for the steps of a call."""
        if self.sums:
            self._on_replicas(lambda group: running_state.spread(group, self.sums))

    def end(self, own_logs: Logs) -> Logs:
        """Returns the logs, after the steps of a call."""

        def finish(group: Group) -> Logs:
            running_state.collect(group, self.sums)
            with replica.acting_as(replica.Replica(group), self.model):
                return self.step.logs(own_logs)

        return self._on_replicas(finish)[0]

    def __call__(self, parts: Sequence[Part]) -> list[Nest]:
        """Returns what the step returns on each of this task's replicas."""

        def replica_step(group: Group, part: Part) -> Nest:
            me = self.replica_kind(group, leads_process=self._place_of(group) == 0)
            with (
                replica.acting_as(me, self.model),
                model_calls.own_global_seeds(self.model, self.step),
            ):
                return self._run(me, part)

        self._top_level = graphs.current_graph()
        are_several = len(local_groups(self.strategy)) > 1 and not tf.executing_eagerly()
        ordering = chained_by_replica() if are_several else contextlib.nullcontext()
        with ordering, self._around_replicas():
            return list(self._on_replicas(replica_step, parts))

    @contextlib.contextmanager
    def _around_replicas(self) -> Iterator[None]:
        """Holds while the replicas trace the step. XLA gets the stretches between collectives."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.step.updating())
            if self._wants_xla():
                scope = tf.xla.experimental.jit_scope(lambda node: compiles_with_xla(node.op))
                stack.enter_context(scope)
            yield

    def _wants_xla(self) -> bool:
        is_possible = not is_tpu(self.strategy) and not tf.executing_eagerly()
        return is_possible and keras_compat.wants_xla(self.model, self.step.method)

    def _run(self, me: replica.Replica, part: Part) -> Nest:
        """Runs one replica's step."""
        raise NotImplementedError

    def _as_one_device(self, batch: batches.Batch) -> Nest:
        """Calls the step with a whole batch, and with the random seeds that all replicas share."""
        with (
            contextlib.nullcontext() if is_tpu(self.strategy) else replica_context.merging_alone(),
            self._seeded(self._seeds.whole),
            outputs_weighted_by_rows(self.model, lambda: batches.rows(batch)),
        ):
            return self.step(batch)

    def _place_of(self, group: Group) -> int:
        """Returns the replica's number within its task. A TPU's replicas share one trace."""
        return 0 if group.is_tpu else group.index - distribute.local_replicas(self.strategy)[0]

    def _seeded(self, seed: int) -> AbstractContextManager[Any]:
        if tf.executing_eagerly():
            return contextlib.nullcontext()
        return draw_seeds.seeded(seed, self._seeds.first_op)

    def group_for_gradients(self) -> Group:
        """Returns the replica's group, which honours --all_reduce_alg where it can."""
        group = replica.required().group
        is_mirrored = isinstance(self.strategy, tf.distribute.MirroredStrategy)
        if is_mirrored and group.size > 1 and distribute.has_own_reduction(self.strategy):
            return MergingGroup(**vars(group) | {"top_level": self._top_level})
        return group

    def _variables(self) -> list[Variable]:
        slots = [v for each in self.step.optimizers for v in optimizer_compat.variables_of(each)]
        return keras_compat.distinct(
            [*self.step.variables, *keras_compat.all_variables(self.model), *slots]
        )

    def _writing_locally(self) -> AbstractContextManager[Any]:
        return variable_access.written_locally(self._variables())

    def _on_replicas(self, function: Callable[..., Any], parts: Sequence[Part] = ()) -> Any:
        with replica_context.replicas_kept_apart(self.strategy), self._writing_locally():
            return on_replicas(self.strategy, function, parts)


def state_of(metrics: Sequence[Metric]) -> list[Variable]:
    return keras_compat.distinct(v for metric in metrics for v in metric.variables)
