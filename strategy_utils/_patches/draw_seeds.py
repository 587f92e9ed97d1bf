"""Chooses the seeds of the random ops in a trace.

An op takes its seeds from the graph that it is made in, and from a count that each graph starts
anew. Two branches, or two calls of one function, would so draw the same numbers.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat.graphs import current_graph
from strategy_utils._compat.versions import private_import
from strategy_utils._patches.attributes import patched

_RANDOM_SEED = "tensorflow.python.framework.random_seed"


def shared_counts() -> contextlib.AbstractContextManager[Any]:
    """Opens a context in which TensorFlow counts an inner graph's draws as `seeded` asks."""
    counts = _DrawCounts(_draw_counts())
    return patched(private_import(_RANDOM_SEED), _graph_to_seed_dict=counts)


def shared_count() -> int | None:
    """Returns the count of draws that the current graph shares with others, if it shares one."""
    counting = _counting_graph(current_graph())
    return None if counting is None else _draw_counts()[counting]


class _DrawCounts:
    """Stands for TensorFlow's count of each graph's random ops, so that graphs can share one."""

    def __init__(self, counts: Any) -> None:
        self._counts = counts

    def setdefault(self, graph: tf.Graph, first: int) -> int:
        return self._counts.setdefault(_counting_graph(graph) or graph, first)

    def __getitem__(self, graph: tf.Graph) -> int:
        return self._counts[_counting_graph(graph) or graph]

    def __setitem__(self, graph: tf.Graph, count: int) -> None:
        self._counts[_counting_graph(graph) or graph] = count


def _draw_counts() -> Any:
    return private_import(_RANDOM_SEED, "_graph_to_seed_dict")


def _counting_graph(graph: tf.Graph | None) -> tf.Graph | None:
    """Returns the graph, around this one or itself, that counts all the draws within it, if any."""
    while graph is not None and not getattr(graph, "counts_inner_draws", False):
        graph = getattr(graph, "outer_graph", None)
    return graph


@contextlib.contextmanager
def drawing_as_one_device(generators: list[tf.random.Generator]) -> Iterator[None]:
    """Opens a context in which a strategy's generators leave the replica's number out of a key."""
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.enter_context(patched(generator, _distribution_strategy=None))
        yield


@contextlib.contextmanager
def seeded(seed: int, first_op_seed: int | None) -> Iterator[None]:
    """Gives the block's stateful random ops this global seed.

    Args:
        first_op_seed: Where the user has set no seed, that of the first op. All later ones count
            on from it, in branches, loops and each call of a function too, and so are independent.
            With None, each graph counts from 0, as under a seed of the user's.
    """
    graph = current_graph()
    before = graph.seed, getattr(graph, "counts_inner_draws", False)
    graph.seed, graph.counts_inner_draws = seed, first_op_seed is not None
    _draw_counts()[graph] = first_op_seed or 0
    try:
        yield
    finally:
        graph.seed, graph.counts_inner_draws = before
