"""Uses private names to make scratch graphs, find what a graph touches, and copy its ops."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.types import Variable
from strategy_utils._compat.versions import private, private_import

_OF_GRAPH = ("_class", "_output_shapes")  # Attributes that hold only in the op's own graph.
_WITH_NOTES = ("PartitionedCall", "StatefulPartitionedCall", "PreventGradient")


def scratch_graph(name: str) -> tf.Graph:
    """Returns a function's graph that no function owns. Its branches and loops keep their order."""
    graph = private(tf, "__internal__", "FuncGraph")(name)
    private(graph, "_add_control_dependencies")
    graph._add_control_dependencies = True
    return graph


def current_graph() -> tf.Graph:
    return tf.compat.v1.get_default_graph()


def undecorated(owner: Any, name: str) -> Callable[..., Any]:
    """Returns the method without any `tf.function` on it."""
    found = inspect.getattr_static(owner, name)
    if not isinstance(found, tf.types.experimental.GenericFunction):
        return getattr(owner, name)
    function = found.python_function
    return function if name in vars(owner) else types.MethodType(function, owner)


def variables_in(graph: tf.Graph) -> list[Variable]:
    """Returns the variables that the graph reads or writes, in the order of their first use."""
    found = {id(v): v for v in map(distribute.container_of, private(graph, "_watched_variables"))}
    owners = {id(h): v for v in found.values() for h in distribute.handles_of(v)}
    ordered = [owners[id(handle)] for handle, _ in graph.captures if id(handle) in owners]
    return list({id(v): v for v in ordered}.values())


def written_by(operations: Iterable[tf.Operation], variables: Iterable[Variable]) -> list[Variable]:
    """Returns those of `variables` that the operations may write."""
    handles = set(map(id, written_handles(operations)))
    return [v for v in variables if any(id(h) in handles for h in distribute.handles_of(v))]


def written_handles(operations: Iterable[tf.Operation]) -> list[tf.Tensor]:
    """Returns the resources that the operations may write, as they are outside every graph."""
    accesses = private_import(
        "tensorflow.python.framework.auto_control_deps_utils", "get_read_write_resource_inputs"
    )
    return [
        _source(handle)
        for op in operations
        if op.type != "IdentityN" and any(each.dtype == tf.resource for each in op.inputs)
        for handle in accesses(op)[1]
    ]


def _source(tensor: tf.Tensor) -> tf.Tensor:
    """Returns what a captured tensor stands for, outside every graph."""
    while tf.is_symbolic_tensor(tensor):
        outer = [outer for outer, inner in tensor.graph.captures if inner is tensor]
        if not outer:
            break
        tensor = outer[0]
    return tensor


def is_stateful(op: tf.Operation) -> bool:
    return private(op, "_is_stateful")


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor], **changed: Any) -> tf.Operation:
    """Builds the same op in the current graph, on other inputs. `changed` has `AttrValue`s."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name not in _OF_GRAPH}
    create = private(current_graph(), "_create_op_internal")
    types = [x.dtype for x in op.outputs]
    return create(op.type, list(inputs), types, name=op.name, attrs=attributes | changed)


@contextlib.contextmanager
def placed(device: str | None, waits: Sequence[tf.Operation]) -> Iterator[None]:
    """Opens a context whose ops are on the device, if one is named, and follow `waits`."""
    with contextlib.ExitStack() as stack:
        if waits:
            stack.enter_context(tf.control_dependencies(waits))
        if device:
            stack.enter_context(tf.device(device))
        yield


def placeholder_like(tensor: tf.Tensor) -> tf.Tensor:
    placeholder = tf.compat.v1.placeholder(tensor.dtype, tensor.shape, tensor.op.name)
    copy_static_shape(tensor, placeholder)
    return placeholder


def copy_static_shape(source: tf.Tensor, target: tf.Tensor) -> None:
    """Gives `target` what is known of the shape of `source`, or of what that holds."""
    if source.dtype in (tf.resource, tf.variant):
        private_import("tensorflow.python.ops.handle_data_util", "copy_handle_data")(source, target)
    elif not target.shape.is_subtype_of(source.shape):
        target.set_shape(source.shape)


def snapshot(handle: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Returns the handle of a new variable with this one's value. It lasts as long as it is used.

    `like` is a handle that states the variable's type and shape.
    """
    data = private_import("tensorflow.python.ops.handle_data_util", "get_resource_handle_data")(
        like
    )
    dtype, shape = tf.as_dtype(data.shape_and_type[0].dtype), data.shape_and_type[0].shape
    name = private_import("tensorflow.python.eager.context", "anonymous_name")()
    copy = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    tf.raw_ops.AssignVariableOp(resource=copy, value=value)
    return copy


