"""What holds while a model is called.

Keras has no way to run code around a call, which is where a step passes between whole batches and
a replica's own rows.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from strategy_utils._compat.keras import compilation, is_keras_3, keras_of, layers
from strategy_utils._compat.tensorflow import autograph_if_enabled, do_not_convert
from strategy_utils._compat.types import Model
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import patched


@contextlib.contextmanager
def as_compiled(model: Model) -> Iterator[None]:
    """Keras 2 trains the layers that were trainable at `compile`; Keras 3, those that are now."""
    if is_keras_3(model) or compilation(model) is None:
        yield
        return
    now = private(model, "_get_trainable_state")()
    private(model, "_set_trainable_state")(private(model, "_compiled_trainable_state"))
    try:
        yield
    finally:
        private(model, "_set_trainable_state")(now)


@contextlib.contextmanager
def calls_wrapped(model: Model, around: Callable[[Model, Any, Any, Any], Any]) -> Iterator[None]:
    """`call` of the model, and of each model in it, becomes `around(it, call, args, kwargs)`."""

    def wrapped(inner: Model) -> Any:
        original = inner.call

        @do_not_convert
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_plain = is_keras_3(model) or type(inner).__module__.startswith(("keras", "tf_keras"))
            run = original if is_plain else autograph_if_enabled(original)
            return around(inner, run, args, kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for inner in layers(model):
            if isinstance(inner, keras_of(model).Model):
                stack.enter_context(patched(inner, call=wrapped(inner)))
        yield


@contextlib.contextmanager
def own_global_seeds(model: Model, holder: Any) -> Iterator[None]:
    """Keras 3's unseeded draws use `holder.seed_generator`, which is made if one happens.

    Keras has a global generator for each thread, and so would have another for each replica.
    """
    if not is_keras_3(model):
        yield
        return
    state, name = private_import("keras.src.backend.common.global_state"), "global_seed_generator"
    before = state.get_global_attribute(name)
    state.set_global_attribute(name, holder.seed_generator)
    try:
        yield
    finally:
        holder.seed_generator = state.get_global_attribute(name)
        state.set_global_attribute(name, before)
