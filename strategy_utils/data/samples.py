"""Mapping a few elements on every worker, to compare what functions load by their names."""

from typing import Any, NamedTuple

import tensorflow as tf

from strategy_utils._compat.dataset_functions import PYTHON_OPS
from strategy_utils._compat.datasets import Stage
from strategy_utils.data import batches, hashes, pipelines
from strategy_utils.runtime import global_generators

_ELEMENTS = 16
_READINGS = 4  # A pipeline that is reading ahead may draw during the first ones.


class Sample(NamedTuple):
    """Holds hashes of a stage's first elements, made with fixed draws.

    Attributes:
        parts: A hash of each part, or None for one that is new in each reading all the same.
        python_draws: Whether Python code drew from a global generator.
    """

    parts: list[int | None]
    python_draws: bool

    @classmethod
    def of(cls, stage: Stage) -> "Sample":
        is_batched = bool(pipelines.kinds_in(stage) & pipelines.BATCHES)
        dataset = pipelines.rewritten(stage, _fixed).dataset.take(1 if is_batched else _ELEMENTS)
        last = earlier = cls._read(dataset)
        for _ in range(_READINGS - 1 if pipelines.runs_python(stage) else 0):
            earlier, last = last, cls._read(dataset)
            if earlier == last:
                break
        pairs = zip(earlier.parts, last.parts, strict=True)
        return cls([one if one == other else None for one, other in pairs], last.python_draws)

    @classmethod
    def _read(cls, dataset: tf.data.Dataset) -> "Sample":
        with global_generators.fixed_seeds() as have_been_used:
            elements = [batches.leaves(element) for element in dataset]
            python_draws = have_been_used()
        places = range(len(batches.leaves(dataset.element_spec)))
        return cls(
            [hashes.of_values([x[place] for x in elements]) for place in places], python_draws
        )


def differ(everyones: list[Sample]) -> bool:
    """Tells whether some part that repeats on every worker is not the same on all."""
    parts = zip(*(sample.parts for sample in everyones), strict=False)
    return any(None not in part and len(set(part)) > 1 for part in parts)


def loaders_in(pipeline: Stage) -> list[Stage]:
    """Returns the maps that may load something of which the pipeline holds only the name."""
    maps = (stage for stage in pipeline.walk() if stage.kind in pipelines.MAPS)
    return [x for x in maps if x.functions["f"].op_types & (PYTHON_OPS | {"ReadFile"})]


def _fixed(stage: Stage, inputs: list[Stage]) -> Stage:
    """Returns the stage in sequence, with fixed draws, and with no state that it shares."""
    if stage.arguments is None:
        return stage
    if stage.kind in ("Cache", "Prefetch"):
        return inputs[0]
    changes: dict[str, Any] = {"generator": None} if stage["generator"] else {}
    if stage.kind == "ParallelMap":
        changes["num_parallel_calls"] = 1
    return pipelines.redrawn(stage.rebuilt(inputs, **changes), salt=1, is_fixed=True)
