"""Changes TensorFlow's state of a whole process or thread, where it would hang or mislead."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from strategy_utils._compat.tensorflow import _runtime
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import replace


def never_free_functions() -> None:
    """Stops freeing functions, which would wait for a frozen worker with the GIL held."""
    replace(_runtime(), remove_function=lambda name: None)


@contextlib.contextmanager
def outside_scope() -> Iterator[None]:
    """Runs the block outside any strategy's scope, whether or not the user has opened one."""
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
