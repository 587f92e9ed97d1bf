"""A step that every replica runs on the whole batch: one device's result, at its speed."""

import contextlib
import itertools

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.types import Nest
from strategy_utils._patches import replica_context, variable_access
from strategy_utils.data import batches
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import replica
from strategy_utils.training.planning.plan import Plan
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds
from strategy_utils.training.step import Step, outputs_weighted_by_rows


class UndividedStep(ParallelStep):
    """For `run_eagerly`, and for a batch that a TPU cannot divide. Each part is the whole batch."""

    predicts_own_rows = False

    def __init__(self, step: Step, plan: Plan, seeds: Seeds) -> None:
        super().__init__(step, plan, seeds)
        # A variable from outside the scope has one copy, which only the first replica may write.
        single = [v for v in step.written if not distribute.is_distributed(v)]
        others = 0 if is_tpu(self.strategy) else len(distribute.local_replicas(self.strategy)) - 1
        with tf.init_scope():
            self._doubles = [[], *([(v, tf.Variable(v)) for v in single] for _ in range(others))]

    def begin(self) -> None:
        super().begin()
        for variable, double in itertools.chain(*self._doubles):
            double.assign(variable)

    def _run(self, me: replica.Replica, part: Part) -> Nest:
        # Only beside a declared step are there sums.
        with running_state.kept_unless(me.group.index == 0, self.sums):
            return self._as_one_device(me, part.batch)

    def _as_one_device(self, me: replica.Replica, batch: batches.Batch) -> Nest:
        place = 0
        if len(self._doubles) > 1:
            place = me.group.index - distribute.local_replicas(self.strategy)[0]
        with contextlib.ExitStack() as stack:
            for variable, double in self._doubles[place]:
                stack.enter_context(variable_access.redirected(variable, double))
            if not is_tpu(self.strategy):
                stack.enter_context(replica_context.merging_alone())
            stack.enter_context(self._seeded(self._seeds.whole, self._seeds.first_op))
            stack.enter_context(outputs_weighted_by_rows(self.model, lambda: batches.rows(batch)))
            return self.step(batch)
