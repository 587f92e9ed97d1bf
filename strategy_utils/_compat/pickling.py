"""Prepares TensorFlow's objects for pickling."""

from typing import Any


def without_traces(function: Any) -> Any:
    """Returns a copy of a `tf.function` that has no traced graphs, and so can be pickled."""
    return function._clone(None)
