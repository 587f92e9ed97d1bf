"""State that TensorFlow keeps for a whole process or thread, where it would hang or mislead us."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat.tensorflow import _runtime
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import replace


def never_free_functions() -> None:
    """Freeing a function waits for every worker, a frozen one too, and holds the GIL meanwhile."""
    replace(_runtime(), remove_function=lambda name: None)


@contextlib.contextmanager
def outside_scope() -> Iterator[None]:
    """Our calls work the same whether or not the user makes them inside the strategy's scope."""
    graph = tf.compat.v1.get_default_graph()
    scopes = private(graph, "_distribution_strategy_stack")
    creators = private(graph, "_variable_creator_stack")
    graph._distribution_strategy_stack = []
    if scopes:
        graph._variable_creator_stack = []
    try:
        yield
    finally:
        graph._distribution_strategy_stack = scopes
        graph._variable_creator_stack = creators
