"""Chooses how replicas share a step, from its graph and never from values, and logs that."""

import dataclasses
import enum

import tensorflow as tf

from strategy_utils._compat import distribute, keras_metrics
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat import optimizers as optimizer_compat
from strategy_utils._compat.types import Metric
from strategy_utils.data import batches
from strategy_utils.errors import UsageError, unsupported
from strategy_utils.partition import STATEFUL_DRAWS, STATELESS_DRAWS, Partitioned
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training import batch_statistics, declarations
from strategy_utils.training.replicas.divided_step import DividedStep
from strategy_utils.training.replicas.nests import without_scalars
from strategy_utils.training.step import Step

_READS_DATA = ("IteratorGetNext", "ReduceDataset")
_MUCH = 1 << 20  # Gathered bytes a step, from which the log gives advice.


class Way(enum.Enum):
    DIVIDED = enum.auto()
    DECLARED = enum.auto()
    UNDIVIDED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Plan:
    """Says how the replicas share a step.

    Attributes:
        summed_metrics: In a declared step, the metrics whose state adds up over the replicas.
        widths_may_differ: Whether the replicas' batches may differ beyond their first axis.
        notes, warnings: For the user.
    """

    way: Way
    summed_metrics: tuple[Metric, ...] = ()
    widths_may_differ: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def make_plan(
    step: Step, divided: DividedStep, rows: int, per_replica: bool, rows_differ: bool
) -> Plan:
    """Returns the plan for batches like one of `rows` examples, or refuses the step.

    Args:
        per_replica: Whether the batches come from an input function.
        rows_differ: Whether the tensors of a batch have different numbers of rows.
    """
    partitioned, micro_batch_size = divided.partitioned, divided.micro_batch_size
    size, obstacle = distribute.replica_count(step.strategy), partitioned.obstacle
    gathers, parts = partitioned.gathers(rows), batches.leaves(step.spec)
    is_dense = all(isinstance(part, tf.TensorSpec) for part in parts)
    widths_may_differ = per_replica and not all(x.shape[1:].is_fully_defined() for x in parts)
    required = partitioned.required_rows
    takes_other_rows = required is not None and required % rows != 0

    is_plain = is_dense and not (gathers or obstacle or widths_may_differ or takes_other_rows)
    may_be_declared = size > 1 and not (is_plain or rows_differ or micro_batch_size)
    if may_be_declared and declarations.is_per_example(step.model, step.method):
        return _declared(step, partitioned, widths_may_differ)
    if reading := [op for op in partitioned.operations() if op.type.startswith(_READS_DATA)]:
        raise UsageError(
            f"{step.method} reads from an iterator (in {reading[0].name}), which would give each "
            "replica another batch. Zip that data with the rest, and pass it all to fit, or in a "
            "loop of your own pass each batch as an argument."
        )
    if step.is_eager:
        _refuse_draws(step, partitioned.operations())
        note = "With run_eagerly, every replica computes the whole batch."
        return Plan(Way.UNDIVIDED, notes=(note,))
    if is_tpu(step.strategy):
        _refuse_draws(step, partitioned.operations(only_whole=True))
    if takes_other_rows and not per_replica:
        raise UsageError(
            f"{step.method} takes only {required} rows, and a batch has {rows}. Write it "
            "as for one device, which gets the whole batch."
        )
    notes = [f"Each step is split over {size} replicas.{_what_is_gathered(gathers)}"]
    if rows_differ and not obstacle and not partitioned.is_divided:
        obstacle = "its parts have different numbers of rows, or none"
    if obstacle:
        notes = [f"Every replica computes the whole batch, because {obstacle}."]
    elif step.method == "train_step" and batch_statistics.are_shared(step.model):
        notes.append(
            "BatchNormalization uses the whole batch, as on one device. "
            "strategy_utils.per_replica(model) is faster, and uses each replica's own rows."
        )
    if any(map(optimizer_compat.accumulates, step.optimizers)):
        notes.append(
            "With gradient_accumulation_steps the replicas still exchange gradients in every step. "
            "To do so once an update, use a larger batch and --micro_batch_size."
        )
    notes = notes if size > 1 else []
    if micro_batch_size:
        notes.append(_how_it_is_cut(step, partitioned, micro_batch_size, rows))
    return Plan(Way.DIVIDED, notes=tuple(notes))


def _refuse_draws(step: Step, ops: list[tf.Operation]) -> None:
    if draws := [op for op in ops if op.type in STATEFUL_DRAWS]:
        raise unsupported(
            f"{step.method} draws with tf.random (in {draws[0].name}), and on a TPU or with "
            "run_eagerly the replicas cannot be made to draw alike. Use tf.random.stateless_* or "
            "keras.random, or debug with --strategy=off."
        )


def _how_it_is_cut(step: Step, partitioned: Partitioned, size: int, rows: int) -> str:
    count = len(partitioned.passes.passes)
    said = (
        f"{step.method} is cut into micro-batches of at most {size:,} rows, and takes "
        f"{count} {'pass' if count == 1 else 'passes'} over them."
    )
    # Where every example has one size, any size that the trace leaves open comes from the rows.
    are_alike = all(x.shape[1:].is_fully_defined() for x in without_scalars(step.spec))
    held = partitioned.held_at_once(rows, unknown_size=rows if are_alike else 1)
    largest, op = max(held, key=lambda each: each[0], default=(0, None))
    if op is None or largest < _MUCH:
        return said
    return (
        f"{said} The op {op.name!r} ({op.type}) needs all rows at once, which are about "
        f"{largest:,} bytes for the batch."
    )


def _what_is_gathered(gathers: list[tuple[int, tf.Operation]]) -> str:
    if not gathers:
        return ""
    total = sum(size for size, _ in gathers)
    _, op = max(gathers, key=lambda gather: gather[0])
    said = f" They gather {total:,} bytes of rows a step, most for the {op.type} in {op.name!r}."
    if total < _MUCH:
        return said
    return (
        f"{said} To gather less, reduce each example to a few numbers before that op. If a model's "
        "step is a plain mean over examples, say so with strategy_utils.per_example(model)."
    )


def _declared(step: Step, partitioned: Partitioned, widths_may_differ: bool) -> Plan:
    model, size = step.model, distribute.replica_count(step.strategy)
    if step.method == "train_step" and not step.optimizers and model.trainable_weights:
        raise UsageError(
            "train_step applies no gradients through an optimizer that is an attribute of the "
            "model, so split replicas would drift apart. Remove per_example from it, or keep its "
            "optimizer on the model."
        )
    written = set(map(id, step.written))
    summed = [
        metric
        for metric in keras_compat.metrics(model)
        if written & set(map(id, keras_compat.distinct(metric.variables)))
        and (keras_metrics.is_plain_tracker(model, metric) or declarations.is_summed(metric))
    ]
    draws = any(op.type in STATELESS_DRAWS for op in partitioned.operations())
    warning = (
        f"{step.method} is declared with per_example, so each replica draws random numbers of its "
        "own, which are not those of one device."
    )
    return Plan(
        Way.DECLARED,
        summed_metrics=tuple(summed),
        widths_may_differ=widths_may_differ,
        notes=(
            f"Each step is split over {size} replicas, as per_example declares that it can be.",
        ),
        warnings=(warning,) if draws else (),
    )
