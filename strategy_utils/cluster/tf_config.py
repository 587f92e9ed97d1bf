"""Reads TF_CONFIG. Its text is never quoted: Vertex AI's "job" may hold secrets."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from strategy_utils.cluster.spec import Cluster, whole_number
from strategy_utils.errors import UsageError

LAUNCH = "strategy-utils launch"

_EXAMPLE = (
    '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
)


def read(environ: Mapping[str, str]) -> Cluster | None:
    """Returns the cluster in TF_CONFIG, or None if it is unset or describes a lone process."""
    config = _parse(environ.get("TF_CONFIG", "").strip() or "{}")
    jobs, task = _section(config, "cluster"), _section(config, "task")
    if not jobs:
        _check_alone(config, task)
        return None
    launched = config.get("environment") == LAUNCH
    source = LAUNCH if launched else "TF_CONFIG"
    own_gpus = not launched and "CUDA_VISIBLE_DEVICES" in environ
    role = task.get("type", next(iter(jobs)))
    cluster = Cluster.from_dict(jobs, role, task.get("index", 0), source, own_gpus)
    if "type" not in task and (len(jobs) > 1 or len(cluster.tasks) > 1):
        raise _which_task("type")
    if "index" not in task and len(cluster.with_role(cluster.me.role)) > 1:
        raise _which_task("index")
    return cluster


def _parse(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        why = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"TF_CONFIG is not valid JSON{why}. Write it as {_EXAMPLE}") from None
    if not isinstance(config, dict):
        raise UsageError(f"TF_CONFIG must be a JSON object, such as {_EXAMPLE}")
    return config


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    if section is not None and not isinstance(section, dict):
        raise UsageError(f'TF_CONFIG\'s "{key}" must be a JSON object, as in {_EXAMPLE}')
    return section or {}


def _check_alone(config: Mapping[str, Any], task: Mapping[str, Any]) -> None:
    """Refuses a TF_CONFIG that has no "cluster" and yet implies other tasks."""
    if config.get("sparseCluster"):
        raise UsageError(
            'TF_CONFIG has a "sparseCluster", which leaves out the other workers, so this task'
            " would train alone. Set enableDynamicWorker: false in the TFJob."
        )
    index = whole_number(task.get("index", 0), "TF_CONFIG: the task index")
    leads = index == 0 and task.get("type", "chief") in ("chief", "master", "worker")
    misplaced = any(
        difflib.get_close_matches(key.lower(), ("cluster", "worker", "chief"), cutoff=0.7)
        for key in config
        if config[key]
    )
    if misplaced or not leads:
        raise UsageError(
            'TF_CONFIG implies several tasks but has no "cluster" with their addresses.'
            f" Write it as {_EXAMPLE}"
        )


def _which_task(key: str) -> UsageError:
    return UsageError(
        f'TF_CONFIG lists several tasks, but "task" has no "{key}" to say which one this is.'
        f" Write it as {_EXAMPLE}"
    )
