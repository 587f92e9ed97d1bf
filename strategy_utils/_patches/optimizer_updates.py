"""Changes how optimizers apply gradients.

Gradients must be summed before an optimizer clips them, and parameter-server workers must not
overwrite each other's updates.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from strategy_utils._compat.keras import is_keras_3, raw
from strategy_utils._compat.optimizers import cores, held_by
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Model, Optimizer, Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import patched
from strategy_utils.errors import UsageError


def intercepted(
    model: Model, on_update: Callable[..., Any], plain_only: bool = False
) -> AbstractContextManager[None]:
    """Returns a context in which the model's optimizers are `diverted`."""
    return diverted(held_by(model), on_update, plain_only)


@contextlib.contextmanager
def diverted(
    optimizers: list[Optimizer], on_update: Callable[..., Any], plain_only: bool = False
) -> Iterator[None]:
    """Has the optimizers call `on_update(optimizer, gradients, variables, apply)` to update.

    `plain_only` refuses gradients that are said to be summed over the replicas already.
    """
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            if hasattr(optimizer, "apply"):
                stack.enter_context(patched(optimizer, apply=_apply(optimizer, on_update)))
            else:
                apply = _apply_gradients(optimizer, on_update, plain_only)
                stack.enter_context(patched(optimizer, apply_gradients=apply))
        yield


def _apply(optimizer: Optimizer, on_update: Callable[..., Any]) -> Any:
    original = optimizer.apply

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        variables = list(trainable_variables or private(optimizer, "_trainable_variables"))
        on_update(optimizer, list(grads), variables, lambda new: original(new, variables))

    return do_not_convert(apply)


def _apply_gradients(optimizer: Optimizer, on_update: Callable[..., Any], plain_only: bool) -> Any:
    original = optimizer.apply_gradients

    def apply_gradients(grads_and_vars: Any, *args: Any, **options: Any) -> Any:
        summed = options.get("skip_gradients_aggregation")
        if plain_only and (summed or not options.get("experimental_aggregate_gradients", True)):
            raise UsageError(
                "train_step sums its own gradients over replicas, so it cannot be split. Remove "
                "per_example from it, or use a plain optimizer.apply_gradients."
            )
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        result = on_update(
            optimizer,
            [gradient for gradient, _ in pairs],
            variables,
            lambda new: original(list(zip(new, variables, strict=True)), *args, **options),
        )
        return optimizer.iterations if result is None else result

    return do_not_convert(apply_gradients)


@contextlib.contextmanager
def alike_in_every_trace(optimizers: list[Optimizer]) -> Iterator[None]:
    """Keras 2's Nadam counts its updates in Python, and puts that count into the graph.

    So each replica's trace, and each later one, would update differently, or divide by zero.
    """
    with contextlib.ExitStack() as stack:
        for core in (core for optimizer in optimizers for core in cores(optimizer)):
            if "_u_product_counter" in vars(core):
                stack.enter_context(patched(core, apply_gradients=_counting_as_stock(core)))
        yield


def _counting_as_stock(nadam: Optimizer) -> Any:
    original = nadam.apply_gradients

    def apply_gradients(grads_and_vars: Any, *args: Any, **options: Any) -> Any:
        pairs = list(grads_and_vars)
        if tf.executing_eagerly():
            earlier = int(nadam.iterations.numpy())
        else:
            # Stock's `fit` runs its second trace. With a single variable, that one gives NaN.
            updates = sum(gradient is not None for gradient, _ in pairs)
            earlier = updates if updates > 1 else 0
        with patched(nadam, _u_product_counter=earlier + 1):
            return original(pairs, *args, **options)

    return do_not_convert(apply_gradients)


@contextlib.contextmanager
def atomic_updates(model: Model) -> Iterator[None]:
    """Keras 3 adds to a variable by reading and then writing it, which loses others' updates."""
    with contextlib.ExitStack() as stack:
        if is_keras_3(model):
            slots = [v for optimizer in held_by(model) for v in optimizer.variables]
            for v in (*model.variables, *slots):
                adding, taking = _casting(raw(v), "assign_add"), _casting(raw(v), "assign_sub")
                stack.enter_context(patched(v, assign_add=adding, assign_sub=taking))
            # Some metrics spell the addition out. Reading as zero makes each write an increment.
            for v in {id(v): v for m in model.metrics for v in m.variables}.values():
                zeros, adding = tf.zeros(v.shape, v.dtype), _casting(raw(v), "assign_add")
                stack.enter_context(patched(v, _value=zeros, _direct_assign=adding))
        yield


def _casting(variable: Variable, method: str) -> Callable[[Any], Any]:
    return lambda value: getattr(variable, method)(tf.cast(value, variable.dtype))
