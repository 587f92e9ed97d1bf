"""Warns of an optimizer that updates a strategy's variables outside any divided step.

TensorFlow allows that, and applies one device's update to every copy. Nothing shows that the other
devices were idle.
"""

import sys
import traceback
from types import FrameType
from typing import Any

import tensorflow as tf

from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import Variable
from strategy_utils._compat.versions import private
from strategy_utils._patches.attributes import replace
from strategy_utils.logs import log

_NOT_DIVIDED = (
    "An optimizer has updated the strategy's variables outside fit, so this training is not "
    "divided: it uses one device, and each worker computes all of it. To divide it, put "
    "@strategy_utils.function on the step, in place of any @tf.function."
)


def warn_once(strategy: tf.distribute.Strategy) -> None:
    """Makes the strategy log the first optimizer update that runs outside `strategy.run`."""
    extended = strategy.extended
    if "_update" in vars(extended):
        return
    original = private(extended, "_update")

    def update(variable: Variable, *args: Any, **kwargs: Any) -> Any:
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if variable.trainable and any(map(_applies_gradients, callers)):
            log.warning("%s", _NOT_DIVIDED)
            replace(extended, _update=original)
        return original(variable, *args, **kwargs)

    replace(extended, _update=do_not_convert(update))


def _applies_gradients(frame: FrameType) -> bool:
    """Tells whether a frame is an optimizer's `apply`, under its own name or AutoGraph's for it."""
    is_named_so = frame.f_code.co_name.removeprefix("tf__") in ("apply", "apply_gradients")
    return is_named_so and hasattr(type(frame.f_locals.get("self")), "apply_gradients")
