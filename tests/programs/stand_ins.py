"""Strategies that take the code paths of GPUs and TPUs, without the hardware."""

import functools
from unittest import mock

import tensorflow as tf
from tensorflow.python.tpu import tpu_system_metadata

import strategy_utils as su
from strategy_utils.runtime import devices
from tests import simulated_gpus


def _cpus(count):
    devices.split_cpu(count)
    return [f"/device:CPU:{index}" for index in range(count)]


def collective():
    """Left to itself, `MirroredStrategy` sums with collective ops, as it does on GPUs.

    This is for the releases of TensorFlow that have no simulated GPUs.
    """
    strategy = tf.distribute.MirroredStrategy(_cpus(2))
    assert type(strategy.extended._cross_device_ops).__name__ == "CollectiveAllReduce"
    return strategy


def simulated(count, links=""):
    simulated_gpus.install(count, links)
    return su.get_strategy_from_flags()


one_gpu, four_gpus = functools.partial(simulated, 1), functools.partial(simulated, 4)
partly_linked_gpus = functools.partial(simulated, 4, simulated_gpus.PARTLY_LINKED)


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
