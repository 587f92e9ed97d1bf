"""Defines a variable that holds no value, and builds optimizers for one.

Keras must list a sharded table at its full shape, and no task has room for that, or for its slots.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.keras import raw
from strategy_utils._compat.optimizers import cores, inner, is_built, is_from_keras_3, slots_of
from strategy_utils._compat.types import Optimizer, Variable
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import patched, replace
from strategy_utils._patches.row_optimizers import not_by_rows

_VARIABLES = "tensorflow.python.ops.resource_variable_ops"


class VirtualVariable(private_import(_VARIABLES, "UninitializedVariable")):  # type: ignore[misc]
    """A variable of full shape that takes no memory: Keras lists it and gradients lead to it.

    A subclass keeps the values. In a SavedModel it becomes an ordinary variable.
    """

    def __init__(self, stand_in: Variable, shape: list[int], name: str, trainable: bool) -> None:
        """Creates the variable. Optimizers are built on `stand_in`, a small one of the strategy."""
        strategy = distribute.strategy_of_variable(stand_in)
        with tf.device(distribute.copies_of(stand_in)[0].device):
            super().__init__(
                trainable,
                None,
                name,
                tf.TensorShape(shape),
                stand_in.dtype,
                distribute_strategy=strategy,
            )
        self.stand_in = stand_in
        replace(self, _unique_id=private(stand_in, "_unique_id"))
        self._devices = [copy.device for copy in distribute.copies_of(stand_in)]

    def whole(self) -> tf.Tensor:
        raise NotImplementedError

    def held_shards(self) -> list[Variable]:
        """Returns the real variables that hold the values which this task can reach."""
        raise NotImplementedError

    def read_pieces(self) -> Iterator[tf.Tensor]:
        """Yields consecutive blocks of rows. Every task must read them all."""
        raise NotImplementedError

    def write_piece(self, start: int, piece: tf.Tensor) -> None:
        """Stores this task's rows of a block, which every task must pass."""
        raise NotImplementedError

    def for_owners(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        """Returns at least those of the gradient's rows that this replica holds."""
        return gradient

    def carrier(self) -> tf.Tensor:
        """Returns an empty tensor whose gradient, an `IndexedSlices`, becomes this variable's."""
        private_import(_VARIABLES, "variable_accessed")(self)
        return tf.custom_gradient(lambda _: (tf.zeros([0], self.dtype), lambda g: g))(self.handle)

    def exported_rows(self, ids: tf.Tensor, message: str) -> tf.Tensor:
        """Gathers rows with a plain op, which works once the graph has been saved and loaded."""
        with tf.control_dependencies([tf.debugging.Assert(super().is_initialized(), [message])]):
            return super().sparse_read(ids)

    def is_initialized(self, name: str | None = None) -> Any:
        return tf.constant(True) if tf.executing_eagerly() else super().is_initialized(name)

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return self.whole() if tf.executing_eagerly() else super()._read_variable_op(no_copy)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.init_scope():
            return {"VARIABLE_VALUE": self.whole()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(*restored_tensors.values())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} shape={self.shape}>"


def _build_with_virtual_slots(
    optimizer: Optimizer, variables: list[Variable], build: Callable[[list[Variable]], None]
) -> None:
    """Builds an optimizer on the stand-ins, then replaces their slots with virtual ones."""
    tables = {i: raw(v) for i, v in enumerate(variables) if isinstance(raw(v), VirtualVariable)}
    with contextlib.ExitStack() as stack:
        small = list(variables)
        for i, table in tables.items():
            if is_from_keras_3(optimizer):
                shape = tuple(table.stand_in.shape)
                stack.enter_context(patched(variables[i], _value=table.stand_in, _shape=shape))
            else:
                small[i] = table.stand_in
        build(small)
        small_slots = [
            (core, table, slot)
            for core in cores(optimizer)
            for i, table in tables.items()
            for slot in slots_of(core, small[i]).values()
        ]
    for core, table, slot in small_slots:
        whole = table.new_slot(raw(slot))
        if whole is None:
            raise not_by_rows(core, "a slot starts neither as a constant nor as the weights")
        if is_from_keras_3(core):
            replace(slot, _value=whole, _shape=tuple(whole.shape))
        else:
            # New lists, because TensorFlow cannot save one whose items were replaced.
            for name, values in list(vars(core).items()):
                if isinstance(values, list) and any(item is slot for item in values):
                    setattr(core, name, [whole if item is slot else item for item in values])


def build_optimizer(optimizer: Optimizer, variables: list[Variable]) -> None:
    core = inner(optimizer)
    if hasattr(core, "_create_all_weights"):
        core._create_all_weights(variables)
    elif not hasattr(optimizer, "apply"):
        if not is_built(core):
            _build_with_virtual_slots(core, variables, core.build)
    elif not optimizer.built:
        _build_with_virtual_slots(optimizer, variables, optimizer.build)
        optimizer.built = True
