"""Wraps TensorFlow's private names for its runtime, graphs, AutoGraph and tf.data."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat.versions import private, private_import

# The runtime.


def _runtime(*path: str) -> Any:
    return private(private_import("tensorflow.python.eager.context", "context")(), *path)


def has_started() -> bool:
    """Tells whether an op has run, after which the devices and the cluster are fixed."""
    return _runtime("_context_handle") is not None


def session_config() -> tf.compat.v1.ConfigProto:
    """Returns the configuration of devices and threads that this process has chosen."""
    return _runtime("config")


def abort_collectives(message: str) -> None:
    _runtime("abort_collective_ops")(tf.errors.UNAVAILABLE, message)


def in_collective_op() -> bool:
    """Tells whether any thread is in an eager collective op, as when it reads a metric."""
    frames = sys._current_frames().values()
    return any(frame.f_code.co_filename.endswith("gen_collective_ops.py") for frame in frames)


def own_executor(worker: int) -> AbstractContextManager[Any]:
    """Returns a context in which an op on that worker fails at its call, and fails no other op."""
    return private_import("tensorflow.python.eager.context", "executor_scope")(_executor(worker))


@functools.cache  # It must outlive every remote tensor that it has made.
def _executor(worker: int) -> Any:
    return private_import("tensorflow.python.eager.executor", "new_executor")(False, False)


def publish(key: str, value: str) -> None:
    """Sets a key in the store of a multi-worker job, which its chief keeps."""
    _runtime("delete_config_key_value")(key)
    _runtime("set_config_key_value")(key, value)


def published(key: str) -> str | None:
    try:
        return _runtime("get_config_key_value")(key, timeout_in_ms=300)
    except tf.errors.DeadlineExceededError:
        return None


def has_noted_sigterm() -> bool:
    """Tells whether TensorFlow's handler has taken a SIGTERM on any task of a multi-worker job.

    It asks by setting the key, since reading one that is not there waits.
    """
    key = "TF_DEFAULT_PREEMPTION_NOTICE_KEY"
    try:
        _runtime("set_config_key_value")(key, "")
    except tf.errors.AlreadyExistsError:
        return True
    _runtime("delete_config_key_value")(key)
    return False


def global_seed() -> int | None:
    return private_import("tensorflow.python.eager.context", "global_seed")()


def default_seed() -> int:
    """Returns the global seed that TensorFlow pairs with an op's own seed when none is set."""
    return private_import("tensorflow.python.framework.random_seed", "DEFAULT_GRAPH_SEED")


# Graphs.


def do_not_convert(function: Any) -> Any:
    """Keeps AutoGraph out of one of our functions, but not out of what it calls."""
    function.autograph_info__ = None
    return function


def autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts a user's function with AutoGraph, so that `if` and `for` may act on tensors."""
    module = private(tf, "__internal__", "autograph")
    current = module.control_status_ctx()
    return module.tf_convert(function, type(current)(type(current.status).ENABLED))


def compute_now(tensor: tf.Tensor, unusable: list[tf.Tensor]) -> tf.Tensor | None:
    """Computes a tensor of a graph now, unless that needs an argument or an `unusable` capture."""
    module = private_import("tensorflow.python.eager.lift_to_graph")
    excluded = set(map(id, unusable))
    captures = tensor.graph.captures
    sources = [
        x for outer, x in captures if not tf.is_symbolic_tensor(outer) and id(outer) not in excluded
    ]

    def compute() -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        return module.lift_to_graph([tensor], graph, sources, handle_captures=True)[tensor]

    with tf.init_scope():
        try:
            return tf.function(compute, autograph=False).get_concrete_function()()
        except module.UnliftableError:
            return None


def is_composite(value: Any) -> bool:
    """Tells whether the value is made of tensors, as a ragged tensor or an extension type is."""
    return isinstance(value, private(tf, "__internal__", "CompositeTensor"))


def flatten_up_to(shallow: Any, nest: Any) -> list[Any]:
    """Returns what `nest` has in the place of each leaf of `shallow`, which may be a nest too."""
    return private(tf, "__internal__", "nest").flatten_up_to(shallow, nest, check_types=False)


# tf.data.


def graph_of(dataset: tf.data.Dataset) -> tf.Tensor:
    """Serialises a dataset's pipeline to a string, from which another task can rebuild it."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    return private(dataset, "_as_serialized_graph")(
        strip_device_assignment=True, external_state_policy=ignore
    )


def resource_of(iterator: tf.data.Iterator) -> tf.Tensor:
    return private(iterator, "_iterator_resource")


def is_taped() -> bool:
    """Tells whether a `GradientTape` is recording."""
    return private_import("tensorflow.python.eager.record", "could_possibly_record")()


def untaped() -> AbstractContextManager[None]:
    """Returns a context in which no `GradientTape` records."""
    return private_import("tensorflow.python.eager.record", "stop_recording")()
