"""Choosing how a step is shared, from what is known and never from values.

Split: each replica runs the step on its own rows. That is exact only for a mean over examples.
Gathered: each runs it on the whole batch, and only the calls of models are divided.
"""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute, keras_metrics
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Spec
from strategy_utils._compat.versions import raise_if_moved
from strategy_utils.training.data import batches
from strategy_utils.training.planning import known
from strategy_utils.training.planning.survey import ModelCall, Survey
from strategy_utils.training.planning.terms import Reduction
from strategy_utils.training.step import Step

MAX_GATHERED_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class Plan:
    """The default is the gathered way with no call divided: every replica is the one device.

    Attributes:
        calls: Those that are divided, by `call_key`.
        terms: As in `Survey`.
        summed_metrics: In a split step, the metrics whose state adds up over the replicas.
        doubts: What construction cannot vouch for, each with its fix.
        draws_outside: Whether stateful random ops run outside the divided calls.
        widths_may_differ: Whether the replicas' batches may differ beyond their first axis.
        notes, warnings: For the user.
    """

    is_split: bool = False
    calls: dict[Any, ModelCall] = dataclasses.field(default_factory=dict)
    terms: dict[int, list[Reduction]] = dataclasses.field(default_factory=dict)
    summed_metrics: tuple[Any, ...] = ()
    doubts: tuple[str, ...] = ()
    draws_outside: bool = False
    widths_may_differ: bool = False
    bytes_per_example: float = 0
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def make_plan(step: Step, spec: Spec, shapes: list[list[int | None]], rows: int) -> Plan:
    """For batches like one of `rows` examples whose parts have these shapes."""
    size = distribute.replica_count(step.strategy)
    if step.needs_static_rows and rows % size:
        return _undivided(f"it needs a fixed number of rows, and {size} does not divide {rows}")
    try:
        survey = Survey(step, spec, shapes)
    except Exception as error:  # It is the user's code, which may fail in any way.
        raise_if_moved(error)
        return _for_fixed_rows(step, batches.with_shapes(spec, shapes, rows))
    calls = _divisible(survey)
    outermost = [call for call in survey.calls if _is_outermost(call, calls)]
    gathered_bytes = sum(call.output_bytes for call in outermost) * rows
    plan = Plan(
        calls=calls,
        terms=survey.terms,
        doubts=_doubts_in_calls(step, survey),
        draws_outside=survey.draws > sum(call.draws for call in outermost),
        bytes_per_example=survey.bytes_per_example,
    )
    reason = _reason_to_gather(step, survey)
    hindrance = None
    if gathered_bytes > MAX_GATHERED_BYTES:
        hindrance = (
            f"the model's outputs take {math.ceil(gathered_bytes / 2**20)} MiB a batch, and at "
            f"most {MAX_GATHERED_BYTES >> 20} are gathered"
        )
    elif reason and any(call.has_own_weight_gradients for call in outermost):
        hindrance = "the model has a custom gradient for its weights, which cannot be gathered"
    if reason is None or (hindrance and _could_be_split(step, survey)):
        return _split(step, survey, plan, reason, hindrance)

    if any(call.has_own_weight_gradients for call in outermost):
        return _undivided("the model has a custom gradient for its weights")
    notes = [
        f"Each step is gathered over {size} replicas, because {reason}. If that is a plain mean "
        "over examples, strategy_utils.per_example makes the step faster."
    ]
    notes += [
        f"Every replica runs {call.model.name!r} on the whole batch, because {call.obstacle}."
        for call in survey.calls
        if call.obstacle and call.outer is None
    ]
    return dataclasses.replace(plan, notes=tuple(dict.fromkeys(notes)))


def _reason_to_gather(step: Step, survey: Survey) -> str | None:
    model = step.model
    if known.is_declared(model, step.method):
        return None
    used = [step.method] + ["compute_loss", "compute_metrics"] * (step.method != "predict_step")
    for name in keras_compat.overridden_methods(model, *used):
        if not known.is_declared(model, name):
            return f"the model has its own {name}"
    for call in survey.calls[:1]:
        if call.mixes_rows or (call.obstacle and step.method == "predict_step"):
            return "the model's outputs are not one row for each example"
    for loss, rank, by_rows in () if known.is_declared(model, "compute_loss") else survey.losses:
        is_known = by_rows and known.is_per_example(loss, rank)
        if not is_known and not known.is_declared_loss_or_metric(loss):
            return f"the loss {loss.name or type(loss).__name__!r} may compare examples"
    return None


