"""Decides whether a step is cut into micro-batches and at what size, and logs or refuses it."""

from collections.abc import Callable

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.types import Spec
from strategy_utils.data import batches
from strategy_utils.errors import UsageError
from strategy_utils.logs import log, unlogged_messages
from strategy_utils.partition import Partitioned, UnknownMemory
from strategy_utils.runtime import memory, micro_batch_size
from strategy_utils.runtime.jobs import job_of
from strategy_utils.training.replicas.nests import without_scalars
from strategy_utils.training.step import Step

# TensorFlow runs ops in an order of its own, kernels take scratch space, and free memory has gaps.
_MARGIN = 1.6
_GIVE_A_NUMBER = "Give --micro_batch_size a number of rows."


def chosen_size(step: Step, rows: int, planned_for: Callable[[Spec], Partitioned]) -> int | None:
    """Returns the most rows of a micro-batch, or None if the step is not cut. Every task calls it.

    Args:
        rows: The number of examples in a typical global batch.
        planned_for: Plans the step for batches of a given spec.
    """
    setting = micro_batch_size.of(step.strategy)
    if setting is None or not without_scalars(step.spec):
        return None
    if step.is_eager:
        raise _refusal(step, "it runs eagerly", "Compile without run_eagerly")
    replicas = distribute.replica_count(step.strategy)
    if isinstance(setting, int):
        fixed = batches.static_rows(without_scalars(step.spec))
        return None if fixed and fixed <= setting * replicas else setting
    try:
        return _largest_that_fits(step, rows, planned_for)
    except UnknownMemory as error:
        raise UsageError(
            f"--micro_batch_size=auto cannot tell how much memory {step.method} needs, because "
            f"{error}. {_GIVE_A_NUMBER}"
        ) from None


def _largest_that_fits(
    step: Step, rows: int, planned_for: Callable[[Spec], Partitioned]
) -> int | None:
    """Finds the size from the graph, as a trial that runs out of memory can abort a collective."""
    for part in without_scalars(step.spec):
        if not isinstance(part, tf.TensorSpec) or not part.shape[1:].is_fully_defined():
            raise UnknownMemory(f"the size of an example varies, in a part of shape {part.shape}")
    own = [memory.free_bytes(step.strategy), rows]  # An input function's batches may differ.
    everyones = job_of(step.strategy).communicator.all_gather_object("measuring memory", own)
    free, rows = min(each[0] for each in everyones), max(each[1] for each in everyones)
    own_rows = -(-rows // distribute.replica_count(step.strategy))

    def with_rows(part: tf.TensorSpec) -> tf.TensorSpec:
        is_open = part.shape.rank and part.shape[0] is None
        return tf.TensorSpec([rows, *part.shape[1:]], part.dtype) if is_open else part

    partitioned = planned_for(batches.map_parts(with_rows, step.spec))
    size = own_rows
    if _MARGIN * partitioned.peak_bytes(own_rows) > free:
        require_possible(step, partitioned)
        # Where the gradients alone seem too large, fewer rows would only cost time.
        allowed = max(free / _MARGIN, 1.1 * partitioned.peak_bytes(own_rows, 1))
        size = -(-size // 2)
        while size > 1 and partitioned.peak_bytes(own_rows, size) > allowed:
            size = -(-size // 2)
    found = "the whole batch" if size == own_rows else f"micro-batches of {size:,} rows"
    line = f"--micro_batch_size=auto: {step.method} takes {found}"
    if unlogged_messages(step.model, [line]):
        log.info("%s, with %s MB free on each device.", line, f"{free >> 20:,}")
    return None if size == own_rows else size


def require_possible(step: Step, partitioned: Partitioned) -> None:
    """Refuses a step that was planned for micro-batches, and that cannot keep their promise."""
    if partitioned.obstacle or not partitioned.is_divided:
        cause = partitioned.obstacle or "none of its ops can run on some of the batch's rows"
        raise _refusal(step, cause, "Give it dense tensors that all have the batch's rows")
    if moments := partitioned.shared_moments():
        raise _refusal(
            step,
            f"BatchNormalization trains on the whole batch (in {moments[0].name!r}), which "
            "would take two more passes over the micro-batches for each layer",
            "Freeze those layers, or have them use each micro-batch's own rows with "
            "strategy_utils.per_replica(model)",
        )
    if (
        micro_batch_size.of(step.strategy) == micro_batch_size.AUTO
        and partitioned.acts_on_own_rows()
    ):
        raise UsageError(
            f"Under per_replica the size of a micro-batch changes the model, so "
            f"--micro_batch_size=auto must not choose it. {_GIVE_A_NUMBER}"
        )


def _refusal(step: Step, cause: str, fix: str) -> UsageError:
    return UsageError(
        f"{step.method} cannot be cut into micro-batches, because {cause}. {fix}, or leave "
        "--micro_batch_size out."
    )
