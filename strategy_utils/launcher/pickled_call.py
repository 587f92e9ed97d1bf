"""Pickles a call for its tasks, and their results for the caller."""

import contextlib
import dataclasses
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from strategy_utils._compat.pickling import without_traces
from strategy_utils.errors import UsageError
from strategy_utils.launcher.keras_state import KerasState, imported_keras


@dataclasses.dataclass
class PickledCall:
    """Holds `function(*args)`, with what it needs of the caller's process.

    Attributes:
        definitions: Every class and function in the call. Each side has its own copies, and
            results name them by their place here, so the caller gets back what it sent.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    definitions: list[Any] = dataclasses.field(default_factory=list)

    def dump(self, file: IO[bytes]) -> None:
        """Writes the call, in the caller. Raises `UsageError` if it cannot be sent."""
        pickler = _CallPickler(file)
        try:
            pickler.dump((self.function, self.args, sys.argv))
        except UsageError:
            raise
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise UsageError(
                f"launch cannot send the function to its tasks: {error}. Its arguments and the "
                "global variables that it uses are pickled with it. Make that object inside the "
                "function instead."
            ) from error

        def wanted(custom_object: Any) -> bool:
            """Chooses custom objects to send. The function may load classes that it never names."""
            is_unimportable = getattr(custom_object, "__module__", None) == "__main__"
            return custom_object in pickler.definitions or (
                is_unimportable and _can_be_sent(custom_object)
            )

        pickler.dump([KerasState.read(keras, wanted) for keras in imported_keras()])
        self.definitions = list(pickler.definitions)
        pickler.dump((self.definitions, dict(pickler.sources)))

    @classmethod
    def load(cls, file: IO[bytes]) -> "PickledCall":
        """Reads the call, in a task, and gives that process the caller's `argv` and Keras state."""
        unpickler = pickle.Unpickler(file)
        function, args, sys.argv = unpickler.load()
        for state in unpickler.load():
            state.apply()
        definitions, sources = unpickler.load()
        linecache.cache.update(sources)
        return cls(function, args, definitions)

    def dump_result(self, value: Any) -> bytes:
        """Pickles what the function returned or raised, in a task."""
        file = io.BytesIO()
        _ResultPickler(file, self.definitions).dump(value)
        return file.getvalue()

    def load_result(self, pickled: bytes) -> Any:
        """Unpickles a task's result, where a model may hold the caller's unregistered classes."""
        modules = ("__main__", getattr(self.function, "__module__", "__main__"))
        custom_objects = {
            item.__name__: item for item in self.definitions if item.__module__ in modules
        }
        with contextlib.ExitStack() as scopes:
            for keras in imported_keras():
                scopes.enter_context(keras.utils.custom_object_scope(custom_objects))
            return _ResultUnpickler(io.BytesIO(pickled), self.definitions).load()


class _CallPickler(cloudpickle.Pickler):
    """Notes the definitions that it meets, and refuses what would start TensorFlow too soon."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.sources: dict[str, Any] = {}  # Of cells, for AutoGraph and tracebacks.

    def reducer_override(self, value: Any) -> Any:
        tf = sys.modules.get("tensorflow")
        if isinstance(value, (type, FunctionType)):
            self.definitions.append(value)
        elif isinstance(value, CodeType):
            name = value.co_filename
            if name in linecache.cache and not os.path.exists(name):
                self.sources[name] = linecache.cache[name]
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop that name.
        elif isinstance(value, ModuleType) and type(value) is not ModuleType:
            dir(value)  # A lazy module, as `tf.keras` is, gets its real name when it loads.
            return importlib.import_module, (value.__name__,)
        elif tf and isinstance(value, tf.types.experimental.PolymorphicFunction):
            return without_traces(value).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        elif tf and _holds_tensors(tf, value):
            raise UsageError(
                f"launch cannot send a {type(value).__name__} to its tasks, as an argument or as "
                "a global variable of the function: a task must join the cluster before it makes "
                "any tensor. Make models, optimizers, metrics and datasets inside the function, "
                "after get_strategy, and pass NumPy arrays or paths."
            )
        return super().reducer_override(value)


class _ResultPickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], definitions: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(definition): place for place, definition in enumerate(definitions)}

    def persistent_id(self, value: Any) -> int | None:
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (
            isinstance(value, Exception)
            and isinstance(kind.__init__, FunctionType)
            and not isinstance(kind.__reduce__, FunctionType)
        ):  # Unpickling would pass the message to a constructor that takes something else.
            return _bare_exception, (kind, value.args), {**vars(value), "args": value.args}
        return super().reducer_override(value)


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], definitions: list[Any]) -> None:
        super().__init__(file)
        self._definitions = definitions

    def persistent_load(self, place: int) -> Any:
        return self._definitions[place]


def _bare_exception(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    return kind.__new__(kind, *args)


def _holds_tensors(tf: Any, value: Any) -> bool:
    kinds = [tf.Tensor, tf.Variable, tf.data.Dataset, tf.distribute.Strategy]
    for keras in imported_keras():
        kinds += [keras.layers.Layer, keras.metrics.Metric, keras.optimizers.Optimizer]
    return isinstance(value, tuple(kinds))


def _can_be_sent(value: Any) -> bool:
    try:
        _CallPickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
