"""Choosing how a step is shared, from its graph and never from values, and saying so."""

import dataclasses
import enum
import math
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat import distribute, keras_metrics
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Metric
from strategy_utils.data import batches
from strategy_utils.errors import UsageError
from strategy_utils.training import batch_statistics, declarations
from strategy_utils.training.planning import op_kinds
from strategy_utils.training.planning.analysis import Analysis
from strategy_utils.training.planning.graph_plan import GraphPlan
from strategy_utils.training.planning.placements import (
    GATHERED,
    WHOLE,
    CannotDivide,
    Division,
    Fact,
    Length,
    Rows,
    is_divided,
)
from strategy_utils.training.step import Step

_MUCH = 1 << 20  # Gathered bytes a step, from which the log gives advice.


class Way(enum.Enum):
    DIVIDED = enum.auto()
    DECLARED = enum.auto()
    UNDIVIDED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the replicas share a step.

    Attributes:
        summed_metrics: In a declared step, the metrics whose state adds up over the replicas.
        widths_may_differ: Whether the replicas' batches may differ beyond their first axis.
        rows_differ: Whether the parts of a batch differ in rows, so that each replica gets it all.
        exchanges: What the replicas exchange, in words that are the same on every task.
        draws: The stateful random ops with which every replica must draw the same.
        notes, warnings: For the user.
    """

    way: Way
    summed_metrics: tuple[Metric, ...] = ()
    widths_may_differ: bool = False
    rows_differ: bool = False
    exchanges: str = ""
    draws: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def divide(
    graph: tf.Graph,
    batch: batches.Batch,
    outputs: Sequence[tf.Tensor],
    rows: int | None,
    rows_differ: bool,
) -> tuple[GraphPlan, Division, str | None]:
    """The plan of a step's graph, the batch's division, and the obstacle if nothing is divided.

    Its inputs are the components of `batch`, and then the graph's captures. Sparse and ragged parts
    of the batch are whole, and with `rows_differ` all are. `rows` is their number, if it is fixed.
    """
    captured = [inner for _, inner in graph.captures]
    inputs, division = [*batches.components(batch), *captured], Division(is_used=not rows_differ)
    own_rows = Fact(Rows(0, Length(division)))
    given = [
        own_rows if isinstance(leaf, tf.Tensor) and not rows_differ else Fact(GATHERED)
        for leaf in batches.leaves(batch)
        for _ in batches.components(leaf)
    ]
    given += [Fact(WHOLE)] * len(captured)
    for keeps_cudnn in (True, False):
        division.multiple = None if rows_differ else rows
        try:
            return (
                Analysis(division, keeps_cudnn).plan(graph, inputs, given, outputs),
                division,
                None,
            )
        except CannotDivide as error:
            obstacle = str(error)
    division = Division()
    plan = Analysis(division).plan(graph, inputs, [Fact(WHOLE)] * len(inputs), outputs)
    return plan, division, obstacle


def make_plan(step: Step, rows: int, per_replica: bool, rows_differ: bool) -> Plan:
    """For batches like one of `rows` examples. `per_replica`: they come from an input function."""
    size = distribute.replica_count(step.strategy)
    fixed = rows if step.needs_static_rows else None
    results = [x for x in step.results if getattr(x, "graph", None) is step.graph]
    plan, division, obstacle = divide(step.graph, step.batch, results, fixed, rows_differ)
    gathers = [(x, op) for x, held, op in plan.exchanges() if isinstance(held, Rows)]
    parts = batches.leaves(step.spec)
    is_dense = all(isinstance(part, tf.TensorSpec) for part in parts)
    widths_may_differ = per_replica and not all(x.shape[1:].is_fully_defined() for x in parts)
    takes_other_rows = division.multiple is not None and division.multiple % rows != 0

    is_plain = is_dense and not (gathers or obstacle or widths_may_differ or takes_other_rows)
    if declarations.is_per_example(step.model, step.method) and not (is_plain or rows_differ):
        return _declared(step, plan, widths_may_differ)
    if reading := [op for op, _ in plan.operations() if op.type.startswith("IteratorGetNext")]:
        raise UsageError(
            f"{step.method} reads from an iterator (in {reading[0].name}), which would give each "
            "replica another batch. Zip that data with the rest, and pass it all to fit."
        )
    if step.model.run_eagerly or tf.config.functions_run_eagerly():
        note = "With run_eagerly, every replica computes the whole batch."
        return Plan(Way.UNDIVIDED, draws=_stateful_draws(plan, any_kind=True), notes=(note,))
    if takes_other_rows and not per_replica:
        raise UsageError(
            f"{step.method} takes only {division.multiple} rows, and a batch has {rows}. Write it "
            "as for one device, which gets the whole batch."
        )
    notes = [f"Each step is split over {size} replicas.{_what_is_gathered(gathers, rows)}"]
    if rows_differ and not obstacle and not plan.divisions:
        obstacle = "its parts have different numbers of rows"
    if obstacle:
        notes = [f"Every replica computes the whole batch, because {obstacle}."]
    elif step.method == "train_step" and batch_statistics.are_shared(step.model):
        notes.append(
            "BatchNormalization uses the whole batch, as on one device. "
            "strategy_utils.per_replica(model) is faster, and uses each replica's own rows."
        )
    return Plan(
        Way.DIVIDED,
        rows_differ=rows_differ,
        exchanges=" ".join(f"{x.op.type}>{op.type}" for x, _, op in plan.exchanges()),
        draws=_stateful_draws(plan, any_kind=False),
        notes=tuple(notes),
    )


def _stateful_draws(plan: GraphPlan, any_kind: bool) -> tuple[str, ...]:
    kinds = op_kinds.STATEFUL_DRAWS | op_kinds.OTHER_STATEFUL_DRAWS
    found = [(op, choice) for op, choice in plan.operations() if op.type in kinds]
    return tuple(op.name for op, choice in found if any_kind or not is_divided(choice.outputs[0]))


def _what_is_gathered(gathers: list[tuple[tf.Tensor, tf.Operation]], rows: int) -> str:
    def size(tensor: tf.Tensor) -> int:
        """At least. The first unknown size is taken for the rows."""
        shape = tensor.shape.as_list() if tensor.shape.rank is not None else [None]
        item = 1 if tensor.dtype == tf.string else tensor.dtype.size
        return item * math.prod(filter(None, shape)) * (rows if None in shape else 1)

    if not gathers:
        return ""
    total = sum(size(tensor) for tensor, _ in gathers)
    _, op = max(gathers, key=lambda gather: size(gather[0]))
    said = f" They gather {total:,} bytes of rows a step, most for the {op.type} in {op.name!r}."
    if total < _MUCH:
        return said
    return (
        f"{said} To gather less, reduce each example to a few numbers before that op. If the step "
        "is a plain mean over examples, say so with strategy_utils.per_example(model)."
    )


def _declared(step: Step, plan: GraphPlan, widths_may_differ: bool) -> Plan:
    model, size = step.model, distribute.replica_count(step.strategy)
    written = set(map(id, step.written))
    summed = [
        metric
        for metric in keras_compat.metrics(model)
        if written & set(map(id, keras_compat.distinct(metric.variables)))
        and (keras_metrics.is_plain_tracker(model, metric) or declarations.is_summed(metric))
    ]
    draws = any(op.type in op_kinds.STATELESS_DRAWS for op, _ in plan.operations())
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
