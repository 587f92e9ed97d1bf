"""A `tf.data.Dataset` as a source.

Where several tasks read it, or a checkpoint must find its place, a copy is read whose order is
known: see `ordering`. If it can be split, each task then maps only its rows: see `splitting`.
"""

import dataclasses
import functools
import secrets
import zlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategy_utils._compat.datasets import Stage, stage_of
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils._compat.types import DataIterator
from strategy_utils.data import batches, format3, hashes, ordering, pipelines, skipping, splitting
from strategy_utils.data.comparing import Comparison
from strategy_utils.data.descriptions import Description
from strategy_utils.data.fingerprints import Fingerprint
from strategy_utils.data.sources import Beginning, LocalReplicas, Randomness, Source
from strategy_utils.runtime.jobs import Job


class DatasetSource(Source):
    """Reads a `tf.data.Dataset` of batches.

    Attributes:
        copy: The pipeline that is read.
    """

    decodes = True
    pipeline: Stage

    def __init__(
        self,
        dataset: tf.data.Dataset,
        finish: Callable[..., batches.Batch] | None = None,
        begin_pass: Callable[[int], None] = lambda index: None,
    ) -> None:
        """Reads nothing yet.

        Args:
            finish: A last `map`, which treats each row by itself.
            begin_pass: Is told the number of each pass, before that is opened.
        """
        self.pipeline = self.copy = stage_of(dataset)
        self.description = Description(self.pipeline)
        self._finish, self._begin_pass = finish, begin_pass
        self._whole = self.pipeline.then(self.finished)
        self.spec = self._whole.spec
        count = int(dataset.cardinality())
        self.length = count if count >= 0 else None
        self.endless = pipelines.never_ends(self.pipeline)
        self._local_replicas, self._has_one_folder = LocalReplicas(), True
        self._is_copied, self._steps_before, self._skipped_rows = False, 0, 0
        self._restored: DataIterator | None = None
        self._pass: tf.data.Dataset | None = None

    @functools.cached_property
    def ordering(self) -> ordering.Ordering:
        return ordering.Ordering(self.description, self.is_for_training)

    def prepare(self, job: Job, beginning: Beginning) -> bool:
        is_alone = job.context.size == 1
        if is_alone and not (beginning.is_saved or ordering.has_been_copied(self.pipeline)):
            return True
        is_in_order, cache_names = self.adopt(beginning.state), {}
        if not is_alone:
            self._comparison = Comparison(job, self.description, self.ordering)
            self._comparison.take_chiefs_order()
            cache_names = self._comparison.cache_names()
        self.read(self.ordering.copy(cache_names), beginning.steps)
        if not is_alone:
            obstacles = job.communicator.all_gather_object(
                "reading data", self._obstacle(beginning)
            )
            self.obstacle = next(filter(None, obstacles), None) or self._difference()
            if beginning.replicas and not self.obstacle:
                self._local_replicas, self.is_split = beginning.replicas, True
                self._has_one_folder = self._comparison.have_one_folder()
                self.obstacle = self._undivided_stage
        return is_in_order

    def state(self) -> Any:
        if self._restored is not None:
            return {"choices": {}}  # Nothing can bring this pass's order back a second time.
        layout = self.description.layout(self.pipeline)
        skipped = {"skipped rows": self._skipped_rows} if self._skipped_rows else {}
        return {"layout": layout, "choices": self.ordering.choices(), **skipped}

    def adopt(self, state: Any) -> bool:
        """Takes the order that `state` describes, and tells whether that was possible."""
        self._restored, self._skipped_rows = None, 0
        if state is None:
            return True
        if "choices" in state:
            self.skip_rows(state.get("skipped rows", 0))
            self.ordering.adopt(state["choices"])
            return state == self.state()
        if state["seeds"] not in (None, format3.shuffle_seeds(self.pipeline)):
            return False
        if state["is_within_pass"] and format3.needs_iterator(self.pipeline):
            self._restored = format3.restored(self._whole, state["iterator"])
            return self._restored is not None
        return True

    def read(self, copy: Stage, steps_before: int) -> None:
        """Makes this copy of the pipeline the one that is read, in a run that has so many steps."""
        self.copy, self.is_steady, self._steps_before = (
            copy,
            pipelines.is_steady(copy),
            steps_before,
        )
        self._is_copied, self.is_split, self._pass = True, False, None
        if steps_before and self.is_steady:
            self.copy = pipelines.rewritten(copy, self._with_new_generators)

    def batches_span_laps(self) -> bool:
        return skipping.endless_batch_stage(self.pipeline) is not None

    def skip_rows(self, count: int) -> None:
        if count and self.batches_span_laps():
            self._skipped_rows += count

    def _with_new_generators(self, stage: Stage, inputs: list[Stage]) -> Stage:
        """Reseeds a stage's random layers, which would repeat the first epoch's draws."""
        if stage.kind == "Cache":
            return stage
        has_generators = any(function.generators for function in stage.functions.values())
        stage = stage.rebuilt(inputs)
        return pipelines.redrawn(stage, salt_of(self._steps_before)) if has_generators else stage

    # Dividing.

    def _obstacle(self, beginning: Beginning) -> str | None:
        """Returns what keeps this task from mapping only its own rows."""
        if not beginning.replicas:
            return "each step needs the whole batch"
        if self._restored is not None:
            return "the pass goes on from an older checkpoint"
        parts = splitting.split(self.copy, divides=True)
        is_divided = parts.maps and parts.is_batched
        stages = [x for x in parts.order.walk() if pipelines.is_unsteady(x) or pipelines.varies(x)]
        if stage := parts.end if parts.end and not is_divided else next(reversed(stages), None):
            return self._in_the_way(stage)
        if not is_divided:
            return "it has no `map` and `batch` to divide"
        varying = [x for x in batches.leaves(self.spec) if not x.shape[1:].is_fully_defined()]
        if parts.batch and any(isinstance(part, tf.SparseTensorSpec) for part in varying):
            return "its sparse tensors have no fixed width"
        if parts.batch and parts.batch.kind == "PaddedBatch" and self._finish:
            return "class_weight follows `padded_batch`"
        self._maps = parts.maps
        self._undivided_stage = self._in_the_way(parts.end) if parts.end else None
        return None

    def _in_the_way(self, stage: Stage) -> str:
        return f"{pipelines.name_of(stage, self.copy)} is in the way"

    def _difference(self) -> str | None:
        is_same = self._comparison.are_same(self._maps)
        return None if is_same else "the workers' pipelines differ in their stages, order or files"

    # Reading.

    def open(self, index: int, skip: int) -> tf.data.Dataset:
        self._begin_pass(index)
        copy = skipping.without_first_rows(self.copy, self._skipped_rows)
        if skip and self._is_copied and self.is_steady:
            parts = splitting.split(copy, divides=self.is_split)
            parts = parts if parts.is_batched else splitting.Split(copy)
            order = skipping.skipped(parts.order, skip, salt_of(self._steps_before))
            return self._dataset(dataclasses.replace(parts, order=order))
        if self._pass is None:
            parts = splitting.split(copy, True) if self.is_split else splitting.Split(copy)
            self._pass = self._dataset(parts)
        return self._pass.skip(skip) if skip else self._pass

    def _dataset(self, parts: splitting.Split) -> tf.data.Dataset:
        """Returns a split's dataset. Its maps get new seeds, since no run would repeat them."""
        spec, salt, finish = self.pipeline.spec, 1 + secrets.randbits(30), self._finish
        if self.is_split:
            stage = splitting.joined(parts, self._local_replicas, spec, salt, self._has_one_folder)
            finish_rows = do_not_convert(lambda info, rows: (info, finish(*batches.unpack(rows))))  # type: ignore[misc]
            dataset = stage.dataset.map(finish_rows) if finish else stage.dataset
        else:
            stage = splitting.whole(parts, spec, salt) if parts.maps else parts.order
            dataset = self.finished(stage.dataset)
        self._stage = stage  # It holds the functions and variables that the dataset uses.
        if not self._is_copied:
            return dataset
        options = tf.data.Options()
        options.deterministic = True
        return dataset.with_options(options)

    def finished(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the batches of a copy after the last `map`."""
        return dataset.map(do_not_convert(self._finish)) if self._finish else dataset

    def restored(self) -> DataIterator | None:
        return self._restored

    def close(self) -> None:
        if self._restored is not None:
            self._restored = None
            self.replay([skipping.WHOLE_PASS])

    def replay(self, lengths: list[int]) -> None:
        if lengths and self.is_steady:
            skipping.replay(splitting.split(self.copy, divides=False).order, lengths)
            return
        for index, length in enumerate(lengths):
            iter(self.open(index, length)).get_next_as_optional()

    # Describing.

    def may_repeat(self) -> bool:
        is_generated = self.length is None and self.randomness().is_opaque
        return is_generated or self.endless or "Repeat" in pipelines.kinds_in(self.pipeline)

    def runs_python(self) -> bool:
        return pipelines.runs_python(self.pipeline)

    def fingerprint(self, shares: int | None = None) -> Fingerprint | None:
        """Returns the dataset's fingerprint. With `shares`, it is one of so many."""
        # Its functions are traced to other ops by another release.
        scope = f"TensorFlow {tf.__version__}, {f'{shares} shares' if shares else 'whole'}"
        description = Description(self._whole) if self._finish else self.description
        older_code = functools.partial(format3.code_of, description)
        fingerprint = description.fingerprint(scope)
        return fingerprint and dataclasses.replace(
            fingerprint, as_format_3=lambda: description.fingerprint(scope, older_code)
        )

    def order(self) -> Any:
        return ["dataset", self.length]

    def randomness(self) -> Randomness:
        stages = list(self.copy.walk())
        is_opaque = any(map(pipelines.is_opaque, self.pipeline.walk()))
        is_random = is_opaque or any(
            pipelines.varies(x) or pipelines.is_unsteady(x) for x in stages
        )
        return Randomness(is_random, is_opaque)

    def describe(self) -> dict[str, str]:
        return {**self.description.stages(), "a vocabulary": repr(self.description.tables())}

    def require_same_loading(self, tasks: str) -> None:
        self._comparison.require_same_loading(self.copy, tasks)

    def examples_hash(self) -> int | None:
        """Reads the last opaque stage once more, and hashes its examples in any order."""
        if self.endless or (self.length is None and self.steps):
            return None
        stages = pipelines.with_later_kinds(self.pipeline)
        stage, later = [pair for pair in stages if pipelines.is_opaque(pair[0])][-1]
        may_not_end = {"Take", "TakeWhile", "Zip", "Concatenate", "DirectedInterleave"} & {*later}
        if may_not_end or isinstance(stage.spec, tf.data.DatasetSpec):
            return None
        if pipelines.BATCHES & {*later} and "Unbatch" not in later:
            return sum(map(hashes.of_values, stage.dataset)) % 2**64
        return hashes.of_examples(stage.dataset)


def salt_of(*numbers: int) -> int:
    """Returns what changes a `map`'s draws. It is the same in every process, and never zero."""
    return 1 + zlib.crc32(repr(numbers).encode()) % 2**30
