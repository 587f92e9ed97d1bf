"""The dataset that an input function gives to one of several workers."""

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.datasets import kind_of, seeds_of
from strategy_utils._compat.tensorflow import graph_of
from strategy_utils.data.pipelines import Pipeline
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job


def set_layers_apart(share: tf.data.Dataset, job: Job) -> None:
    """Random layers that every worker has made alike would augment each share alike."""
    for state in Pipeline(share).seed_generators():
        if not distribute.is_distributed(distribute.container_of(state)):
            offset = np.array([65537 * job.context.rank, 0], state.dtype.as_numpy_dtype)
            state.assign(state.numpy() + offset)


def require_one_order(shares: list[tf.data.Dataset]) -> None:
    """For shares that one task has made. Shards of two orders would repeat and lose examples."""
    stages = [_random_before_shard(share) for share in shares]
    first, *others = ([seeds_of(stage) for stage in own] for own in stages)
    if [0, 0] in first or any(seeds != first for seeds in others):
        raise UsageError(
            "The input function shuffles before `shard`, in another order for each worker, so some "
            "examples would be used twice and others never. Shard first, or give that `shuffle`, "
            "`list_files` or `sample_from_datasets` one seed."
        )
    is_shared = not set(map(id, stages[0])).isdisjoint(map(id, stages[1]))
    if is_shared and from_first_order(shares[0]) is shares[0]:
        raise UsageError(
            "The input function shuffles before `shard`, with a `shuffle` that was made outside "
            "it, and its dataset cannot be copied: it reads a variable, as random layers do, or "
            "holds over 2 GB. Each worker would get another order. Shard first, or shuffle inside "
            "the function."
        )


def from_first_order(share: tf.data.Dataset) -> tf.data.Dataset:
    """A copy whose shuffles begin at their first order, as on a worker that is sent the share.

    A shuffle takes its next order whenever anything reads it, another share included. The share
    itself is returned if no shuffle comes before its `shard`, or if it cannot be copied.
    """
    if not _random_before_shard(share) or Pipeline(share).reads_variables:
        return share
    try:
        graph = tf.compat.v1.GraphDef.FromString(graph_of(share).numpy())
    except tf.errors.OpError:
        return share
    shuffles = [node for node in graph.node if node.op in ("ShuffleDatasetV3", "RandomDatasetV2")]
    generators = {node.input[-1] for node in shuffles}
    for node in graph.node:
        if node.name in generators:  # In this process the handle would find the share's own.
            node.op = "DummySeedGenerator"
            node.ClearField("attr")
    with tf.device("/device:CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, share.element_spec)


def _random_before_shard(share: tf.data.Dataset) -> list[tf.data.Dataset]:
    shards = [stage for stage in Pipeline(share).stages if kind_of(stage) == "Shard"]
    before = (stage for shard in shards for stage in Pipeline(shard).stages)
    return [stage for stage in before if kind_of(stage).startswith(("Shuffle", "Random"))]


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
