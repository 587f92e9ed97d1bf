"""What Keras keeps for a whole process, and a pickled function would therefore leave behind."""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def imported_keras() -> list[ModuleType]:
    """Keras 3, Keras 2, both or neither. Nothing is imported."""
    return [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]


@dataclasses.dataclass
class KerasState:
    """The default types, and the custom objects by their registered names."""

    module: str
    floatx: str
    dtype_policy: str
    custom_objects: dict[str, Any]

    @classmethod
    def read(cls, keras: ModuleType, wanted: Callable[[Any], bool]) -> "KerasState":
        """This process's state, with the `wanted` custom objects."""
        registry = keras.utils.get_custom_objects()
        return cls(
            keras.__name__,
            keras.backend.floatx(),
            keras.mixed_precision.global_policy().name,
            {name: value for name, value in registry.items() if wanted(value)},
        )

    def apply(self) -> None:
        """Makes it this process's state."""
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
