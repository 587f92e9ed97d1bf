"""Whether a scalar that arises inside a model's call is a sum or a mean over the examples.

`add_loss(ops.sum(x))` and `add_loss(ops.mean(x))` look alike from outside, and their values may
both be zero. So the ops that reduce the batch axis are cut out of the graph, and run on two
made-up batches and on both together. Neither the data nor the weights have a say.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import graphs

_ROWS = 3


class Reduction(enum.Enum):
    MEAN = (
        enum.auto()
    )  # Or anything else that is the same on every replica, such as a weight penalty.
    SUM = enum.auto()
    NEITHER = enum.auto()


def reduction_of(term: tf.Tensor, is_partial: Callable[[tf.Tensor], bool]) -> Reduction:
    """For a term traced with an unknown number of rows, and with every other size known."""
    term = tf.reduce_sum(tf.cast(term, tf.float32))
    try:
        with tf.init_scope():
            traces = (
                tf.function(functools.partial(_copied, term, is_partial, seeds), autograph=False)
                for seeds in ([0], [1], [0, 1])
            )
            first, second, both = (float(trace.get_concrete_function()()) for trace in traces)
    except (ValueError, TypeError, tf.errors.OpError):  # The made-up rows do not fit its ops.
        return Reduction.NEITHER
    tolerance = 1e-4 if all(x.dtype.size >= 4 for x in _tail(term) if x.dtype.is_floating) else 1e-2
    for kind, expected in ((Reduction.MEAN, (first + second) / 2), (Reduction.SUM, first + second)):
        if both and np.isclose(both, expected, tolerance, 0):
            return kind
    return Reduction.NEITHER


def _tail(tensor: tf.Tensor) -> list[tf.Tensor]:
    """It, and the tensors without a batch axis that lead to it."""
    found, waiting = {}, [tensor]
    while waiting:
        if id(last := waiting.pop()) not in found and last.shape.is_fully_defined():
            found[id(last)] = last
            waiting += last.op.inputs
    return list(found.values())


def _copied(term: tf.Tensor, is_partial: Any, seeds: list[int]) -> tf.Tensor:
    """The term's last ops in the current graph, on a made-up batch for each seed."""

    def made_up(tensor: tf.Tensor) -> tf.Tensor:
        shape = [_ROWS if size is None else size for size in tensor.shape]

        def values(seed: int) -> tf.Tensor:
            random = np.random.default_rng([seed, *tensor.name.encode()])
            rows = random.uniform(0.2, 0.4, shape[:1] + [1] * len(shape[1:])) * (1 + seed)
            return tf.cast(
                tf.broadcast_to(rows if tensor.dtype.is_floating else 1, shape), tensor.dtype
            )

        if tensor.shape.is_fully_defined() or not is_partial(tensor):
            return values(0)
        return tf.concat(list(map(values, seeds)), tensor.shape.as_list().index(None))

    @functools.cache
    def outputs(op: tf.Operation) -> list[tf.Tensor]:
        if graphs.is_stateful(op) or op.type == "Placeholder":
            return [made_up(output) for output in op.outputs]
        inputs = [value(each) for each in op.inputs]
        return graphs.copy_op(op, inputs).outputs

    def value(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.shape.is_fully_defined():
            return outputs(tensor.op)[tensor.value_index]
        return made_up(tensor)

    return value(term)
