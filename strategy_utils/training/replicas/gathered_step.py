"""The gathered way: the step runs on the whole batch, and each model's call `f(x; w)` becomes

    gather(f(own_rows(x); broadcast(w)))

Whatever the step then does with the outputs, or with their gradients, it does as on one device.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import AnyTensor, Model
from strategy_utils._patches import model_calls, tracing, variable_access
from strategy_utils._patches.attributes import patched
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import replica
from strategy_utils.training.data import batches
from strategy_utils.training.data.shards import Shard
from strategy_utils.training.planning.plan import Plan
from strategy_utils.training.planning.survey import ModelCall, call_key
from strategy_utils.training.planning.terms import Reduction
from strategy_utils.training.replicas import operations, running_state
from strategy_utils.training.replicas.nests import gather_nest
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds
from strategy_utils.training.step import Step, outputs_weighted_by_rows


class GatheredStep(ParallelStep):
    """Each part is the whole batch."""

    def __init__(self, step: Step, plan: Plan, seeds: Seeds) -> None:
        super().__init__(step, plan, seeds)
        # A variable from outside the scope has one copy, which only the first replica may write.
        single = [v for v in step.written if not distribute.is_distributed(v)]
        others = 0 if is_tpu(self.strategy) else len(distribute.local_replicas(self.strategy)) - 1
        with tf.init_scope():
            self._doubles = [[(v, tf.Variable(v)) for v in single] for _ in range(others)]

    def begin(self) -> None:
        super().begin()
        for variable, double in itertools.chain(*self._doubles):
            double.assign(variable)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with (
            model_calls.calls_wrapped(self.model, self._call),
            outputs_weighted_by_rows(self.model, lambda: replica.me().rows),
        ):
            yield

    def _run(self, me: replica.Replica, part: Part) -> Any:
        place = me.group.index - distribute.local_replicas(self.strategy)[0] if self._doubles else 0
        with contextlib.ExitStack() as stack:
            for variable, double in self._doubles[place - 1] if place else ():
                stack.enter_context(variable_access.redirected(variable, double))
            # Only beside a split step, for a batch that a TPU cannot divide, are there sums.
            stack.enter_context(running_state.kept_unless(me.group.index == 0, self.sums))
            return self.step(part.batch)

    def _call(self, model: Model, run: Any, args: Any, kwargs: Any) -> Any:
        me, call = replica.me(), self.plan.calls.get(call_key(model, (args, kwargs)))
        with patched(me, in_call=True):
            if call is None or me.shard:
                return run(*args, **kwargs)
            given = batches.tensors_in((args, kwargs))
            shard = Shard.of(given[call.by_rows.index(True)], me.group.index, me.group.size)
            own = [self._own(x, shard, leads) for x, leads in zip(given, call.by_rows, strict=True)]
            args, kwargs = batches.with_tensors((args, kwargs), own)
            with (
                self._weights_shared(call),
                running_state.changes_combined(me.group, shard, self._running_state(call.written)),
                self._holding(shard),
                tracing.private_traces(),
            ):
                outputs = run(*args, **kwargs)
        wholes = gather_nest(me.group, batches.tensors_in(outputs), shard, aligned=True)
        return batches.with_tensors(outputs, wholes)

    def _own(self, whole: AnyTensor, shard: Shard, by_rows: bool) -> Any:
        group = replica.me().group
        if by_rows:
            return keras_compat.mapped_with_mask(
                lambda x: operations.own_rows(group, shard, x), whole
            )
        return operations.broadcast(group, [whole])[0] if whole.dtype.is_floating else whole

    @contextlib.contextmanager
    def _weights_shared(self, call: ModelCall) -> Iterator[None]:
        """Frozen weights are shared apart from the rest, so that they cost no gradient."""
        trained = set(map(id, keras_compat.trainable_variables(call.model)))
        tables = set() if is_tpu(self.strategy) else set(map(id, keras_compat.tables(call.model)))
        written = set(map(id, call.written))
        weights = [v for v in self.step.variables if v.trainable and distribute.is_distributed(v)]
        with contextlib.ExitStack() as stack:
            for is_trained in (True, False):
                chosen = [v for v in weights if (id(v) in trained) == is_trained]
                kept = [v for v in chosen if id(v) not in written]
                copies = list(map(distribute.local_copy, kept))
                values = [
                    distribute.read_without_copy(copy) if id(v) in tables else copy.read_value()
                    for v, copy in zip(kept, copies, strict=True)
                ]
                marked = operations.broadcast(replica.me().group, values)
                for copy, value in zip(copies, marked, strict=True):
                    stack.enter_context(
                        variable_access.reading_as(copy, lambda _, value=value: value)  # type: ignore[misc]
                    )
            for variable in (v for v in weights if id(v) in written):  # As in spectral norm.
                stack.enter_context(
                    variable_access.reading_as(distribute.local_copy(variable), _shared)
                )
            yield

    def _add_loss(self, term: tf.Tensor, reduction: Reduction) -> tf.Tensor:
        me = replica.me()
        if term.shape.rank and reduction is Reduction.SUM:  # One value for each row.
            return gather_nest(me.group, term, me.shard)
        return self._total(term, reduction)


def _shared(read: Any) -> tf.Tensor:
    return operations.broadcast(replica.me().group, [read()])[0]
