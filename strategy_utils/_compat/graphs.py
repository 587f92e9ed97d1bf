"""Private names for tracing: scratch graphs, what a graph touches, and its random seeds."""

import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.types import Variable
from strategy_utils._compat.versions import private, private_import


def scratch_graph(name: str) -> tf.Graph:
    """A function's graph that belongs to no function."""
    return private(tf, "__internal__", "FuncGraph")(name)


def current_graph() -> tf.Graph:
    return tf.compat.v1.get_default_graph()


def undecorated(owner: Any, name: str) -> Callable[..., Any]:
    """The method, without any `tf.function` on it."""
    found = inspect.getattr_static(owner, name)
    if not isinstance(found, tf.types.experimental.GenericFunction):
        return getattr(owner, name)
    function = found.python_function
    return function if name in vars(owner) else types.MethodType(function, owner)


def variables_in(graph: tf.Graph) -> list[Any]:
    """Those that the graph reads or writes, in the order of their first use."""
    found = {id(v): v for v in map(distribute.container_of, private(graph, "_watched_variables"))}
    owners = {id(h): v for v in found.values() for h in distribute.handles_of(v)}
    ordered = [owners[id(handle)] for handle, _ in graph.captures if id(handle) in owners]
    return list({id(v): v for v in ordered}.values())


def written_by(operations: Iterable[tf.Operation], variables: Iterable[Variable]) -> list[Any]:
    """Those of `variables` that the operations may write."""
    accesses = private_import(
        "tensorflow.python.framework.auto_control_deps_utils", "get_read_write_resource_inputs"
    )
    handles = {
        id(_source(handle))
        for op in operations
        if op.type != "IdentityN" and any(each.dtype == tf.resource for each in op.inputs)
        for handle in accesses(op)[1]
    }
    return [v for v in variables if any(id(h) in handles for h in distribute.handles_of(v))]


def _source(tensor: tf.Tensor) -> tf.Tensor:
    """What a captured tensor stands for, outside every graph."""
    while tf.is_symbolic_tensor(tensor):
        outer = [outer for outer, inner in tensor.graph.captures if inner is tensor]
        if not outer:
            break
        tensor = outer[0]
    return tensor


def is_stateful(op: tf.Operation) -> bool:
    return private(op, "_is_stateful")


def copy_op(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    """The same op in the current graph, on other inputs."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    create = private(current_graph(), "_create_op_internal")
    return create(op.type, inputs, [x.dtype for x in op.outputs], attrs=attributes)
