"""Connecting to a TPU, and telling that a strategy is one's."""

import os
from typing import Any

import tensorflow as tf

from strategy_utils import doctor
from strategy_utils._compat.types import Strategy
from strategy_utils.errors import UsageError

_tpus: dict[Any, tf.distribute.Strategy] = {}


def is_tpu(strategy: tf.distribute.Strategy | None) -> bool:
    """A TPU compiles one program for all replicas, and one for each shape."""
    return isinstance(strategy, tf.distribute.TPUStrategy)


def is_remote(strategy: Strategy) -> bool:
    """Whether the TPU's host is another machine than this one."""
    return tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).job not in (
        None,
        "localhost",
    )


def connect(
    tpu: str, resolver: tf.distribute.cluster_resolver.ClusterResolver | None
) -> tf.distribute.Strategy:
    """Resolves, connects and initialises. A second initialisation would wipe the TPU's memory."""
    # With no name the resolver reads these; without them only the TPU in this machine is left.
    named = any(map(os.environ.get, ("TPU_NAME", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS")))
    tpu = tpu or ("" if named else "local")
    key = resolver or tpu
    if key not in _tpus:
        try:
            resolver = resolver or tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu)
            tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
        except (tf.errors.OpError, ValueError, RuntimeError, ImportError, OSError) as error:
            cause = str(getattr(error, "message", error)).strip().split("\n")[0][:200]
            reason = doctor.explain_no_tpu() if tpu == "local" else cause
            raise UsageError(f"No TPU could be used at --tpu={tpu!r}. {reason}") from None
        _tpus[key] = tf.distribute.TPUStrategy(resolver)
    return _tpus[key]
