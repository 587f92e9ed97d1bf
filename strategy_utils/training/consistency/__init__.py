"""Keeps one model on all tasks: copies the chief's variables, and compares everything else."""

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
    """Gives the tasks the chief's variables, and refuses calls that differ. It is a barrier."""
    if job.context.size > 1:
        take_chiefs_state(job, model, call)  # First: the learning rate is also a setting.
        compare_settings(job, call, model, arguments)


def compare_steps(job: Job, step: Step) -> None:
    """Refuses tasks whose traced steps differ, and keeps the step's variables equal from now on."""
    if job.context.size > 1:
        compare_traces(job, step)
        follow_variables(job, step)


def end_fit(job: Job, model: Model) -> None:
    """Gives every task the chief's variables and generators, after the last callback."""
    take_chiefs_state(job, model, "the end of fit")
    generators_of(job).rejoin()
