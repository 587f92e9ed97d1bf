"""Finding a place in a copied pipeline again, with as little reading as its stages allow."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from strategy_utils._compat.datasets import Stage
from strategy_utils.data import pipelines, splitting
from strategy_utils.data.sources import untuned

WHOLE_PASS = 2**31 - 1  # The most that one `skip` drops: tf.data cuts the count to 32 bits.

# These start each of their inputs once, whenever they are started.
_STARTING_ONCE = pipelines.MAPS | pipelines.BATCHES | pipelines.INTERLEAVES | pipelines.PASSING
_STARTING_ONCE |= {"Shuffle", "Take", "Skip", "Shard", "Zip", "Filter", "FlatMap", "Unbatch"}
_STARTING_ONCE |= {"IgnoreErrors", "GroupByWindow", "Window", "Rebatch", "Unique", "TakeWhile"}
_STARTING_ONCE |= {"Restructured", "Scan"}
# These give as many elements in any order of their input.
_COUNTING = pipelines.MAPS | pipelines.BATCHES | pipelines.ORDERING | {"Zip", "Cache"}
# After these, which elements there are depends on their order.
_BY_POSITION = pipelines.BATCHES | {"Take", "Skip", "Shard", "Zip", "TakeWhile", "Window"}
_BY_POSITION |= {"GroupByWindow", "Rebatch", "Scan"}


def replay(order: Stage, lengths: list[int]) -> None:
    """Brings the shuffles to where passes of so many elements would have left them."""
    if not _advance(order, len(lengths)):
        for length in lengths:
            iter(order.dataset.skip(length)).get_next_as_optional()


def skipped(
    stage: Stage, count: int, salt: int, skip_laps: Callable[[Stage, int], bool] | None = None
) -> Stage:
    """Returns the pipeline without its first `count` elements. It must be read next, and once.

    Args:
        salt: Changes the draws of a `map` that is not run for the skipped elements.
        skip_laps: Uses up the orders of so many laps of a stage, and tells whether it could.
    """
    if not count:
        return stage
    if stage.arguments is not None and (each := _inputs_per_element(stage)):
        inputs = [skipped(source, count * each, salt, skip_laps) for source in stage.inputs]
        return pipelines.redrawn(stage.rebuilt(inputs), salt)
    if stage.kind == "Skip" and stage.arguments is not None and int(stage["count"]) >= 0:
        return skipped(stage.inputs[0], count + int(stage["count"]), salt, skip_laps)
    if stage.kind == "Repeat" and stage.arguments is not None and int(stage["count"]) < 0:
        (lap,) = stage.inputs
        length = _length(lap, count + 1) if _has_one_length(lap) else 0
        if length and (skip_laps or _advance)(lap, count // length):
            count %= length
            stage = pipelines.rewritten(stage, lambda x, inputs: _redrawn(x, inputs, salt))
    for _ in range(count // WHOLE_PASS):
        stage = stage.then(lambda data: data.skip(WHOLE_PASS))
    return stage.then(lambda data: data.skip(count % WHOLE_PASS))


def skipped_for_sending(pipeline: Stage, count: int, salt: int) -> tuple[Stage, int]:
    """Skips `count` elements of an endless copy that another task will read.

    Returns:
        The pipeline, and the number of laps whose orders that task must use up by `start`.
    """
    parts = splitting.split(pipeline, divides=False)
    parts = parts if parts.is_batched else splitting.Split(pipeline)
    starts = 0

    def skip_laps(lap: Stage, laps: int) -> bool:
        nonlocal starts
        shuffles = _shuffles_started_by(lap)
        if not shuffles:
            return shuffles is not None
        if len(shuffles) == _count_shuffles(parts.order):
            starts = laps
        return starts == laps

    parts = dataclasses.replace(parts, order=skipped(parts.order, count, salt, skip_laps))
    return splitting.whole(parts, pipeline.spec, salt) if parts.maps else parts.order, starts


def replay_sent(pipeline: Stage, dataset: tf.data.Dataset, passes: int) -> None:
    """Brings the shuffles of a dataset, sent as a copy of `pipeline`, past so many whole passes."""
    shuffles = _shuffles_started_by(pipeline)
    if shuffles is not None and len(shuffles) == _count_shuffles(pipeline):
        start(dataset, passes)
        return
    for _ in range(passes):
        iter(dataset.skip(WHOLE_PASS)).get_next_as_optional()


def _count_shuffles(pipeline: Stage) -> int:
    return sum(map(pipelines.reshuffles, pipeline.walk()))


def start(dataset: tf.data.Dataset, times: int) -> None:
    """Starts the dataset so many times without reading it. Each uses up its shuffles' orders."""
    options = tf.data.Options()
    options.experimental_warm_start = False
    idle = untuned(dataset.with_options(options))
    for _ in range(times):
        iter(idle)


