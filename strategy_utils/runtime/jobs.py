"""Maps each strategy to this task's job."""

import weakref
from typing import Any

import tensorflow as tf

from strategy_utils.runtime.communicator import Communicator
from strategy_utils.runtime.context import TaskContext, context_of
from strategy_utils.runtime.health import HealthMonitor


class Job:
    """This task's role under one strategy, its communicator, and the monitor of its peers."""

    def __init__(self, context: TaskContext) -> None:
        self.context = context
        self.health = HealthMonitor(context)
        self.communicator = Communicator(context, self.health)
        self.partitioner: Any = None  # Under parameter server: the one that the user gave.


_ALONE = Job(TaskContext())
_jobs: "weakref.WeakKeyDictionary[tf.distribute.Strategy, Job]" = weakref.WeakKeyDictionary()
_chosen: list["weakref.ref[tf.distribute.Strategy]"] = []


def register(strategy: tf.distribute.Strategy, job: Job) -> None:
    """Makes `job` the answer of `job_of(strategy)`."""
    _jobs[strategy] = job


def note_choice(strategy: tf.distribute.Strategy | None) -> None:
    """Records what `get_strategy` returned last."""
    _chosen[:] = [] if strategy is None else [weakref.ref(strategy)]


def last_strategy() -> tf.distribute.Strategy | None:
    """Returns the strategy that `get_strategy` returned last, while the program still holds it."""
    return _chosen[0]() if _chosen else None


def cluster_job() -> Job | None:
    """Returns the job of several tasks that this process has joined, or None."""
    joined = (job for job in _jobs.values() if job.health.heartbeat or job.context.is_evaluator)
    return next(joined, None)


def task_context(strategy: tf.distribute.Strategy | None) -> TaskContext:
    """Returns this task's role under a strategy, without contacting any peer."""
    if strategy is None:
        return _ALONE.context
    return _jobs[strategy].context if strategy in _jobs else context_of(strategy)


def job_of(strategy: tf.distribute.Strategy | None) -> Job:
    """Returns the job of any strategy, whether or not `get_strategy` made it."""
    context = task_context(strategy)
    if context.cluster is None:
        return _ALONE
    if strategy not in _jobs:
        job = _jobs[strategy] = Job(context)
        if context.size > 1:
            job.health.start().mark_all_serving()
            job.health.notices.open()
    return _jobs[strategy]
