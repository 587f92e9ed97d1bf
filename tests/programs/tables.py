"""Cases for embedding tables, and for input that parameter-server workers read."""

import functools
import json
import os
import socket
import struct
import time
from unittest import mock

import numpy as np
import psutil
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime.jobs import job_of
from tests.programs.accelerators import operations
from tests.programs.common import (
    BATCH,
    KERAS_3,
    TOKENS,
    Messages,
    Y,
    compiled,
    error_of,
    keras,
    layers,
    trained,
    warnings_of,
)
from tests.programs.counting import COUNT, counter, pairs

ROWS, WIDTH = 11, 3
IDS = TOKENS * 2 - (TOKENS > 3)  # With repeats in every batch, and rows that none touches.
START = np.random.default_rng(2).uniform(-0.5, 0.5, (ROWS, WIDTH)).astype("float32")
optimizers = keras.optimizers


def twice_called(kind):
    def make():
        ids, table = keras.Input((5,), dtype="int64"), kind(ROWS, WIDTH, name="table")
        both = layers.Concatenate()([layers.Flatten()(table(x)) for x in (ids, ids[:, :2])])
        model = keras.Model(ids, layers.Dense(1, kernel_initializer="ones")(both))
        table.set_weights([START])
        return model

    return make


def largest_error(y, y_pred):
    return tf.reduce_max((y - y_pred) ** 2)


def one_at_a_time(c):
    """Options that make even a parameter-server job take its steps in order."""
    return {
        "callbacks": [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]
    }


def equals_embedding(c):
    def scaled():
        inner = optimizers.Adagrad(0.1, global_clipnorm=0.5)
        if not KERAS_3 and isinstance(c.strategy, tf.distribute.ParameterServerStrategy):
            return inner  # Keras 2 refuses to scale the loss there.
        return keras.mixed_precision.LossScaleOptimizer(inner)

    sharded, results = layers.Embedding if c.stock else su.ShardedEmbedding, []
    for kind, optimizer, loss in (
        (layers.Embedding, lambda: optimizers.Adagrad(0.1), "mse"),
        (layers.Embedding, lambda: optimizers.SGD(0.005), largest_error),
        (sharded, lambda: optimizers.SGD(0.05, clipnorm=0.5), "mse"),
        (sharded, lambda: optimizers.Adagrad(0.1, clipvalue=0.3), "mse"),
        (sharded, scaled, largest_error),
    ):
        model = compiled(c, twice_called(kind), optimizer, loss=loss)
        results.append(trained(c, model, IDS, Y, **one_at_a_time(c)))
    return [results, c.predict(model, IDS, batch_size=BATCH), np.asarray(model(IDS))]


def whole_tables_in_a_step(c):
    """For each optimizer: the ops of its step that gather rows, and those that give a table."""
    found = {}
    for optimizer in (optimizers.SGD, optimizers.Adagrad):
        model = compiled(c, twice_called(layers.Embedding), optimizer)
        c.fit(model, IDS[:8], Y[:8])
        (runner,) = model.strategy_utils_cache.runners.values()
        is_remote = hasattr(runner, "_work")
        step = runner._work.get_concrete_function() if is_remote else runner._call._traces[0][1]
        ops = list(operations(step.graph))
        found[optimizer.__name__] = (
            [op.name for op in ops if op.type == "ResourceGather"],
            [x.name for op in ops for x in op.outputs if x.shape == (ROWS, WIDTH)],
        )
    return found


def bytes_of_a_step(c):
    """What this worker's collectives send, for 2,000 ids a worker, and the losses."""
    sent = []

    def counted(name, share):
        real = getattr(tf.raw_ops, name)

        def collective(input, **options):
            if not tf.executing_eagerly():
                size = tf.size(input) * input.dtype.size
                tf.numpy_function(lambda n: sent.append(n * share), [size], [])
            return real(input=input, **options)

        return mock.patch.object(tf.raw_ops, name, collective)

    def make():
        steps = [su.ShardedEmbedding(100_000, 32), layers.Flatten(), layers.Dense(1)]
        return keras.Sequential([keras.Input((10,), dtype="int64"), *steps])

    model, others = compiled(c, make, lambda: optimizers.Adam(0.1)), c.replicas - 1
    ids = np.random.default_rng(0).integers(0, 100_000, (200 * c.replicas, 10))
    with (
        counted("CollectiveReduceV2", 2 * others / c.replicas),
        counted("CollectiveGatherV2", others),
        counted("CollectiveAllToAllV2", others / c.replicas),
    ):
        losses = trained(c, model, ids, np.ones(len(ids)), batch_size=len(ids))["history"]["loss"]
    return sum(sent) / 2, losses


