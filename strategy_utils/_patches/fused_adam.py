"""Runs Keras 3's Adam and AdamW as one op for each variable.

Keras spells the update out in some forty ops, each of which passes over the whole variable. Every
replica repeats that work, and tracing it takes longer than tracing the model.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.keras import is_keras_3, keras_of, raw
from strategy_utils._compat.optimizers import cores, index_of
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Gradient, Model, Optimizer, Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched

# The kernel rounds a beta before it takes it from 1, and Keras after. The default `beta_2` then
# differs by 1.3e-5 of that rest, and so does an early moment. `_rounding_of` makes up for it.
_MOST_ROUNDING = 2e-5


@contextlib.contextmanager
def fused_adam(model: Model, optimizers: list[Optimizer]) -> Iterator[None]:
    """Opens a context in which those of the optimizers that are plain Adam use the fused op."""
    with contextlib.ExitStack() as stack:
        for core in (core for optimizer in optimizers for core in cores(optimizer)):
            if is_keras_3(model) and _is_plain_adam(model, core):
                update = functools.partial(_update, core, private(core, "_backend_update_step"))
                stack.enter_context(patched(core, _backend_update_step=do_not_convert(update)))
        yield


def _is_plain_adam(model: Model, optimizer: Optimizer) -> bool:
    stock = keras_of(model).optimizers.Adam, keras_of(model).optimizers.AdamW
    if type(optimizer) not in stock or optimizer.amsgrad or "update_step" in vars(optimizer):
        return False
    return all(
        isinstance(beta, float)
        and beta >= 0
        and abs(float(np.float32(beta)) - beta) < _MOST_ROUNDING * (1 - beta)
        for beta in (optimizer.beta_1, optimizer.beta_2)
    )


def _update(
    adam: Optimizer,
    stock_update: Any,
    gradients: list[Gradient],
    variables: list[Variable],
    learning_rate: Any,
) -> None:
    """Updates the variables that the op can take, and leaves the rest to Keras."""
    step = tf.cast(adam.iterations + 1, tf.float32)
    correction = tf.sqrt(_rounding_of(adam.beta_2, step)) / _rounding_of(adam.beta_1, step)
    rate = tf.cast(learning_rate, tf.float32) * correction
    scalars = {"lr": rate, "beta1": adam.beta_1, "beta2": adam.beta_2}
    scalars = {name: tf.cast(value, tf.float32) for name, value in scalars.items()}
    scalars["epsilon"] = tf.cast(adam.epsilon, tf.float32)
    scalars["beta1_power"] = tf.pow(scalars["beta1"], step)
    scalars["beta2_power"] = tf.pow(scalars["beta2"], step)
    other_gradients, other_variables = [], []
    for gradient, variable in zip(gradients, variables, strict=True):
        index = index_of(adam, variable)
        state = variable, private(adam, "_momentums")[index], private(adam, "_velocities")[index]
        is_dense = isinstance(gradient, tf.Tensor) and raw(variable).dtype == tf.float32
        if not is_dense or not _share_a_device(state):
            other_gradients.append(gradient)
            other_variables.append(variable)
            continue
        weight, m, v = (distribute.local_copy(raw(each)).handle for each in state)
        gradient = tf.cast(gradient, tf.float32)
        tf.raw_ops.ResourceApplyAdam(var=weight, m=m, v=v, grad=gradient, **scalars)
    stock_update(other_gradients, other_variables, learning_rate)


def _rounding_of(beta: float, step: tf.Tensor) -> tf.Tensor:
    """Returns the kernel's moment over Keras's, after so many steps with a steady gradient."""
    rounded = float(np.float32(beta))
    if rounded == beta:
        return tf.constant(1.0)
    return tf.math.expm1(step * math.log(rounded)) / tf.math.expm1(step * math.log(beta))


def _share_a_device(variables: tuple[Variable, ...]) -> bool:
    """Tells whether each replica has them together. One made outside the scope has one copy."""
    held = [raw(variable) for variable in variables]
    places = {"everywhere" if distribute.is_distributed(each) else each.device for each in held}
    return len(places) == 1
