"""The choices that decide a pipeline's order, and a copy of the pipeline that follows them.

The choices are JSON: each shuffle's seeds and earlier starts, each interleave's cycle, and a hash
of the order of each array. A worker adopts the chief's, and a resumed run its checkpoint's. Nobody
else reads the copy, so looking at the user's dataset changes nothing in it.
"""

import collections
import dataclasses
import functools
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils._compat import graph_contents
from strategy_utils._compat.datasets import JOB_SEED_MARK, Stage, data_arguments, seeds_of, stage_of
from strategy_utils._compat.tensorflow import do_not_convert
from strategy_utils.data import hashes, pipelines
from strategy_utils.data.descriptions import Description
from strategy_utils.data.shuffles import SeedGenerator

Choices = dict[str, dict[str, Any]]

_MOST_BYTES = 256 << 20  # Of a pipeline that is written as a graph, to count a shuffle's starts.
_CORES_AT_MOST = 4096

# For a user's shuffle: the generator that last stood in for its own, and its own starts by then.
_stand_ins: "weakref.WeakKeyDictionary[tf.data.Dataset, tuple[SeedGenerator, int]]" = (
    weakref.WeakKeyDictionary()
)
# For a user's cache: the choices with which it is filled, and the copy that holds them, if it
# is not the cache itself.
_caches: "weakref.WeakKeyDictionary[tf.data.Dataset, tuple[list[Any], Stage | None]]" = (
    weakref.WeakKeyDictionary()
)


def has_been_copied(pipeline: Stage) -> bool:
    """Tells whether an earlier call has read a copy, with whose orders the next one must go on."""
    return any(stage.dataset in _stand_ins or stage.dataset in _caches for stage in pipeline.walk())


