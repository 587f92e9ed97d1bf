"""Workers that each read a whole `tf.data` pipeline use every example once, or are refused.

Each pipeline is a function of the worker's rank and a folder. `test_workers` trains on some.
"""

import logging

import numpy as np
import pytest
import tensorflow as tf

import strategy_utils as su
from tests.data.simulation import on_workers, read_epochs
from tests.harness import KERAS_3
from tests.programs.common import layers
from tests.programs.inputs import (
    AUTO,
    BATCH,
    COUNT,
    EPOCHS,
    FEATURE,
    SPEC,
    X,
    Y,
    in_files,
    noisy,
    noisy_in_python,
    printing_noise,
    slices,
)

Dataset = tf.data.Dataset
pytestmark = pytest.mark.stack
on_some_workers = pytest.mark.parametrize(
    "workers", [2, pytest.param(3, marks=pytest.mark.exhaustive)]
)


@pytest.fixture(autouse=True)
def unseeded(caplog):
    tf.random.set_seed(None)
    caplog.set_level(logging.INFO, "strategy_utils")


def some_quick(table, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in table]


def pairs():
    return slices((X, Y))


def files(rank, folder):
    return in_files(folder / str(rank), np.array_split(range(COUNT), 4))


def epochs_of(workers, work):
    """Returns each epoch's rows, having checked that the workers together use each example once."""
    by_worker = [future.result() for future in on_workers(workers, work)]
    epochs = list(map(np.concatenate, zip(*by_worker, strict=True)))
    for rows in epochs:
        np.testing.assert_array_equal(rows[:, :COUNT].sum(0), np.ones(COUNT))
    return epochs


SHUFFLED = {
    "list_files": files,
    "sampled": lambda *_: Dataset.sample_from_datasets([pairs().take(9), pairs().skip(9)]),
    "a seed for each": lambda rank, _: pairs().shuffle(COUNT, seed=rank),
    "a cache in files": lambda _, folder: pairs().cache(str(folder / "cache")),
    "in a flat_map": lambda *_: Dataset.range(1).flat_map(lambda _: pairs().shuffle(COUNT)),
}


@on_some_workers
@pytest.mark.parametrize("name", some_quick(SHUFFLED, "a seed for each"))
def test_workers_take_one_order_and_nothing_is_sent(tmp_path, caplog, name, workers):
    def work(job):
        return read_epochs(job, SHUFFLED[name](job.context.rank, tmp_path).batch(BATCH), EPOCHS)

    assert len(epochs_of(workers, work)) == EPOCHS
    assert "the chief sends" not in caplog.text


