"""TensorFlow's coordination service ends a job whose task has been silent for ten seconds.

That is a pause which a job should survive, and our own heartbeat tells it from a kill. The
strategy configures the service as it is made, and takes no option for it.
"""

import functools

from strategy_utils._compat.tensorflow import _runtime
from strategy_utils._patches.attributes import replace


def allow_silence(seconds: float) -> None:
    """Sets the coordination service's timeout for multi-worker strategies that are made later."""
    configure = _runtime("configure_coordination_service")
    patient = functools.partial(configure, heartbeat_timeout_in_ms=int(seconds * 1000))
    replace(_runtime(), configure_coordination_service=patient)
