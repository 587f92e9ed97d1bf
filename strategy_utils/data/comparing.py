"""Comparing the workers' pipelines, each of which should hold all of the data."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from strategy_utils._compat.dataset_functions import PYTHON_OPS
from strategy_utils._compat.datasets import Stage
from strategy_utils.data import batches, hashes, pipelines, samples
from strategy_utils.data.descriptions import Description
from strategy_utils.data.ordering import Ordering
from strategy_utils.data.samples import Sample
from strategy_utils.errors import UsageError
from strategy_utils.runtime.jobs import Job

_ONE_SEED = (
    " If it is the same data, let that code draw from NumPy's global generator, or give its own "
    "generator one seed on every worker. Draw nothing on one worker alone before the data is made."
)


def different_data(what: str, advice: str = "") -> UsageError:
    return UsageError(
        f"The workers do not agree on the data: {what}, so examples would be dropped. Give every "
        "worker all of the data, with its rows and columns in one order, and do not shard it: "
        "each takes its own rows of every batch. To let each read a shard, pass an input "
        "function: lambda context: dataset.shard(context.num_input_pipelines, "
        f"context.input_pipeline_id).batch(per_replica_batch_size).{advice}"
    )


def different_python(tasks: str) -> UsageError:
    return different_data(f"the Python code of {tasks} made different batches", _ONE_SEED)


def require_same_splits(splits: Sequence[dict[str, str]], name_of: Callable[[int], str]) -> None:
    """Refuses workers that split the same data in different ways. `splits` has each worker's."""
    for rank, theirs in enumerate(splits):
        if any(splits[0].get(data, order) != order for data, order in theirs.items()):
            raise UsageError(
                f"The workers do not agree on the data: {name_of(0)} and {name_of(rank)} have it "
                "in different orders before `take` or `skip`, so the rows that one holds out are "
                "another's training rows. Give the shuffle that makes this order one seed on every "
                "worker, and make it while the global seed is the same on all, since that counts "
                "too. An input function should divide its data with `shard`."
            )


def cache_files(pipeline: Stage) -> list[str]:
    """Returns the name of each cache that is kept in files."""
    names = (x["filename"].numpy().decode() for x in pipeline.walk() if x["filename"] is not None)
    return list(filter(None, names))


class Comparison:
    """Compares one pipeline with the other tasks' pipelines. Every task makes each call."""

    def __init__(self, job: Job, description: Description, ordering: Ordering) -> None:
        self._job, self._description, self._ordering = job, description, ordering
        self._gather = functools.partial(job.communicator.all_gather_object, "comparing data")

    def take_chiefs_order(self) -> None:
        local = [self._ordering.choices(), self._description.splits()]
        choices, splits = zip(*self._gather(local), strict=True)
        require_same_splits(splits, self._job.context.name)
        self._ordering.adopt(choices[0])

    def cache_names(self) -> dict[str, str]:
        """Returns this task's file for each cache that a task before it may write.

        On a shared disk only one task can write a cache, though all can read one that is whole.
        """
        names, rank = cache_files(self._description.pipeline), self._job.context.rank
        unwritten = [name for name in names if not tf.io.gfile.exists(f"{name}.index")]
        taken = {name for earlier in self._gather(names)[:rank] for name in earlier}
        return {name: f"{name}.worker-{rank}" for name in unwritten if name in taken}

    def are_same(self, maps: list[Stage]) -> bool:
        """Tells whether all have the same stages, order and files, and load the same by `maps`."""
        description = self._description
        loaded = [Sample.of(x) for x in maps if "ReadFile" in x.functions["f"].op_types]
        facts = [description.stages(), description.tables(), self._ordering.choices(), loaded]
        return len(set(self._gather(hashes.short(facts)))) == 1

    def have_one_folder(self) -> bool:
        """Tells whether all have their files under the same paths."""
        folders = [files.folder for files in self._description.files()]
        return len(set(self._gather(repr(folders)))) == 1

    def require_same_loading(self, copy: Stage, tasks: str) -> None:
        """Refuses equal pipelines whose batches differ, unless chance can be the cause.

        A function may load anything, so equal names prove nothing by themselves.
        """
        is_chance = not pipelines.is_steady(copy) or any(
            function.draws or function.other_state - PYTHON_OPS
            for function in pipelines.functions_in(copy)
        )
        is_chance |= len(set(self._gather(repr(self._ordering.choices())))) > 1
        for stage in samples.loaders_in(copy):
            given, made = (self._everyones_sample(x) for x in (stage.inputs[0], stage))
            if samples.differ(made) and not samples.differ(given):
                raise different_data(f"a `map` of {tasks} loads different data for the same names")
            has_own_generator = any(None in sample.parts for sample in made)
            takes_names = any(x.dtype == tf.string for x in batches.leaves(stage.inputs[0].spec))
            is_unchecked = has_own_generator or samples.differ(given)
            if any(self._gather(is_unchecked and takes_names and not self._description.files())):
                raise different_python(tasks)
            is_chance |= has_own_generator or any(sample.python_draws for sample in made)
        if not any(self._gather(is_chance)):
            runs_python = pipelines.runs_python(copy)
            raise (
                different_python(tasks)
                if runs_python
                else different_data(f"{tasks} read different batches")
            )

    def _everyones_sample(self, stage: Stage) -> list[Sample]:
        return [Sample(*each) for each in self._gather(Sample.of(stage))]
