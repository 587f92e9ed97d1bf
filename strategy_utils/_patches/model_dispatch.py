"""The one hook on a class: Keras 3's `fit`, `evaluate` and `predict`, for the models made in
`strategy_scope`. Every other model gets Keras's own, and no model holds anything of ours."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from strategy_utils._compat.versions import moved, private

METHODS = ("fit", "evaluate", "predict")

open_scopes: list[Any] = []  # The strategies whose `strategy_scope` has been entered, and not left.
_ours: "weakref.WeakSet[Any]" = weakref.WeakSet()


@functools.cache
def install(route: Callable[..., Any]) -> None:
    """From now on such a model's methods are `route(name, stock, model, *args, **kwargs)`."""
    import keras

    if not hasattr(keras, "ops") or keras.backend.backend() != "tensorflow":
        return
    owners = [
        cls for cls in keras.Model.__mro__ if {"make_train_function", *METHODS} <= {*vars(cls)}
    ]
    if not owners:
        raise moved("Keras's trainer class")
    trainer, initialise = owners[0], owners[0].__init__

    @functools.wraps(initialise)
    def note_scope(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if any(private(self, "_distribute_strategy") is each for each in open_scopes):
            _ours.add(self)

    def dispatching(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(route, name, stock) if self in _ours else stock
            return run(self, *args, **kwargs)

        return method

    trainer.__init__ = note_scope
    for name in METHODS:
        setattr(trainer, name, dispatching(name, vars(trainer)[name]))
