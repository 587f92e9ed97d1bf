"""Cases in which the workers' input is random, or is not the same.

Each row holds its id, one-hot, and one feature. Each step lowers a row's weight by one, so the
weights count the examples that were trained on, and add up their features.
"""

import functools
import importlib
import os
import random

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.api.streaming import predict_batches
from strategy_utils.runtime.global_generators import generators_of
from strategy_utils.runtime.jobs import job_of
from tests.programs.common import (
    KERAS_3,
    Messages,
    compiled,
    error_of,
    keras,
    layers,
    same_start,
    warnings_of,
)

COUNT, BATCH, EPOCHS = 24, 5, 3
X = np.eye(COUNT, COUNT + 1, dtype="float32")
Y = np.random.default_rng(0).permutation(COUNT).astype("float32")[:, None]
FEATURE = np.eye(COUNT + 1, dtype="float32")[-1]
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
    """One for each kind of step, so that its traces are reused."""
    with su.strategy_scope(strategy):
        kind = Unlabelled if step == "unlabelled" else keras.Sequential
        model = kind([keras.Input((COUNT + 1,)), layers.Dense(1)])
        loss = ranked_sum if step == "gathered" else keras.losses.MeanAbsoluteError("sum")
        model.compile(keras.optimizers.SGD(1.0), loss)
    return model


def counted(c, *data, step="split", callbacks=(), **options):
    """For each epoch, how often each row was trained on, and the sum of the rows' features."""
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
    """As at the start of a script that sets no seed."""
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
    """Each part's ids are the lines of a file, all of one size."""
    folder.mkdir(exist_ok=True)
    for number, ids in enumerate(parts):
        (folder / f"{number}.txt").write_text("".join(f"{row:02}\n" for row in ids))

    def parse(line):
        row = tf.strings.to_number(line, tf.int32)
        return tf.gather(X, row), tf.gather(Y, row)

    names = tf.data.Dataset.list_files(f"{folder}/*.txt")
    return names.interleave(tf.data.TextLineDataset, cycle_length=2).map(parse)


def as_started(c):
    """Must be the first case: it sees the state that `get_strategy` has left."""
    flips = slices(np.array([[[[0], [1]]]] * 40)).map(tf.image.random_flip_left_right)
    return {
        "passes": [[int(image[0, 0, 0]) for image in flips] for _ in range(2)],
        "op": float(tf.random.uniform([])),
        "shuffle": [int(n) for n in tf.data.Dataset.range(40).shuffle(40)],
        "draws": (np.random.rand(), random.random()),
    }


def plain_forms(c):
    """None of them needs the chief to send anything."""
    unseeded(c)
    pairs, steps = slices((X, Y)), {"steps_per_epoch": len(Loader())}
    if su.is_chief(c.strategy):
        pairs.shuffle(COUNT)  # Made and dropped.
    halves = [pairs.take(9), pairs.skip(9)]
    files = in_files(c.folder / str(c.rank), np.array_split(range(COUNT), 4))
    generated = tf.data.Dataset.from_generator(rows_in_random_order, output_signature=SPEC)
    return {
        "arrays": counted(c, X, Y, batch_size=BATCH),
        "shuffle": counted(c, pairs.shuffle(COUNT).batch(BATCH)),
        "shuffle, gathered": counted(c, pairs.shuffle(COUNT).batch(BATCH), step="gathered"),
        "repeated": counted(c, pairs.shuffle(COUNT).batch(BATCH).repeat(), **steps),
        "sampled": counted(c, tf.data.Dataset.sample_from_datasets(halves).batch(BATCH)),
        "list_files": counted(c, files.batch(BATCH)),
        "PyDataset": counted(c, Loader(noise=np.random.normal)),
        "PyDataset, with Python's": counted(c, Loader(shuffle=lambda x: random.shuffle(x))),
        "generator": counted(c, endless(Loader(noise=np.random.normal)), **steps),
        "from_generator": counted(c, generated.batch(BATCH)),
    }


