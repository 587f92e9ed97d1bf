"""Gives the doctor's diagnoses to a process that has already imported TensorFlow."""

import importlib.util
import os
import sys

from strategy_utils.doctor.build import read_build
from strategy_utils.doctor.finding import Finding
from strategy_utils.doctor.gpu_findings import gpu_findings
from strategy_utils.doctor.machine import Machine, has_tpu, read_machine
from strategy_utils.doctor.packages import read_packages
from strategy_utils.doctor.setup_findings import tpu_build_overwritten


def explain_gpus(seen: int) -> str:
    """Explains why TensorFlow sees only `seen` GPUs, and what to do."""
    machine = read_machine()
    if reason := _reason(machine, seen):
        return str(reason)
    if seen == 0:
        return "This machine has no NVIDIA GPU. Run on one that has, or ask for no GPUs."
    return f"This machine offers only {seen} GPU(s). Ask for no more, or add machines as workers."


def unused_gpu() -> str | None:
    """Explains why TensorFlow sees none of this machine's GPUs, or returns None if it has none."""
    reason = _reason(read_machine(), 0)
    return str(reason) if reason else None


def explain_no_tpu() -> str:
    """Explains why TensorFlow finds no local TPU, and what to do, without using the network."""
    if not has_tpu():
        return (
            "This machine has no TPU. Run on a TPU VM, give a remote TPU's name or grpc:// address"
            " with --tpu, or choose another strategy."
        )
    if overwritten := tpu_build_overwritten(read_packages()):
        return str(overwritten)
    if not os.environ.get("TPU_LIBRARY_PATH") and importlib.util.find_spec("libtpu") is None:
        return (
            "This machine has a TPU, but libtpu is not installed."
            " Replace tensorflow with tensorflow-tpu, which brings the libtpu that matches it."
        )
    return (
        "This machine has a TPU and libtpu, but TensorFlow could not start them. Stop any other"
        " process that holds the TPU, and check that libtpu matches tensorflow-tpu."
    )


def _reason(machine: Machine, seen: int) -> Finding | None:
    if not machine.has_nvidia_gpu:
        return None
    tf = sys.modules.get("tensorflow")
    return next(iter(gpu_findings(machine, read_build(tf) if tf else None, seen)), None)