LOOKED_AT = {  # Each pipeline, and its steps_per_epoch.
    "finite": (lambda: pairs().shuffle(COUNT).batch(BATCH), None),
    "repeated batches": (lambda: pairs().shuffle(COUNT).batch(BATCH).repeat(), -(-COUNT // BATCH)),
    "repeated rows": (lambda: pairs().shuffle(COUNT).repeat().batch(4), COUNT // 4),
}


@pytest.mark.parametrize("name", some_quick(LOOKED_AT, "repeated rows"))
def test_a_look_by_the_chief_changes_nothing(caplog, name):
    def work(job):
        make, steps = LOOKED_AT[name]
        data = make()
        return read_epochs(job, data, EPOCHS, steps, lambda: job.context.rank or next(iter(data)))

    assert len(epochs_of(2, work)) == EPOCHS
    assert "the chief sends" not in caplog.text


def with_rows_moved(x, y):
    order = tf.random.shuffle(tf.range(tf.shape(x)[0]))
    return noisy(tf.gather(x, order), tf.gather(y, order))


def mixed_up(*_):
    mix = layers.MixUp()

    def mixed(x, y):
        out = mix({"images": x[:, -1:, None, None] + y[..., None, None], "labels": y})
        return x + FEATURE * (out["images"][:, 0, 0] / COUNT) ** 2, out["labels"]

    return pairs().shuffle(COUNT).batch(BATCH).map(mixed, AUTO)


AUGMENTED = {
    "no labels": lambda *_: slices(X).map(noisy, AUTO).batch(BATCH),
    "Python, no labels": lambda *_: slices(X).map(noisy_in_python, AUTO).batch(BATCH),
    "unordered": lambda *_: pairs().shuffle(9).map(noisy, AUTO, deterministic=False).batch(BATCH),
    "rows moved": lambda *_: pairs().shuffle(COUNT).batch(BATCH).map(with_rows_moved),
    "files": lambda rank, folder: files(rank, folder).map(noisy, AUTO).batch(BATCH),
    **({"MixUp": mixed_up} if KERAS_3 else {}),
}


@on_some_workers
@pytest.mark.parametrize("name", some_quick(AUGMENTED, "Python, no labels"))
def test_augmented_input_is_new_in_each_epoch(tmp_path, name, workers):
    def work(job):
        return read_epochs(job, AUGMENTED[name](job.context.rank, tmp_path), EPOCHS)

    assert len({rows[:, -1].sum().round(4) for rows in epochs_of(workers, work)}) == EPOCHS


def parse(record):
    row = tf.strings.to_number(record, tf.int32)
    return tf.gather(X, row), tf.gather(Y, row)


SPLIT = {
    "before the shuffle": lambda records, f: records.map(parse).map(f, AUTO).shuffle(9).batch(6),
    "after it": lambda records, f: records.shuffle(9).map(parse).map(f, AUTO).batch(6, True),
    "and after the batch": lambda _, f: pairs().map(f, AUTO).batch(6).map(lambda x, y: (x, 2 * y)),
    "shuffled batches": lambda _, f: pairs().map(f, AUTO).batch(6).shuffle(3).prefetch(1),
}


@on_some_workers
@pytest.mark.parametrize("name", some_quick(SPLIT, "before the shuffle"))
def test_each_worker_maps_its_own_rows_and_draws_its_own_numbers(tmp_path, caplog, name, workers):
    def work(job):
        folder = tmp_path / str(job.context.rank)
        folder.mkdir()
        with tf.io.TFRecordWriter(str(folder / "records")) as writer:
            for row in range(COUNT):
                writer.write(str(row))
        records = tf.data.TFRecordDataset(str(folder / "records"))
        return read_epochs(job, SPLIT[name](records, printing_noise(folder / "noise")), epochs=1)

    tf.random.set_seed(1)
    epochs_of(workers, work)
    drawn = [path.read_text().split() for path in tmp_path.glob("*/noise")]
    assert list(map(len, drawn)) == [COUNT // workers] * workers
    assert len(set(np.ravel(drawn))) == COUNT
    assert "the chief sends" not in caplog.text


def test_a_map_that_mixes_rows_gets_the_whole_seeded_batches():
    def make():
        rows = pairs().map(lambda x, y: (x, y + 1)).shuffle(9, seed=1).batch(4)
        return rows.map(lambda x, y: (x - x[0], y))

    by_worker = [x.result() for x in on_workers(2, lambda job: read_epochs(job, make(), EPOCHS))]
    alone = make()
    for halves in zip(*by_worker, strict=True):
        joined = np.concatenate([half.reshape(COUNT // 4, 2, -1) for half in halves], 1)
        np.testing.assert_array_equal(joined, [x for x, _ in alone])


def looked_up(rank, _):
    def row(number):
        x = tf.numpy_function(lambda number: X[rank::2][number], [number], tf.float32)
        return tf.ensure_shape(x, [COUNT + 1]), tf.zeros([1])

    return Dataset.range(COUNT // 2).map(row)


def generated(rank, _):
    rows = list(zip(X[rank::2], Y[rank::2], strict=True))
    return Dataset.from_generator(rows.__iter__, output_signature=SPEC)


OTHER_DATA = {  # Each pipeline, and what its refusal names.
    "shard": (lambda rank, _: pairs().shard(2, rank), "stage 2 (Shard)"),
    "filter": (lambda rank, _: pairs().filter(lambda x, y: y[0] % 2 == rank), "stage 2 (Filter)"),
    "sliced": (lambda rank, _: slices((X[rank::2], Y[:12])), "stage 1 (TensorSlice)"),
    "files": (lambda rank, at: in_files(at / str(rank), [range(rank, COUNT, 2)]), "stage 1"),
    "looked up": (looked_up, "Python code"),
    "from_generator": (generated, "Python code"),
}


@pytest.mark.parametrize("name", some_quick(OTHER_DATA, "shard", "from_generator"))
def test_other_data_is_refused_before_its_first_step(tmp_path, name):
    make, cause = OTHER_DATA[name]

    def work(job):
        rows = make(job.context.rank, tmp_path)
        rows = rows if name == "looked up" else rows.shuffle(COUNT).map(noisy)
        read_epochs(job, rows.batch(4), epochs=1, steps=1)

    for future in on_workers(2, work):
        with pytest.raises(su.UsageError, match=r"do not agree.*input function") as refusal:
            future.result()
        assert cause in str(refusal.value)
