"""Cases that count example ids, and that check `evaluate` and `predict`."""

import threading

import numpy as np
import psutil
import tensorflow as tf

import strategy_utils as su
from strategy_utils._compat import distribute
from strategy_utils._compat.keras import raw
from tests.programs.accelerators import operations
from tests.programs.common import CLASSES, KERAS_3, X, compiled, dense, error_of, keras, layers

COUNT = 23
IDS = np.arange(COUNT, dtype="float32")[:, None]


class Seen(keras.metrics.Metric):
    """How often each label was seen."""

    def __init__(self):
        super().__init__(name="seen")
        self.counts = self.add_weight(shape=(COUNT,), initializer="zeros", name="counts")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.counts.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(y_true[:, 0], "int32"), COUNT), 0))

    def result(self):
        return tf.convert_to_tensor(self.counts)

    def reset_state(self):
        self.counts.assign(tf.zeros(COUNT))


def counter(c):
    def make():
        return keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])

    return compiled(c, make, lambda: keras.optimizers.SGD(0.0), metrics=lambda: [Seen()])


def pairs():
    return tf.data.Dataset.from_tensor_slices((IDS, IDS))


def data_forms(c):
    path = str(c.folder / f"only_file.{c.rank}")
    np.savetxt(path, IDS)
    lines = tf.data.TextLineDataset([path]).map(lambda t: (tf.strings.to_number(t)[None],) * 2)

    def uneven(context):
        """The last pipeline gets nothing, and the first most."""
        count, me = context.num_input_pipelines, context.input_pipeline_id
        cuts = [0, COUNT] if count == 1 else [0, *[COUNT - 5] * (count - 2), COUNT, COUNT]
        return pairs().take(cuts[me + 1]).skip(cuts[me]).batch(3)

    def own_arrays(context):
        return (IDS[context.input_pipeline_id :: context.num_input_pipelines],) * 2

    return {
        "arrays": {"x": IDS, "y": IDS, "batch_size": 4},
        "unseeded shuffle": {"x": pairs().shuffle(COUNT).batch(4)},
        "one file, unknown length": {"x": lines.shuffle(COUNT).batch(4)},
        "input function": {"x": uneven},
        "an input function's arrays": {"x": own_arrays, "batch_size": 12},
    }


def every_example_once(c):
    model, seen = counter(c), {}
    for name, data in data_forms(c).items():
        seen[name] = c.fit(model, epochs=2, **data).history["seen"]
        seen[name].append(c.evaluate(model, return_dict=True, **data)["seen"])
    on_cpu = {"device": "CPU", "return_dict": True, **data_forms(c)["input function"]}
    seen["input function"].append(c.evaluate(model, **on_cpu)["seen"])
    generator = ((IDS[i : i + 4], IDS[i : i + 4]) for i in range(0, COUNT, 4))
    seen["generator"] = c.fit(model, generator).history["seen"]
    return seen


def rows_in_order(c):
    model = counter(c)

    def by_batch(context):
        batches = pairs().batch(2)
        return batches.shard(context.num_input_pipelines, context.input_pipeline_id)

    inputs = [{"x": IDS, "batch_size": 11}, {"x": pairs().batch(2)}, {"x": by_batch}]
    return [c.predict(model, **data) for data in inputs] + [c.predict(model, IDS, device="CPU")]


