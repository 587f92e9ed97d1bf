"""The names of the strategies, which can be checked without importing TensorFlow."""

from strategy_utils.cluster.spec import Cluster
from strategy_utils.errors import unknown_choice

MIRRORED_STRATEGY = "MirroredStrategy"
MWMS_STRATEGY = "MultiWorkerMirroredStrategy"
TPU_STRATEGY = "TPUStrategy"
PS_STRATEGY = "ParameterServerStrategy"

ONE_MACHINE = ("off", "one_device", "mirrored")

_SHORT_NAMES = {
    MIRRORED_STRATEGY: "mirrored",
    MWMS_STRATEGY: "multi_worker_mirrored",
    PS_STRATEGY: "parameter_server",
    TPU_STRATEGY: "tpu",
    "none": "off",
    **{n: n for n in (*ONE_MACHINE, "multi_worker_mirrored", "parameter_server", "tpu", "auto")},
}


def short_name(strategy: str | None) -> str:
    """Returns a strategy's short name: "mirrored" for "MirroredStrategy", and "off" for None."""
    for name, short in _SHORT_NAMES.items():
        if name.lower() == str(strategy).lower():
            return short
    raise unknown_choice("strategy", strategy, _SHORT_NAMES)


def alone_in_cluster(name: str, cluster: Cluster | None) -> str | None:
    """Returns why a one-machine strategy is wrong for `cluster`, or None."""
    if name not in ONE_MACHINE or cluster is None or len(cluster.tasks) == 1:
        return None  # One trainer, perhaps with an evaluator.
    return (
        f"The {name} strategy uses one machine, but {cluster.source} describes a cluster in which "
        f"this is {cluster.me.name}: every task would train alone. Use --strategy=auto, or set "
        "STRATEGY_UTILS_CLUSTER=off if the tasks are meant to be independent."
    )
