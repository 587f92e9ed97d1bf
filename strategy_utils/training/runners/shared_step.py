"""Chooses how several replicas share a step, and runs it that way."""

import random
import warnings
from collections.abc import Callable, Sequence

import tensorflow as tf

from strategy_utils import logs
from strategy_utils._compat import distribute
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import Nest, Spec
from strategy_utils._compat.versions import raise_if_moved
from strategy_utils._patches import model_calls
from strategy_utils.data import batches
from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.partition import RowRange
from strategy_utils.runtime import micro_batch_size
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import batch_statistics, checks, consistency
from strategy_utils.training.replicas.declared_step import DeclaredStep
from strategy_utils.training.replicas.divided_step import DividedStep
from strategy_utils.training.replicas.nests import take_rows, without_scalars
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds
from strategy_utils.training.replicas.plan import Plan, Way, make_plan
from strategy_utils.training.replicas.undivided_step import UndividedStep
from strategy_utils.training.runners.base import LoopResult
from strategy_utils.training.step import Step
from strategy_utils.training.step_checks import TOLERANCE, VARIABLE, StepChecks


class _UndividedPart(Part):
    """A whole batch for every replica: see `UndividedStep`."""


class SharedStep:
    """Calling it with a part for each of this task's replicas runs one step.

    Attributes:
        needs_same_shapes: Whether the replicas' parts must have one shape beyond the first axis.
        needs_whole_batch: Whether the parts must be made by `cut`, from the global batch.
    """

    def __init__(
        self, step: Step, spec: Spec, rows: int, per_replica: bool, rows_differ: bool
    ) -> None:
        """Builds the step and its variables. Every task calls it.

        Args:
            spec: That of a global batch, or with `per_replica` that of one replica's batch.
            rows: The number of examples in a typical global batch.
            per_replica: Whether the batches come from an input function.
            rows_differ: Whether the tensors of a batch have different numbers of rows.
        """
        self._step, job = step, job_of(step.strategy)
        self._build(batches.any_size(spec) if per_replica else spec)
        checks.check_step(step)
        consistency.compare_steps(job, step)
        checks.check_shared_step(step)

        communicator = job.communicator
        at_once = micro_batch_size.of(step.strategy)
        communicator.require_same("tracing", {"--micro_batch_size": str(at_once)})
        seeds = Seeds(*communicator.all_gather_object("seeding", _seeds())[0])
        divided = DividedStep(step, seeds, rows, rows_differ)
        plan = make_plan(step, divided, rows, per_replica, rows_differ)
        exchanges = divided.partitioned.signature() if plan.way is Way.DIVIDED else plan.way.name
        communicator.require_same("tracing", {"what the replicas exchange": exchanges})
        self.global_seeds = model_calls.GlobalSeeds(
            step.seed_generator, lambda own: communicator.all_gather_object("seeding", own)[0]
        )
        self._undivided = UndividedStep(step, seeds, plan.summed_metrics, divided.doubles)
        self._shared: ParallelStep = divided if plan.way is Way.DIVIDED else self._undivided
        if plan.way is Way.DECLARED:
            self._shared = DeclaredStep(step, seeds, plan)
        self.begin, self.end = self._shared.begin, self._shared.end
        self.needs_same_shapes = plan.way is not Way.DECLARED
        self.needs_whole_batch = plan.way is Way.UNDIVIDED or rows_differ
        self._divided, self._checks = divided, StepChecks(step.method)
        is_comparable = plan.way is not Way.DECLARED and not divided.micro_batch_size
        if self._checks.wanted and (is_tpu(step.strategy) or not is_comparable):
            raise UsageError(
                f"{VARIABLE} cannot compare {step.method} on a TPU, which drops assertions, in "
                "micro-batches, or where it is declared with per_example. Unset it, or leave out "
                "--micro_batch_size or the declaration."
            )
        communicator.require_same("tracing", {VARIABLE: str(self._checks.wanted)})
        self._announce(plan)

    @property
    def is_checking(self) -> bool:
        """Tells whether steps that are traced now are compared with one device."""
        return self._checks.is_due and self._shared is self._divided

    def run_call(self, call: Callable[[], LoopResult]) -> LoopResult:
        """Makes one call of several steps, which it may trace first."""
        is_checking = self.is_checking
        self._divided.tolerance = TOLERANCE if is_checking else None
        self.global_seeds.take()
        with self._checks.reporting():
            result = call()
        self.global_seeds.give_back()
        self._checks.count(result.steps if is_checking else 0)
        return result

    def __call__(self, parts: Sequence[Part]) -> list[Nest]:
        """Returns what the step returns on each of this task's replicas."""
        return self._way_for(parts)(parts)

    def predicts_own_rows(self, parts: Sequence[Part]) -> bool:
        """Tells whether each replica returned its rows of a prediction, rather than all of it."""
        return self._way_for(parts).predicts_own_rows

    def cut(self, batch: batches.Batch) -> list[Part]:
        """Returns the part of a global batch that each of this task's replicas takes."""
        strategy = self._step.strategy
        size, mine = distribute.replica_count(strategy), distribute.local_replicas(strategy)
        with_rows = without_scalars(batch)
        total = (batches.static_rows(with_rows) or batches.rows(with_rows)) if with_rows else 1
        ranges = [RowRange.of(total, index, size) for index in mine]
        if self._shared is self._undivided or (is_tpu(strategy) and not ranges[0].is_even):
            return [_UndividedPart(batch)] * len(ranges)
        parts = [batch if self.needs_whole_batch else take_rows(batch, rows) for rows in ranges]
        # A slice of a sparse tensor has no static size.
        count = batches.static_rows(without_scalars(parts[0]))
        is_even = ranges[0].is_even and count == ranges[0].count
        return [
            Part(part, None if is_even else tf.stack([rows.start, rows.count, rows.total]))
            for part, rows in zip(parts, ranges, strict=True)
        ]

    def _way_for(self, parts: Sequence[Part]) -> ParallelStep:
        return self._undivided if isinstance(parts[0], _UndividedPart) else self._shared

    def _build(self, spec: Spec) -> None:
        try:
            with batch_statistics.marked(self._step.model):
                self._step.build(spec)
        except Exception as error:
            raise_if_moved(error)
            checks.require_traceable(self._step)
            raise

    def _announce(self, plan: Plan) -> None:
        """Logs the plan. What a model's training step has said, its other steps do not repeat."""
        for note in logs.unlogged_messages(self._step.model, plan.notes):
            log.info("%s", note)
        for warning in logs.unlogged_messages(self._step.model, plan.warnings):
            warnings.warn(warning, stacklevel=2)


def _seeds() -> tuple[int, int | None, int]:
    seed, draw = tf_compat.global_seed(), random.SystemRandom().getrandbits
    if seed is None:
        return tf_compat.default_seed(), draw(30), draw(30)
    return seed, None, random.Random(seed).getrandbits(30)
