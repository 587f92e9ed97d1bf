"""Reads a graph's nodes, constants and lookup tables through TensorFlow's private names."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat.versions import private

Node = Any  # A `NodeDef`.


def nodes_of(definition: tf.compat.v1.GraphDef) -> list[Node]:
    """Returns the nodes of a graph and of all its functions."""
    bodies = (definition.node, *(function.node_def for function in definition.library.function))
    return [node for body in bodies for node in body]


def nodes_called_by(graph: tf.Graph, node: Node) -> Iterator[Node]:
    """Yields the nodes of the functions that `node` runs, such as a loop's body, at any depth."""
    for _, attribute in sorted(node.attr.items()):
        for called in (attribute.func, *attribute.list.func):
            if called.name and (function := private(graph, "_get_function")(called.name)):
                for inner in private(function, "cached_definition").node_def:
                    yield inner
                    yield from nodes_called_by(graph, inner)


def value_of(node: Node) -> np.ndarray | None:
    """Returns the value of a constant that holds numbers or strings, or None for any other node."""
    if node.op != "Const" or tf.as_dtype(node.attr["dtype"].type) in (tf.resource, tf.variant):
        return None
    return np.asarray(tf.make_ndarray(node.attr["value"].tensor))


def eager_captures(graph: tf.Graph) -> Iterable[tuple[tf.Tensor, tf.Tensor]]:
    """Returns each eager tensor that the graph captures, with the placeholder for it."""
    return [(outer, inner) for outer, inner in graph.captures if not tf.is_symbolic_tensor(outer)]


def table_entries(handle: tf.Tensor, nodes: Iterable[Node]) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns a lookup table's keys and values, in any order, if one of `nodes` reads it."""
    kinds = {
        (n.attr["Tin"].type, n.attr["Tout"].type) for n in nodes if n.op == "LookupTableFindV2"
    }
    for keys, values in kinds:
        with contextlib.suppress(tf.errors.OpError), tf.device("/device:CPU:0"):
            return tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
    return None
