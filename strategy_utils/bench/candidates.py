"""Runs a script once under one strategy."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shlex
import signal
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import psutil

from strategy_utils.bench import trial
from strategy_utils.errors import Preempted, UsageError
from strategy_utils.launcher.processes import LocalCluster
from strategy_utils.launcher.supervisor import Launcher

_NOT_OURS = (
    "bench needs a script that calls strategy_utils.get_strategy_from_flags() and trains with "
    "strategy_utils.fit(model, ...), and this one {}."
)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """Describes one configuration to time, which is one row of the table.

    Attributes:
        workers: The number of worker tasks, or of mirrored devices.
        xla, onednn: Whether each is on. None leaves it to the script and to TensorFlow.
    """

    strategy: str
    workers: int = 1
    batch_size: int | None = None
    xla: bool | None = None
    onednn: bool | None = None

    @property
    def is_cluster(self) -> bool:
        return self.strategy in ("multi_worker_mirrored", "parameter_server")

    @property
    def tasks(self) -> int:
        if self.strategy == "parameter_server":
            return self.workers + 2  # The chief and a ps task.
        return self.workers if self.is_cluster else 1

    def flags(self, has_gpus: bool) -> dict[str, Any]:
        """Returns the flags that replace the script's. A worker gets one GPU, so counts compare."""
        flags: dict[str, Any] = {"strategy": self.strategy}
        flags |= dict.fromkeys(
            ("num_gpus", "num_cpu_devices", "all_reduce_alg", "worker_hosts", "task_index")
        )
        if self.strategy == "mirrored":
            flags["num_gpus" if has_gpus else "num_cpu_devices"] = self.workers
        elif self.is_cluster and has_gpus:
            flags["num_gpus"] = 1
        return flags if self.strategy == "tpu" else {**flags, "tpu": ""}

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that this candidate sets."""
        return {} if self.onednn is None else {"TF_ENABLE_ONEDNN_OPTS": str(int(self.onednn))}

    def tuning_variants(self, on_cpu: bool) -> list["Candidate"]:
        """Returns this candidate with XLA on and off, and on a CPU with oneDNN on and off."""
        may_choose_xla = self.strategy not in ("parameter_server", "tpu")
        choices = itertools.product(
            (False, True) if may_choose_xla else (None,), (False, True) if on_cpu else (None,)
        )
        variants = (dataclasses.replace(self, xla=xla, onednn=onednn) for xla, onednn in choices)
        return [variant for variant in variants if variant != self]

    def how_to_run(self, command: Sequence[str], has_gpus: bool) -> str:
        """Returns a command line that trains as this candidate does, and what to give `compile`."""
        words = [f"{name}={value}" for name, value in self.variables().items()]
        if self.is_cluster:
            servers = ["--ps=1"] * (self.strategy == "parameter_server")
            words += ["strategy-utils", "launch", f"--workers={self.workers}", *servers, "--"]
        flags = [f"--{name}={value}" for name, value in self.flags(has_gpus).items() if value]
        line = shlex.join([*words, *command, *flags])
        return line if self.xla is None else f"{line}  # with compile(..., jit_compile={self.xla})"


def run_trial(
    command: Sequence[str], candidate: Candidate, steps: int, timeout: float, has_gpus: bool
) -> dict[str, Any]:
    """Runs the script as `candidate`, and returns the trial's record or `{"error": reason}`."""
    peak, deadline = 0, time.monotonic() + timeout

    def watch(cluster: LocalCluster) -> None:
        nonlocal peak
        peak = max(peak, _memory(cluster))
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.2)  # Looking more often would take time from the job.

    with tempfile.TemporaryDirectory() as folder:
        output = os.path.join(folder, "record.json")
        request = trial.Trial(output, steps, candidate.flags(has_gpus), candidate.xla)
        launcher = Launcher(
            command,
            workers=candidate.workers if candidate.is_cluster else 1,
            ps=int(candidate.strategy == "parameter_server"),
            environment=request.environment() | candidate.variables(),
            echo=lambda *line: None,
            on_poll=watch,
        )
        try:
            code = launcher.run()
        except TimeoutError:
            return {"error": f"no result within --timeout={timeout:g} s; does it call our fit?"}
        if launcher.signals:
            raise KeyboardInterrupt if launcher.signals[0] == signal.SIGINT else Preempted
        if code:
            lines = list(filter(None, launcher.failure.tail)) if launcher.failure else []
            why = [line for line in lines if re.search(r"Error:|^strategy-utils ", line)] or lines
            return {"error": why[-1].strip()[:400] if why else f"exit code {code}"}
        if not os.path.exists(output):
            raise UsageError(_NOT_OURS.format("ended without calling strategy_utils.fit"))
        record = read_record(output)
    if not record["from_flags"]:
        raise UsageError(_NOT_OURS.format("did not call get_strategy_from_flags"))
    if record["strategy"] != candidate.strategy:
        return {"error": "the model was not built inside strategy_scope(strategy)"}
    return {**record, "memory_bytes": max(peak, record["memory_bytes"])}


def read_record(path: str) -> dict[str, Any]:
    """Reads what `fit` wrote in a trial, here or on a real cluster."""
    try:
        with open(path, encoding="utf-8") as file:
            record = json.load(file)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is not a readable benchmark record: {error}") from None
    is_record = isinstance(record, dict) and {"results", "seconds"} & set(record)
    if not is_record or record.get("format_version") != trial.FORMAT_VERSION:
        raise UsageError(f"{path} is not a benchmark record of format {trial.FORMAT_VERSION}.")
    return record


def _memory(cluster: LocalCluster) -> int:
    total = 0
    for task in cluster.running:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(task.popen.pid)
            total += sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
    return total
