"""Copies Keras's process-wide state, which a pickled function would leave behind."""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def imported_keras() -> list[ModuleType]:
    """Returns the modules of Keras 3 and Keras 2 that have already been imported."""
    return [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]


@dataclasses.dataclass
class KerasState:
    """Holds Keras's default dtypes, and its custom objects by their registered names."""

    module: str
    floatx: str
    dtype_policy: str
    custom_objects: dict[str, Any]

    @classmethod
    def read(cls, keras: ModuleType, wanted: Callable[[Any], bool]) -> "KerasState":
        """Returns this process's state, with the `wanted` custom objects."""
        registry = keras.utils.get_custom_objects()
        return cls(
            keras.__name__,
            keras.backend.floatx(),
            keras.mixed_precision.global_policy().name,
            {name: value for name, value in registry.items() if wanted(value)},
        )

    def apply(self) -> None:
        """Sets these dtypes and registers these custom objects in this process."""
        keras = importlib.import_module(self.module)
        keras.backend.set_floatx(self.floatx)
        if keras.mixed_precision.global_policy().name != self.dtype_policy:
            keras.mixed_precision.set_global_policy(self.dtype_policy)
        registry = keras.utils.get_custom_objects()
        for registered_name, value in self.custom_objects.items():
            package, separator, name = registered_name.rpartition(">")
            if separator and registered_name not in registry:
                keras.utils.register_keras_serializable(package, name)(value)
            registry[registered_name] = value
