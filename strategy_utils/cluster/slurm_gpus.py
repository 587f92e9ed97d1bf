"""Decides whether the GPUs that a Slurm task sees are its own, or its neighbours' too."""

import itertools
import re
from collections.abc import Iterator, Mapping

from strategy_utils.errors import UsageError


def are_exclusive(environ: Mapping[str, str], tasks_per_node: int) -> bool:
    """Returns whether the task's visible GPUs are its own. If not, the node's tasks divide them.

    Raises:
        UsageError: Each task sees only some, and a neighbour may see the same ones.
    """
    binding = _binding(environ)
    if _is_exclusive(binding, tasks_per_node):
        return True
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    on_node = environ.get("SLURM_GPUS_ON_NODE", "")
    gpus = int(on_node) if on_node.isdecimal() else None
    if visible is None:
        return False
    if binding in ("", "none"):
        # A wrapper script commonly gives each task the GPU with its local id.
        is_enough = gpus is None or gpus >= tasks_per_node
        return is_enough and visible == environ.get("SLURM_LOCALID")
    if gpus and visible.count(",") + 1 < gpus and tasks_per_node > 1:
        raise UsageError(
            f"Slurm's --gpu-bind={binding} may give two tasks on a node the same GPU, and each "
            "needs its own. Use --gpus-per-task without --gpu-bind, or --gpu-bind=single:1, or "
            "--gpu-bind=none to have the node's GPUs divided among its tasks."
        )
    return False


def _binding(environ: Mapping[str, str]) -> str:
    """Returns --gpu-bind, given or implied. srun's own flags show only in SLURMD_TRES_BIND."""
    for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND"):
        if match := re.search(r"gpu:(?:verbose,)?([^+;]+)", environ.get(name, "")):
            return match[1]
    if binding := environ.get("SLURM_GPU_BIND"):
        return binding.removeprefix("verbose,")
    per_task = "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    return "per_task" if per_task else ""


def _is_exclusive(binding: str, tasks_per_node: int) -> bool:
    kind, _, value = binding.partition(":")
    if kind not in ("map_gpu", "mask_gpu"):
        return kind == "per_task" or binding == "single:1"
    try:
        masks = list(itertools.islice(itertools.cycle(_masks(kind, value)), tasks_per_node))
    except ValueError:
        return False
    return sum(masks).bit_count() == sum(mask.bit_count() for mask in masks)  # No bit carries.


def _masks(kind: str, entries: str) -> Iterator[int]:
    """Yields each task's GPUs as bits, from a list like 0,1*2 (map_gpu) or 0x3,0xc (mask_gpu)."""
    for entry in entries.split(","):
        gpus, _, repeats = entry.partition("*")
        mask = int(gpus, 16) if kind == "mask_gpu" else 1 << int(gpus)
        yield from itertools.repeat(mask, int(repeats or 1))