class Ordering:
    """Holds the choices that decide one pipeline's order in one call, and makes copies by them."""

    def __init__(self, description: Description, is_for_training: bool) -> None:
        self._pipeline, self._description = description.pipeline, description
        self._later = dict(pipelines.with_later_kinds(self._pipeline))
        self._is_for_training = is_for_training
        self._chosen: dict[Stage, dict[str, Any]] = {}
        self._permutations: dict[Stage, np.ndarray] = {}
        self._users_starts: dict[Stage, int] = {}
        for stage in self._replaceable(self._pipeline):
            if stage not in self._chosen and (choice := self._choose(stage)):
                self._chosen[stage] = choice
            if stage.kind == "Cache":
                self._follow_cache(stage)
        counts = collections.Counter[str]()
        self._names = {}
        for stage in self._chosen:
            counts[stage.kind] += 1
            self._names[stage] = f"{stage.kind} {counts[stage.kind]}"

    def choices(self, last: Stage | None = None) -> Choices:
        """Returns the choices of the stages up to `last`, or of all."""
        stages = (last or self._pipeline).walk()
        return {self._names[x]: dict(self._chosen[x]) for x in stages if x in self._chosen}

    def adopt(self, wanted: Choices, applies: Callable[[Stage, tuple], bool] | None = None) -> None:
        """Takes those choices, as far as that is possible, for the stages to which it `applies`."""
        reseeded = []
        for stage, choice in self._chosen.items():
            other = wanted.get(self._names[stage], {})
            if applies and not applies(stage, self._later[stage]):
                continue
            if "seeds" in other and "seeds" in choice and not self._is_pinned(stage):
                reseeded.append((choice["seeds"][1], other["seeds"][1]))
                choice.update(seeds=other["seeds"], starts=other["starts"])
            if "cycle" in other and "cycle" in choice:
                choice["cycle"] = other["cycle"]
        for stage, choice in self._chosen.items():
            rows = wanted.get(self._names[stage], {}).get("rows")
            if self._is_for_training and rows not in (None, choice.get("rows", rows)):
                self._reorder_rows(stage, rows, reseeded)

    def copy(self, cache_names: Mapping[str, str], is_for_reading: bool = True) -> Stage:
        """Returns the pipeline in the chosen order, with no stage that is not deterministic.

        Args:
            cache_names: The files that stand for those of some caches.
            is_for_reading: False for a copy that is only looked at, or is sent to another task.
                Its shuffles have never been started, and later calls do not go on from it.
        """
        replaceable = set(self._replaceable(self._pipeline))

        def change(stage: Stage, inputs: list[Stage]) -> Stage:
            if stage not in replaceable:
                return dataclasses.replace(stage, arguments=None)
            if stage in self._permutations:
                return _permuted(stage, self._permutations[stage])
            if stage.kind == "Cache":
                return self._cache(stage, inputs, cache_names, is_for_reading)
            choice, changes = self._chosen.get(stage, {}), dict[str, Any]()
            if stage["deterministic"] == "false":
                changes["deterministic"] = "true"
            if "cycle" in choice and choice["cycle"] != _default_cycle_of(stage):
                changes["cycle_length"] = choice["cycle"]
                if stage["num_parallel_calls"] is not None:
                    changes["num_parallel_calls"] = min(
                        int(stage["num_parallel_calls"]), choice["cycle"]
                    )
            if "seeds" not in choice:
                return stage.rebuilt(inputs, **changes)
            seeded = {"seed": choice["seeds"][0], "seed2": choice["seeds"][1], "generator": None}
            if is_for_reading and (pipelines.reshuffles(stage) or stage.functions):
                seeded["generator"] = self._generator(stage)
            if not stage.functions:
                return stage.rebuilt(inputs, **seeded)
            return _seeded_inside(stage, inputs[0], seeded, changes)

        return pipelines.rewritten(self._pipeline, change)

    # Choosing.

    def _replaceable(self, stage: Stage) -> Iterator[Stage]:
        """Yields the stages that a copy may replace, from the sources on."""
        is_unknown = stage.inputs and stage.arguments is None
        is_hidden = seeds_of(stage.dataset) == [0, 0] and self._is_pinned(stage)
        is_frozen = stage.kind == "Cache" and any(map(self._is_pinned, stage.walk()))
        if not (is_unknown or is_hidden or is_frozen):
            for source in stage.inputs:
                yield from self._replaceable(source)
            yield stage

    def _is_pinned(self, stage: Stage) -> bool:
        """Tells whether the stage is a shuffle that must keep its one order.

        That order may decide what is held out, and the user may read the other part alone. After
        `predict`, the user reads the labels alone.
        """
        later = self._later[stage]
        has_one_order = "Cache" in later or not pipelines.reshuffles(stage)
        is_relied_on = pipelines.is_split_by(later) or (
            not self._is_for_training and seeds_of(stage.dataset) == [0, 0]
        )
        return stage.kind == "Shuffle" and has_one_order and is_relied_on

    def _choose(self, stage: Stage) -> dict[str, Any]:
        choice: dict[str, Any] = {}
        if (rows := self._description.rows(stage)) is not None:
            choice["rows"] = hashes.in_order(rows)
        if stage.kind in pipelines.INTERLEAVES and int(stage["cycle_length"]) == tf.data.AUTOTUNE:
            choice["cycle"] = _default_cycle_of(stage)
        if stage.kind == "Shuffle":
            choice["buffer"] = int(stage["buffer_size"])
        if seeds := seeds_of(stage.dataset):
            is_unseeded = seeds[0] == JOB_SEED_MARK and pipelines.reshuffles(stage)
            if is_unseeded or seeds == [0, 0]:
                return {**choice, "seeds": _new_seeds(), "starts": 0}
            return {**choice, "seeds": seeds, "starts": self._starts(stage, seeds)}
        if stage.kind in pipelines.INTERLEAVES | {"FlatMap"}:
            function = stage.functions["f"]
            values = map(graph_contents.value_of, function.constants(with_seeds=True))
            if "ShuffleDatasetV3" in function.op_types:
                choice["inner seeds"] = hash(tuple(self._description.of_tensors(list(values))))
            if function.with_seed_argument():
                choice.update(seeds=_new_seeds(), starts=0)
        return choice

    def _starts(self, stage: Stage, seeds: list[int]) -> int:
        """Returns how often a seeded shuffle would have been started under stock Keras."""
        if not pipelines.reshuffles(stage):
            return 0
        self._users_starts[stage] = starts = _users_starts(stage, seeds)
        if stage.dataset not in _stand_ins:
            return starts - 1
        generator, earlier = _stand_ins[stage.dataset]
        copy_starts = generator.count_starts() if generator.seeds == seeds else 0
        return copy_starts + max(0, starts - 1 - earlier)

    def _follow_cache(self, cache: Stage) -> None:
        """Takes the choices with which a cache was filled, since it keeps that order."""
        before = [stage for stage in cache.walk() if stage in self._chosen]
        seeded = [stage for stage in before if stage in self._users_starts]
        if cache.dataset in _caches:
            for stage, choice in zip(before, _caches[cache.dataset][0], strict=False):
                self._chosen[stage].update(
                    {x: choice[x] for x in ("seeds", "starts") if x in choice}
                )
        elif seeded and self._chosen[seeded[-1]]["starts"]:
            iter(cache.dataset)  # One that is filled starts nothing.
            starts = _users_starts(seeded[-1], self._chosen[seeded[-1]]["seeds"])
            if starts == self._users_starts[seeded[-1]] + 1:
                for stage in seeded:
                    self._chosen[stage]["starts"] = max(0, self._chosen[stage]["starts"] - 1)
                if all(x in seeded for x in before if "seeds" in self._chosen[x]):
                    _caches[cache.dataset] = [dict(self._chosen[x]) for x in before], None

    def _reorder_rows(self, stage: Stage, wanted: int, reseeded: list[tuple[int, int]]) -> None:
        """Finds the permutation that gives a stage's rows the order whose hash is `wanted`.

        Keras's readers permute their rows with the seed that they give `shuffle`, and draw that
        seed anew in each run. The hash shows whether this stage's rows were permuted so.
        """
        rows = self._description.rows(stage)
        assert rows is not None
        for seeds in reseeded:
            now, then = (np.random.RandomState(x % 2**32).permutation(len(rows)) for x in seeds)
            permutation = np.argsort(now)[then]
            is_kept = not pipelines.is_split_by(self._later[stage])
            if is_kept and hashes.in_order(rows[permutation]) == wanted:
                self._permutations[stage], self._chosen[stage]["rows"] = permutation, wanted

    # Copying.

    def _generator(self, stage: Stage) -> SeedGenerator:
        generator = SeedGenerator(self._chosen[stage]["seeds"])
        generator.advance(self._chosen[stage]["starts"])
        if stage in self._users_starts:
            _stand_ins[stage.dataset] = generator, self._users_starts[stage]
        return generator

    def _cache(
        self, stage: Stage, inputs: list[Stage], names: Mapping[str, str], is_kept: bool
    ) -> Stage:
        if name := stage["filename"].numpy().decode():
            changes = {"filename": tf.constant(names[name])} if name in names else {}
            return stage.rebuilt(inputs, **changes)
        if not is_kept or tuple(inputs) == stage.inputs:
            return stage.rebuilt(inputs)
        choices = [dict(self._chosen[x]) for x in stage.walk() if x in self._chosen]
        earlier, copy = _caches.get(stage.dataset, (None, None))
        if earlier != choices or (copy and not _is_filled(copy)):
            _caches[stage.dataset] = choices, (copy := stage.rebuilt(inputs))
        return copy or dataclasses.replace(stage, inputs=tuple(inputs))


