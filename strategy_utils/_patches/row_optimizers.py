"""Running an optimizer's own update on some rows of a table.

Keras's optimizers touch every row in every step, which a table of millions cannot afford.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat.optimizers import is_from_keras_3, slots_of
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Optimizer, Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched


class Rows:
    """Some rows of a variable, which an optimizer's `update_step` takes for the variable."""

    def __init__(self, variable: Variable, value: tf.Tensor) -> None:
        self.before = self.value = value
        self.dtype, self.shape, self.name = value.dtype, value.shape, variable.name
        self._unique_id = private(variable, "_unique_id")

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return self.value

    def assign(self, value: Any) -> None:
        self.value = tf.convert_to_tensor(value)

    def assign_add(self, value: Any) -> None:
        self.value += value

    def assign_sub(self, value: Any) -> None:
        self.value -= value


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _apply = getattr(operator, _name)
    setattr(Rows, f"__{_name}__", lambda self, x, f=_apply: f(self.value, x))
    setattr(Rows, f"__r{_name}__", lambda self, x, f=_apply: f(x, self.value))


def update_rows(
    optimizer: Optimizer, table: Variable, gradient: tf.Tensor, rows: Rows, slots: dict[str, Rows]
) -> None:
    """The optimizer's own update, weight decay included, on a table of just these rows."""
    if optimizer.weight_decay is not None and private(optimizer, "_use_weight_decay")(table):
        factors = (
            tf.cast(x, rows.dtype) for x in (optimizer.weight_decay, optimizer.learning_rate)
        )
        rows.assign_sub(rows * next(factors) * next(factors))
    real = slots_of(optimizer, table)
    lists = {
        name: [slots[name] if each is real[name] else each for each in vars(optimizer)[name]]
        for name in slots
    }
    with patched(optimizer, **lists):
        optimizer.update_step(
            gradient, rows, *[optimizer.learning_rate] * is_from_keras_3(optimizer)
        )


def updates_diverted(
    optimizer: Optimizer, updater: Callable[[Any, Any], Any], undecayed: Callable[[Any], bool]
) -> AbstractContextManager[Any]:
    """A context in which, after clipping, `updater(gradient, variable)` may return a function that
    stands for the update. The optimizer leaves the `undecayed` variables' weight decay to that."""
    name = "_backend_update_step" if is_from_keras_3(optimizer) else "_internal_apply_gradients"
    update, decay = private(optimizer, name), private(optimizer, "_apply_weight_decay")

    def sorted_out(pairs: Any) -> tuple[list[Any], list[Any]]:
        found = [(pair, updater(*pair)) for pair in pairs]
        return [pair for pair, own in found if not own], [own for _, own in found if own]

    def update_3(gradients: Any, variables: Any, learning_rate: Any) -> None:
        rest, ours = sorted_out(zip(gradients, variables, strict=True))
        update(
            [gradient for gradient, _ in rest], [variable for _, variable in rest], learning_rate
        )
        for own in ours:
            own()

    def update_2(pairs: Any) -> Any:
        rest, ours = sorted_out(pairs)
        for own in ours:  # First, because Keras 2's update counts the step.
            own()
        return update(rest)

    return patched(
        optimizer,
        **{name: do_not_convert(update_3 if is_from_keras_3(optimizer) else update_2)},
        _apply_weight_decay=do_not_convert(lambda vs: decay([v for v in vs if not undecayed(v)])),
    )
