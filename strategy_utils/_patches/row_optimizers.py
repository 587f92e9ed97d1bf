"""Runs an optimizer's own update on some rows of a table.

Keras's optimizers touch every row in every step, which a table of millions cannot afford.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat.optimizers import is_from_keras_3, slots_of
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Gradient, Optimizer, Variable
from strategy_utils._compat.versions import private, raise_if_moved
from strategy_utils._patches.attributes import patched
from strategy_utils.errors import UsageError


class Rows:
    """Some rows of a variable, which an optimizer's `update_step` takes for the variable."""

    def __init__(self, variable: Variable, value: tf.Tensor, path: str = "") -> None:
        self.before = self.now = value
        self.dtype, self.shape, self.name, self.path = value.dtype, value.shape, variable.name, path
        self._unique_id = private(variable, "_unique_id")

    @property
    def value(self) -> "Rows":
        """Returns the rows themselves, which follow later assignments as a variable does."""
        return self

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return self.now

    def __neg__(self) -> tf.Tensor:
        return -self.now

    def assign(self, value: tf.Tensor) -> None:
        self.now = tf.convert_to_tensor(value)

    def assign_add(self, value: tf.Tensor) -> None:
        self.now += value

    def assign_sub(self, value: tf.Tensor) -> None:
        self.now -= value


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _apply = getattr(operator, _name)
    setattr(Rows, f"__{_name}__", lambda self, x, f=_apply: f(self.now, x))
    setattr(Rows, f"__r{_name}__", lambda self, x, f=_apply: f(x, self.now))


def update_rows(
    optimizer: Optimizer, table: Variable, gradient: tf.Tensor, rows: Rows, slots: dict[str, Rows]
) -> None:
    """Runs the optimizer's update, weight decay included, on a table of just these rows."""
    real_slots = slots_of(optimizer, table)
    lists = {
        name: [slots[name] if slot is real_slots[name] else slot for slot in vars(optimizer)[name]]
        for name in slots
    }
    try:
        _decay(optimizer, table, rows)
        with patched(optimizer, **lists):
            if is_from_keras_3(optimizer):
                optimizer.update_step(gradient, rows, optimizer.learning_rate)
            else:
                optimizer.update_step(gradient, rows)
    except Exception as error:
        raise_if_moved(error)
        raise not_by_rows(optimizer, "its update needs the whole table") from error


def not_by_rows(optimizer: Optimizer, cause: str) -> UsageError:
    return UsageError(
        f"{type(optimizer).__name__} cannot train a ShardedEmbedding: {cause}. Use another "
        "optimizer for the table, or keras.layers.Embedding."
    )


def _decay(optimizer: Optimizer, table: Variable, rows: Rows) -> None:
    decay = private(type(optimizer), "_apply_weight_decay")
    if decay.__qualname__.partition(".")[0] not in ("TFOptimizer", "Optimizer", "_BaseOptimizer"):
        decay(optimizer, [rows])  # Muon's, say. Keras's general one works only on variables.
    elif optimizer.weight_decay is not None and private(optimizer, "_use_weight_decay")(table):
        share = tf.cast(optimizer.weight_decay, rows.dtype)
        rows.assign_sub(rows * share * tf.cast(optimizer.learning_rate, rows.dtype))


def updates_diverted(
    optimizer: Optimizer,
    updater: Callable[[Gradient, Variable], Callable[[], None] | None],
    undecayed: Callable[[Variable], bool],
) -> AbstractContextManager[Any]:
    """Returns a context in which `updater(gradient, variable)` may replace a variable's update.

    It is asked after clipping, and returns a function or None. The optimizer leaves the weight
    decay of the `undecayed` variables to that function.
    """
    name = "_backend_update_step" if is_from_keras_3(optimizer) else "_internal_apply_gradients"
    update, decay = private(optimizer, name), private(optimizer, "_apply_weight_decay")

    def split_pairs(pairs: Any) -> tuple[list[Any], list[Any]]:
        choices = [(pair, updater(*pair)) for pair in pairs]
        return [pair for pair, run in choices if not run], [run for _, run in choices if run]

    def update_3(
        gradients: list[Gradient], variables: list[Variable], learning_rate: Variable
    ) -> None:
        rest, diverted = split_pairs(zip(gradients, variables, strict=True))
        update(
            [gradient for gradient, _ in rest], [variable for _, variable in rest], learning_rate
        )
        for run in diverted:
            run()

    def update_2(pairs: Any) -> Any:
        rest, diverted = split_pairs(pairs)
        for run in diverted:  # First, because Keras 2's update counts the step.
            run()
        return update(rest)

    return patched(
        optimizer,
        **{name: do_not_convert(update_3 if is_from_keras_3(optimizer) else update_2)},
        _apply_weight_decay=do_not_convert(lambda vs: decay([v for v in vs if not undecayed(v)])),
    )
