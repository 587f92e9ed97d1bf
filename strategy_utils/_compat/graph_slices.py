"""Finds the ops on which tensors of a graph depend, inside calls, branches and loops too."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from strategy_utils._compat import distribute, graph_contents, graphs
from strategy_utils._compat.types import Variable

_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_LOOPS = ("While", "StatelessWhile")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")
_READ_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_SEEDS = ("seed", "seed2", "key", "counter")

Callers = tuple[tf.Operation, ...]


class Site(NamedTuple):
    """An op, and the ops that call the function which it is in, the outermost first."""

    op: tf.Operation
    callers: Callers


class Slice:
    """The backward slice of a graph: the ops that the added tensors and variables depend on.

    It leaves out the seeds of random ops, and control dependencies such as assertions and prints.
    """

    def __init__(self, graph: tf.Graph, written: list[Variable], follows_shapes: bool) -> None:
        """Starts an empty slice. A read of one of the `written` variables leads to its writes."""
        self._graph, self._follows_shapes = graph, follows_shapes
        self._sites: set[Site] = set()
        self._seen: set[tuple[int, Callers]] = set()
        self._waiting: list[tuple[tf.Tensor, Callers]] = []
        self.functions_of = functools.cache(_functions_of)
        self._writes: dict[int, list[Site]] = collections.defaultdict(list)
        owners = {id(handle): v for v in written for handle in distribute.handles_of(v)}
        for variable, site in self._writes_in(graph, (), owners):
            self._writes[id(variable)].append(site)
        captures = graph_contents.eager_captures(graph)
        self._owners = {inner.op: owners.get(id(outer)) for outer, inner in captures}

    def add(self, tensors: Iterable[tf.Tensor], variables: Iterable[Variable]) -> None:
        self._waiting += [(tensor, ()) for tensor in tensors]
        for variable in variables:
            self._add_writes(variable)
        while self._waiting:
            tensor, callers = self._waiting.pop()
            if (id(tensor), callers) not in self._seen:
                self._seen.add((id(tensor), callers))
                self._visit(tensor, callers)

    def sites(self) -> list[Site]:
        """Returns the slice in the order in which its ops were made."""
        places = functools.cache(lambda g: {op: i for i, op in enumerate(g.get_operations())})

        def position(site: Site) -> Iterator[int]:
            for depth, op in enumerate((*site.callers, site.op)):
                yield self.functions_of(site.callers[depth - 1]).index(op.graph) if depth else 0
                yield places(op.graph)[op]

        return sorted(self._sites, key=lambda site: list(position(site)))

    def _visit(self, tensor: tf.Tensor, callers: Callers) -> None:
        op, index = tensor.op, tensor.value_index
        if callers and op.type == "Placeholder":
            caller, places = callers[-1], list(map(id, op.graph.inputs))
            if id(tensor) in places:
                place = places.index(id(tensor))
                argument = caller.inputs[place + (caller.type in _BRANCHES)]
                self._waiting.append((argument, callers[:-1]))
                if caller.type in _LOOPS:
                    self._waiting.append((self.functions_of(caller)[1].outputs[place], callers))
        elif functions := self.functions_of(op):
            self._enter(op, callers)
            if op.type in _LOOPS:
                functions = functions[1:]
                self._waiting.append((op.inputs[index], callers))
            self._waiting += [(function.outputs[index], (*callers, op)) for function in functions]
        else:
            self._add_op(Site(op, callers))
            self._add_writes(self._owners.get(op))

    def _enter(self, op: tf.Operation, callers: Callers) -> None:
        """Adds an op that calls functions, and what decides whether they run."""
        self._sites.add(Site(op, callers))
        if op.type in _BRANCHES:
            self._waiting.append((op.inputs[0], callers))
        elif op.type in _LOOPS:
            self._waiting.append((self.functions_of(op)[0].outputs[0], (*callers, op)))

    def _add_op(self, site: Site) -> None:
        op = site.op
        if site in self._sites or (op.type in _READ_ONLY_SHAPES and not self._follows_shapes):
            return
        self._sites.add(site)
        inputs = list(op.inputs)
        if "Random" in op.type or op.type.startswith("Stateless") or "Rng" in op.type:
            names = [argument.name for argument in op.op_def.input_arg]
            if len(names) == len(inputs):
                inputs = [x for x, name in zip(inputs, names, strict=True) if name not in _SEEDS]
        self._waiting += [(tensor, site.callers) for tensor in inputs]

    def _add_writes(self, variable: Variable | None) -> None:
        for site in self._writes.pop(id(variable), ()):
            self._add_op(site)
            self._waiting += [(tensor, site.callers) for tensor in site.op.outputs]
            for depth, caller in enumerate(site.callers):
                self._enter(caller, site.callers[:depth])

    def _writes_in(
        self, graph: tf.Graph, callers: Callers, owners: dict[int, Variable]
    ) -> Iterator[tuple[Variable, Site]]:
        """Yields each write to a variable of `owners`, which has them by their handles' ids."""
        for op in graph.get_operations():
            handles = [] if op.type in _READS else graphs.written_handles([op])
            written = {id(handle): owners[id(handle)] for handle in handles if id(handle) in owners}
            if not written:
                continue
            inner = [
                write
                for function in self.functions_of(op)
                for write in self._writes_in(function, (*callers, op), written)
            ]
            yield from inner or [(variable, Site(op, callers)) for variable in written.values()]


def _functions_of(op: tf.Operation) -> list[tf.Graph]:
    """Returns the graphs of the functions that an op runs, if their tensors match its own."""
    if op.type not in (*_BRANCHES, *_LOOPS, *_CALLS):
        return []
    functions, arguments = graphs.functions_of(op), len(op.inputs) - (op.type in _BRANCHES)
    bodies = functions[op.type in _LOOPS :]
    do_match = all(len(f.inputs) == arguments and len(f.outputs) >= len(op.outputs) for f in bodies)
    return functions if do_match else []
