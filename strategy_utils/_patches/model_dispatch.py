"""Hooks Keras 3's `compile`, `fit`, `evaluate` and `predict` for models made in `strategy_scope`.

This is the only patch of a class. Every other model still gets Keras's own methods.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import strategy_of
from strategy_utils._compat.types import Model, Strategy
from strategy_utils._compat.versions import moved_name_error
from strategy_utils._patches import adoption
from strategy_utils._patches.attributes import replace
from strategy_utils._patches.jit_compile import compile_model

# Each method, and the step that it runs.
MODES = {
    "fit": "train",
    "evaluate": "test",
    "predict": "predict",
    "train_on_batch": "train",
    "test_on_batch": "test",
    "predict_on_batch": "predict",
}


class _OpenScopes(threading.local):
    strategies: tuple[Strategy, ...] = ()


_open = _OpenScopes()
_strategies: "weakref.WeakSet[Strategy]" = weakref.WeakSet()
_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


@contextlib.contextmanager
def noting_models(strategy: Strategy) -> Iterator[None]:
    """Registers for dispatch the models that this thread makes in the block, under `strategy`."""
    _strategies.add(strategy)
    before, _open.strategies = _open.strategies, (*_open.strategies, strategy)
    try:
        yield
    finally:
        _open.strategies = before


def follow_weights(model: Model) -> None:
    """Registers a model that was assembled outside the scope from layers built inside it.

    Otherwise each worker would train its own copy alone.
    """
    if strategy_of(model) is None and (owner := adoption.strategy_of_weights(model)) in _strategies:
        replace(model, _distribute_strategy=owner)
        _models.add(model)


@functools.cache
def install(route: Callable[..., Any]) -> bool:
    """Makes the methods of registered models call `route(name, stock, model, *args, **kwargs)`.

    Returns whether this is Keras 3 on TensorFlow. If it is not, nothing changes.
    """
    import keras

    if not hasattr(keras, "ops") or keras.backend.backend() != "tensorflow":
        return False
    owners = [cls for cls in keras.Model.__mro__ if {"make_train_function", *MODES} <= {*vars(cls)}]
    if not owners:
        raise moved_name_error("Keras's trainer class")
    trainer, initialise = owners[0], owners[0].__init__

    @functools.wraps(initialise)
    def note_scope(self: Model, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if tf.distribute.get_strategy() in _open.strategies:
            _models.add(self)

    def dispatching(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(self: Model, *args: Any, **kwargs: Any) -> Any:
            if MODES[name] == "train" and isinstance(self, keras.Model):
                follow_weights(self)
            run = functools.partial(route, name, stock) if self in _models else stock
            return run(self, *args, **kwargs)

        return method

    # Where it is defined: Keras restores no optimizer of a model whose `compile` is overridden.
    base = next(cls for cls in trainer.__mro__ if "compile" in vars(cls))
    stock_compile = base.compile  # type: ignore[attr-defined]

    @functools.wraps(stock_compile)
    def compile_in_scope(self: Model, *args: Any, **kwargs: Any) -> None:
        if self not in _models:
            return stock_compile(self, *args, **kwargs)
        bound = inspect.signature(stock_compile).bind(self, *args, **kwargs)
        bound.apply_defaults()
        return compile_model(stock_compile, self, dict(list(bound.arguments.items())[1:]))

    trainer.__init__ = note_scope
    base.compile = compile_in_scope  # type: ignore[attr-defined]
    for name in MODES:
        setattr(trainer, name, dispatching(name, vars(trainer)[name]))
    return True
