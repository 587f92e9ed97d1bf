"""Changes how TensorFlow traces.

A user's `tf.function` would reuse a trace that holds another replica's collectives, and random
ops take their seeds from the graph that they are made in.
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


class _PrivateTraces(threading.local):
    """While any thread has `caches`, TensorFlow's one function that looks up a trace is ours."""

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
    if _traces.caches is not None and own is not None:
        _, cache = _traces.caches.setdefault(id(own), (own, type(own)()))
        options = dataclasses.replace(options, function_cache=cache)
    return define(args, kwargs, options)


@contextlib.contextmanager
def drawing_as_one_device(generators: list[tf.random.Generator]) -> Iterator[None]:
    """Opens a context in which a strategy's generators leave the replica's number out of a key."""
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.enter_context(patched(generator, _distribution_strategy=None))
        yield


@contextlib.contextmanager
def seeded(seed: int, first_op_seed: int | None = None) -> Iterator[None]:
    """Gives the block's stateful random ops this global seed, and counts their own from there."""
    graph = current_graph()
    before, graph.seed = graph.seed, seed
    if first_op_seed is not None:
        counts = private_import("tensorflow.python.framework.random_seed", "_graph_to_seed_dict")
        counts[graph] = first_op_seed
    try:
        yield
    finally:
        graph.seed = before
