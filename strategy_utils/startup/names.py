"""The strategies' names. Checking one does not need TensorFlow."""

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
    """Such as "mirrored" for "MirroredStrategy", and "off" for None."""
    for name, short in _SHORT_NAMES.items():
        if name.lower() == str(strategy).lower():
            return short
    raise unknown_choice("strategy", strategy, _SHORT_NAMES)


def alone_in_cluster(name: str, cluster: Cluster | None) -> str | None:
    """What is wrong with a one-machine strategy in `cluster`, if anything."""
    if name not in ONE_MACHINE or cluster is None or len(cluster.tasks) == 1:
        return None  # One trainer, perhaps with an evaluator.
    return (
        f"The {name} strategy uses one machine, but {cluster.source} describes a cluster in which "
        f"this is {cluster.me.name}: every task would train alone. Use --strategy=auto, or set "
        "STRATEGY_UTILS_CLUSTER=off if the tasks are meant to be independent."
    )
