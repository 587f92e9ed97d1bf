"""The usual way: the step is traced as for one device, and then divided op by op.

Backward pass, optimizer and metrics are ops like any other, so nothing here knows of them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Gradient, Nest, Optimizer, Variable
from strategy_utils._patches import optimizer_updates
from strategy_utils._patches.virtual_variable import VirtualVariable
from strategy_utils.data import batches
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training import batch_statistics, marks, replica
from strategy_utils.training.planning.placements import WHOLE, Fact, Length, Rows, is_divided
from strategy_utils.training.planning.plan import divide
from strategy_utils.training.replicas.held import Held, Peers
from strategy_utils.training.replicas.nests import gather_nest
from strategy_utils.training.replicas.parallel_step import Part
from strategy_utils.training.replicas.replay import Replay
from strategy_utils.training.replicas.undivided_step import UndividedStep


class DividedStep(UndividedStep):
    """Each part has a replica's own rows, or with the plan's `rows_differ` the whole batch."""

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with (
            batch_statistics.marked(self.model),
            optimizer_updates.intercepted(self.model, _with_whole_sparse_gradients),
        ):
            yield

    def _run(self, me: replica.Replica, part: Part) -> Nest:
        own, shard = part.batch, part.shard(me.group)
        spec = self.step.spec
        if not self.step.needs_static_rows:
            spec = batches.any_size(batches.spec_of(own))
        graph = graphs.scratch_graph("step")
        with graph.as_default():
            batch = batches.placeholders(spec)
            result = self._as_one_device(me, batch)
            result = batches.map_parts(batches.as_tensor, result)
            outputs = batches.components(result)
        rows, is_whole = shard.total if shard.is_even else None, self.plan.rows_differ
        plan, division, _ = divide(graph, batch, outputs, rows, is_whole)

        own_rows = Rows(0, Length(division))
        if self.step.method == "predict_step":
            are_own = [fact.placement == own_rows for fact in plan.found()]
            self.predicts_own_rows = all(are_own) and len(outputs) == len(batches.leaves(result))
        plan.require([own_rows if self.predicts_own_rows else WHOLE] * len(outputs))

        given = []
        for traced, leaf in zip(batches.leaves(batch), batches.leaves(own), strict=True):
            if not is_whole and not is_divided(plan.fact(batches.components(traced)[0]).placement):
                leaf = gather_nest(me.group, leaf, shard)
            pairs = zip(batches.components(traced), batches.components(leaf), strict=True)
            given += [Held(x, plan.fact(x), value) for x, value in pairs]
        given += [Held(inner, Fact(WHOLE), outer) for outer, inner in graph.captures]
        peers = Peers(
            me.group, {division: shard}, {division: part.counts}, self.group_for_gradients
        )
        is_one_task = job_of(self.strategy).context.size == 1
        return batches.from_components(result, Replay(plan, peers, is_one_task).run(given))


def _with_whole_sparse_gradients(
    optimizer: Optimizer,
    gradients: list[Gradient],
    weights: list[Variable],
    apply: Callable[..., Any],
) -> Any:
    """They are gathered once, rather than in each form that the optimizer gives them."""

    def marked(gradient: Gradient, weight: Variable) -> Gradient:
        is_sharded = isinstance(keras_compat.raw(weight), VirtualVariable)  # It has its own way.
        if isinstance(gradient, tf.IndexedSlices) and not is_sharded:
            return marks.whole_slices(gradient)
        return gradient

    return apply(list(map(marked, gradients, weights)))
