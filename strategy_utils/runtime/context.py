"""This task's role in its job."""

import dataclasses

import portpicker
import tensorflow as tf

from strategy_utils.cluster.spec import Cluster


@dataclasses.dataclass(frozen=True)
class TaskContext:
    """A task's role in its cluster. Without a cluster, the task is the chief and alone.

    Attributes:
        synchronous: Whether the trainers run the script in step, as in a multi-worker job.
            `size` and `rank` count those tasks. A parameter-server job has one, its chief.
        startup_timeout: Seconds to wait for a peer that has not started.
    """

    cluster: Cluster | None = None
    synchronous: bool = False
    startup_timeout: float = 600.0

    @property
    def is_chief(self) -> bool:
        return self.cluster is None or self.cluster.is_chief

    @property
    def is_evaluator(self) -> bool:
        return self.cluster is not None and self.cluster.me.role == "evaluator"

    @property
    def size(self) -> int:
        return len(self.cluster.trainers) if self.cluster and self.synchronous else 1

    @property
    def rank(self) -> int:
        cluster = self.cluster
        return cluster.trainers.index(cluster.me) if cluster and self.synchronous else 0

    def name(self, rank: int) -> str:
        """Returns the name of the trainer with this rank, such as "worker 1"."""
        return self.cluster.trainers[rank].name if self.cluster else "this task"


def cluster_of(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> Cluster | None:
    """Returns the cluster that a resolver describes, or None if it is empty."""
    jobs = resolver.cluster_spec().as_dict()
    if not jobs:
        return None
    role, index = resolver.task_type, resolver.task_id
    if role is None and "ps" in jobs:  # TensorFlow's own convention for a coordinator.
        role = "chief"
        jobs.setdefault("chief", [f"localhost:{portpicker.pick_unused_port()}"])
    return Cluster.from_dict(jobs, role, index or 0, "cluster_resolver")


def context_of(strategy: tf.distribute.Strategy) -> TaskContext:
    """Returns this task's role under a strategy that was made without `get_strategy`."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return TaskContext()
    cluster = cluster_of(strategy.cluster_resolver)
    return TaskContext(cluster, synchronous=bool(cluster and cluster.me in cluster.trainers))
