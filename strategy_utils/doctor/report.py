"""Gathers every fact, and gives the findings and the JSON form."""

import os
import platform
from dataclasses import asdict, dataclass
from typing import Any

from strategy_utils.cluster import peers
from strategy_utils.cluster.discovery import find_cluster
from strategy_utils.cluster.spec import Cluster, Task
from strategy_utils.doctor.finding import Finding
from strategy_utils.doctor.gpu_findings import gpu_findings
from strategy_utils.doctor.machine import Machine, read_machine
from strategy_utils.doctor.packages import Package, read_packages
from strategy_utils.doctor.probe import Probe, run_probe
from strategy_utils.doctor.setup_findings import cluster_findings, package_findings, probe_findings
from strategy_utils.errors import UsageError
from strategy_utils.version import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """Holds all the doctor's facts. `peers` has why each peer did not answer, or else None."""

    versions: dict[str, str]
    packages: dict[str, Package]
    legacy_keras: bool
    machine: Machine
    probe: Probe
    cluster: Cluster | None
    cluster_error: str | None
    peers: dict[Task, str | None]

    @property
    def findings(self) -> list[Finding]:
        probe = self.probe
        gpus = {device for device in probe.devices if device.startswith("GPU")}
        broken = {run.device for run in probe.matmuls if run.error and run.dtype == "float32"}
        about_gpus = gpu_findings(self.machine, probe.build, len(gpus - broken), probe.cuda_error)
        return [
            *package_findings(self.packages, self.legacy_keras),
            # A failed matmul has a finding of its own, so that GPU is not unused "for no reason".
            *(finding for finding in about_gpus if finding.id != "gpu-unused" or not gpus & broken),
            *probe_findings(probe),
            *cluster_findings(self.cluster_error, self.peers),
        ]

    @property
    def healthy(self) -> bool:
        return all(finding.severity != "problem" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        """Returns the documented format. Of the environment it quotes only CUDA_VISIBLE_DEVICES."""
        cluster = self.cluster and {
            "source": self.cluster.source,
            "task": asdict(self.cluster.me),
            "is_chief": self.cluster.is_chief,
            "peers": [
                {**asdict(task), "answers": why is None, "error": why}
                for task, why in self.peers.items()
            ],
        }
        return {
            "format_version": FORMAT_VERSION,
            "healthy": self.healthy,
            "findings": [asdict(finding) for finding in self.findings],
            "versions": self.versions,
            "machine": asdict(self.machine),
            "tensorflow": asdict(self.probe),
            "cluster": cluster,
        }


def examine(worker_hosts: str | None, task_index: int | None, timeout: float) -> Report:
    """Gathers the facts, giving TensorFlow `timeout` seconds."""
    try:
        cluster, cluster_error = find_cluster(worker_hosts, task_index), None
    except UsageError as error:
        cluster, cluster_error = None, str(error)
    answers = peers.probe_all(cluster.peers if cluster else ())
    packages = read_packages()
    versions = {"python": platform.python_version(), "strategy-utils": __version__}
    return Report(
        versions=versions | {name: package.version for name, package in packages.items()},
        packages=packages,
        legacy_keras=os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"),
        machine=read_machine(),
        probe=run_probe(timeout),
        cluster=cluster,
        cluster_error=cluster_error,
        peers={task: None if why == peers.STARTING else why for task, why in answers.items()},
    )
