"""Strategies that take the code paths of GPUs and TPUs, on CPU devices."""

import functools
from unittest import mock

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy as multi_worker
from tensorflow.python.tpu import tpu_system_metadata

import strategy_utils as su
from strategy_utils.runtime import devices


def _cpus(count):
    devices.split_cpu(count)
    return [f"/device:CPU:{index}" for index in range(count)]


def collective():
    """Left to itself, `MirroredStrategy` sums with collective ops, as it does on GPUs."""
    strategy = tf.distribute.MirroredStrategy(_cpus(2))
    assert type(strategy.extended._cross_device_ops).__name__ == "CollectiveAllReduce"
    return strategy


def hierarchical_copy():
    return tf.distribute.MirroredStrategy(_cpus(2), tf.distribute.HierarchicalCopyAllReduce())


def with_devices(count):
    def local_devices(self, resolver, worker_device):
        return tuple(worker_device + name for name in _cpus(count)), "CPU"

    _cpus(count)
    extended = multi_worker.CollectiveAllReduceExtended
    with mock.patch.object(extended, "_initialize_local_devices", local_devices):
        return su.get_strategy_from_flags()


def two_devices_as_gpus():
    """With the options that `--all_reduce_alg` gives on GPUs."""
    on_gpus = functools.partial(devices.worker_reduction, on_gpus=True)
    with mock.patch.object(devices, "worker_reduction", lambda name, **_: on_gpus(name)):
        return with_devices(2)


def two_devices():
    return with_devices(2)


def tpu():
    """A real `TPUStrategy`, which can trace and cannot run. It has no name to look up."""

    class Name(str):
        def __contains__(self, part):
            return part == "device:TPU:" or super().__contains__(part)

    class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
        def get_tpu_system_metadata(self):
            found = [mock.Mock() for _ in names]
            for device, name in zip(found, names, strict=True):
                device.name = Name(f"/job:localhost/replica:0/task:0{name}")
            return tpu_system_metadata.TPUSystemMetadata(2, 1, 2, None, found)

        def tpu_hardware_feature(self):
            return None

    names = _cpus(2)
    strategy = tf.distribute.TPUStrategy(Resolver(tf.train.ClusterSpec({})))
    strategy._enable_packed_variable_in_eager_mode = False
    return strategy
