"""Changes how TensorFlow traces.

A user's `tf.function` would reuse a trace that holds another replica's collectives. Random ops
take their seeds from the graph that they are made in, and from a count that each graph starts anew.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import tensorflow as tf

from strategy_utils._compat.graphs import current_graph
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import patched

_RANDOM_SEED = "tensorflow.python.framework.random_seed"


class _PrivateTraces(threading.local):
    """While any thread has `caches`, TensorFlow looks up traces and counts draws through us."""

    caches: dict[int, Any] | None = None
    users: ClassVar[list[Any]] = []
    patch = contextlib.ExitStack()


_traces = _PrivateTraces()


@contextlib.contextmanager
def private_traces() -> Iterator[None]:
    """Opens a context in which a `tf.function` neither reuses a trace nor leaves one behind."""
    if tf.executing_eagerly():
        yield
        return
    if not _traces.users:
        module = private_import("tensorflow.python.eager.polymorphic_function.tracing_compilation")
        define = functools.partial(_define_privately, private(module, "_maybe_define_function"))
        _traces.patch.enter_context(patched(module, _maybe_define_function=define))
        counts = _DrawCounts(_draw_counts())
        _traces.patch.enter_context(
            patched(private_import(_RANDOM_SEED), _graph_to_seed_dict=counts)
        )
    before, _traces.caches = _traces.caches, {}
    graph = current_graph()  # The functions must live as long as the graph that calls them.
    graph.private_traces = [*getattr(graph, "private_traces", ()), _traces.caches]
    _traces.users.append(None)
    try:
        yield
    finally:
        _traces.caches = before
        _traces.users.pop()
        if not _traces.users:
            _traces.patch.close()


def _define_privately(define: Any, args: Any, kwargs: Any, options: Any) -> Any:
    own = private(options, "function_cache")
    if _traces.caches is None or own is None:
        return define(args, kwargs, options)
    _, cache = _traces.caches.setdefault(id(own), (own, type(own)()))
    counting = _counting_graph(current_graph())
    count = counting and _draw_counts()[counting]
    function = define(args, kwargs, dataclasses.replace(options, function_cache=cache))
    if counting and _draw_counts()[counting] != count:
        # The next call needs seeds of its own, so this trace is kept where no call finds it.
        _traces.caches[id(cache)] = own, cache
        _traces.caches.pop(id(own), None)
    return function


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
    before, graph.seed = graph.seed, seed
    graph.counts_inner_draws = first_op_seed is not None
    _draw_counts()[graph] = first_op_seed or 0
    try:
        yield
    finally:
        graph.seed = before