def augmented_forms(c):
    unseeded(c)
    pairs, own = slices((X, Y)).shuffle(COUNT), np.random.default_rng()
    generated = tf.data.Dataset.from_generator(rows_in_random_order, output_signature=SPEC)
    files = in_files(c.folder / str(c.rank), np.array_split(range(COUNT), 4))

    def rows_shuffled(x, y):
        order = tf.random.shuffle(tf.range(tf.shape(x)[0]))
        return noisy(tf.gather(x, order), tf.gather(y, order))

    forms = {
        "map": (pairs.map(noisy).batch(BATCH), "split"),
        "parallel map": (pairs.map(noisy, AUTO).batch(BATCH).prefetch(AUTO), "gathered"),
        "no labels": (slices(X).map(noisy, AUTO).batch(BATCH), "unlabelled"),
        "Python, no labels": (slices(X).map(noisy_in_python, AUTO).batch(BATCH), "unlabelled"),
        "unordered": (pairs.map(noisy, AUTO, deterministic=False).batch(BATCH), "split"),
        "rows moved": (pairs.batch(BATCH).map(rows_shuffled), "split"),
        "files": (files.map(noisy, AUTO).batch(BATCH), "split"),
        "generated": (generated.map(lambda x, y: noisy(x)).batch(BATCH), "unlabelled"),
        "PyDataset": (Loader(noise=own.normal), "split"),
    }
    if KERAS_3:
        mix = layers.MixUp()

        def mixed(x, y):
            out = mix({"images": x[:, -1:, None, None] + y[..., None, None], "labels": y})
            return x + FEATURE * (out["images"][:, 0, 0] / COUNT) ** 2, out["labels"]

        forms["MixUp"] = pairs.batch(BATCH).map(mixed, AUTO), "split"
    found = {name: counted(c, data, step=step) for name, (data, step) in forms.items()}
    found["generator"] = counted(c, endless(Loader(noise=own.normal)), steps_per_epoch=5)
    return found


def other_orders(c):
    unseeded(c)
    looked_at = slices((X, Y)).shuffle(COUNT).batch(BATCH)
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: next(iter(looked_at)))
    repeated = slices((X, Y)).shuffle(COUNT).repeat().batch(4)
    look_again = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: next(iter(repeated)))
    draw = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: np.random.rand())
    nested = tf.data.Dataset.range(1).flat_map(lambda _: slices((X, Y)).shuffle(COUNT))
    is_chief = su.is_chief(c.strategy)
    return {
        "a seed for each": counted(c, slices((X, Y)).shuffle(COUNT, seed=c.rank).batch(BATCH)),
        "the chief looks": counted(c, looked_at, callbacks=[look] if is_chief else []),
        "the chief looks at endless data": counted(
            c, repeated, steps_per_epoch=6, callbacks=[look_again] if is_chief else []
        ),
        "a generator with its own": counted(
            c, endless(Loader(shuffle=np.random.default_rng().shuffle)), steps_per_epoch=5
        ),
        "a cache in files": counted(c, slices((X, Y)).cache(str(c.folder / "cache")).batch(BATCH)),
        "in a flat_map": counted(c, nested.batch(BATCH)),
        "a generator of its own": counted(c, Loader(shuffle=np.random.default_rng().shuffle)),
        "the chief draws": counted(
            c, endless(Loader()), steps_per_epoch=5, callbacks=[draw] if is_chief else []
        ),
    }


