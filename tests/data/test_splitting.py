"""Copying and splitting pipelines, in one process. The reference is the pipeline itself."""

import random

import numpy as np
import pytest
import tensorflow as tf

from strategy_utils._compat.datasets import stage_of
from strategy_utils.data import batches, splitting
from strategy_utils.data.cursor import Cursor
from strategy_utils.data.datasets import DatasetSource
from strategy_utils.data.places import Place
from strategy_utils.data.sources import Beginning, LocalReplicas
from strategy_utils.runtime.jobs import job_of
from tests.harness import KERAS_3

pytestmark = pytest.mark.stack

Dataset, AUTO = tf.data.Dataset, tf.data.AUTOTUNE
plain = tf.autograph.experimental.do_not_convert

ROW_STAGES = {
    "map": lambda data: data.map(plain(lambda x: x + 100)),
    "parallel map": lambda data: data.map(plain(lambda x: x * 3), AUTO),
    "shuffle": lambda data: data.shuffle(5, seed=1),
    "shuffle once": lambda data: data.shuffle(30, seed=2, reshuffle_each_iteration=False),
    "repeat": lambda data: data.repeat(2),
    "take": lambda data: data.take(17),
    "skip": lambda data: data.skip(2),
    "shard": lambda data: data.shard(2, 1),
    "filter": lambda data: data.filter(plain(lambda x: x % 5 > 0)),
    "cache": lambda data: data.cache(),
    "prefetch": lambda data: data.prefetch(2),
    "zip": lambda data: Dataset.zip(({"a": data, "b": Dataset.range(99).map(tf.square)},)).map(
        plain(lambda pair: pair["a"] + pair["b"])
    ),
    "concatenate": lambda data: data.concatenate(Dataset.range(3).shuffle(3, seed=3)),
    "interleave": lambda data: data.interleave(plain(lambda x: Dataset.range(x, x + 2))),
    "sample": lambda data: Dataset.sample_from_datasets([data, Dataset.range(4)], seed=4),
    "unbatch": lambda data: data.batch(3).unbatch(),
    "unknown": lambda data: data.apply(tf.data.experimental.map_and_batch(tf.abs, 2)).unbatch(),
    "scan": lambda data: data.scan(np.int64(0), plain(lambda total, x: (total + 1, x))),
}
BATCH_STAGES = {
    "nothing": lambda data: data,
    "shuffle": lambda data: data.shuffle(3, seed=5),
    "repeat": lambda data: data.repeat(2),
    "for ever": lambda data: data.repeat(),
    "map": lambda data: data.map(plain(lambda x: x - 1)),
}
MOST_STEPS = 25


def generated(seed):
    """Returns the names of a pipeline's stages, and what makes it."""
    draw = random.Random(seed)
    common = ["map", "parallel map", "shuffle"] * 3
    names = draw.choices([*ROW_STAGES, *common], k=4)
    size, drops, last = draw.choice([2, 4, 5]), draw.random() < 0.3, draw.choice([*BATCH_STAGES])

    def make():
        data = Dataset.range(23)
        for name in names:
            data = ROW_STAGES[name](data)
        return BATCH_STAGES[last](data.batch(size, drops))

    return [*names, size, drops, last], make


def as_lists(dataset):
    return [batch.tolist() for batch in dataset.take(MOST_STEPS).as_numpy_iterator()]


def copied(dataset):
    source = DatasetSource(dataset)
    source.prepare(job_of(None), Beginning(is_saved=True))
    return source


def own_rows(dataset, replicas):
    """Returns a dataset of one task's rows, or None if the pipeline is not split."""
    source = copied(dataset)
    parts = splitting.split(source.copy, divides=True)
    if not parts.maps or not parts.is_batched:
        return None
    stage = splitting.joined(parts, replicas, source.spec, replicas.first + 1, True)
    stage.dataset.owners = source, stage
    return stage.dataset


