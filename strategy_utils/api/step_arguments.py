"""Splits the arguments of a custom step into tensors and the values that decide its trace."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import AnyTensor, Spec
from strategy_utils.data import batches
from strategy_utils.data.reader import HOST
from strategy_utils.errors import UsageError

_TENSOR = object()  # Stands for a tensor that has been taken out of the arguments.
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_DATA = (tf.data.Dataset, tf.data.Iterator, tf.distribute.DistributedDataset, Iterator)


class ObjectNumbers:
    """Numbers variables, models and other objects in order of first use, alike on every task."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> int:
        """Returns the number of this object, or of one that is equal to it."""
        try:
            key = hash(value), value
        except TypeError:  # A variable has no hash. It is kept alive, so its id stays unique.
            key = id(value), None
        return self._seen.setdefault(key, (len(self._seen), value))[0]


class Arguments:
    """The arguments of one call of a custom step.

    Attributes:
        layout: Text that is the same for calls that may share a trace, if their sizes allow it.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], numbers: ObjectNumbers, name: str
    ) -> None:
        nest = args, dict(sorted(kwargs.items()))
        self._values = [_convert_argument(value, name) for value in tf.nest.flatten(nest)]
        described = [_describe_argument(value, numbers) for value in self._values]
        self._structure = tf.nest.pack_sequence_as(nest, described)
        self.layout = repr(self._structure)

    def take_tensors(self) -> list[AnyTensor]:
        """Returns the tensors, and lets go of them, so that a trace does not keep them alive."""
        tensors = list(filter(_is_tensor, self._values))
        self._values = [_TENSOR if _is_tensor(value) else value for value in self._values]
        return tensors

    def with_tensors(self, tensors: list[AnyTensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the positional and keyword arguments, with these in place of those taken."""
        remaining = iter(tensors)
        values = [next(remaining) if value is _TENSOR else value for value in self._values]
        return tf.nest.pack_sequence_as(self._structure, values)


def convert_to_specs(
    signature: Sequence[Spec], args: tuple[Any, ...], name: str
) -> tuple[Any, ...]:
    """Returns the arguments as tensors of the signature's types, or refuses them."""
    signature, tensors = tuple(signature), []
    values = tf_compat.flatten_up_to(signature, args[: len(signature)])
    for spec, value in zip(tf.nest.flatten(signature), values, strict=True):
        if isinstance(spec, tf.TensorSpec) and not _is_tensor(value):
            value = tf.convert_to_tensor(value, spec.dtype)
        if not spec.is_compatible_with(value):
            actual = tf.type_spec_from_value(value)
            raise UsageError(f"{name} got {actual}, where its input_signature has {spec}.")
        tensors.append(value)
    return tf.nest.pack_sequence_as(signature, tensors)


def kind_of(tensor: AnyTensor) -> str:
    """Returns what tensors must have in common to share a trace."""
    return f"{type(tensor).__name__} {tensor.dtype.name} {tensor.shape.rank}"


def _is_tensor(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.RaggedTensor, tf.SparseTensor))


def _convert_argument(value: Any, name: str) -> Any:
    """Returns an array as a tensor, and anything else that a step may be given as it is."""
    is_variable = isinstance(value, tf.Variable) or type(value).__name__ == "Variable"
    if _is_tensor(value) or type(value) in _PLAIN or is_variable:
        return value
    if isinstance(value, _DATA):
        raise UsageError(
            f"{name} got a dataset or an iterator ({type(value).__name__}), whose batches cannot "
            "be compared or divided there. Loop over it in Python, and pass each batch."
        )
    if isinstance(value, tf.distribute.DistributedValues) or tf_compat.is_composite(value):
        raise UsageError(
            f"{name} got a {type(value).__name__}, which it cannot divide. Pass the global batch, "
            "as arrays or as dense, ragged or sparse tensors."
        )
    if hasattr(type(value), "__array__"):
        with tf.device(HOST):
            return batches.as_tensor(np.asarray(value))
    return value


def _describe_argument(value: Any, numbers: ObjectNumbers) -> str:
    if _is_tensor(value):
        return kind_of(value)
    return repr(value) if type(value) in _PLAIN else f"object {numbers(value)}"
