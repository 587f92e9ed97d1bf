"""The dataset that an input function gives to one of several workers."""

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.datasets import kind_of
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job
from strategy_utils.training.data.pipelines import Pipeline


def set_layers_apart(share: tf.data.Dataset, job: Job) -> None:
    """Random layers that every worker has made alike would augment each share alike."""
    for state in Pipeline(share).seed_generators():
        if not distribute.is_distributed(distribute.container_of(state)):
            offset = np.array([65537 * job.context.rank, 0], state.dtype.as_numpy_dtype)
            state.assign(state.numpy() + offset)


def require_one_order(shares: list[tf.data.Dataset]) -> None:
    """For shares that one task has made. Shards of two orders would repeat and lose examples."""
    first, *others = map(_seeds_before_shard, shares)
    if [0, 0] in first or any(seeds != first for seeds in others):
        raise UsageError(
            "The input function shuffles before `shard`, in another order for each worker, so some "
            "examples would be used twice and others never. Shard first, or give that `shuffle` "
            "or `list_files` one seed."
        )


def _seeds_before_shard(share: tf.data.Dataset) -> list[list[int]]:
    shards = [stage for stage in Pipeline(share).stages if kind_of(stage) == "Shard"]
    return [seeds for shard in shards for seeds in Pipeline(shard).shuffle_seeds]


def compare_vocabularies(share: tf.data.Dataset, job: Job) -> None:
    """A table with other keys may belong to the share. One with the same keys must be the same."""
    chiefs, *others = job.communicator.all_gather_object("reading data", Pipeline(share).tables())
    for rank, tables in enumerate(others, 1):
        if any(chiefs.get(keys, entries) != entries for keys, entries in tables.items()):
            raise UsageError(
                f"The tasks differ in a vocabulary that the input function uses: "
                f"{job.context.name(rank)} has the words of {job.context.name(0)} in another "
                "order. A set of strings has another order in each process: use sorted(words)."
            )