def row_wise_adam(c):
    """Ours after a resume, and Adam on the touched rows, written out in NumPy."""

    def make():
        table = su.ShardedEmbedding(ROWS, WIDTH)
        model = keras.Sequential([keras.Input((5,), dtype="int64"), table])
        table.set_weights([START])
        return model

    targets = np.ones((*IDS.shape, WIDTH), "float32")
    for epochs in (1, 2):
        model = compiled(c, make, lambda: optimizers.AdamW(0.1, weight_decay=0.2))
        trained(c, model, IDS, targets, epochs=epochs, model_dir=c.folder, **one_at_a_time(c))
    table, mean, square, step = START.astype(float), np.zeros(START.shape), np.zeros(START.shape), 0
    for start in [*range(0, len(IDS), BATCH)] * 2:
        ids, gradient, step = IDS[start : start + BATCH].ravel(), np.zeros(START.shape), step + 1
        np.add.at(gradient, ids, 2 * (table[ids] - 1) / table[ids].size)
        own = np.unique(ids)
        mean[own] += 0.1 * (gradient[own] - mean[own])
        square[own] += 0.001 * (gradient[own] ** 2 - square[own])
        rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        table[own] -= 0.1 * 0.2 * table[own] + rate * mean[own] / (np.sqrt(square[own]) + 1e-7)
    shards = getattr(getattr(model.weights[0], "_value", model.weights[0]), "shards", {})
    return model.get_weights()[0], table, [(s.shape[0], s.device) for s in shards.values()]


def _two_optimizers():
    by_path = {".*embeddings": optimizers.Adam(0.1, weight_decay=0.1)}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(use_ema=True), by_path))


def optimizer_makers():
    """Every optimizer that this Keras has, and the options that change its slots or its steps."""
    kinds = {
        name: kind
        for name, kind in vars(optimizers).items()
        if isinstance(kind, type) and hasattr(kind, "update_step") and "Optimizer" not in name
    }
    makers = {name: functools.partial(kind, 0.05, weight_decay=0.1) for name, kind in kinds.items()}
    makers["amsgrad"] = lambda: optimizers.Adam(0.05, amsgrad=True)
    makers["centered"] = lambda: optimizers.RMSprop(0.05, momentum=0.5, centered=True)
    makers["nesterov"] = lambda: optimizers.SGD(0.05, momentum=0.5, nesterov=True)
    if hasattr(optimizers, "MultiOptimizer"):
        makers["MultiOptimizer"] = _two_optimizers
        makers["scaled"] = lambda: keras.mixed_precision.LossScaleOptimizer(_two_optimizers())
    else:
        makers.pop("Muon", None)  # In Keras 3.10 it fails on TensorFlow, with any variable.
    return makers


def every_optimizer(c):
    """For each: our table, and Keras's own optimizer run on a variable of just the touched rows.

    Both steps touch the same three rows, so that variable is square, as is our second table.
    """
    ids, found = np.array([9, 2, 2, 6]), {}
    touched, places = np.unique(ids, return_inverse=True)
    targets = np.linspace(-1, 1, 4 * WIDTH, dtype="float32").reshape(4, WIDTH)

    def ours(optimizer, start, ids):
        table = su.ShardedEmbedding(len(start), WIDTH)
        model = compiled(
            c, lambda: keras.Sequential([keras.Input((), dtype="int64"), table]), optimizer
        )
        table.set_weights([start])
        return trained(c, model, ids, targets, **one_at_a_time(c))["weights"][0]

    for name, make in optimizer_makers().items():
        rows = (keras.Variable if KERAS_3 else tf.Variable)(START[touched], name="embeddings")
        optimizer = _two_optimizers() if name == "scaled" else make()
        for _ in range(2):
            gradient = np.zeros((3, WIDTH), "float32")
            np.add.at(gradient, places, 2 * (rows.numpy()[places] - targets) / targets.size)
            optimizer.apply_gradients([(tf.constant(gradient), rows)])
        expected = START.copy()
        expected[touched] = rows.numpy()
        found[name] = ours(make, START, ids), expected
        if name == "Adafactor":
            found["square"] = ours(make, START[touched], places), rows.numpy()
    return found


