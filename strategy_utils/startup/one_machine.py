"""Checks the device flags, and creates the strategies that need no other task."""

import contextlib
import dataclasses

import tensorflow as tf

from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.errors import UsageError
from strategy_utils.runtime import devices

MAX_CPU_DEVICES = 256


@dataclasses.dataclass(frozen=True)
class DeviceOptions:
    """The device arguments of `get_strategy`."""

    num_gpus: int | None = None
    num_cpu_devices: int | None = None
    all_reduce_alg: str | None = None
    micro_batch_size: int | str | None = None

    def check(self, name: str) -> None:
        if (self.num_gpus or 0) < 0 or (
            self.num_cpu_devices is not None and self.num_cpu_devices < 1
        ):
            raise UsageError("--num_gpus must be 0 or more, and --num_cpu_devices 1 or more.")
        if (self.num_cpu_devices or 0) > MAX_CPU_DEVICES:
            raise UsageError(
                f"--num_cpu_devices={self.num_cpu_devices} is more than the limit of "
                f"{MAX_CPU_DEVICES}: each is a replica, with its own copy of the model."
            )
        if self.num_gpus and self.num_cpu_devices:
            raise UsageError("Give --num_gpus or --num_cpu_devices, not both.")
        if name != "mirrored" and (self.num_cpu_devices or 1) > 1:
            self.refuse_for(name, "num_cpu_devices")
        if name not in ("mirrored", "multi_worker_mirrored"):
            self.refuse_for(name, "all_reduce_alg")
        if name in ("off", "one_device") and (self.num_gpus or 0) > 1:
            devices.require_gpus(self.num_gpus or 0)
            self.refuse_for(name, "num_gpus")

    def refuse_for(self, name: str, *flags: str) -> None:
        for flag in flags:
            if value := getattr(self, flag):
                raise UsageError(
                    f"--{flag}={value} does not apply to the {name} strategy. Leave it out, or "
                    "use --strategy=mirrored."
                )

    def refuse_micro_batches(self, where: str, instead: str) -> None:
        if self.micro_batch_size:
            raise UsageError(
                f"--micro_batch_size={self.micro_batch_size} cannot be honoured with {where}. "
                f"Leave it out, or use {instead}."
            )

    @property
    def on_cpu(self) -> bool:
        return self.num_gpus == 0 or self.num_cpu_devices is not None

    def limit_gpus(self) -> None:
        devices.require_gpus(self.num_gpus or 0)
        if self.on_cpu:
            devices.keep_gpus([], "Choosing the CPU")
        devices.grow_gpu_memory()


def default_strategy() -> tf.distribute.Strategy:
    """Returns the strategy that TensorFlow has outside every scope.

    Unlike a `OneDeviceStrategy`, it changes nothing for `GradientTape` loops and XLA.
    """
    with outside_scope():
        return tf.distribute.get_strategy()


def create(name: str, options: DeviceOptions) -> tf.distribute.Strategy | None:
    if name == "off":
        options.limit_gpus()
        return None
    devices.require_gpus(options.num_gpus or 0)
    devices.grow_gpu_memory()
    devices.split_cpu(options.num_cpu_devices or 1)
    gpus = 0 if options.on_cpu else options.num_gpus or devices.count_gpus()
    if options.on_cpu:
        with contextlib.suppress(UsageError):  # The devices below are named in any case.
            options.limit_gpus()
    kind, count = (
        ("GPU", gpus) if gpus else ("CPU", options.num_cpu_devices or devices.count_cpus())
    )
    if name == "one_device":
        return tf.distribute.OneDeviceStrategy(f"/device:{kind}:0")
    reduction = devices.mirrored_reduction(options.all_reduce_alg, bool(gpus), count)
    if name == "mirrored" and not gpus and not options.on_cpu:
        devices.warn_of_unused_gpu()
    return tf.distribute.MirroredStrategy(
        [f"/device:{kind}:{index}" for index in range(count)], reduction
    )