def other_data(c):
    unseeded(c)
    mine, half = slice(c.rank, None, 2), slice(12 * c.rank, 12 * c.rank + 12)
    classes = {"sorted": np.arange(COUNT) // 6, "cyclic": np.arange(COUNT) % 3, "equal": 0 * Y}
    pairs, columns = slices((X, Y)), X[:, ::-1] if c.rank else X

    def in_order(x, y):
        return Loader(x, np.float32(y).reshape(-1, 1), shuffle=lambda order: None)

    def looked_up(number):
        x = tf.numpy_function(lambda number: X[mine][number], [number], tf.float32)
        return tf.ensure_shape(x, [COUNT + 1]), tf.zeros([1])

    def augmented(dataset):
        return dataset.shuffle(COUNT).map(noisy).batch(4)

    def generated():
        yield from zip(X[mine], Y[mine], strict=True)

    def by_name(read):
        """Each task has its own rows under the names 0 to 11."""
        folder = c.folder / f"named.{c.rank}"
        folder.mkdir(exist_ok=True)
        for number, row in enumerate(X[mine]):
            tf.io.write_file(f"{folder}/{number}", tf.io.serialize_tensor(row))
        os.chdir(folder)
        rows = slices(list(map(str, range(12)))).map(lambda name: read("./" + name))
        return augmented(rows.map(lambda x: (tf.ensure_shape(x, [COUNT + 1]), [0.0])))

    def in_python(name):
        return tf.numpy_function(lambda name: X[mine][int(name[2:])], [name], tf.float32)

    forms = {
        "loaded by Python": by_name(in_python),
        "loaded by TensorFlow": by_name(
            lambda x: tf.io.parse_tensor(tf.io.read_file(x), "float32")
        ),
        "shard": augmented(pairs.shard(2, c.rank)),
        "filter": augmented(pairs.filter(lambda x, y: y[0] % 2 == c.rank)),
        "sliced": augmented(slices((X[mine], Y[:12]))),
        "files": augmented(in_files(c.folder / str(c.rank), [range(COUNT)[half]])),
        "looked up": tf.data.Dataset.range(12).map(looked_up).batch(4),
        "from_generator": augmented(
            tf.data.Dataset.from_generator(generated, output_signature=SPEC)
        ),
        "PyDataset": Loader(X[mine], Y[mine]),
        "generator": endless(Loader(X[mine], Y[mine])),
        "sorted labels": endless(in_order(X[mine], classes["sorted"][mine])),
        "cyclic labels": endless(in_order(X[half], classes["cyclic"][half])),
        "equal labels": in_order(X[mine], classes["equal"][mine]),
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
    """The rows that are trained on, and those that are then predicted."""
    unseeded(c)
    found = []
    for seed in (None, 1):
        if su.is_chief(c.strategy):
            slices((X, Y)).shuffle(COUNT)  # Made and dropped.
            once = slices((X, Y)).shuffle(COUNT, seed, reshuffle_each_iteration=False)
        else:  # The same split, on another line.
            once = slices((X, Y)).shuffle(COUNT, seed, reshuffle_each_iteration=False)
        counts = counted(c, once.skip(8).map(noisy).batch(BATCH))["counts"]
        found.append((counts, [int(np.argmax(x)) for x, _ in once.take(8)]))
    by_rank = slices((X, Y)).shuffle(COUNT, c.rank, reshuffle_each_iteration=False)
    return found, error_of(lambda: counted(c, by_rank.skip(8).batch(BATCH)))


def seeded_twice(c):
    def run():
        keras.utils.set_random_seed(3)
        return counted(c, slices((X, Y)).shuffle(COUNT).map(noisy).batch(BATCH))

    return run(), run()


def draws_in_an_input_function(c):
    def draws():
        found, layer = [], layers.GaussianNoise(1.0, seed=1)
        noises = c.folder / f"noises.{c.rank}"

        def add_noise(x, y):
            noise = layer(0.0 * y, training=True)
            tf.print(noise, output_stream=f"file://{noises}")
            return x + FEATURE * noise, y

        def function(context):
            found.extend([np.random.rand(), random.random()])
            own = slices((X, Y)).shuffle(COUNT).shard(2, context.input_pipeline_id)
            return own.map(add_noise).batch(3)

        counts = counted(c, function)["counts"]
        return counts, found, set(noises.read_text().split()), (np.random.rand(), random.random())

    unseeded(c)
    first = draws()
    np.random.seed(1)
    random.seed(1)
    return first, draws()


def directory_readers(c):
    """With their defaults, each task reading a copy in a folder of its own."""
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
    """Strings, and shapes that chance decides, as in a masked language model."""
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
    return model.get_weights()[0]


def resumed_in_mid_epoch(c):
    """The weights count on across the crash."""

    def crash(batch, logs):
        if batch == 3:
            raise ZeroDivisionError

    def run(folder, change, *callbacks):
        data = change(slices((X, Y)).shuffle(COUNT)).batch(BATCH)
        options = {"model_dir": c.folder / folder, "checkpoint_steps": 1, "epochs": 1}
        return counted(c, data, callbacks=callbacks, **options)["counts"]

    unseeded(c)
    found = []
    for name, change in (("plain", lambda data: data), ("noisy", lambda data: data.map(noisy))):
        stop = keras.callbacks.LambdaCallback(on_train_batch_end=crash)
        assert "ZeroDivision" in error_of(functools.partial(run, name, change, stop))
        found.append(run(name, change))
    return found


def printing(c, name):
    """Returns a `map` that augments, and what gives the noise that it has drawn on this task."""
    path = c.folder / f"{name}.{c.rank}"

    def augment(x, y):
        noise = tf.random.normal([1])
        tf.print(noise, output_stream=f"file://{path}")
        return x + FEATURE * noise, y

    return augment, lambda: path.read_text().split()


def split_forms(c):
    """For each pipeline: the counts, and the noise drawn on this task, once for each row mapped."""
    tf.random.set_seed(1)
    (c.folder / str(c.rank)).mkdir()
    path = str(c.folder / str(c.rank) / "records")
    with tf.io.TFRecordWriter(path) as writer:
        for row in range(COUNT):
            writer.write(str(row))

    def parse(record):
        row = tf.strings.to_number(record, tf.int32)
        return tf.gather(X, row), tf.gather(Y, row)

    records = tf.data.TFRecordDataset(path)
    forms = {
        "before the shuffle": lambda f: records.map(parse).map(f, AUTO).shuffle(9).batch(6),
        "after the shuffle": lambda f: records.shuffle(9).map(parse).map(f, AUTO).batch(6, True),
        "and after the batch": lambda f: (
            slices((X, Y)).map(f, AUTO).batch(6).map(lambda x, y: (x, 2 * y))
        ),
        "shuffled batches": lambda f: slices((X, Y)).map(f, AUTO).batch(6).shuffle(3).prefetch(1),
    }
    found = {}
    for name, make in forms.items():
        augment, drawn = printing(c, name)
        found[name] = {**counted(c, make(augment), epochs=1), "drawn": drawn()}
    return found


def seeded_pipelines(c):
    """What a model that depends on each batch, and on its width, makes of seeded pipelines."""

    def model():
        stack = [layers.Embedding(COUNT, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return same_start(keras.Sequential([keras.Input((None,), dtype="int64"), *stack]))

    def sentence(row):
        return tf.range(row % 5 + 1) + row // 2, tf.cast([row], tf.float32) / COUNT

    def pair(row):
        return tf.stack([row, row // 2]), tf.cast([row], tf.float32) / COUNT

    tf.random.set_seed(None)
    rows, found = tf.data.Dataset.range(COUNT).filter(lambda row: row < COUNT - 3), {}
    forms = {
        "padded": rows.map(sentence).shuffle(9, seed=1).padded_batch(5, None, (np.int64(3), 0.0)),
        "looked at": rows.shuffle(9, seed=1).map(pair).batch(4, drop_remainder=True),
        "batches that mix rows": rows.map(pair).batch(4).map(lambda x, y: (x, y - y[0])),
        "eager": rows.map(pair).shuffle(9, seed=1).batch(7),
        "weighted": rows.map(pair).shuffle(9, seed=1).batch(4).repeat(2),
    }
    next(iter(forms["looked at"]))
    for name, data in forms.items():
        if c.stock:  # Keras starts a dataset more often than it reads it, and so skips orders.
            data = tf.data.Dataset.from_generator(data.__iter__, output_signature=data.element_spec)
        trained, weights = (
            compiled(c, model, run_eagerly=name == "eager"),
            {0: 1.0, 1: 3.0} if name == "weighted" else None,
        )
        losses = [
            c.fit(trained, data, epochs=2, class_weight=weights).history["loss"] for _ in "ab"
        ]
        found[name] = [
            *np.ravel(losses),
            c.evaluate(trained, data),
            *c.predict(trained, data)[:, 0],
        ]
    return found


def shard(data, context):
    return data.shard(context.num_input_pipelines, context.input_pipeline_id)


def input_functions(c):
    """Those that must train on each example once, and the errors of those that cannot."""
    unseeded(c)
    pairs, looked_at = slices((X, Y)), slices((X, Y)).shuffle(COUNT, seed=1)
    if su.is_chief(c.strategy):
        next(iter(looked_at))

    def mine(context):
        return slice(context.input_pipeline_id, None, context.num_input_pipelines)

    def permuted():
        order = np.random.permutation(COUNT)
        return X[order], Y[order]

    def generated(rows):
        return tf.data.Dataset.from_generator(rows, output_signature=SPEC)

    def in_own_order():
        return ((X[row], Y[row]) for row in np.random.default_rng().permutation(COUNT))

    def with_own_words(context):
        lookup = layers.StringLookup(vocabulary=["a", "b", "c"][mine(context)])
        return shard(pairs, context).map(lambda x, y: (x, y * tf.cast(lookup("b"), y.dtype)))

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
        return slices((np.zeros((600, COUNT + 1), "float32"), np.float32(ids[:, None]))).batch(1)

    def batched(function):
        return lambda context: function(context).batch(3)

    whole = {
        "a seed for each": batched(lambda x: shard(pairs.shuffle(COUNT, c.rank), x)),
        "the chief has looked": batched(lambda x: shard(looked_at, x)),
        "unordered": batched(lambda x: shard(unordered(), x)),
        "NumPy shuffles a generator": batched(lambda x: shard(generated(rows_in_random_order), x)),
        "one file for caches": batched(lambda x: shard(pairs, x).cache(str(c.folder / "cache"))),
        "arrays": lambda context: (X[mine(context)], Y[mine(context)]),
        "PyDataset": lambda context: Loader(X[mine(context)], Y[mine(context)]),
    }
    found = {name: counted(c, function) for name, function in whole.items()}
    found["generator"] = counted(
        c,
        lambda context: endless(Loader(X[mine(context)], Y[mine(context)])),
        steps_per_epoch=-(-COUNT // c.tasks // BATCH),
    )
    refused = {
        "same data": batched(lambda _: pairs.shuffle(COUNT).map(noisy)),
        "another order": batched(lambda x: shard(slices(permuted()), x)),
        "another order on each": batched(lambda x: shard(generated(in_own_order), x)),
        "do not make up": batched(lambda x: pairs.shard(4, x.input_pipeline_id)),
        "do not make up its": batched(lambda x: shard(slices((X[mine(x)], Y[mine(x)])), x)),
        "a vocabulary": batched(with_own_words),
        "overlap": lambda _: Loader(),
        f"of {600 * c.tasks} examples": overlapping_late,
        "shares overlap": lambda _: endless(Loader(shuffle=lambda order: None)),
    }
    errors = {}
    for name, function in refused.items():
        steps = 2 if name == "shares overlap" else None
        errors[name] = error_of(functools.partial(counted, c, function, steps_per_epoch=steps))
    return found, errors


def streamed(c):
    """For each kind of input, this task's rows and the ids that the model saw in them."""
    model = counter(c.strategy, "split")
    model.set_weights([np.arange(COUNT + 1)[:, None], np.zeros(1)])
    rows = tf.data.Dataset.range(COUNT - 1).map(lambda row: tf.gather(X, row))
    forms = {
        "arrays": (X[:-1], 11),
        "dataset": (rows.batch(11),),
        "input function": (lambda context: shard(rows, context).batch(5),),
    }
    found = {}
    for name, data in forms.items():
        positions, outputs = zip(*predict_batches(model, *data), strict=True)
        found[name] = np.concatenate(positions), np.concatenate(outputs)[:, 0]
    return found, warnings_of(lambda: c.predict(model, *forms["input function"]))


def a_few_scripts(c):
    return importlib.import_module("tests.programs.generated").scripts(c, range(16))


def many_scripts(c):
    return importlib.import_module("tests.programs.generated").scripts(c, range(16, 96))


def killed_scripts(c):
    """Never returns: the chief gets SIGKILL."""
    importlib.import_module("tests.programs.generated").killed(c, range(100, 110))


def resumed_scripts(c):
    """Goes on from what `killed_scripts` has left on two workers."""
    return importlib.import_module("tests.programs.generated").resumed(c, range(100, 110))
