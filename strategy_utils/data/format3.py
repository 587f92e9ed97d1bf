"""Resuming a dataset from checkpoints up to format 3, which knew it by other hashes and stored
tf.data's own iterator."""

import contextlib
import re
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import graph_contents
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.datasets import JOB_SEED_MARK, Stage, graphs_of, seeds_of
from strategy_utils._compat.types import DataIterator
from strategy_utils.data import pipelines
from strategy_utils.data.descriptions import Description


def orders(
    seeds: list[list[int]], position: int, data: list[Any] | None, are_shares: bool, tasks: int
) -> list[dict[str, Any]]:
    """Returns `Place.orders` for what format 3 stored.

    Args:
        seeds: Those of the chief's shuffles.
        data: Each task's iterator, or under parameter server a list of each share's position.
        are_shares: Whether the data came from an input function.
    """
    data = data or [None]
    if isinstance(data[0], list):
        state = {"seeds": None, "is_within_pass": position > 0, "iterator": None}
        return [{"positions": data[0], "source": [state] * len(data[0])}]
    if are_shares and len(data) != tasks:
        data = [None] * tasks
    states = [
        {"seeds": seeds if number == 0 else None, "is_within_pass": position > 0, "iterator": each}
        for number, each in enumerate(data if are_shares else data[:1])
    ]
    return [{"source": [state] if are_shares else state} for state in states]


def code_of(description: Description, stage: Stage) -> list[Any]:
    """Returns what format 3 hashed of a stage's functions, to compare with what it recorded.

    That format left ops out by their names, so this must too. Nothing else uses the result.
    """
    graphs = graphs_of(stage.dataset)
    nodes = [node for graph in graphs for node in graph_contents.nodes_of(graph.as_graph_def())]
    kept = (node for node in nodes if not re.search("assert|seed", node.name, re.IGNORECASE))
    captured = (outer for graph in graphs for outer, _ in graph_contents.eager_captures(graph))
    values = [*map(graph_contents.value_of, kept)]
    values += [outer for outer in captured if outer.dtype not in (tf.resource, tf.variant)]
    return [sorted(node.op for node in nodes), description.of_tensors(values)] if nodes else []


def shuffle_seeds(pipeline: Stage) -> list[list[int]]:
    """Returns the seeds as format 3 stored them, with [0, 0] for an unseeded shuffle."""
    shuffles = (x for x in pipeline.walk() if x.kind in ("Shuffle", "ShuffleAndRepeat"))
    seeds = (seeds_of(stage.dataset) or [0, 0] for stage in shuffles)
    return [[0, 0] if pair[0] == JOB_SEED_MARK else pair for pair in seeds]


def needs_iterator(pipeline: Stage) -> bool:
    """Tells whether the pipeline is unseeded, so that only its iterator knew the order."""
    seeds = (seeds_of(stage.dataset) for stage in pipeline.walk())
    is_unseeded = any(pair and (pair == [0, 0] or pair[0] == JOB_SEED_MARK) for pair in seeds)
    return is_unseeded or any(f.has_own_order for f in pipelines.functions_in(pipeline))


def restored(pipeline: Stage, state: np.ndarray | None) -> DataIterator | None:
    """Returns the stored iterator, unless it does not fit, or restoring it could hang."""
    if state is None or pipelines.kinds_in(pipeline) & {"ParallelInterleave", "ParallelReads"}:
        return None
    skip, _, serialized = state.tobytes().partition(b" ")
    dataset = pipeline.dataset.skip(int(skip)) if int(skip) else pipeline.dataset
    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = True
    options.experimental_warm_start = False
    with contextlib.suppress(tf.errors.OpError), tf.device("/device:CPU:0"):
        iterator = iter(dataset.with_options(options))
        tf.raw_ops.DeserializeIterator(
            resource_handle=tf_compat.resource_of(iterator),
            serialized=tf.io.parse_tensor(serialized, tf.variant),
        )
        return iterator
    return None