class SlotsByPath(optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.sums = {"table": self.add_variable_from_reference(variables[0], "sum")}


def saved_whole(c):
    model = compiled(c, twice_called(su.ShardedEmbedding), optimizers.Adam)
    best = keras.callbacks.ModelCheckpoint(str(c.folder / f"task{c.rank}.keras"))
    trained(c, model, IDS, Y, callbacks=[best], model_dir=c.folder / "run")
    with su.output_path(c.folder / "export", c.strategy) as path:
        model.export(path)
    loaded = keras.models.load_model(c.folder / "task0.keras")
    export = tf.saved_model.load(str(c.folder / "export"))
    served = export.serve(IDS)
    expected = c.predict(model, IDS)
    with c.scope():
        again = keras.models.load_model(c.folder / "task0.keras")
    for each in (again, model):
        trained(c, each, IDS, Y, epochs=1, **one_at_a_time(c))
    return np.array([(loaded(IDS), expected), (served, expected), (again(IDS), model(IDS))])


def table_mistakes(c):
    make = twice_called(su.ShardedEmbedding)
    averaged = compiled(c, make, lambda: optimizers.SGD(use_ema=True))
    stock = make()
    stock.compile("sgd", "mse")

    def large():
        rest = [layers.Embedding(1 << 21, 3), layers.Flatten(), layers.Dense(1)]
        return keras.Sequential([keras.Input((5,)), *rest])

    with Messages() as lines:
        c.fit(compiled(c, large, optimizers.Adam), IDS[:2], Y[:2])
    return {
        "an id too large": error_of(lambda: c.fit(compiled(c, make), IDS + 3, Y)),
        "a negative id": error_of(lambda: c.predict(compiled(c, make), IDS - 1)),
        "a moving average": error_of(lambda: c.fit(averaged, IDS, Y)),
        "slots by path": error_of(lambda: c.fit(compiled(c, make, SlotsByPath), IDS, Y)),
        "stock fit": error_of(lambda: stock.fit(IDS, Y, verbose=0)),
        "a large stock table": " ".join(lines),
    }


def called_on_one_task(c):
    model = compiled(c, twice_called(su.ShardedEmbedding))
    return error_of(lambda: c.evaluate(model, IDS, Y) if c.rank else model(IDS))


def where_input_is_read(c):
    """For each input function: how often each example was used, the log, and who read it."""

    def on_workers(context):
        own = pairs().shard(context.num_input_pipelines, context.input_pipeline_id)
        return own.shuffle(COUNT).batch(4)

    def in_python(context):
        return on_workers(context).map(
            lambda x, y: (tf.ensure_shape(tf.numpy_function(lambda x: x, [x], x.dtype), x.shape), y)
        )

    def from_chiefs_file(context):
        lines = tf.data.TextLineDataset("only_here.txt").map(
            lambda t: (tf.strings.to_number(t)[None],) * 2
        )
        return lines.shard(context.num_input_pipelines, context.input_pipeline_id).batch(4)

    os.chdir(c.folder)  # The workers stay where they are.
    np.savetxt("only_here.txt", np.arange(COUNT))
    model, found = counter(c), {}
    for function in (on_workers, in_python, from_chiefs_file):
        with Messages() as lines:
            found[function.__name__] = c.fit(model, function, epochs=2).history["seen"], lines
    return found


def shuffled_before_the_shard(c):
    """For each pipeline, how often each example was used."""
    scale = tf.Variable(1.0)

    def in_python(x, y):
        return tf.ensure_shape(tf.numpy_function(lambda x: x, [x], x.dtype), x.shape), y

    def with_variable(x, y):
        return x * scale, y

    def sampled(seed):
        return tf.data.Dataset.sample_from_datasets([pairs().take(9), pairs().skip(9)], seed=seed)

    def trained(make_whole, prepare=lambda x, y: (x, y)):
        def function(context):
            own = make_whole().shard(context.num_input_pipelines, context.input_pipeline_id)
            return own.map(prepare).batch(4)

        return c.fit(model, function, epochs=2).history["seen"]

    model, outside = counter(c), pairs().shuffle(COUNT, 7)
    return {
        "unseeded": trained(lambda: pairs().shuffle(COUNT)),
        "sampled": trained(lambda: sampled(None)),
        "outside, with a variable": trained(lambda: outside, with_variable),
        "inside": trained(lambda: pairs().shuffle(COUNT, 7)),
        "inside, with a variable": trained(lambda: pairs().shuffle(COUNT, 7), with_variable),
        "outside": trained(lambda: outside),
        "outside, in Python": trained(lambda: outside, in_python),
        "sampled, in Python": trained(lambda: sampled(7), in_python),
    }


def resumed_endless_shares(c):
    """How often each example was used, after each of three runs that resume one another."""

    def function(context):
        own = pairs().shard(context.num_input_pipelines, context.input_pipeline_id)
        return own.shuffle(COUNT).repeat().batch(4)

    for epochs in (1, 2, 3):
        history = c.fit(counter(c), function, epochs=epochs, steps_per_epoch=9, model_dir=c.folder)
    return np.cumsum(history.history["seen"], 0)


def own_traffic():
    """The bytes that this process has sent and received over its open connections."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, connection.type) as duplicate:
            info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        total += sum(struct.unpack_from("2Q", info, 120))  # tcpi_bytes_acked and _received.
    return total


def chiefs_traffic(c):
    """Bytes a step, for batches of 32 and of 32,768 rows of 20 bytes."""

    def measured(rows, as_function):
        marks = []

        def mark(epoch, logs):
            marks.append(own_traffic())

        data = tf.data.Dataset.from_tensors(rows).map(lambda n: (tf.ones([n, 4]), tf.ones([n, 1])))
        x = (lambda context: data.repeat()) if as_function else data.repeat()
        counting = keras.callbacks.LambdaCallback(on_epoch_end=mark)
        c.fit(model, x, epochs=2, steps_per_epoch=20, callbacks=[counting])
        return (marks[1] - marks[0]) / 20

    model = compiled(c)
    return {
        name: [measured(rows, name == "input function") for rows in (32, 32_768)]
        for name in ("dataset", "input function")
    }


def slow_input(c):
    def decode(x):
        time.sleep(0.4)  # Far longer than a step, on a busy machine too.
        return x

    slow = (
        pairs()
        .batch(4)
        .map(lambda x, y: (tf.reshape(tf.numpy_function(decode, [x], x.dtype), [-1, 1]), y))
    )
    return warnings_of(lambda: c.fit(counter(c), slow.repeat(), steps_per_epoch=14))


def four_gigabytes(c):
    """Table and Adagrad's slot. The first run is killed in its second epoch."""
    rows = 15_625_000

    def make():
        table = su.ShardedEmbedding(rows, 32, keras.initializers.RandomUniform(seed=1))
        return keras.Sequential(
            [keras.Input((1,), dtype="int64"), table, layers.Flatten(), layers.Dense(1)]
        )

    def kill(epoch, logs):
        marker = c.folder / "killed"
        if epoch == 1 and not marker.exists():
            note_memory(c, "first")
            if c.rank == 0:
                marker.touch()
                os.kill(os.getpid(), 9)

    ids = np.arange(64)[:, None] * (rows // 64)
    model = compiled(c, make, lambda: optimizers.Adagrad(0.5))
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=kill)]
    with Messages() as lines:
        history = c.fit(model, ids, ids % 3, epochs=2, callbacks=callbacks, model_dir=c.folder)
    note_memory(c, "second")
    return (
        history.history["loss"],
        lines,
        [json.loads(p.read_text()) for p in c.folder.glob("*.json")],
    )


