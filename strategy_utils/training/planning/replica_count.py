"""Noticing a step that divides by a replica count which it captured beforehand.

Inside a step the count reads 1, so code written for `tf.distribute` is right if it asks there.
"""

import contextlib
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils._compat import keras as keras_compat
from strategy_utils._compat.types import Spec
from strategy_utils.training.data import batches
from strategy_utils.training.planning import known
from strategy_utils.training.step import Step

_OTHER_COUNT = 61
_Setter = Callable[[Any], None]


def captured_count(step: Step, spec: Spec, count: int) -> str | None:
    """The name of a Python variable that equals `count` and that the step divides by."""
    for name, value, assign in _numbers_in_reach(step):
        if "replica" in name.lower() and (value == count or math.isclose(value, 1 / count)):
            return name
        if type(value) is int and value == count and _divides_by(step.graph, count):
            assign(_OTHER_COUNT)
            try:  # With another value, the divisor follows or it does not.
                with contextlib.suppress(ValueError, tf.errors.OpError), step.dry_run() as graph:
                    step.call(batches.placeholders(spec))
                    if _divides_by(graph, _OTHER_COUNT):
                        return name
            finally:
                assign(value)
    return None


def _divides_by(graph: tf.Graph, count: int) -> bool:
    for op in graph.get_operations():
        operands = {"RealDiv": op.inputs[1:], "DivNoNan": op.inputs[1:], "Mul": op.inputs}
        for operand in (x for x in operands.get(op.type, ()) if x.shape.rank == 0):
            wanted = 1 / count if op.type == "Mul" else count
            value = tf.get_static_value(operand)
            if value is not None and math.isclose(abs(value), wanted, rel_tol=1e-3):
                return True
    return False


def _numbers_in_reach(step: Step) -> Iterator[tuple[str, float, _Setter]]:
    """The attributes, globals and enclosed variables that the user's step and losses name."""
    model = step.model
    names = keras_compat.overridden_methods(model, step.method, "compute_loss")
    functions = [graphs.undecorated(model, name) for name in names]
    for loss in tf.nest.flatten(model.loss):
        if callable(loss) and not known.is_keras_own(loss):
            functions.append(getattr(loss, "call", loss))
    for function in functions:
        if not hasattr(function, "__code__"):
            continue
        used = _names_in(function.__code__)
        for holder in (
            getattr(getattr(function, "__self__", 0), "__dict__", {}),
            function.__globals__,
        ):
            for name in used & holder.keys():
                if type(holder[name]) in (int, float):
                    yield name, holder[name], lambda v, h=holder, n=name: h.update({n: v})  # type: ignore[misc]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # An empty cell.
                if type(cell.cell_contents) in (int, float):
                    yield name, cell.cell_contents, lambda v, c=cell: setattr(c, "cell_contents", v)  # type: ignore[misc]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