def endless_batch_stage(stage: Stage) -> Stage | None:
    """Returns the stage that cuts an endless run of rows into the pipeline's batches, if any."""
    if stage.arguments is None:
        return None
    if stage.kind in pipelines.MAPS | pipelines.PASSING:
        return endless_batch_stage(stage.inputs[0])
    return stage if stage.kind in pipelines.BATCHES and pipelines.never_ends(stage) else None


def without_first_rows(pipeline: Stage, count: int) -> Stage:
    """Returns the pipeline with so many rows skipped before its `endless_batch_stage`."""
    if not count:
        return pipeline
    batch = endless_batch_stage(pipeline)

    def change(stage: Stage, inputs: list[Stage]) -> Stage:
        if stage is batch:
            inputs = [inputs[0].then(lambda rows: rows.skip(count))]
        return stage.rebuilt(inputs)

    return pipelines.rewritten(pipeline, change)


def _redrawn(stage: Stage, inputs: list[Stage], salt: int) -> Stage:
    return stage if stage.kind == "Cache" else pipelines.redrawn(stage.rebuilt(inputs), salt)


def _inputs_per_element(stage: Stage) -> int | None:
    """Returns how many elements of its inputs make one of the stage's, if that is fixed."""
    if stage.kind in pipelines.BATCHES:
        return int(stage["batch_size"])
    if stage.kind == "Shard":
        return int(stage["num_shards"])
    if stage.kind in pipelines.MAPS and stage.functions["f"].draws_with_a_seed:
        return 1 if pipelines.never_ends(stage) else None  # Running it brings its draws back.
    return 1 if stage.kind in pipelines.MAPS | {"Prefetch", "Options", "Zip"} else None


def _advance(pipeline: Stage, starts: int) -> bool:
    """Uses up the orders of so many starts of the pipeline, if that can be done without reading."""
    shuffles = _shuffles_started_by(pipeline)
    if shuffles is None or not all(stage["generator"] for stage in shuffles):
        return False
    for stage in shuffles:
        stage["generator"].advance(starts)
    return True


def _shuffles_started_by(pipeline: Stage) -> list[Stage] | None:
    """Returns the stages that take a new order with each start, or None if reading starts more."""
    shuffles = []
    for stage, later in pipelines.with_later_kinds(pipeline):
        is_cached = "Cache" in later and not {"Take", "TakeWhile", "Zip"} & {*later}
        if pipelines.reshuffles(stage) and not is_cached:
            if not {*later} <= _STARTING_ONCE:
                return None
            shuffles.append(stage)
    return shuffles


def _has_one_length(lap: Stage) -> bool:
    """Tells whether each reading of the pipeline gives equally many elements."""
    for stage, later in pipelines.with_later_kinds(lap):
        if pipelines.reshuffles(stage):
            chooses = [place for place, kind in enumerate(later) if kind in _BY_POSITION]
            is_drawn = stage.kind != "Shuffle"
            if (chooses or is_drawn) and not {*later[0 if is_drawn else chooses[0] :]} <= _COUNTING:
                return False
    return True


def _length(lap: Stage, at_most: int) -> int:
    """Returns the number of the pipeline's elements, or `at_most` if it has more."""
    if (length := int(lap.dataset.cardinality())) >= 0:
        return length

    def apart(stage: Stage, inputs: list[Stage]) -> Stage:
        """Rebuilds the stage so that counting starts none of the pipeline's own shuffles."""
        if stage.kind == "Cache":
            return stage
        has_generator = "generator" in (stage.arguments or {})
        return stage.rebuilt(inputs, generator=None) if has_generator else stage.rebuilt(inputs)

    elements = pipelines.rewritten(lap, apart).dataset.take(at_most)
    return int(elements.reduce(tf.constant(0, tf.int64), lambda count, _: count + 1))