def _is_filled(cache: Stage) -> bool:
    """Tells whether a copy's cache has kept an order. Until then, each reading takes another."""
    for generator in filter(None, (stage["generator"] for stage in cache.walk())):
        before = generator.count_starts()
        iter(cache.dataset)
        if generator.count_starts() != before + 1:
            return False
    return True


def _new_seeds() -> list[int]:
    return [JOB_SEED_MARK, secrets.randbits(56)]


def _users_starts(stage: Stage, seeds: list[int]) -> int:
    """Returns how often a user's shuffle has been started, or 1 if that cannot be counted.

    Counting is itself a start, and is included.
    """
    held = [part for x in stage.walk() for part in data_arguments(x.dataset).get("tensors", [])]
    size = sum(part.shape.num_elements() * part.dtype.size for part in held)
    generator = SeedGenerator.of(stage, seeds) if size <= _MOST_BYTES else None
    return generator.count_starts() + 1 if generator else 1


def _default_cycle_of(stage: Stage) -> int:
    calls = stage["num_parallel_calls"]
    return _default_cycle(None if calls is None else int(calls))


@functools.cache
def _default_cycle(parallel_calls: int | None) -> int:
    """Returns the cycle that `interleave` takes on this machine, which depends on its cores."""
    twice = do_not_convert(lambda number: tf.data.Dataset.from_tensors(number).repeat(2))
    numbers = tf.data.Dataset.range(_CORES_AT_MOST)
    order = numbers.interleave(twice, num_parallel_calls=parallel_calls)
    return next(place for place, number in enumerate(order) if place and not number)


def _permuted(stage: Stage, permutation: np.ndarray) -> Stage:
    with tf.device("/device:CPU:0"):
        parts = tuple(tf.gather(x, permutation) for x in data_arguments(stage.dataset)["tensors"])
        is_sliced = stage.kind == "TensorSlice"
        make = tf.data.Dataset.from_tensor_slices if is_sliced else tf.data.Dataset.from_tensors
        return stage_of(make(parts)).typed(stage.spec)


def _seeded_inside(
    stage: Stage, source: Stage, seeded: dict[str, Any], changes: dict[str, Any]
) -> Stage:
    """Returns a `flat_map` or `interleave` whose unseeded shuffles get a seed with each element."""
    seeds = stage_of(tf.data.Dataset.random(1, rerandomize_each_iteration=True)).rebuilt(**seeded)
    known = {id(seeds.dataset): seeds, id(source.dataset): source}
    pairs = stage_of(tf.data.Dataset.zip((seeds.dataset, source.dataset)), known)
    function = stage.functions["f"].with_seed_argument()
    assert function is not None
    return stage.rebuilt([pairs], functions={"f": function}, **changes)
