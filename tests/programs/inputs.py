"""Cases in which the workers' input is random, or is not the same.

Each row holds its id, one-hot, and one feature. Each step lowers a row's weight by one, so the
weights count the examples that were trained on, and add up their features.
"""

import functools
import importlib
import os
import random
from pathlib import Path

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.api.streaming import predict_batches
from strategy_utils.runtime.global_generators import generators_of
from strategy_utils.runtime.jobs import job_of
from tests.programs.common import (
    Messages,
    compiled,
    error_of,
    keras,
    layers,
    same_start,
    warnings_of,
)

COUNT, BATCH, EPOCHS, HELD_OUT = 24, 5, 3, 8
X = np.eye(COUNT, COUNT + 1, dtype="float32")
Y = np.random.default_rng(0).permutation(COUNT).astype("float32")[:, None]
FEATURE = np.eye(COUNT + 1, dtype="float32")[-1]
KILLED_SEEDS = range(100, 110)  # Those of the generated scripts that are killed and resumed.
AUTO = tf.data.AUTOTUNE
slices = tf.data.Dataset.from_tensor_slices
SPEC = tf.TensorSpec([COUNT + 1]), tf.TensorSpec([1])


class Unlabelled(keras.Sequential):
    def train_step(self, data):
        return super().train_step((data, tf.zeros_like(data[:, :1])))


def ranked_sum(y_true, y_pred):
    return tf.reduce_sum(tf.sort(y_pred - y_true, 0))


@functools.cache
def counter(strategy, step):
    """Returns one model for each kind of step, so that its traces are reused."""
    with su.strategy_scope(strategy):
        kind = Unlabelled if step == "unlabelled" else keras.Sequential
        model = kind([keras.Input((COUNT + 1,)), layers.Dense(1)])
        loss = ranked_sum if step == "gathered" else keras.losses.MeanAbsoluteError("sum")
        model.compile(keras.optimizers.SGD(1.0), loss)
    return model


def counted(c, *data, step="split", callbacks=(), **options):
    """Trains, and returns for each epoch the uses of each row and the sum of their features."""
    model, kernels = counter(c.strategy, step), [np.zeros(COUNT + 1)]
    model.set_weights([np.zeros((COUNT + 1, 1)), np.array([1e5])])
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: kernels.append(model.get_weights()[0][:, 0])
    )
    with Messages() as lines:
        c.fit(model, *data, callbacks=[note, *callbacks], **{"epochs": EPOCHS, **options})
    changes = -np.diff(kernels, axis=0)
    return {
        "counts": changes[:, :-1].round(3),
        "features": changes[:, -1],
        "weights": model.get_weights(),
        "was sent": any("the chief sends" in line for line in lines),
        "taken back": any("taken back" in line for line in lines),
    }


def unseeded(c):
    """Puts the generators into their state at the start of a script that sets no seed."""
    tf.random.set_seed(None)
    random.seed()
    np.random.set_bit_generator(np.random.MT19937())
    generators_of(job_of(c.strategy)).start()


def noisy(x, *rest):
    x += FEATURE * tf.random.normal([])
    return (x, *rest) if rest else x


def noisy_in_python(x, *rest):
    def add(x):
        return x + FEATURE * np.float32(np.random.default_rng().normal())

    x = tf.ensure_shape(tf.numpy_function(add, [x], x.dtype), x.shape)
    return (x, *rest) if rest else x


