"""Several tasks, one model. What can be copied is the chief's, and the rest must be the same."""

from typing import Any

from strategy_utils._compat.types import Model
from strategy_utils.runtime.global_generators import generators_of
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.consistency.settings import compare_settings
from strategy_utils.training.consistency.state import (
    FollowedState,
    check_after_steps,
    follow_variables,
    has_controls,
    take_chiefs_controls,
    take_chiefs_state,
)
from strategy_utils.training.consistency.traces import compare_traces
from strategy_utils.training.step import Step

__all__ = [
    "FollowedState",
    "check_after_steps",
    "compare_calls",
    "compare_steps",
    "end_fit",
    "has_controls",
    "take_chiefs_controls",
    "take_chiefs_state",
]


def compare_calls(job: Job, call: str, model: Model, arguments: dict[str, Any]) -> None:
    """At the start of `fit`, `evaluate` or `predict`. It is also a barrier."""
    if job.context.size > 1:
        take_chiefs_state(job, model, call)  # First: the learning rate is also a setting.
        compare_settings(job, call, model, arguments)


def compare_steps(job: Job, step: Step) -> None:
    """Once a step is traced: refuses tasks that differ in it, and has its variables follow."""
    if job.context.size > 1:
        compare_traces(job, step)
        follow_variables(job, step)


def end_fit(job: Job, model: Model) -> None:
    """After the last callback."""
    take_chiefs_state(job, model, "the end of fit")
    generators_of(job).rejoin()