def note_memory(c, name):
    """The most that any task of this launcher has held."""
    if c.rank == 0:
        tasks = [p for p in psutil.Process().parent().children() if "TF_CONFIG" in p.environ()]
        statuses = [open(f"/proc/{task.pid}/status").read() for task in tasks]  # noqa: SIM115
        peaks = [int(text.split("VmHWM:")[1].split()[0]) * 1024 for text in statuses]
        (c.folder / f"{name}.json").write_text(json.dumps(max(peaks)))


def one_more_epoch(c):
    """The table and Adam's slots as they were restored, and as they were saved."""

    def state():
        slots = [v for v in model.optimizer.variables if v.shape[:1] == (ROWS,)]
        return np.array([v.numpy() for v in (model.weights[0], *slots)])

    found, model = {}, compiled(c, twice_called(su.ShardedEmbedding), optimizers.Adam)
    note = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: found.update(before=state()))
    epochs = 1 + (c.folder / "checkpoints").exists()
    epochs = job_of(c.strategy).communicator.all_gather_object("looking", epochs)[0]
    trained(c, model, IDS, Y, epochs=epochs, model_dir=c.folder, callbacks=[note])
    return {**found, "after": state()}


def a_lost_worker(c):
    def shard(context):
        return pairs().shard(context.num_input_pipelines, context.input_pipeline_id).batch(2)

    def kill(batch, logs):
        for task in psutil.Process().parent().children() if batch == 3 else ():
            config = json.loads(task.environ().get("TF_CONFIG", "{}"))
            if config.get("task") == {"type": "worker", "index": 1}:
                task.kill()

    with Messages() as lines:
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=kill)]
        return c.fit(counter(c), shard, epochs=2, callbacks=callbacks).history["seen"], lines
