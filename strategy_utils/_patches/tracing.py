"""Keeps the traces of users' `tf.function`s apart.

A function would otherwise reuse a trace that holds another replica's collectives, or the seeds of
an earlier call.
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
from strategy_utils._patches import draw_seeds
from strategy_utils._patches.attributes import patched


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
        _traces.patch.enter_context(draw_seeds.shared_counts())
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
    count = draw_seeds.shared_count()
    function = define(args, kwargs, dataclasses.replace(options, function_cache=cache))
    if draw_seeds.shared_count() != count:
        # The next call needs seeds of its own, so this trace is kept where no call finds it.
        _traces.caches[id(cache)] = own, cache
        _traces.caches.pop(id(own), None)
    return function
