"""Connects to a TPU, and recognises a TPU's strategy."""

import os
from typing import Any

import tensorflow as tf

from strategy_utils import doctor
from strategy_utils._compat.types import Strategy
from strategy_utils.errors import UsageError

_tpus: dict[Any, tf.distribute.Strategy] = {}


def is_tpu(strategy: tf.distribute.Strategy | None) -> bool:
    """Tells whether the strategy is a TPU's, which compiles one program for all replicas."""
    return isinstance(strategy, tf.distribute.TPUStrategy)


def is_remote(strategy: Strategy) -> bool:
    """Tells whether the TPU's host is another machine than this one."""
    job = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).job
    return job not in (None, "localhost")


def connect(
    tpu: str, resolver: tf.distribute.cluster_resolver.ClusterResolver | None
) -> tf.distribute.Strategy:
    """Returns a TPU's strategy. Each TPU is initialised only once, since that wipes its memory."""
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
