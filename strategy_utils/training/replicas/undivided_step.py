"""Runs a step on the whole batch on every replica, for one device's result at its speed."""

from collections.abc import Sequence

from strategy_utils._compat.types import Metric, Nest
from strategy_utils.runtime import replica
from strategy_utils.training.replicas import running_state
from strategy_utils.training.replicas.doubles import Doubles
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds
from strategy_utils.training.step import Step


class UndividedStep(ParallelStep):
    """Runs all rows on each replica, for `run_eagerly` or a batch that a TPU cannot divide."""

    predicts_own_rows = False

    def __init__(
        self, step: Step, seeds: Seeds, summed_metrics: Sequence[Metric], doubles: Doubles
    ) -> None:
        super().__init__(step, seeds, summed_metrics)
        self._doubles = doubles

    def begin(self) -> None:
        super().begin()
        self._doubles.refresh()

    def _run(self, me: replica.Replica, part: Part) -> Nest:
        # Only beside a declared step are there sums.
        with (
            running_state.kept_unless(me.group.index == 0, self.sums),
            self._doubles.used(self._place_of(me.group)),
        ):
            return self._as_one_device(part.batch)
