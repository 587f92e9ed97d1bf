"""What a `tf.data` pipeline shows of itself without being read."""

import re
from collections.abc import Callable, Iterator

import tensorflow as tf

from strategy_utils._compat.dataset_functions import PYTHON_OPS, Function
from strategy_utils._compat.datasets import Stage, flat_specs, seeds_of
from strategy_utils.data import batches

MAPS = {"Map", "ParallelMap"}
BATCHES = {"Batch", "ParallelBatch", "PaddedBatch"}
INTERLEAVES = {"Interleave", "ParallelInterleave", "ParallelReads"}
# These give each element once, in its place.
PASSING = {"Prefetch", "Options", "AssertCardinality"}
# These choose and order elements by their positions alone.
ORDERING = PASSING | {"Shuffle", "Repeat", "Take", "Skip", "Shard"}
_BLIND = ORDERING | MAPS | BATCHES | {"Zip", "Concatenate", "Cache"}
_READABLE_SOURCES = {"TensorSlice", "Tensor", "SparseTensorSlice", "Range", "Random", "List", "Csv"}
_READS_VARIABLES = {"ReadVariableOp", "ResourceGather"}


def functions_in(pipeline: Stage) -> list[Function]:
    return [function for stage in pipeline.walk() for function in stage.functions.values()]


def op_types_in(pipeline: Stage) -> set[str]:
    return {op for function in functions_in(pipeline) for op in function.op_types}


def kinds_in(pipeline: Stage) -> set[str]:
    return {stage.kind for stage in pipeline.walk()}


def runs_python(pipeline: Stage) -> bool:
    return bool(op_types_in(pipeline) & PYTHON_OPS)


def reads_variables(pipeline: Stage) -> bool:
    return bool(op_types_in(pipeline) & _READS_VARIABLES)


def name_of(stage: Stage, pipeline: Stage) -> str:
    """Returns a name by which users can find the stage in their pipeline."""
    method = re.sub("(?<!^)(?=[A-Z])", "_", stage.kind.removeprefix("Parallel")).lower()
    alike = [
        x
        for x in pipeline.walk()
        if x.kind.removeprefix("Parallel") == stage.kind.removeprefix("Parallel")
    ]
    has_number = len(alike) > 1 and stage in alike
    return f"`{method}` number {alike.index(stage) + 1}" if has_number else f"its `{method}` stage"


def with_later_kinds(stage: Stage, later: tuple[str, ...] = ()) -> Iterator[tuple[Stage, tuple]]:
    """Yields each stage as `walk` does, with the kinds of those that follow it, in their order."""
    for source in stage.inputs:
        yield from with_later_kinds(source, (stage.kind, *later))
    yield stage, later


def is_split_by(later: tuple[str, ...]) -> bool:
    """Tells whether stages of these kinds keep a part of the elements, by their positions."""
    once = later[: later.index("Repeat")] if "Repeat" in later else later
    return bool({"Take", "Skip", "TakeWhile"} & {*once}) or {"Zip", "Filter"} <= {*once}


def rewritten(pipeline: Stage, change: Callable[[Stage, list[Stage]], Stage]) -> Stage:
    """Returns the pipeline with `change(stage, its changed inputs)` in place of each stage.

    Stages before one that cannot be built again stay as they are.
    """
    changed: dict[Stage, Stage] = {}

    def visit(stage: Stage) -> Stage:
        if stage not in changed:
            is_sealed = stage.arguments is None
            changed[stage] = change(stage, [x if is_sealed else visit(x) for x in stage.inputs])
        return changed[stage]

    return visit(pipeline)


def redrawn(stage: Stage, salt: int, is_fixed: bool = False) -> Stage:
    """Returns a `map` that draws other numbers, and any other stage as it is."""
    if stage.kind not in MAPS or stage.arguments is None or not stage.functions["f"].draws:
        return stage
    return stage.rebuilt(functions={"f": stage.functions["f"].redrawn(salt, is_fixed)})


def reshuffles(stage: Stage) -> bool:
    """Tells whether the stage takes another order each time that it is started."""
    if stage.arguments is None:
        return seeds_of(stage.dataset) is not None
    return bool(stage["reshuffle_each_iteration"] or stage["rerandomize_each_iteration"])


def is_count(stage: Stage) -> bool:
    """Tells whether the stage is the numbers that `enumerate` adds."""
    return stage.kind == "Variant" and stage.spec == tf.TensorSpec([], tf.int64)


def is_opaque(stage: Stage) -> bool:
    """Tells whether the stage makes or chooses examples by something that cannot be described."""
    if not stage.inputs:
        holds_datasets = any(isinstance(x, tf.data.DatasetSpec) for x in batches.leaves(stage.spec))
        return holds_datasets or not (stage.kind in _READABLE_SOURCES or is_count(stage))
    functions = stage.functions.values()
    if any(outer.dtype == tf.variant for function in functions for outer in function.captured):
        return True
    if not any(function.op_types & PYTHON_OPS for function in functions):
        return False
    # Python that maps an example changes it. Given only numbers, it looks one up.
    given = flat_specs(stage.inputs[0].spec)
    are_indices = all(spec.dtype.is_integer and spec.shape.rank in (0, 1) for spec in given)
    return are_indices or stage.kind not in MAPS


def varies(stage: Stage) -> bool:
    """Tells whether the stage's functions may give another result for the same element."""
    return any(f.draws or f.other_state or f.has_own_order for f in stage.functions.values())


def is_unsteady(stage: Stage) -> bool:
    """Tells whether the stage itself may give other examples, or another order, in another process.

    It is for a pipeline that `Ordering` has copied.
    """
    is_users_shuffle = reshuffles(stage) and "generator" not in (stage.arguments or {})
    if is_users_shuffle or is_opaque(stage) or stage["deterministic"] == "false":
        return True
    return stage.kind not in _BLIND and any(map(varies, stage.walk()))


def is_steady(pipeline: Stage) -> bool:
    """Tells whether a copy's order follows from its `Ordering` alone."""
    return not any(map(is_unsteady, pipeline.walk()))


def never_ends(stage: Stage) -> bool:
    """Tells whether the data is endless. TensorFlow's cardinality misses a filtered `repeat`."""
    count = stage.dataset.cardinality()
    if count != tf.data.UNKNOWN_CARDINALITY:
        return bool(count == tf.data.INFINITE_CARDINALITY)
    is_passed_on = len(stage.inputs) == 1 and stage.kind not in ("Take", "TakeWhile")
    return is_passed_on and never_ends(stage.inputs[0])
