"""Marks: a way for traced code to give one op a rule of its own.

A marked op is right as plain code too. Its mark is a number in one of its attributes, since
TensorFlow rebuilds a loop's body from its definition to take the gradient.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils._compat.tensorflow import untaped

_ATTRIBUTE = "strategy_utils_mark"
_marks: weakref.WeakValueDictionary[int, "Mark"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class Mark:
    """A rule that traced code attaches to single ops.

    Attributes:
        rule: The op's only rule. The op runs whole if it returns None.
        is_needed: Whether the op must run even if nothing uses its outputs.
    """

    rule: Callable[[Any], Any]
    is_needed: bool = False
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))

    def attach(self, op: tf.Operation) -> None:
        _marks[self.number] = self
        graphs.keep_alive(self)
        graphs.set_note(op, _ATTRIBUTE, self.number)

    def call(self, function: Any, *inputs: tf.Tensor) -> Any:
        """Returns a `tf.function`'s result, from one marked op that has no gradient."""
        if tf.executing_eagerly():
            return function.python_function(*inputs)
        specs = [
            tf.TensorSpec([None, *x.shape[1:]] if x.shape.rank else x.shape, x.dtype)
            for x in inputs
        ]
        with untaped():
            outputs = function.get_concrete_function(*specs)(*inputs)
        self.attach(tf.nest.flatten(outputs)[0].op)
        return outputs


def mark_of(op: tf.Operation) -> Mark | None:
    """Returns the mark that is attached to an op, if any."""
    number = graphs.note_of(op, _ATTRIBUTE)
    return None if number is None else _marks[number]