QUICK = [1, 4, 47]  # The last caches a shuffle that `concatenate` starts late.
SEEDS = QUICK + [
    pytest.param(seed, marks=pytest.mark.slow if seed < 16 else pytest.mark.exhaustive)
    for seed in range(150)
    if seed not in QUICK
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_pipeline_is_copied_split_and_resumed_to_its_own_batches(seed):
    names, make = generated(seed)
    original = make()
    passes = [as_lists(original) for _ in range(1 if "for ever" in names else 3)]
    if len(passes[0]) == MOST_STEPS:  # Reading ahead decides where a pass that is cut off ends.
        passes = passes[:1]
    source = copied(make())
    assert [as_lists(source.open(index, 0)) for index in range(len(passes))] == passes, names

    if (rows := own_rows(make(), LocalReplicas(1, 2, 3))) is not None:
        for whole in passes:
            for batch, (info, own) in zip(whole, rows.take(MOST_STEPS), strict=True):
                expected = batch[-(-len(batch) // 3) : -(-len(batch) * 2 // 3)]
                assert own.numpy().tolist() == (expected or batch[:1]), names
                assert info.size_and_hash[0, 0] == len(batch)

    position = len(passes[-1]) * 2 // 3
    cursor = Cursor(DatasetSource(make()))
    cursor.set_state(job_of(None), Place(0, list(map(len, passes[:-1])), position), True)
    if position:
        assert [
            next(cursor.next_iterator()).numpy().tolist() for _ in passes[-1][position:]
        ] == passes[-1][position:], names


@pytest.mark.parametrize("look", ["one batch", "a pass"])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_copy_goes_on_from_looks_and_earlier_calls_as_the_pipeline_would(look, is_cached):
    def looked_at():
        data = Dataset.range(12).shuffle(12, seed=1)
        data = (data.cache() if is_cached else data).batch(4)
        list(data.take(1) if look == "one batch" else data)
        return data

    original, data = looked_at(), looked_at()
    for _ in range(2):
        source = copied(data)
        for index in range(2):
            assert list(map(list, source.open(index, 0))) == list(map(list, original))


@pytest.mark.parametrize(
    ("count", "size", "laps", "replicas"),
    [
        (10, 4, 1, LocalReplicas(1, 2, 2)),  # Only the last batch is short.
        (10, 4, 2, LocalReplicas(1, 2, 2)),  # One in the middle is.
        (10, 5, 2, LocalReplicas(1, 2, 2)),  # None is.
        (15, 8, 1, LocalReplicas(2, 3, 5)),  # The short one gives this task the most rows.
    ],
)
def test_a_tasks_rows_stay_in_their_batches(count, size, laps, replicas):
    data = Dataset.range(count).map(tf.square).batch(size).repeat(laps)
    cuts = replicas.first, replicas.stop
    expected = [x[slice(*(replicas.start_of(n, len(x)) for n in cuts))] for x in as_lists(data)]
    assert [rows.numpy().tolist() for _, rows in own_rows(data, replicas)] == expected


def test_parts_of_any_kind_are_split():
    words = Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, 3], [], [4, 5, 6], [7]]))
    lengths = Dataset.range(5).map(tf.range).cache().map(plain(lambda x: x + 1))

    def features(row):
        return {"sparse": tf.sparse.from_dense(tf.one_hot(tf.size(row), 4)), "none": None}, row

    pipelines = {
        "ragged": words.map(features).ragged_batch(4),
        "padded": lengths.padded_batch(4, padding_values=np.int64(-1)),
    }
    for name, data in pipelines.items():
        (_, own), whole = next(iter(own_rows(data, LocalReplicas(1, 2, 2)))), next(iter(data))
        for ours, theirs in zip(
            *map(batches.components, (own, batches.slice_rows(whole, 2, 4))), strict=True
        ):
            np.testing.assert_array_equal(ours, theirs, name)


@pytest.mark.parametrize(
    ("make", "is_split"),
    [
        (lambda: tf.keras.layers.Rescaling(1 / 255), True),
        (lambda: tf.keras.layers.RandomFlip(), KERAS_3),
        (lambda: lambda x: x + tf.random.normal(tf.shape(x)), True),
        (lambda: lambda x: x + tf.random.normal([]), False),
        (lambda: lambda x: (x + tf.roll(x, 1, 0)) / 2, False),
        (lambda: lambda x: x / tf.cast(tf.shape(x)[0], x.dtype), False),
    ],
)
def test_a_map_after_the_batch_is_split_only_if_it_keeps_rows_apart(make, is_split):
    tf.random.set_seed(None)
    data = Dataset.from_tensor_slices(tf.ones([8, 2, 2, 1])).batch(4).map(make())
    rows = own_rows(data, LocalReplicas(1, 2, 2))
    assert (rows is not None) == is_split
    assert not is_split or [own.shape[0] for _, own in rows] == [2, 2]


def noise(x):
    return tf.random.normal([])


def seeded_noise(x):
    return tf.random.normal([], seed=1)


def brightened(seed):
    layer = tf.keras.layers.RandomBrightness(0.5, seed=seed)
    return lambda x: layer(tf.fill([1, 1, 1], 128.0))[0, 0, 0]


def looked_up():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["1"], [5]), 0)
    return lambda x: table.lookup(tf.strings.as_string(x))


def counted():
    count = tf.Variable(0)
    return lambda x: count.assign_add(1)


@pytest.mark.parametrize(
    ("make", "parallel", "is_split"),
    [
        (lambda: noise, None, True),
        (lambda: seeded_noise, AUTO, True),
        (lambda: seeded_noise, None, False),
        (lambda: seeded_noise, 1, False),
        (lambda: brightened(None), None, True),
        (lambda: brightened(1), AUTO, True),
        (lambda: brightened(1), None, False),
        (looked_up, None, True),
        (counted, AUTO, False),
        (lambda: lambda x: tf.numpy_function(abs, [x], tf.int64, stateful=False), None, False),
    ],
)
def test_which_maps_are_split_and_that_tasks_draw_differently(make, parallel, is_split):
    tf.random.set_seed(None)
    data = Dataset.range(8).map(make(), parallel).batch(8)
    halves = [own_rows(data, LocalReplicas(task, task + 1, 2)) for task in range(2)]
    assert (halves[0] is not None) == is_split
    if is_split and stage_of(data).inputs[0].functions["f"].draws:
        first, second = (set(next(iter(half))[1].numpy()) for half in halves)
        assert not first & second
