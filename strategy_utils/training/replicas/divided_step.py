"""Traces a step once, as for one device, and divides it op by op. This is the usual way.

Backward pass, optimizer and metrics are ops like any other, so nothing here knows of them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils import partition
from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Gradient, Nest, Optimizer, Spec, Variable
from strategy_utils._patches import optimizer_updates
from strategy_utils._patches.fused_adam import fused_adam
from strategy_utils._patches.virtual_variable import VirtualVariable
from strategy_utils.data import batches
from strategy_utils.runtime import replica
from strategy_utils.runtime.collectives import InstanceKeys
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import batch_statistics
from strategy_utils.training.replicas import micro_batches
from strategy_utils.training.replicas.doubles import Doubles
from strategy_utils.training.replicas.groups import local_groups
from strategy_utils.training.replicas.nests import gather_nest, without_scalars
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds
from strategy_utils.training.step import Step


class DividedStep(ParallelStep):
    """Runs each replica's part of the plan on its rows, or with `rows_differ` on all rows.

    Attributes:
        micro_batch_size: The most rows that a replica computes on at once, if not all of its own.
        tolerance: If set while the step is built, each op is compared with one device's.
    """

    def __init__(self, step: Step, seeds: Seeds, rows: int, rows_differ: bool) -> None:
        """Traces and plans the step, for the batches that it was built for. Every task calls it.

        Args:
            rows: The number of examples in a typical global batch.
        """
        super().__init__(step, seeds)
        self._rows_differ, self.doubles = rows_differ, Doubles(step)
        self._groups = local_groups(self.strategy)
        self.tolerance: float | None = None
        self.micro_batch_size = micro_batches.chosen_size(
            step, rows, lambda spec: self._planned(spec, micro_batch_size=1)[0]
        )
        self.partitioned, self._result = self._planned(step.spec, self.micro_batch_size)
        if self.micro_batch_size:
            micro_batches.require_possible(step, self.partitioned)
        self.predicts_own_rows = self.partitioned.returns_shards

    def _planned(
        self, spec: Spec, micro_batch_size: int | None
    ) -> tuple[partition.Partitioned, Nest]:
        """Returns the plan for such batches, and the result of its trace."""
        graph, batch, leads_process, result = self._trace(spec)
        are_sharded = [
            isinstance(leaf, tf.Tensor) and leaf.shape.rank != 0 and not self._rows_differ
            for leaf in batches.leaves(batch)
            for _ in batches.components(leaf)
        ]
        are_dense = all(isinstance(leaf, tf.Tensor) for leaf in batches.leaves(result))
        communicator = job_of(self.strategy).communicator
        partitioned = partition.Partitioned(
            graph,
            [*batches.components(batch), leads_process],
            batches.components(result),
            [*are_sharded, False],
            prefers_shards=self.step.method == "predict_step" and are_dense,
            all_gather_object=functools.partial(communicator.all_gather_object, "tracing"),
            micro_batch_size=micro_batch_size,
        )
        return partitioned, result

    def _trace(self, spec: Spec) -> tuple[tf.Graph, batches.Batch, tf.Tensor, Nest]:
        """Traces the step with the first replica's variables, for any replica to run."""
        group = dataclasses.replace(self._groups[0], keys=InstanceKeys(), device=None)
        with (
            self.step.tracing(group) as graph,
            self._writing_locally(),
            fused_adam(self.model, self.step.optimizers),
            self.step.updating(),
            batch_statistics.marked(self.model),
            optimizer_updates.intercepted(self.model, _with_whole_sparse_gradients),
        ):
            batch = batches.placeholders(spec)
            leads_process = tf.compat.v1.placeholder(tf.bool, [])
            if len(self._groups) > 1:
                replica.required().leads_process = leads_process
            result = self._as_one_device(batch)
            result = batches.map_parts(lambda x: tf.identity(batches.as_tensor(x)), result)
        return graph, batch, leads_process, result

    def begin(self) -> None:
        self.doubles.refresh()

    @contextlib.contextmanager
    def _around_replicas(self) -> Iterator[None]:
        yield  # The replicas only replay the trace.

    def _run(self, me: replica.Replica, part: Part) -> Nest:
        place = self._place_of(me.group)
        rows = part.rows(me.group, batches.static_rows(without_scalars(self.step.spec)))
        leaves = [
            x if self._rows_differ or isinstance(x, tf.Tensor) else gather_nest(me.group, x, rows)
            for x in batches.leaves(part.batch)
        ]
        group = self._groups[place]
        outputs = self.partitioned.build(
            self.group_for_gradients(),
            rows,
            [*batches.components(leaves), tf.constant(place == 0)],
            self._captures_of(place),
            leads_process=place == 0,
            counts=part.counts,
            devices={self.strategy.extended.worker_devices[0]: group.device},  # type: ignore[union-attr]
            xla_scope=f"replica_{place}" if self._wants_xla() else None,
            tolerance=self.tolerance,
        )
        return batches.from_components(self._result, outputs)

    def _captures_of(self, place: int) -> list[tf.Tensor]:
        """Returns what stands, on one replica, for each tensor that the trace has captured."""
        replaced = self.doubles.handles(place)
        replaced[id(self._groups[0].token)] = self._groups[place].token
        known = filter(distribute.is_distributed, self._variables())
        owners = {id(handle): v for v in known for handle in distribute.handles_of(v)}

        def counterpart(captured: tf.Tensor) -> tf.Tensor:
            if captured.dtype != tf.resource or id(captured) in replaced:
                return replaced.get(id(captured), captured)
            owner = owners.get(id(captured), distribute.container_of(captured))
            return (
                distribute.local_copy(owner).handle
                if distribute.is_distributed(owner)
                else captured
            )

        return list(map(counterpart, self.partitioned.captures))


def _with_whole_sparse_gradients(
    optimizer: Optimizer,
    gradients: list[Gradient],
    weights: list[Variable],
    apply: Callable[..., Any],
) -> Any:
    """Gathers each sparse gradient once, rather than in each form that the optimizer gives it."""

    def marked(gradient: Gradient, weight: Variable) -> Gradient:
        is_sharded = isinstance(keras_compat.raw(weight), VirtualVariable)  # It has its own way.
        if isinstance(gradient, tf.IndexedSlices) and not is_sharded:
            return partition.whole_slices(gradient)
        return gradient

    return apply(list(map(marked, gradients, weights)))
