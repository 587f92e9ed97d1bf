"""A step that several replicas share: choosing how they do, and running it that way."""

import random
import warnings
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils import logs
from strategy_utils._compat import distribute
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import Nest, Spec
from strategy_utils._compat.versions import raise_if_moved
from strategy_utils._patches import model_calls
from strategy_utils.data import batches
from strategy_utils.logs import log
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import batch_statistics, checks, consistency
from strategy_utils.training.planning.plan import Plan, Way, make_plan
from strategy_utils.training.replicas.declared_step import DeclaredStep
from strategy_utils.training.replicas.divided_step import DividedStep
from strategy_utils.training.replicas.parallel_step import ParallelStep, Part, Seeds
from strategy_utils.training.replicas.undivided_step import UndividedStep
from strategy_utils.training.shards import Shard
from strategy_utils.training.step import Step

_STEPS: dict[Way, type[ParallelStep]] = {
    Way.DIVIDED: DividedStep,
    Way.DECLARED: DeclaredStep,
    Way.UNDIVIDED: UndividedStep,
}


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
        with batch_statistics.marked(step.model):
            self._build(spec, per_replica)
        checks.check_step(step)
        consistency.compare_steps(job, step)
        plan = make_plan(step, rows, per_replica, rows_differ)
        checks.check_plan(step, plan)
        communicator = job.communicator
        communicator.require_same("tracing", {"what the replicas exchange": plan.exchanges})

        seeds = Seeds(*communicator.all_gather_object("seeding", _seeds())[0])
        self.global_seeds = model_calls.GlobalSeeds(
            step.seed_generator, lambda own: communicator.all_gather_object("seeding", own)[0]
        )
        self._plan = plan
        self._shared = _STEPS[plan.way](step, plan, seeds)
        self._undivided = UndividedStep(step, plan, seeds)
        self.begin, self.end = self._shared.begin, self._shared.end
        self.needs_same_shapes = plan.way is not Way.DECLARED
        self.needs_whole_batch = plan.way is Way.UNDIVIDED or plan.rows_differ
        self._announce(plan)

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
        shards = [Shard.of(batch, index, size) for index in mine]
        if self._plan.way is Way.UNDIVIDED or (is_tpu(strategy) and not shards[0].is_even):
            return [_UndividedPart(batch)] * len(shards)
        if self._plan.rows_differ:
            return [Part(batch, tf.stack([x.start, x.count, x.total])) for x in shards]
        parts = [shard.take(batch) for shard in shards]
        # A slice of a sparse tensor has no static size.
        is_even = shards[0].is_even and batches.static_rows(parts[0]) is not None
        return [
            Part(own, None if is_even else tf.stack([shard.start, shard.count, shard.total]))
            for own, shard in zip(parts, shards, strict=True)
        ]

    def _way_for(self, parts: Sequence[Part]) -> ParallelStep:
        return self._undivided if isinstance(parts[0], _UndividedPart) else self._shared

    def _build(self, spec: Spec, per_replica: bool) -> None:
        try:
            self._step.build(batches.any_size(spec))
        except Exception as error:
            raise_if_moved(error)
            if per_replica or not all(map(batches.static_rows, batches.leaves(spec))):
                checks.require_traceable(self._step)
                raise
            self._step.needs_static_rows = True
        if self._step.needs_static_rows:
            self._step.build(spec)

    def _announce(self, plan: Plan) -> None:
        """What a model's training step has said, its other steps do not repeat."""
        for note in logs.not_yet_said(self._step.model, plan.notes):
            log.info("%s", note)
        for warning in logs.not_yet_said(self._step.model, plan.warnings):
            warnings.warn(warning, stacklevel=2)


def _seeds() -> tuple[int, int, int]:
    seed, draw = tf_compat.global_seed(), random.SystemRandom().getrandbits
    if seed is None:
        return tf_compat.default_seed(), draw(30), draw(30)
    return seed, 0, random.Random(seed).getrandbits(30)
