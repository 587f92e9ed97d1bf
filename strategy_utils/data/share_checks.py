"""Comparing the pipelines that an input function has made, before any of them is read."""

import collections
import warnings
from typing import Any

from strategy_utils._compat.datasets import Stage
from strategy_utils.data import comparing, hashes, pipelines, samples
from strategy_utils.data.datasets import DatasetSource
from strategy_utils.data.samples import Sample
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job

Summary = dict[str, Any]

SHARD = "dataset.shard(context.num_input_pipelines, context.input_pipeline_id)"


def gather_shares(job: Job, values: list[Any]) -> list[Any]:
    """Returns a value for every share of the job, from those for this task's shares."""
    everyones = job.communicator.all_gather_object("comparing shares", values)
    return [value for task in everyones for value in task]


def summary_of(share: DatasetSource) -> Summary:
    """Returns what `compare` needs to know of one share, as JSON."""
    description, pipeline = share.description, share.pipeline
    shards: list[Summary] = [
        {
            "place": [int(stage["num_shards"]), int(stage["index"])],
            "data": description.layout(stage.inputs[0]),
            "order": hashes.short(share.ordering.choices(stage.inputs[0])),
        }
        for stage in pipeline.walk()
        if stage.kind == "Shard"
    ]
    summary = {"shards": shards, "splits": description.splits(), "tables": description.tables()}
    if any(map(pipelines.is_opaque, pipeline.walk())):
        return {**summary, "whole": None}
    is_sharded = any(shard["place"][0] > 1 for shard in shards)
    loaded = [] if is_sharded else [Sample.of(x).parts for x in _unshuffled_loaders(pipeline)]
    is_known = not any(None in parts for parts in loaded)
    return {**summary, "whole": hashes.short([description.stages(), loaded]) if is_known else None}


def compare(shares: list[Summary], is_sampled: bool) -> bool:
    """Refuses shares that overlap or leave examples out. Tells whether `shard` divides them.

    `is_sampled`: whether each worker may go through all of the data, at its own pace and for ever.
    """
    comparing.require_same_splits([share["splits"] for share in shares], "worker {}".format)
    _require_same_tables([share["tables"] for share in shares])
    dividing = dividing_shards(shares)
    for place in dividing:
        _require_whole([share["shards"][place] for share in shares])
    if shares[0]["whole"] and len({share["whole"] for share in shares}) == 1:
        message = (
            "The input function gives every worker the same data, so each example would be used "
            f"{len(shares)} times. Give each its own share: {SHARD}. Or pass the dataset itself."
        )
        if not is_sampled:
            raise UsageError(message)
        warnings.warn(message, stacklevel=2)
    return bool(dividing)


def dividing_shards(shares: list[Summary]) -> list[int]:
    """Returns the places, among a pipeline's `shard` stages, of those that differ by worker."""
    stages = zip(*(share["shards"] for share in shares), strict=False)
    return [
        place
        for place, shards in enumerate(stages)
        if len({tuple(shard["place"]) for shard in shards}) > 1
    ]


def cause_of_order(stage: Stage) -> Stage | None:
    """Returns the stage whose elements show the order of this one's, unless that is known."""
    if pipelines.is_steady(stage):
        return None
    is_passed_on = len(stage.inputs) == 1 and stage.arguments is not None
    is_passed_on = is_passed_on and not pipelines.is_unsteady(stage) and stage.kind != "Cache"
    return cause_of_order(stage.inputs[0]) if is_passed_on else stage


def other_orders(cause: str) -> UsageError:
    return UsageError(
        f"The input function's data enters `shard` in another order on each worker: {cause}. Some "
        "examples would be used twice and others never. Shard first, or give whatever makes that "
        "order one seed on every worker. `shuffle` itself needs none."
    )


def _require_whole(shards: list[dict[str, Any]]) -> None:
    """Workers that share a machine's files may divide those, so each kind of data counts alone."""
    by_data = collections.defaultdict(list)
    for shard in shards:
        by_data[shard["data"]].append(shard)
    for group in by_data.values():
        places = sorted(shard["place"] for shard in group)
        if places != [[len(group), index] for index in range(len(group))]:
            taken = ", ".join(f"{index} of {count}" for count, index in places)
            raise UsageError(
                f"The input function's shards do not make up its data: the workers that have the "
                f"same data before `shard` take the shards {taken}. Give every worker the same "
                f"data, and end it with {SHARD}. A worker's own data needs no `shard`."
            )
        if len({shard["order"] for shard in group}) > 1:
            raise other_orders("its rows, or the seeds inside a function, differ")


def _require_same_tables(tables: list[list[int]]) -> None:
    if len({tuple(each) for each in tables if each}) > 1:
        raise UsageError(
            "The tasks differ in a vocabulary that the input function uses, so one word would have "
            "two ids. Adapt it on all of the data, outside the function. A set of strings has "
            "another order in each process: use sorted(words)."
        )


def _unshuffled_loaders(pipeline: Stage) -> list[Stage]:
    def unshuffled(stage: Stage, inputs: list[Stage]) -> Stage:
        return inputs[0] if stage.kind == "Shuffle" else stage.rebuilt(inputs)

    loaders = samples.loaders_in(pipeline)
    return [pipelines.rewritten(stage, unshuffled) for stage in loaders]
