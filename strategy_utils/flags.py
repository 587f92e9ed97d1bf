"""Provides absl flags that choose the strategy. Importing this module defines none."""

import sys
from typing import TYPE_CHECKING, Any

from absl import flags

from strategy_utils.bench.trial import Trial
from strategy_utils.cluster.discovery import find_cluster
from strategy_utils.errors import UsageError
from strategy_utils.startup.names import alone_in_cluster, short_name

if TYPE_CHECKING:
    import tensorflow as tf

_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "strategy": (
        flags.DEFINE_string,
        "auto",
        "auto, off, one_device, mirrored, multi_worker_mirrored, parameter_server or tpu. "
        "TF-Ranking's names, such as MirroredStrategy, work too.",
    ),
    "num_gpus": (flags.DEFINE_integer, None, "GPUs for this task: all if unset, 0 for the CPU."),
    "num_cpu_devices": (flags.DEFINE_integer, None, "Mirror over this many CPU devices."),
    "all_reduce_alg": (
        flags.DEFINE_string,
        None,
        "Mirrored: nccl, hierarchical_copy or reduction_to_one_device. "
        "Multi-worker: auto, ring or nccl.",
    ),
    "micro_batch_size": (
        flags.DEFINE_string,
        None,
        "The most rows that a device computes on at once, or auto. The model stays the same.",
    ),
    "tpu": (flags.DEFINE_string, "", "The TPU: local, a name or a grpc:// address."),
    "worker_hosts": (flags.DEFINE_string, None, "Every worker's host:port, separated by commas."),
    "task_index": (flags.DEFINE_integer, None, "This task's place in --worker_hosts."),
    "startup_timeout": (flags.DEFINE_float, 600, "Seconds to wait for the other tasks."),
    "stall_timeout": (flags.DEFINE_float, None, "Fail after this many seconds without progress."),
    "log_device_placement": (flags.DEFINE_bool, False, "Log the device on which each op runs."),
}
_ALIAS = "distribution_strategy"


def define_flags(flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines `--strategy` and related flags, except those that the program already has.

    Args:
      flag_values: Where to define them. Left out, among absl's global flags.

    >>> values = flags.FlagValues()
    >>> define_flags(values)
    >>> values(["train.py", "--num_gpus=2"])
    ['train.py']
    >>> values.strategy, values.num_gpus
    ('auto', 2)
    """
    # Credited to the main module, or `app.run` leaves them out of --help.
    module = sys.argv[0]
    if _ALIAS in flag_values and "strategy" not in flag_values:
        flags.DEFINE_alias("strategy", _ALIAS, flag_values, module)
    for name, (define, default, text) in _FLAGS.items():
        if name not in flag_values:
            define(name, default, text, flag_values=flag_values, module_name=module)
    if _ALIAS not in flag_values:
        flags.DEFINE_alias(_ALIAS, "strategy", flag_values, module)


def strategy_arguments(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the flags' values, checked as far as is possible without TensorFlow."""
    if "strategy" not in flag_values or not flag_values.is_parsed():
        raise UsageError(
            "The strategy flags are not ready. Call define_flags() before app.run, and "
            "get_strategy_from_flags() inside main."
        )
    values = {
        name: flag_values[name].value if name in flag_values else default
        for name, (_, default, _) in _FLAGS.items()
    }
    if _ALIAS in flag_values and flag_values[_ALIAS].present:
        values["strategy"] = flag_values[_ALIAS].value
    if trial := Trial.from_environment():
        values = trial.strategy_flags(values)
    values["strategy"] = name = short_name(values["strategy"] or None)
    if values["tpu"] and name not in ("tpu", "auto"):
        raise UsageError(f"--tpu={values['tpu']} does not apply to the {name} strategy.")
    if name != "tpu":
        cluster = find_cluster(values["worker_hosts"], values["task_index"])
        if problem := alone_in_cluster(name, cluster):
            raise UsageError(problem)
    return values


def get_strategy_from_flags(
    flag_values: flags.FlagValues = flags.FLAGS,
) -> "tf.distribute.Strategy | None":
    """Calls `get_strategy` with the flags' values. Under `app.run`, a bad one exits with 2.

    Args:
      flag_values: The flags that `define_flags` defined, once they are parsed.

    >>> values = flags.FlagValues()
    >>> define_flags(values)
    >>> values(["train.py", "--strategy=one_device"])
    ['train.py']
    >>> get_strategy_from_flags(values).num_replicas_in_sync
    1
    """
    from absl import app

    try:
        arguments = strategy_arguments(flag_values)
        import tensorflow as tf

        from strategy_utils.strategies import get_strategy

        if arguments.pop("log_device_placement"):
            tf.debugging.set_log_device_placement(True)
        strategy = get_strategy(**arguments)
    except UsageError as error:
        error_type = type("UsageError", (UsageError, app.UsageError), {})
        refusal = error_type(str(error))
        refusal.exitcode = UsageError.exit_code
        raise refusal from None
    return strategy
