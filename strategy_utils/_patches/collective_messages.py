"""TensorFlow cuts what a collective sends to another task into pieces of 4 kB.

Copying so many takes a quarter of an all-reduce's processor time. Its `ConfigProto` has a field
for that size, which TensorFlow 2 has no function to set.
"""

import tensorflow as tf

from strategy_utils._compat.tensorflow import _runtime


def send_in_one_piece() -> None:
    """Stops multi-worker strategies that are made later from cutting their messages into pieces."""
    config = _runtime("_config") or tf.compat.v1.ConfigProto()
    config.experimental.recv_buf_max_chunk = -1
    _runtime()._config = config