class Loader(keras.utils.Sequence):
    def __init__(self, x=X, y=Y, shuffle=np.random.shuffle, noise=lambda: 0, **options):
        super().__init__(**options)
        self.x, self.y, self.shuffle, self.noise = x, y, shuffle, noise
        self.order = np.arange(len(x))
        self.on_epoch_end()

    def __len__(self):
        return -(-len(self.x) // BATCH)

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        return self.x[rows] + FEATURE * np.float32(self.noise()), self.y[rows]

    def on_epoch_end(self):
        self.shuffle(self.order)


def endless(loader):
    while True:
        yield from (loader[index] for index in range(len(loader)))
        loader.on_epoch_end()


def rows_in_random_order():
    for row in np.random.permutation(COUNT):
        yield X[row], Y[row]


def in_files(folder, parts):
    """Returns rows that are read from a file for each part, whose lines are its ids."""
    folder.mkdir(exist_ok=True)
    for number, ids in enumerate(parts):
        (folder / f"{number}.txt").write_text("".join(f"{row:02}\n" for row in ids))

    def parse(line):
        row = tf.strings.to_number(line, tf.int32)
        return tf.gather(X, row), tf.gather(Y, row)

    names = tf.data.Dataset.list_files(f"{folder}/*.txt")
    return names.interleave(tf.data.TextLineDataset, cycle_length=2).map(parse)


def as_started(c):
    """Draws from the state that `get_strategy` has left, and so must be the first case."""
    flips = slices(np.array([[[[0], [1]]]] * 40)).map(tf.image.random_flip_left_right)
    return {
        "passes": [[int(image[0, 0, 0]) for image in flips] for _ in range(2)],
        "op": float(tf.random.uniform([])),
        "shuffle": [int(n) for n in tf.data.Dataset.range(40).shuffle(40)],
        "draws": (np.random.rand(), random.random()),
    }


def plain_forms(c):
    """Trains on forms of input for which the chief need not send anything."""
    unseeded(c)
    pairs, steps = slices((X, Y)), {"steps_per_epoch": len(Loader())}
    if su.is_chief(c.strategy):
        pairs.shuffle(COUNT)  # Made and dropped.
    generated = tf.data.Dataset.from_generator(rows_in_random_order, output_signature=SPEC)
    return {
        "arrays": counted(c, X, Y, batch_size=BATCH),
        "shuffle": counted(c, pairs.shuffle(COUNT).batch(BATCH)),
        "shuffle, gathered": counted(c, pairs.shuffle(COUNT).batch(BATCH), step="gathered"),
        "PyDataset": counted(c, Loader(noise=np.random.normal)),
        "PyDataset, with Python's": counted(c, Loader(shuffle=lambda x: random.shuffle(x))),
        "generator": counted(c, endless(Loader(noise=np.random.normal)), **steps),
        "from_generator": counted(c, generated.batch(BATCH)),
    }


def augmented_forms(c):
    unseeded(c)
    pairs, rng = slices((X, Y)).shuffle(COUNT), np.random.default_rng()
    generated = tf.data.Dataset.from_generator(rows_in_random_order, output_signature=SPEC)
    return {
        "parallel map": counted(c, pairs.map(noisy, AUTO).batch(BATCH), step="gathered"),
        "generated, without labels": counted(
            c, generated.map(lambda x, y: noisy(x)).batch(BATCH), step="unlabelled"
        ),
        "PyDataset": counted(c, Loader(noise=rng.normal)),
        "generator": counted(c, endless(Loader(noise=rng.normal)), steps_per_epoch=5),
    }


def other_orders(c):
    unseeded(c)
    draw = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: np.random.rand())
    return {
        "a generator with its own": counted(
            c, endless(Loader(shuffle=np.random.default_rng().shuffle)), steps_per_epoch=5
        ),
        "a PyDataset with its own": counted(c, Loader(shuffle=np.random.default_rng().shuffle)),
        "the chief draws": counted(
            c, endless(Loader()), steps_per_epoch=5, callbacks=[draw] * su.is_chief(c.strategy)
        ),
    }


