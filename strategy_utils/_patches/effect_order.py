"""Keeps each replica's stateful ops in order, and independent of the other replicas'.

A function chains all stateful ops that share a resource, and all that have none, in the order of
their making. Replica 1's first would wait for replica 0's last, which waits for it in a collective.
"""

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat.graphs import current_graph, without_identities
from strategy_utils._compat.versions import private, private_import


@contextlib.contextmanager
def chained_by_replica() -> Iterator[None]:
    """Opens a context in which replicas are traced, each on a thread of its own."""
    graph, threads = current_graph(), {}

    def note_thread(node: Any) -> None:
        threads[node.name] = threading.get_ident()

    with private(graph, "_attr_scope")({"_replica": note_thread}):
        yield
    is_chained = private_import("tensorflow.python.framework.auto_control_deps", "op_is_stateful")
    ops = [op for op in graph.get_operations() if op.name in threads and is_chained(op)]
    users = collections.defaultdict(set)
    for op in ops:
        for state in _states_of(op):
            users[state].add(threads[op.name])
    entangled = [op for op in ops if any(len(users[state]) > 1 for state in _states_of(op))]
    for op in entangled:
        private(graph, "experimental_acd_manager").run_independently(op)
    # The function now leaves those ops out of every chain, so their chains are made here.
    states = {state for op in entangled for state in _states_of(op)}
    last: dict[Hashable, tf.Operation] = {}
    for op in ops:
        for chain in ((threads[op.name], state) for state in _states_of(op) & states):
            if chain in last:
                private(op, "_add_control_input")(last[chain])
            last[chain] = op


def _states_of(op: tf.Operation) -> set[int | None]:
    handles = (without_identities(x) for x in op.inputs if x.dtype == tf.resource)
    return set(map(id, handles)) or {None}