def memory_of_predict(c):
    """The peak that `predict` adds to this task, in copies of its 300 MB of outputs."""
    model = compiled(c, lambda: keras.Sequential([keras.Input((4,)), layers.Dense(512)]))
    x, me, done = np.ones((150_000, 4), "float32"), psutil.Process(), threading.Event()
    c.predict(model, x[:2100], batch_size=1024)
    sizes = [me.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(me.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    outputs = c.predict(model, x, batch_size=1024)
    done.set()
    watcher.join(10)
    return (max(sizes) - sizes[0]) / outputs.nbytes


def stateful_metrics(c):
    def measures():
        return [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]

    options = {"loss": "binary_crossentropy", "metrics": measures}
    model = compiled(c, lambda: dense(activation="sigmoid"), **options)
    devices = [{}] * 2 if c.stock else [{}, {"device": "CPU"}]
    return [c.evaluate(model, X, CLASSES, batch_size=8, return_dict=True, **d) for d in devices]


def disagreement(c):
    model = counter(c)
    return [
        error_of(lambda: c.fit(model, pairs().skip(4 * c.rank).batch(4))),
        error_of(lambda: c.fit(model, pairs().skip(9 * c.rank).batch(4).filter(lambda *_: True))),
        error_of(lambda: c.predict(model, IDS + c.rank)),
        error_of(lambda: (c.evaluate if c.rank else c.fit)(model, IDS, IDS)),
    ]


def no_lost_update(c):
    random = np.random.default_rng(0)
    x = random.normal(size=(2048, 4)).astype("float32")
    y = (x.sum(1) > 0).astype("float32")

    def measures():
        return ["accuracy", keras.metrics.TruePositives(0.0, name="positives")]

    options = {"loss": "binary_crossentropy", "metrics": measures}
    model = compiled(
        c, lambda: dense(activation="sigmoid"), lambda: keras.optimizers.Adam(0.02), **options
    )
    history = c.fit(model, x, y, batch_size=16, epochs=3).history
    return {
        "iterations": int(np.asarray(model.optimizer.iterations)),
        "positives": [count / y.sum() for count in history["positives"]],
        "accuracy": c.evaluate(model, x, y, batch_size=512, return_dict=True)["accuracy"],
    }


def beyond_2_gb(c):
    x = np.zeros((2200, 250_000), "float32")  # Zeros take no memory until they are copied.
    y = np.arange(len(x), dtype="float32")[:, None] % COUNT

    def make():
        first = layers.Lambda(lambda rows: rows[:, :1])
        return keras.Sequential([keras.Input(x.shape[1:]), first, layers.Dense(1)])

    model = compiled(c, make, metrics=lambda: [Seen()])
    runs = {"arrays": c.fit(model, x, y, batch_size=20)}
    runs["dataset"] = c.fit(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(20))
    seen = {form: history.history["seen"][0].sum() for form, history in runs.items()}
    return {"rows": len(x), **seen}


def places_of_an_update(c):
    """The jobs on which Adam takes its roots."""
    model = compiled(c, optimizer=keras.optimizers.Adam)
    c.fit(model, X[:4], X[:4, :1])
    (runner,) = model.strategy_utils_cache.runners.values()
    ops = operations(runner._work.get_concrete_function().graph)
    return {tf.DeviceSpec.from_string(op.device).job for op in ops if op.type == "Sqrt"}


def partitioned_embedding(c):
    def make():
        return keras.Sequential(
            [keras.Input((1,)), layers.Embedding(40_000, 8), layers.Flatten(), layers.Dense(1)]
        )

    model = compiled(c, make, lambda: keras.optimizers.Adam(0.05))
    table = model.layers[0].embeddings
    data = {"x": IDS * 1700, "y": IDS % 2, "batch_size": 8, "model_dir": c.folder}
    losses = c.fit(model, epochs=12, **data).history["loss"]
    resumed = compiled(c, make, lambda: keras.optimizers.Adam(0.05))
    c.fit(resumed, epochs=12, **data)
    same = all(map(np.array_equal, model.get_weights(), resumed.get_weights()))
    parts = distribute.partitions_of(raw(table))
    servers = {part.device for part in parts if "/job:ps/" in part.device}
    rows = sum(part.shape[0] for part in parts)
    return {"servers": len(servers), "rows": rows, "losses": losses, "restored": same}


def refused_under_parameter_server(c):
    errors = [error_of(lambda: c.fit(compiled(c, jit_compile=True), X, CLASSES))]
    if KERAS_3:
        model = compiled(c, optimizer=lambda: keras.optimizers.SGD(gradient_accumulation_steps=2))
        errors.append(error_of(lambda: c.fit(model, X, CLASSES)))
    return errors


def files_written_once(c):
    own = c.folder / f"task{c.rank}"
    own.mkdir()
    batches_seen = []

    class Own(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            batches_seen.append(batch)
            if su.is_chief(c.strategy):
                self.model.get_metrics_result()  # On one task alone, this must not wait.
                self.model.stop_training = len(batches_seen) == 8

    callbacks = [
        keras.callbacks.ModelCheckpoint(str(own / "{epoch}.keras")),
        keras.callbacks.CSVLogger(str(own / "log.csv")),
        keras.callbacks.TensorBoard(str(own / "board")),
        Own(),
    ]
    model = compiled(c, lambda: dense(layers.BatchNormalization()), steps_per_execution=4)
    c.fit(
        model, X, CLASSES, batch_size=3, epochs=5, callbacks=callbacks, validation_data=(X, CLASSES)
    )
    if su.is_chief(c.strategy) and KERAS_3:
        model.save(own / "alone.keras")
    with su.output_path(c.folder / "out" / "model.keras", c.strategy) as path:
        model.save(path)
    loaded = keras.models.load_model(c.folder / "out" / "model.keras")
    return {
        "files": sorted(path.name for path in own.iterdir()),
        "out": [path.name for path in (c.folder / "out").iterdir()],
        "batches": batches_seen,
        "weights": model.get_weights(),
        "difference": np.abs(loaded(X) - c.predict(model, X)).max(),
        "archive": (c.folder / "out" / "model.keras").read_bytes(),
    }


def failed_output(c):
    def write():
        with su.output_path(c.folder / "result", c.strategy) as path:
            with open(path, "w") as file:
                file.write("new")
            if c.rank == c.tasks - 1:
                raise OSError("disk on fire")

    (c.folder / "result").write_text("old")
    error = error_of(write)
    return error, {path.name: path.read_text() for path in c.folder.iterdir() if path.is_file()}
