"""What an input function returns: a share of the data for each input pipeline."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat.datasets import Stage
from strategy_utils._compat.types import DataIterator
from strategy_utils.data import batches, comparing, overlap, pipelines, share_checks
from strategy_utils.data.datasets import DatasetSource, salt_of
from strategy_utils.data.fingerprints import Fingerprint
from strategy_utils.data.order_logs import OrderLog
from strategy_utils.data.sources import Beginning, Source
from strategy_utils.runtime.global_generators import generators_of
from strategy_utils.runtime.jobs import Job


class OwnShares(Source):
    """Holds this task's share of the data, or under parameter server each worker's.

    Attributes:
        is_sent: Whether other tasks read them, so that `copy_of` is used in place of `open`.
    """

    per_replica = decodes = True

    def __init__(
        self, shares: Sequence[Source], contexts: Sequence[tf.distribute.InputContext], trained: int
    ) -> None:
        """Reads nothing yet. `trained`, the model's steps so far, makes each `fit` draw anew."""
        self.shares, self.is_sent, self._trained = shares, False, trained
        self._first = shares[0]
        self._count = contexts[0].num_input_pipelines
        self._replicas = (
            contexts[0].num_replicas_in_sync // self._count
        )  # Those that read one share.
        self._numbers = {id(x): c.input_pipeline_id for x, c in zip(shares, contexts, strict=True)}
        self._datasets = [share for share in shares if isinstance(share, DatasetSource)]
        self.pipeline, self.spec = self._first.pipeline, self._first.spec
        self.endless = any(share.endless for share in shares)
        self.is_indexed = self._first.is_indexed
        self._shared_caches: set[str] = set()
        self._orders: dict[int, dict[str, OrderLog]] = {}
        self._rows: overlap.RowLog | None = None

    def prepare(self, job: Job, beginning: Beginning) -> bool:
        self._job, self.seed = job, beginning.seed
        stored = beginning.state or [None] * len(self.shares)
        is_in_order = len(stored) == len(self.shares)
        for share, state in zip(
            self.shares, itertools.chain(stored, itertools.repeat(None)), strict=False
        ):
            share.is_for_training = self.is_for_training
            if not isinstance(share, DatasetSource) or (self._count == 1 and not self.is_sent):
                is_in_order &= share.prepare(job, beginning._replace(state=state, replicas=None))
            else:
                is_in_order &= share.adopt(state)
        if self._count > 1:
            self._compare()
            for share in self._datasets:
                share.read(self.copy_of(share), beginning.steps)
            self._has_orders = any(self._gather([any(self._orders.values())]))
        self.is_steady = all(share.is_steady for share in self.shares)
        self.check(is_new_pass=True)
        return is_in_order

    def reseed(self, seed: int) -> None:
        self.seed = seed
        for share in self.shares:
            share.reseed(seed)

    def state(self) -> Any:
        return [share.state() for share in self.shares]

    # The shares of all workers.

    def _gather(self, values: list[Any]) -> list[Any]:
        return share_checks.gather_shares(self._job, values)

    def _compare(self) -> None:
        """Gives the shares one order wherever they divide it, and refuses those that do not fit."""
        chiefs = self._gather([share.ordering.choices() for share in self._datasets[:1]])
        for share in self._datasets:
            share.ordering.adopt(chiefs[0], _is_before_dividing)
        summaries = self._gather([share_checks.summary_of(share) for share in self._datasets])
        is_sampled = self.is_sent and self.endless
        are_datasets = len(summaries) == self._count
        is_sharded = are_datasets and share_checks.compare(summaries, is_sampled)
        self._dividing = share_checks.dividing_shards(summaries)
        names = self._gather([comparing.cache_files(share.pipeline) for share in self._datasets])
        names = [name for each in names for name in set(each)]
        self._shared_caches = {name for name in names if names.count(name) > 1}
        in_python = [x for share in self._datasets for x in self._before_shards(share.pipeline)]
        self._reads_alike = any(self._gather([any(map(pipelines.runs_python, in_python))]))
        descriptions = [share.description for share in self._datasets]
        if is_sharded or is_sampled:
            return
        if not (are_datasets and overlap.compare_arrays(self._job, descriptions)):
            limit = self.steps and self.steps * self._replicas
            self._rows = overlap.RowLog(self._job, list(self._numbers.values()), limit)

    def _before_shards(self, pipeline: Stage) -> list[Stage]:
        shards = [stage for stage in pipeline.walk() if stage.kind == "Shard"]
        return [x.inputs[0] for place, x in enumerate(shards) if place in self._dividing]

    def copy_of(self, share: DatasetSource) -> Stage:
        """Returns a new copy of a share, with its own draws and its own files for caches."""
        number = self._numbers[id(share)]
        names = {name: f"{name}.share-{number}-of-{self._count}" for name in self._shared_caches}
        copy = share.ordering.copy(names, is_for_reading=not self.is_sent)
        if self._count == 1:
            return copy
        entering = zip(self._before_shards(share.pipeline), self._before_shards(copy), strict=True)
        watched = {
            cause: share.description.layout(original)
            for original, copied in entering
            if (cause := share_checks.cause_of_order(copied))
        }
        self._orders[number] = logs = dict[str, OrderLog]()
        common = {stage for last in self._before_shards(copy) for stage in last.walk()}

        def change(stage: Stage, inputs: list[Stage]) -> Stage:
            changed = stage.rebuilt(inputs)
            if number and stage not in common and _draws_alike(stage):
                changed = pipelines.redrawn(changed, salt_of(number, self._trained))
            return (
                logs.setdefault(watched[stage], OrderLog()).tap(changed)
                if stage in watched
                else changed
            )

        copy = pipelines.rewritten(copy, change)
        if set(watched.values()) - set(logs):
            raise share_checks.other_orders("a later stage keeps that order from being compared")
        return copy

    def check(self, is_new_pass: bool) -> None:
        if self._count == 1:
            return
        if self._reads_alike and is_new_pass:
            generators_of(self._job).take_chiefs()
        if self._has_orders:
            OrderLog.compare(list(self._orders.values()), self._gather)
        if self._rows:
            self._rows.compare_first()

    # Reading. With several shares, this is the first one's.

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        return self.logged(self._numbers[id(self._first)], self._first.open(index, skip))

    def logged(self, number: int, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns a share's dataset, whose rows are compared with the others' if that is due."""
        return self._rows.tap(number, dataset) if self._rows else dataset

    def close(self) -> None:
        self.check(is_new_pass=False)
        self._compare_rows()
        self._forget_orders()
        for share in self.shares:
            share.close()

    def pause(self) -> None:
        self._compare_rows()
        for share in self.shares:
            share.pause()

    def _compare_rows(self) -> None:
        if self._rows and self._rows.compare_all():
            self._rows = None

    def _forget_orders(self) -> None:
        """Clears the logs of orders, since workers may have read ahead by different amounts."""
        for logs in self._orders.values():
            for log in logs.values():
                log.clear()

    def replay(self, lengths: list[int]) -> None:
        self._first.replay(lengths)
        self._forget_orders()

    def show(self) -> tuple[Any, list[batches.Batch]] | None:
        return self._first.show()

    def restored(self) -> DataIterator | None:
        return self._first.restored()

    def may_repeat(self) -> bool:
        return any(share.may_repeat() for share in self.shares)

    def runs_python(self) -> bool:
        return any(share.runs_python() for share in self.shares)

    def fingerprint(self) -> Fingerprint | None:
        """Returns the first share's fingerprint, which depends on the number of shares."""
        if isinstance(self._first, DatasetSource):
            return self._first.fingerprint(self._count)
        fingerprint = self._first.fingerprint()
        return fingerprint and dataclasses.replace(fingerprint, scope=f"{self._count} shares")

    def order(self) -> Any:
        return ["dataset", None]


def _is_before_dividing(stage: Stage, later: tuple[str, ...]) -> bool:
    """Tells whether workers may take their shares by the positions that this stage decides."""
    may_divide = {"Shard", "Filter"} & {*later} or pipelines.is_split_by(later)
    return "Shard" in later or (bool(may_divide) and "Shard" not in pipelines.kinds_in(stage))


def _draws_alike(stage: Stage) -> bool:
    """Tells whether the workers' copies of the stage may draw the same numbers."""
    return any(f.generators or f.draws_with_a_seed for f in stage.functions.values())
