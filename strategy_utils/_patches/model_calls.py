"""Sets up the state that Keras needs while a model is called.

Keras keeps state outside the model's variables, and sets it up only in its own loops and threads.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from strategy_utils._compat.keras import compilation, is_keras_3
from strategy_utils._compat.types import Model
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import patched
from strategy_utils._patches.eager_context import outside_scope

_GLOBAL_STATE, _GENERATOR = "keras.src.backend.common.global_state", "global_seed_generator"


@contextlib.contextmanager
def as_compiled(model: Model) -> Iterator[None]:
    """Restores each layer's `trainable` from `compile` in the block, as Keras 2's `fit` does."""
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
def own_global_seeds(model: Model, holder: Any) -> Iterator[None]:
    """Makes Keras 3's unseeded draws in the block use `holder.seed_generator`, made on demand.

    Keras has a global generator for each thread, and so would have another for each replica.
    """
    if not is_keras_3(model):
        yield
        return
    state = private_import(_GLOBAL_STATE)
    before = state.get_global_attribute(_GENERATOR)
    state.set_global_attribute(_GENERATOR, holder.seed_generator)
    is_second = before is not None and holder.seed_generator is None
    try:
        with _seeded_without_a_draw(type(before)) if is_second else contextlib.nullcontext():
            yield
    finally:
        holder.seed_generator = state.get_global_attribute(_GENERATOR)
        state.set_global_attribute(_GENERATOR, before)


def _seeded_without_a_draw(kind: type) -> contextlib.AbstractContextManager[None]:
    """Seeds a second global generator without drawing from `random`, as stock makes only one."""
    state = private_import(_GLOBAL_STATE)

    def generator() -> Any:
        if state.get_global_attribute(_GENERATOR) is None:
            state.set_global_attribute(_GENERATOR, kind(0))
        return state.get_global_attribute(_GENERATOR)

    module = private_import("keras.src.random.seed_generator")
    return patched(module, global_seed_generator=generator)


class GlobalSeeds:
    """Keeps a step's own generator and Keras's global one in one sequence.

    The step's is in checkpoints, so it takes the global one's state only when that has moved.
    """

    def __init__(self, generator: Any, from_chief: Callable[[Any], Any]) -> None:
        """Links the step's `generator`, if any. `from_chief` gives every task the chief's value."""
        self._generator, self._from_chief, self._last_state = generator, from_chief, None
        self.take()

    def take(self) -> None:
        """Copies the global generator's state to the step's, if it has changed since last seen."""
        if self._generator is not None:
            now = self._global().state.numpy().tolist()
            if state := self._from_chief(None if now == self._last_state else now):
                self._generator.state.assign(state)
            self._last_state = now

    def give_back(self) -> None:
        """Copies the step's generator's state to the global one, after steps have run."""
        if self._generator is not None:
            self._last_state = self._generator.state.numpy().tolist()
            self._global().state.assign(self._last_state)

    def _global(self) -> Any:
        state = private_import(_GLOBAL_STATE)
        if state.get_global_attribute(_GENERATOR) is None:  # Stock would have made it by now.
            with outside_scope():
                state.set_global_attribute(_GENERATOR, type(self._generator)(0))
            state.get_global_attribute(_GENERATOR).state.assign(self._generator.state.numpy())
        return state.get_global_attribute(_GENERATOR)
