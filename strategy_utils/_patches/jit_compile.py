"""Remembers the `jit_compile` that `compile` was given.

Keras turns XLA off under a strategy, because its own loop would compile the collectives too.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat.keras import WANTS_XLA, strategy_of
from strategy_utils._compat.types import Model, Strategy
from strategy_utils._compat.versions import private, private_import
from strategy_utils._patches.attributes import patched
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.logs import log, unlogged_messages

_WITHOUT_XLA = (
    "On one GPU Keras would compile this model with XLA, and on several it does not. To keep XLA, "
    "pass jit_compile=True to compile."
)


def compile_model(stock: Callable[..., None], model: Model, options: dict[str, Any]) -> None:
    """Calls Keras's `compile`. On one device, "auto" then means what it does with no strategy."""
    asked, wanted = options["jit_compile"], False
    strategy: Strategy = strategy_of(model)
    replicas = distribute.replica_count(strategy)
    is_possible = private_import("keras.src.trainers.trainer", "model_supports_jit")
    if asked is True and replicas > 1 and not options["run_eagerly"] and is_possible(model):
        options, wanted = {**options, "jit_compile": False}, True
    elif asked == "auto" and (replicas > 1 or _is_one_device(model)) and not options["run_eagerly"]:
        with patched(model, _distribute_strategy=None), outside_scope():
            on_one_device = private(model, "_resolve_auto_jit_compile")()
        wanted = on_one_device and replicas == 1
        if on_one_device and not wanted and "GPU" in strategy.extended.worker_devices[0]:
            for line in unlogged_messages(model, [_WITHOUT_XLA]):
                log.info("%s", line)
    stock(model, **options)
    object.__setattr__(model, WANTS_XLA, wanted)


def _is_one_device(model: Model) -> bool:
    return isinstance(strategy_of(model), tf.distribute.OneDeviceStrategy)
