"""Tells what the functions in tf.data's stages do, and makes copies that draw other numbers."""

import functools
import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.tensorflow import global_seed
from strategy_utils._compat.versions import private, private_import

Node = Any  # A `NodeDef`.
Definition = Any  # A `FunctionDef`.

PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_SEEDS = ("seed", "seed2")
_CONTROL_FLOW = {"If", "While", "Case", "StatefulPartitionedCall"}
_LOOKUPS = {"LookupTableFindV2", "LookupTableSizeV2"}
_HANDLES = {"DummySeedGenerator", "DummyMemoryCache"}
_WITHOUT_MEMORY = _CONTROL_FLOW | _LOOKUPS | _HANDLES | {"ReadFile", "Assert", "PrintV2"}
_GENERATOR_OPS = {"ReadVariableOp", "AssignVariableOp", "RngReadAndSkip"}
_GENERATOR_STATES = ("seed_generator_state", "StateVar")  # Keras 3's, and `tf.random.Generator`'s.

_copy_numbers = itertools.count()


class Function:
    """Wraps a traced function from the flat tensors of an element.

    Attributes:
        traced: The function as tf.data traced it.
        callee: What a dataset op takes for it: `traced`, or the name of a changed copy.
        captured: The tensors that it takes from outside.
    """

    def __init__(self, traced: Any) -> None:
        self.traced = self.callee = traced
        self.captured: list[tf.Tensor] = list(traced.captured_inputs)
        self._variables: list[tf.Variable] = []  # A copy's own, which must live as long as it does.

    def __call__(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Calls the function as it was traced, inside another one."""
        given = zip(parts, self.traced.inputs, strict=False)
        shaped = (
            x if like.shape.rank is None else tf.ensure_shape(x, like.shape) for x, like in given
        )
        return list(self.traced(*shaped))

    @functools.cached_property
    def definitions(self) -> list[Definition]:
        """Returns the function's own definition, and then those of the functions that it calls."""
        return [self.traced.function_def, *self.traced.graph.as_graph_def().library.function]

    @property
    def nodes(self) -> list[Node]:
        return [node for definition in self.definitions for node in definition.node_def]

    @functools.cached_property
    def op_types(self) -> set[str]:
        return {node.op for node in self.nodes}

    @functools.cached_property
    def generators(self) -> list[tf.Variable]:
        """Returns the variables that hold its random layers' and `tf.random.Generator`s' state."""
        variables = (v for v in self.traced.graph.variables if v.dtype.is_integer)
        return [v for v in variables if any(name in v.name for name in _GENERATOR_STATES)]

    @property
    def draws(self) -> bool:
        """Tells whether the function draws random numbers that do not follow from its input."""
        return bool(self.generators) or any(map(_draws, self.op_types))

    @property
    def draws_with_a_seed(self) -> bool:
        """Tells whether some of the function's draws are the same in each run of the program."""
        has_seeded_op = any(_draws(node.op) and _has_seed(node) for node in self.nodes)
        return has_seeded_op or any(map(_is_seeded, self.generators))

    @functools.cached_property
    def other_state(self) -> set[str]:
        """Returns the ops that make a result depend on more than input, files, tables and draws."""
        is_only_drawing = len(self.generators) == len(self.traced.graph.variables)
        known = _WITHOUT_MEMORY | (_GENERATOR_OPS if self.generators and is_only_drawing else set())
        stateful = {op for op in self.op_types - known if _keeps_state(op)}
        return stateful | (self.op_types & PYTHON_OPS)

    @property
    def has_own_order(self) -> bool:
        """Tells whether it makes a dataset that is shuffled unseeded, or is not deterministic."""
        is_unordered = any(_text(node, "deterministic") == b"false" for node in self.nodes)
        return is_unordered or any(map(_unseeded_shuffles, self.definitions))

    def constants(self, with_seeds: bool = False) -> Iterator[Node]:
        """Yields the constants that its results are computed from. Messages are not among them."""
        for definition in self.definitions:
            unvisited = {node.name: node for node in definition.node_def}
            references = list(definition.ret.values())
            while references:
                if node := unvisited.pop(references.pop().partition(":")[0], None):
                    seeds = () if with_seeds else _seed_inputs(node.op)
                    references += [x for place, x in enumerate(node.input) if place not in seeds]
                    yield from [node] if node.op == "Const" else []

    def redrawn(self, salt: int, is_fixed: bool = False) -> "Function":
        """Returns a copy in which `salt` changes each seed. Ops that shared a seed still do.

        With `is_fixed` the draws depend on `salt` alone, whatever seeds there were.
        """
        definitions = _renamed(self.definitions)
        nodes = (node for each in definitions for node in each.node_def if _draws(node.op))
        for node in nodes:
            if is_fixed:
                node.attr["seed"].i, node.attr["seed2"].i = 1, salt
            elif _has_seed(node):
                node.attr["seed2"].i += salt
        copy = self._copy(definitions)
        for generator in self.generators:
            state = generator.numpy()
            state = state * (not is_fixed) + np.array(salt, state.dtype)
            with tf.device("/device:CPU:0"):
                copy._variables.append(variable := tf.Variable(state, trainable=False))
            handles = set(map(id, distribute.handles_of(generator)))
            copy.captured = [variable.handle if id(x) in handles else x for x in copy.captured]
        return copy

    def with_seed_argument(self) -> "Function | None":
        """Returns a copy that takes an int64 before the element, to seed its unseeded shuffles.

        The result is None if the function has no such shuffle.
        """
        if not _unseeded_shuffles(self.definitions[0]):
            return None
        outer, *called = _renamed(self.definitions)
        arguments = [*outer.signature.input_arg]
        seed = type(arguments[0])(name="seed_of_shuffles", type=tf.int64.as_datatype_enum)
        outer.signature.input_arg.insert(0, seed)
        outer.ClearField("arg_attr")
        outer.attr.pop("_input_shapes", None)
        constants = {node.name: node for node in outer.node_def}
        for number, node in enumerate(_unseeded_shuffles(outer), 1):
            first, second = _seed_inputs(node.op)
            node.input[first] = seed.name
            other_seed = constants[node.input[second].partition(":")[0]]
            other_seed.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(number, tf.int64))
        return self._copy([outer, *called])

    def _copy(self, definitions: list[Definition]) -> "Function":
        copy, runtime = Function(self.traced), _runtime()
        copy.definitions, copy.callee = definitions, definitions[0].signature.name
        copy.captured, copy._variables = list(self.captured), list(self._variables)
        for definition in definitions:
            private(runtime, "add_function_def")(definition)
            remove = private(runtime, "remove_function")
            weakref.finalize(copy, remove, definition.signature.name).atexit = False
        return copy