def other_data(c):
    unseeded(c)
    share, half = slice(c.rank, None, 2), slice(12 * c.rank, 12 * c.rank + 12)
    classes = {"sorted": np.arange(COUNT) // 6, "cyclic": np.arange(COUNT) % 3, "equal": 0 * Y}
    columns = X[:, ::-1] if c.rank else X

    def in_order(x, y):
        return Loader(x, np.float32(y).reshape(-1, 1), shuffle=lambda order: None)

    def by_name(read):
        """Each task has its own rows under the names 0 to 11."""
        folder = c.folder / f"named.{c.rank}"
        folder.mkdir(exist_ok=True)
        for number, row in enumerate(X[share]):
            tf.io.write_file(f"{folder}/{number}", tf.io.serialize_tensor(row))
        os.chdir(folder)
        rows = slices(list(map(str, range(12)))).map(lambda name: read("./" + name))
        rows = rows.map(lambda x: (tf.ensure_shape(x, [COUNT + 1]), [0.0]))
        return rows.shuffle(COUNT).map(noisy).batch(4)

    def in_python(name):
        return tf.numpy_function(lambda name: X[share][int(name[2:])], [name], tf.float32)

    forms = {
        "loaded by Python": by_name(in_python),
        "loaded by TensorFlow": by_name(
            lambda x: tf.io.parse_tensor(tf.io.read_file(x), "float32")
        ),
        "PyDataset": Loader(X[share], Y[share]),
        "generator": endless(Loader(X[share], Y[share])),
        "sorted labels": endless(in_order(X[share], classes["sorted"][share])),
        "cyclic labels": endless(in_order(X[half], classes["cyclic"][half])),
        "equal labels": in_order(X[share], classes["equal"][share]),
    }
    errors = {}
    for name, data in forms.items():
        steps = 3 if hasattr(data, "__next__") else None
        errors[name] = error_of(functools.partial(counted, c, data, steps_per_epoch=steps))
        assert not counter(c.strategy, "split").get_weights()[0].any(), name
    os.chdir(c.folder)
    errors["columns"] = error_of(lambda: counted(c, columns, Y))
    errors["columns, as a dataset"] = error_of(lambda: counted(c, slices((columns, Y)).batch(4)))
    return errors


def held_out_rows(c):
    """Splits a shuffle by `take` and `skip`: without a seed, with one, and with one for each."""
    unseeded(c)
    splits = []
    for seed in (None, 1):
        if su.is_chief(c.strategy):
            slices((X, Y)).shuffle(COUNT)  # Made and dropped.
            once = slices((X, Y)).shuffle(COUNT, seed, reshuffle_each_iteration=False)
        else:  # The same split, on another line.
            once = slices((X, Y)).shuffle(COUNT, seed, reshuffle_each_iteration=False)
        trained = counted(c, once.skip(HELD_OUT).map(noisy).batch(BATCH))
        splits.append({**trained, "held out": [int(np.argmax(x)) for x, _ in once.take(HELD_OUT)]})
    by_rank = slices((X, Y)).shuffle(COUNT, c.rank, reshuffle_each_iteration=False)
    error = error_of(lambda: counted(c, by_rank.skip(HELD_OUT).batch(BATCH)))
    return {"splits": splits, "error with a seed for each": error}


def seeded_twice(c):
    def run():
        keras.utils.set_random_seed(3)
        return counted(c, slices((X, Y)).shuffle(COUNT).map(noisy).batch(BATCH))

    return run(), run()


def draws_in_an_input_function(c):
    def draws():
        inside, layer = [], layers.GaussianNoise(1.0, seed=1)
        noises = c.folder / f"noises.{c.rank}"

        def add_noise(x, y):
            noise = layer(0.0 * y, training=True)
            tf.print(noise, output_stream=f"file://{noises}")
            return x + FEATURE * noise, y

        def function(context):
            inside.extend([np.random.rand(), random.random()])
            rows = slices((X, Y)).shuffle(COUNT).shard(2, context.input_pipeline_id)
            return rows.map(add_noise).batch(3)

        return {
            **counted(c, function),
            "Python's draws in the function": inside,
            "the layer's draws": set(noises.read_text().split()),
            "Python's draws after fit": [np.random.rand(), random.random()],
        }

    unseeded(c)
    without_seed = draws()
    np.random.seed(1)
    random.seed(1)
    return {"unseeded": without_seed, "seeded": draws()}


def directory_readers(c):
    """Trains on Keras's readers with their defaults. Each task has a folder of its own."""
    unseeded(c)
    folder, ids = c.folder / str(c.rank), {}
    for row in range(COUNT):
        os.makedirs(folder / str(row % 2), exist_ok=True)
        path = folder / str(row % 2) / str(row)
        tf.io.write_file(f"{path}.png", tf.io.encode_png(np.full((2, 2, 1), row, "uint8")))
        path.with_suffix(".txt").write_text(str(row))

    def images():
        read = keras.utils.image_dataset_from_directory(folder, image_size=(2, 2), batch_size=BATCH)
        return read.map(lambda x, y: (tf.cast(x[:, 0, 0, 0], tf.int32), y))

    def as_rows(ids, y):
        return tf.gather(X, ids), tf.cast(y, tf.float32)[:, None]

    texts = keras.utils.text_dataset_from_directory(str(folder), batch_size=BATCH)
    ids["text"] = texts.map(lambda x, y: (tf.strings.to_number(x, tf.int32), y))
    ids["images"] = images()
    if su.is_chief(c.strategy):
        np.random.rand()
    ids["images, after the chief has drawn"] = images()
    return {name: counted(c, data.map(as_rows)) for name, data in ids.items()}


def masked_tokens(c):
    """Trains on strings, and on shapes that chance decides, as a masked language model does."""
    unseeded(c)

    def masked(row, word):
        tokens = tf.range(1, tf.random.uniform([], 2, 9, tf.int32))
        return {"tokens": tokens, "word": word, "row": row}, tf.random.uniform([1])

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(COUNT, 1, embeddings_initializer="zeros")

        def call(self, x):
            lengths = tf.reduce_sum(x["tokens"], 1) + tf.strings.length(x["word"])
            return self.table(x["row"]) + 1e3 + tf.cast(lengths, tf.float32)[:, None]

    model = compiled(
        c, Model, lambda: keras.optimizers.SGD(1.0), loss=keras.losses.MeanAbsoluteError("sum")
    )
    rows = slices((np.arange(COUNT), ["é" * row for row in range(COUNT)]))
    c.fit(model, rows.shuffle(COUNT).map(masked, AUTO).padded_batch(BATCH), epochs=2)
    return {"uses of each row": -model.get_weights()[0][:, 0], "epochs": 2}


def resumed_in_mid_epoch(c):
    """Counts the uses of each example in an epoch that a crash interrupts."""

    def crash(batch, logs):
        if batch == 3:
            raise ZeroDivisionError

    def run(folder, change, *callbacks):
        data = change(slices((X, Y)).shuffle(COUNT)).batch(BATCH)
        options = {"model_dir": c.folder / folder, "checkpoint_steps": 1, "epochs": 1}
        return counted(c, data, callbacks=callbacks, **options)["counts"]

    unseeded(c)
    counts = {}
    for name, change in (("plain", lambda data: data), ("noisy", lambda data: data.map(noisy))):
        stop = keras.callbacks.LambdaCallback(on_train_batch_end=crash)
        assert "ZeroDivision" in error_of(functools.partial(run, name, change, stop))
        counts[name] = run(name, change)
    return counts


def printing_noise(path):
    """Returns a `map` that augments, and writes each number that it draws to a file."""

    def augment(x, y):
        noise = tf.random.normal([1])
        tf.print(noise, output_stream=f"file://{path}")
        return x + FEATURE * noise, y

    return augment


def split_pipeline(c):
    """Trains for an epoch, and returns this task's draws too: one for each row that it mapped."""
    tf.random.set_seed(1)
    path = c.folder / f"noise.{c.rank}"
    data = slices((X, Y)).map(printing_noise(path), AUTO).shuffle(9).batch(6)
    return {**counted(c, data, epochs=1), "drawn": path.read_text().split()}


def seeded_pipelines(c):
    """Returns the losses and predictions of a model that depends on each batch and its width."""

    def model():
        stack = [layers.Embedding(COUNT, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input((None,), dtype="int64"), *stack]))

    def sentence(row):
        return tf.range(row % 5 + 1) + row // 2, tf.cast([row], tf.float32) / COUNT

    def pair(row):
        return tf.stack([row, row // 2]), tf.cast([row], tf.float32) / COUNT

    tf.random.set_seed(None)
    rows, results = tf.data.Dataset.range(COUNT).filter(lambda row: row < COUNT - 3), {}
    sentences = rows.map(sentence).shuffle(9, seed=1)
    forms = {
        "padded": sentences.padded_batch(5, None, (np.int64(3), 0.0)).repeat(2),
        "looked at, weighted": rows.shuffle(9, seed=1).map(pair).batch(4, drop_remainder=True),
        "eager": rows.map(pair).shuffle(9, seed=1).batch(7),
    }
    next(iter(forms["looked at, weighted"]))
    models = {is_eager: compiled(c, model, run_eagerly=is_eager) for is_eager in (False, True)}
    for name, data in forms.items():
        if c.stock:  # Keras starts a dataset more often than it reads it, and so skips orders.
            data = tf.data.Dataset.from_generator(data.__iter__, output_signature=data.element_spec)
        trained = same_start(models[name == "eager"])
        weights = {0: 1.0, 1: 3.0} if "weighted" in name else None
        losses = [
            c.fit(trained, data, epochs=2, class_weight=weights).history["loss"] for _ in "ab"
        ]
        results[name] = [
            *np.ravel(losses),
            c.evaluate(trained, data),
            *c.predict(trained, data)[:, 0],
        ]
    return results


def shard(data, context):
    return data.shard(context.num_input_pipelines, context.input_pipeline_id)


def input_functions(c):
    """Trains on good input functions, and gives the errors of others by words that they hold."""
    unseeded(c)
    pairs, looked_at = slices((X, Y)), slices((X, Y)).shuffle(COUNT, seed=1)
    if su.is_chief(c.strategy):
        next(iter(looked_at))

    def share(context):
        return slice(context.input_pipeline_id, None, context.num_input_pipelines)

    def permuted():
        order = np.random.permutation(COUNT)
        return X[order], Y[order]

    def generated(rows):
        return tf.data.Dataset.from_generator(rows, output_signature=SPEC)

    def in_own_order():
        return ((X[row], Y[row]) for row in np.random.default_rng().permutation(COUNT))

    def from_overlapping_files(context):
        paths = [str(c.folder / f"{context.input_pipeline_id + n}.txt") for n in range(2)]
        for path in paths:
            Path(f"{path}.{c.rank}").write_text(Path(path).stem)
            os.replace(f"{path}.{c.rank}", path)
        return tf.data.TextLineDataset(paths).map(lambda _: noisy(X[0], Y[0]))

    def unordered():
        parts = tf.data.Dataset.range(4)
        return parts.interleave(
            lambda n: slices((tf.gather(X, tf.range(n, COUNT, 4)), tf.zeros([6, 1]))).shuffle(6),
            num_parallel_calls=AUTO,
            deterministic=False,
        )

    def overlapping_late(context):
        """The last 80 of each worker's 600 rows are the same on all."""
        ids = np.arange(600) + 600 * context.input_pipeline_id * (np.arange(600) < 520)
        return Loader(np.zeros((600, COUNT + 1), "float32"), np.float32(ids[:, None]), list)

    def batched(function):
        return lambda context: function(context).batch(3)

    whole = {
        "a seed for each": batched(lambda x: shard(pairs.shuffle(COUNT, c.rank), x)),
        "the chief has looked": batched(lambda x: shard(looked_at, x)),
        "unordered": batched(lambda x: shard(unordered(), x)),
        "NumPy shuffles a generator": batched(lambda x: shard(generated(rows_in_random_order), x)),
        "one file for caches": batched(lambda x: shard(pairs, x).cache(str(c.folder / "cache"))),
        "arrays": lambda context: (X[share(context)], Y[share(context)]),
        "PyDataset": lambda context: Loader(X[share(context)], Y[share(context)]),
    }
    results = {name: counted(c, function) for name, function in whole.items()}
    results["generator"] = counted(
        c,
        lambda context: endless(Loader(X[share(context)], Y[share(context)])),
        steps_per_epoch=-(-COUNT // c.tasks // BATCH),
    )
    refused = {
        "same data": batched(lambda _: pairs.shuffle(COUNT).map(noisy)),
        "another order": batched(lambda x: shard(slices(permuted()), x)),
        "files, ": batched(from_overlapping_files),
        "another order on each": batched(lambda x: shard(generated(in_own_order), x)),
        "overlap": lambda _: Loader(),
        f"of {600 * c.tasks} examples": overlapping_late,
        "shares overlap": lambda _: endless(Loader(shuffle=lambda order: None)),
    }
    options = {
        # In a shuffled order of batches, the overlap might come first and be refused at once.
        f"of {600 * c.tasks} examples": {"shuffle": False},
        "shares overlap": {"steps_per_epoch": 2},
    }
    errors = {
        name: error_of(functools.partial(counted, c, function, **options.get(name, {})))
        for name, function in refused.items()
    }
    return {"trained": results, "errors": errors}


def streamed(c):
    """Returns, for each kind of input, this task's rows and the ids that the model saw in them."""
    model = counter(c.strategy, "split")
    model.set_weights([np.arange(COUNT + 1)[:, None], np.zeros(1)])
    rows = tf.data.Dataset.range(COUNT - 1).map(lambda row: tf.gather(X, row))
    forms = {
        "arrays": (X[:-1], 11),
        "dataset": (rows.batch(11),),
        "input function": (lambda context: shard(rows, context).batch(5),),
    }
    results = {}
    for name, data in forms.items():
        positions, outputs = zip(*predict_batches(model, *data), strict=True)
        results[name] = {"rows": np.concatenate(positions), "ids": np.concatenate(outputs)[:, 0]}
    return {**results, "warning": warnings_of(lambda: c.predict(model, *forms["input function"]))}


def a_few_scripts(c):
    return importlib.import_module("tests.programs.generated").scripts(c, range(16))


def many_scripts(c):
    return importlib.import_module("tests.programs.generated").scripts(c, range(16, 96))


def killed_scripts(c):
    """Never returns: the chief gets SIGKILL."""
    importlib.import_module("tests.programs.generated").killed(c, KILLED_SEEDS)


def resumed_scripts(c):
    """Goes on from what `killed_scripts` has left on two workers."""
    return importlib.import_module("tests.programs.generated").resumed(c, KILLED_SEEDS)