def set_note(op: tf.Operation, name: str, number: int) -> None:
    """Gives an op an attribute that its kernel ignores, and that its copies keep."""
    if op.type not in _WITH_NOTES:  # Reading the attributes of every op would be slow.
        raise TypeError(f"A note on a {op.type} would not be read.")
    private(op, "_set_attr")(f"_{name}", tf.compat.v1.AttrValue(i=number))


def note_of(op: tf.Operation, name: str) -> int | None:
    if op.type not in _WITH_NOTES:
        return None
    attributes = op.node_def.attr
    return attributes[f"_{name}"].i if f"_{name}" in attributes else None


def keep_alive(value: Any) -> None:
    """Lets a value live as long as the current graph, or any that it is being traced within."""
    graph = current_graph()
    while graph.building_function:
        graph.kept_alive = {*getattr(graph, "kept_alive", ()), value}
        graph = graph.outer_graph


def xla_scope(name: str, compiles: Callable[[str], bool]) -> contextlib.AbstractContextManager[Any]:
    """Opens a context whose ops XLA compiles, if `compiles(op type)`, with those of this name."""
    attribute = tf.compat.v1.AttrValue
    return private(current_graph(), "_attr_scope")(
        {
            "_XlaCompile": lambda node: attribute(b=compiles(node.op)),
            "_XlaScope": attribute(s=name.encode()),
        }
    )


def functions_of(op: tf.Operation) -> list[tf.Graph]:
    """Returns the graphs of a call's function, of the branches, or of a loop's two functions."""
    if not hasattr(op, "functions"):  # A gradient leaves some with only their definition.
        rebuild = private_import("tensorflow.python.ops.control_flow_util_v2", "get_func_graph")
        op.functions = [
            getattr(each, "graph", None) or rebuild(op, None, each.name)
            for each in _functions_of(op)
        ]
    return op.functions


def _functions_of(op: tf.Operation) -> list[Any]:
    if op.type.endswith("Case"):
        names = op.get_attr("branches")
    elif op.type.endswith("If"):
        names = [op.get_attr("then_branch"), op.get_attr("else_branch")]
    elif op.type.endswith("While"):
        names = [op.get_attr("cond"), op.get_attr("body")]
    else:
        names = [op.get_attr("f")]
    return [private(op.graph, "_get_function")(each.name) for each in names]


def is_legacy_call(op: tf.Operation) -> bool:
    """Tells whether the op's type is a TensorFlow 1 function's name, which varies by process."""
    return private(op.graph, "_is_function")(op.type)


def has_other_implementations(call: tf.Operation) -> bool:
    """Tells whether TensorFlow may swap the function, as for cuDNN's in Keras 2's RNNs."""
    return "api_implements" in _functions_of(call)[0].cached_definition.attr


def needs_xla(call: tf.Operation) -> bool:
    """Tells whether the op calls a function that has `jit_compile=True`."""
    if not call.type.endswith("PartitionedCall"):
        return False
    attributes = _functions_of(call)[0].cached_definition.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def adopt_functions(source: tf.Graph) -> None:
    """Lets the current graph call the functions of `source`, which then lives as long."""
    graph = current_graph()
    graph.sources = [*getattr(graph, "sources", ()), source]
    for function in private(source, "_functions").values():
        private(graph, "_add_function_recursive")(function)


def inferred_shapes(op: tf.Operation, constants: Sequence[Any]) -> list[tf.TensorShape]:
    """Returns the shapes of the op's outputs. `constants` has each input's value, or None."""
    with scratch_graph("shapes").as_default():
        inputs = [
            tf.compat.v1.placeholder(x.dtype, x.shape)
            if value is None
            else tf.constant(value, x.dtype)
            for x, value in zip(op.inputs, constants, strict=True)
        ]
        return [x.shape for x in copy_op(op, inputs).outputs]


def without_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def leading_to(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Returns the ops, and all those whose outputs they need."""
    waiting, reached = list(ops), set()
    while waiting:
        if (op := waiting.pop()) not in reached:
            reached.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return reached