def runs_ops_in_one_order() -> bool:
    """Tells whether op determinism is on, under which a parallel `map` that draws is sequential."""
    return private_import("tensorflow.python.framework.config", "is_op_determinism_enabled")()


def _runtime() -> Any:
    return private_import("tensorflow.python.eager.context", "context")()


def _signature(op: str) -> Any:
    return private_import("tensorflow.python.framework.op_def_registry", "get")(op)


@functools.cache
def _draws(op: str) -> bool:
    signature = _signature(op)
    return signature is not None and set(_SEEDS) <= {each.name for each in signature.attr}


@functools.cache
def _keeps_state(op: str) -> bool:
    """Tells whether an op has state. One that makes a dataset only claims to, not to be folded."""
    if (signature := _signature(op)) is None:
        return True
    makes_dataset = [x.type for x in signature.output_arg] == [tf.variant.as_datatype_enum]
    return signature.is_stateful and not makes_dataset and not _draws(op)


@functools.cache
def _seed_inputs(op: str) -> tuple[int, ...]:
    inputs = _signature(op).input_arg if _signature(op) else ()
    return tuple(place for place, argument in enumerate(inputs) if argument.name in _SEEDS)


def _has_seed(node: Node) -> bool:
    return any(name in node.attr and node.attr[name].i for name in _SEEDS)


def _text(node: Node, name: str) -> bytes | None:
    return node.attr[name].s if name in node.attr else None


def _unseeded_shuffles(definition: Definition) -> list[Node]:
    """Returns the nodes that take two seeds as inputs, both of which are the constant zero."""
    constants = {node.name: node for node in definition.node_def if node.op == "Const"}

    def is_zero(reference: str) -> bool:
        node = constants.get(reference.partition(":")[0])
        return node is not None and not tf.make_ndarray(node.attr["value"].tensor)

    shuffles = (node for node in definition.node_def if len(_seed_inputs(node.op)) == 2)
    return [x for x in shuffles if all(is_zero(x.input[place]) for place in _seed_inputs(x.op))]


def _renamed(definitions: list[Definition]) -> list[Definition]:
    """Returns copies under new names, which call each other."""
    suffix = f"_copy_{next(_copy_numbers)}"
    names = {definition.signature.name for definition in definitions}
    copies = [type(each).FromString(each.SerializeToString()) for each in definitions]
    for copy in copies:
        copy.signature.name += suffix
        for node in copy.node_def:
            for attribute in node.attr.values():
                for called in (attribute.func, *attribute.list.func):
                    if called.name in names:
                        called.name += suffix
    return copies


def _is_seeded(state: tf.Variable) -> bool:
    """Tells whether the user has seeded the generator whose state this variable holds.

    Keras gives an unseeded layer a random seed, so only the state's owner knows.
    """
    if global_seed() is not None:
        return True
    for owner in gc.get_objects():
        held = vars(owner) if type(owner).__name__ in ("SeedGenerator", "RandomGenerator") else {}
        if "_initial_seed" in held and getattr(held.get("state"), "value", None) is state:
            return held["_initial_seed"] is not None
        if "_seed" in held and getattr(held.get("_generator"), "state", None) is state:
            return held["_seed"] is not None
    return True
