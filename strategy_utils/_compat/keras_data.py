"""Recognises and converts the kinds of input that only Keras's own adapters know."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategy_utils._compat.versions import private_import


def is_py_dataset(x: Any) -> bool:
    names = {(c.__module__.partition(".")[0], c.__name__) for c in type(x).__mro__}
    return bool(names & {("keras", "PyDataset"), ("keras", "Sequence"), ("tf_keras", "Sequence")})


def py_dataset_length(x: Any) -> int | None:
    return x.num_batches if hasattr(type(x), "num_batches") and hasattr(x, "workers") else len(x)


def is_foreign_dataset(x: Any) -> bool:
    """Tells whether `x` is a loader of PyTorch's or Grain's, or a data adapter of Keras 3's."""
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(x).__mro__}
    is_grain = any(package == "grain" for package, _ in classes)
    return is_grain or bool(classes & {("torch", "DataLoader"), ("keras", "DataAdapter")})


def begin_pass_of(x: Any) -> Callable[[int], None]:
    """Returns what tells a loader the number of its next pass, as PyTorch's samplers need."""
    sampler = getattr(x, "sampler", None) if is_foreign_dataset(x) else None
    return getattr(sampler, "set_epoch", lambda index: None)


def foreign_dataset(x: Any) -> tf.data.Dataset:
    """Returns the `tf.data.Dataset` that Keras 3 makes of a PyTorch or Grain loader."""
    get_adapter = private_import("keras.src.trainers.data_adapters", "get_data_adapter")
    return get_adapter(x).get_tf_dataset()