def _could_be_split(step: Step, survey: Survey) -> bool:
    """Not if splitting is certain to be wrong."""
    sums_gradients = step.optimizers or step.method != "train_step"
    return bool(sums_gradients) and all(by_rows for _, _, by_rows in survey.losses)


def _split(
    step: Step, survey: Survey, plan: Plan, reason: str | None, hindrance: str | None
) -> Plan:
    model, size = step.model, distribute.replica_count(step.strategy)
    updated = [metric for metric in keras_compat.metrics(model) if id(metric) in survey.metrics]
    unknown = [
        metric
        for metric in updated
        if not keras_metrics.is_plain_tracker(model, metric)
        and not known.is_declared_loss_or_metric(metric)
        and not known.is_per_example(metric, survey.metrics[id(metric)])
    ]
    if unknown and hindrance and not reason:
        reason = f"the metric {unknown[0].name!r} may compare examples"
    declared = [name for name in (step.method, "compute_loss") if known.is_declared(model, name)]
    declared += [
        repr(each.name or type(each).__name__)
        for each in (*(loss for loss, _, _ in survey.losses), *updated)
        if known.is_declared_loss_or_metric(each) and not known.is_ours(each)
    ]
    doubts = [
        f"{name} is declared with per_example, but is no plain mean over examples: remove that"
        for name in declared
    ]
    why = "known or declared to treat examples separately"
    notes, warnings = [f"Each step is split over {size} replicas: its losses are {why}."], []
    if reason:
        doubts.append(f"{reason}, and {hindrance}: use smaller batches, or one device")
        notes, warnings = (
            [],
            [
                f"Each step is split over {size} replicas although {reason}: {hindrance}. The "
                "result is one device's only if that is a plain mean over examples. If it is, say "
                "so with strategy_utils.per_example."
            ],
        )
    gathered = set() if hindrance else set(map(id, unknown))
    return dataclasses.replace(
        plan,
        is_split=True,
        summed_metrics=tuple(metric for metric in updated if id(metric) not in gathered),
        doubts=(*doubts, *plan.doubts),
        draws_outside=False,
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _divisible(survey: Survey) -> dict[Any, ModelCall]:
    """Calls that look alike are divided only if each of them can be, and in the same way."""
    calls = {call.key: call for call in survey.calls}
    for call in survey.calls:
        if call.obstacle or (call.key in calls and calls[call.key].by_rows != call.by_rows):
            calls.pop(call.key, None)
        elif call.key in calls and calls[call.key] is not call:
            calls[call.key].written = keras_compat.distinct(calls[call.key].written + call.written)
    return calls


def _is_outermost(call: ModelCall, divided: dict[Any, ModelCall]) -> bool:
    outer = call.outer
    while outer and outer.key not in divided:
        outer = outer.outer
    return call.key in divided and outer is None


def _doubts_in_calls(step: Step, survey: Survey) -> tuple[str, ...]:
    doubts = [
        f"an add_loss term of {layer.name!r} is neither a sum nor a mean over examples: compute it "
        "from strategy_utils.all_gather(x)"
        for layer in keras_compat.layers(step.model)
        if Reduction.NEITHER in survey.terms.get(id(layer), ())
    ]
    if unknown := known.may_mix_examples(step.model):
        names = ", ".join(repr(layer.name) for layer in unknown[:5]) + ", ..." * (len(unknown) > 5)
        doubts.append(
            f"a layer mixes examples (look in {names}): let it use strategy_utils.all_gather(x) "
            "and own_rows"
        )
    return tuple(doubts)


def _undivided(cause: str) -> Plan:
    return Plan(
        warnings=(
            f"Every replica computes the whole batch, because {cause}. The result is one device's, "
            "and so is the speed.",
        )
    )


def _for_fixed_rows(step: Step, whole_spec: Spec) -> Plan:
    """For a step that only takes one number of rows: the whole batch's, or else a replica's."""
    try:
        with step.dry_run():
            step.call(batches.placeholders(whole_spec))
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise_if_moved(error)
        return Plan(
            is_split=True,
            summed_metrics=tuple(keras_compat.metrics(step.model)),
            warnings=(
                "The step cannot take a whole batch, so it is split. The result is one device's "
                "only if it is a plain mean over examples.",
            ),
        )
    stateful = [x.name for x in keras_compat.layers(step.model) if vars(x).get("stateful")]
    what = f"the stateful layer {stateful[0]!r}" if stateful else "the step"
    return _undivided(f"{what} takes only one number of rows")
