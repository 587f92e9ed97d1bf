"""Chooses the devices that this task may use, and explains why one is missing."""

import contextlib
import os
from typing import Any

import psutil
import tensorflow as tf

from strategy_utils import doctor
from strategy_utils.cluster.spec import Cluster
from strategy_utils.errors import UsageError, unknown_choice
from strategy_utils.logs import log

_warned_of_unused_gpu = False


def visible_gpus() -> list[tf.config.PhysicalDevice]:
    """Returns the GPUs that this task may use, without starting TensorFlow."""
    return tf.config.get_visible_devices("GPU")


def count_gpus() -> int:
    """Returns the number of logical GPUs that TensorFlow has, or will have when it starts."""
    return sum(len(tf.config.get_logical_device_configuration(g) or [g]) for g in visible_gpus())


def count_cpus() -> int:
    """Returns the number of logical CPUs that TensorFlow has, or will have when it starts."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    return len(tf.config.get_logical_device_configuration(cpu) or [cpu])


def require_gpus(wanted: int) -> None:
    """Refuses to go on with fewer GPUs than were asked for."""
    if wanted > (seen := count_gpus()):
        raise UsageError(
            f"--num_gpus={wanted}, but TensorFlow sees {seen} {'GPU' if seen == 1 else 'GPUs'}. "
            f"{doctor.explain_gpus(seen)} For details: strategy-utils doctor"
        )


def warn_of_unused_gpu() -> None:
    """Says once why a GPU that is in the machine will not be used."""
    global _warned_of_unused_gpu
    if not _warned_of_unused_gpu and not tf.config.list_physical_devices("GPU"):
        _warned_of_unused_gpu = True
        if reason := doctor.unused_gpu():
            log.warning(
                "Training on the CPU, though this machine has an NVIDIA GPU. %s For details: "
                "strategy-utils doctor. To choose the CPU: --num_gpus=0",
                reason,
            )


def keep_gpus(gpus: list[tf.config.PhysicalDevice], why: str) -> None:
    """Hides every other GPU from this task."""
    if gpus != visible_gpus():
        try:
            tf.config.set_visible_devices(gpus, "GPU")
        except RuntimeError:
            raise UsageError(_too_late(why)) from None


def split_cpu(count: int) -> None:
    """Makes sure that there are `count` CPU devices."""
    if count_cpus() < count:
        cpu = tf.config.list_physical_devices("CPU")[0]
        try:
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * count
            )
        except RuntimeError:
            raise UsageError(_too_late(f"--num_cpu_devices={count}")) from None


def _too_late(what: str) -> str:
    return (
        f"{what} comes too late: TensorFlow has started with other devices. Call get_strategy "
        "before making any tensor, dataset or model."
    )


def grow_gpu_memory() -> None:
    """Lets GPU memory grow on demand, unless the user has chosen or TensorFlow has started."""
    if "TF_FORCE_GPU_ALLOW_GROWTH" in os.environ:
        return
    gpus = visible_gpus()
    if not any(_memory_is_set(gpu) for gpu in gpus):
        with contextlib.suppress(RuntimeError):
            for gpu in gpus:
                tf.config.experimental.set_memory_growth(gpu, True)


def _memory_is_set(gpu: tf.config.PhysicalDevice) -> bool:
    limits = tf.config.get_logical_device_configuration(gpu)
    return bool(limits) or tf.config.experimental.get_memory_growth(gpu) is not None


def share_machine(cluster: Cluster, trainers: list[Any]) -> None:
    """Divides the machine's GPUs and threads among those of `trainers` that run on it."""
    local = [task for task in cluster.neighbours if task in trainers]
    if cluster.me not in local:
        keep_gpus([], f"Hiding GPUs from {cluster.me.name}")
        return
    if len(local) == 1:
        return
    gpus = visible_gpus()
    if gpus and not cluster.gpus_assigned:
        per_task, place = len(gpus) // len(local), local.index(cluster.me)
        if not per_task:
            raise UsageError(
                f"{len(local)} tasks share this machine's {len(gpus)} GPU(s), and each needs its "
                "own. Start fewer tasks here, or pass --num_gpus=0 to use the CPU."
            )
        keep_gpus(gpus[place * per_task : (place + 1) * per_task], "Dividing the GPUs among tasks")
    threading = tf.config.threading
    if not (
        os.environ.get("TF_NUM_INTRAOP_THREADS") or threading.get_intra_op_parallelism_threads()
    ):
        allowed, cores = allowed_cores(), os.cpu_count() or 1
        # A scheduler that binds tasks to cores has divided them already.
        bound = cluster.source in ("Slurm", "Open MPI") and allowed < cores
        with contextlib.suppress(RuntimeError):
            threading.set_intra_op_parallelism_threads(
                allowed if bound else max(1, allowed // len(local))
            )


def require_op_threads(count: int) -> None:
    """Lets at least `count` ops run at once. By default TensorFlow has a thread for each core."""
    threading = tf.config.threading
    chosen = threading.get_inter_op_parallelism_threads() or allowed_cores()
    if chosen < count:
        with contextlib.suppress(RuntimeError):  # TensorFlow has started.
            threading.set_inter_op_parallelism_threads(count)


def allowed_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def mirrored_reduction(
    name: str | None, on_gpus: bool, count: int
) -> tf.distribute.CrossDeviceOps | None:
    """Returns the reduction that `--all_reduce_alg` names, for the devices of one machine."""
    choices = {
        "nccl": tf.distribute.NcclAllReduce,
        "hierarchical_copy": tf.distribute.HierarchicalCopyAllReduce,
        "reduction_to_one_device": tf.distribute.ReductionToOneDevice,
    }
    if name is None:
        return None if on_gpus else tf.distribute.ReductionToOneDevice()
    reduction = _checked_reduction(name, choices, "mirrored", on_gpus)()
    require_even_hierarchy(reduction, count)
    return reduction


def require_even_hierarchy(reduction: Any, count: int) -> None:
    if isinstance(reduction, tf.distribute.HierarchicalCopyAllReduce) and count > 1 and count % 2:
        raise UsageError(
            f"hierarchical_copy needs an even number of devices: with {count}, TensorFlow leaves "
            "one of them out of the sum. Choose another --all_reduce_alg."
        )


def worker_reduction(
    name: str | None, on_gpus: bool
) -> tf.distribute.experimental.CommunicationOptions:
    """Returns the communication options that `--all_reduce_alg` names, for several workers."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    # TensorFlow's own AUTO is always the ring. Where it lacks NCCL, the hint gives the ring too.
    choices = {
        "auto": kinds.NCCL if on_gpus else kinds.AUTO,
        "ring": kinds.RING,
        "nccl": kinds.NCCL,
    }
    kind = _checked_reduction(name or "auto", choices, "multi_worker_mirrored", on_gpus)
    return tf.distribute.experimental.CommunicationOptions(implementation=kind)


def _checked_reduction(name: str, choices: dict[str, Any], strategy: str, on_gpus: bool) -> Any:
    name = name.lower()
    if name not in choices:
        raise unknown_choice(f"--all_reduce_alg for the {strategy} strategy:", name, choices)
    if name in ("nccl", "hierarchical_copy") and not on_gpus:
        raise UsageError(
            f"--all_reduce_alg={name} needs GPUs, and this job runs on the CPU. "
            f"{'' if count_gpus() else doctor.explain_gpus(0) + ' '}Leave the flag out."
        )
    return choices[name]


def local_device(name: str) -> str:
    """Returns the full name of this task's device, given "CPU", "GPU:1" or "/device:CPU:0"."""
    short = name.upper().removeprefix("/").removeprefix("DEVICE:")
    suffix = f"/device:{short if ':' in short else short + ':0'}"
    with tf.init_scope():
        task = tf.constant(0).device.partition("/device:")[0]
    local = [
        d.name for d in tf.config.list_logical_devices() if d.name.startswith((task, "/device:"))
    ]
    if not any(device.endswith(suffix) for device in local):
        names = ", ".join(device.partition("/device:")[2] for device in local)
        raise UsageError(f"There is no device {name!r} here. This task has: {names}.")
    return task + suffix
