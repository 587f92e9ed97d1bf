"""Cases that stop a job and run it again."""

import os
import resource
import signal
import zipfile

import numpy as np
import tensorflow as tf

import strategy_utils as su
from strategy_utils.runtime.jobs import job_of
from tests.programs.common import KERAS_3, Messages, X, Y, compiled, dense, error_of, keras, layers


class Crash(Exception):
    pass


def attempt(c, name, data=lambda: {"x": X, "y": Y, "batch_size": 3}, crash=None, **options):
    """A run as a new process would make it. Each task has a disk of its own."""
    keras.utils.set_random_seed(0)
    folder = c.folder / f"{name}.{c.rank}"
    folder.mkdir(exist_ok=True)
    dropout = options.pop("dropout", 0.3 * KERAS_3)
    model = compiled(
        c,
        lambda: dense(layers.Dropout(dropout, seed=1)),
        lambda: keras.optimizers.Adam(0.05),
        metrics=["mae"],
    )
    steps = []

    def count(batch, logs):
        steps.append(1)
        if len(steps) == crash:
            raise Crash

    def stop_in_validation(logs):
        if crash == "validation" and len(steps) > 6 and c.rank == c.tasks - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=1, cooldown=1),
        keras.callbacks.EarlyStopping(
            patience=options.pop("patience", 9), restore_best_weights=True
        ),
        keras.callbacks.CSVLogger(str(folder / "log.csv")),
        keras.callbacks.LambdaCallback(on_train_batch_end=count, on_test_begin=stop_in_validation),
    ]
    options = {"epochs": 4, "model_dir": folder, "checkpoint_steps": 4, **options}
    try:
        with Messages() as messages:
            history = c.fit(
                model, **data(), validation_data=(X, -Y), callbacks=callbacks, **options
            )
    except (Crash, su.Preempted):
        return None
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    log = folder / "log.csv"
    return {
        "result": {"weights": weights, "epoch": history.epoch, **history.history},
        "steps": len(steps),
        "messages": "\n".join(messages),
        "csv": log.exists() and [row.split(",")[0] for row in log.read_text().split()],
        "files": sorted(path.name for path in folder.glob("checkpoints/*")),
    }


def interrupted(c, crash, **options):
    whole = attempt(c, "whole", **options)
    assert attempt(c, "parts", crash=crash, **options) is None
    return whole, attempt(c, "parts", **options)


def arrays(c):
    return interrupted(c, crash=18)


def with_outside_state(c, name, crash=None, eager=False):
    """The step uses an optimizer and two variables that the model does not hold."""
    optimizer = keras.optimizers.Adam(0.05)
    scale, offsets = tf.Variable(1.0, trainable=False), tf.Variable([0.0], trainable=False)

    class Stepping(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) * scale + offsets - data[1]) ** 2)
            gradients = tape.gradient(loss, self.trainable_weights)
            optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"error": loss.numpy() if eager else loss}

    class Annealing(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch
            scale.assign_add(0.25)

        def on_train_batch_end(self, batch, logs=None):
            if (self.epoch, batch) == crash:
                raise Crash

        def on_epoch_end(self, epoch, logs=None):
            optimizer.learning_rate.assign(optimizer.learning_rate * 0.5)
            offsets.assign_add([0.25])

    model = compiled(c, lambda: Stepping([keras.Input((4,)), dense()]), run_eagerly=eager)
    options = {"model_dir": c.folder / name, "checkpoint_steps": 2, "callbacks": [Annealing()]}
    c.fit(model, X, Y, batch_size=3, epochs=3, shuffle=False, **options)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def outside_state(c):
    whole = with_outside_state(c, "whole")
    assert error_of(lambda: with_outside_state(c, "parts", crash=(1, 3))).startswith("Crash")
    return whole, with_outside_state(c, "parts")


def outside_state_without_a_graph(c):
    return error_of(lambda: with_outside_state(c, "eager", eager=True))


def in_validation(c):
    return interrupted(c, crash="validation", validation_device="CPU")


def seeded_shuffle():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(17, seed=3)


def dataset(c):
    return interrupted(c, 18, data=lambda: {"x": seeded_shuffle().batch(3).filter(lambda *_: True)})


def endless_dataset(c):
    return interrupted(
        c, 18, data=lambda: {"x": seeded_shuffle().repeat().batch(3), "steps_per_epoch": 6}
    )


def input_function(c):
    def shard(context):
        own = seeded_shuffle().shard(context.num_input_pipelines, context.input_pipeline_id)
        return own.take(6 * context.num_replicas_in_sync // context.num_input_pipelines).batch(1)

    return interrupted(c, 18, data=lambda: {"x": shard})


class Curriculum(keras.utils.Sequence):
    """Two epochs make one pass."""

    ended = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return X[index : index + 3], Y[index : index + 3]

    def on_epoch_end(self):
        self.ended += 1


def py_dataset(c):
    made = []
    runs = interrupted(
        c, 18, data=lambda: {"x": made.append(Curriculum()) or made[-1], "steps_per_epoch": 6}
    )
    assert [data.ended for data in made] == [4, 2, 4]
    return runs


def finished(c):
    whole, half = attempt(c, "whole"), attempt(c, "parts", epochs=2)
    stopped = attempt(c, "stopped", patience=1)
    return {
        "whole": whole,
        "half": half,
        "again": attempt(c, "parts", epochs=2),
        "more": attempt(c, "parts"),
        "stopped": stopped,
        "stopped again": attempt(c, "stopped", patience=1),
    }


def damaged(c):
    whole = attempt(c, "whole")
    attempt(c, "parts", crash=18)
    if c.rank == 0:
        newest = max((c.folder / "parts.0").glob("checkpoints/*"))
        (tensors,) = newest.glob("*.data-*")
        contents = bytearray(tensors.read_bytes())
        contents[len(contents) // 2] ^= 1
        tensors.write_bytes(contents)
        newest.with_name("ckpt-000000018-00002").mkdir()  # As a kill in a save leaves.
    return whole, attempt(c, "parts")


def full_disk(c):
    whole = attempt(c, "whole")
    attempt(c, "parts", epochs=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        full = attempt(c, "parts", epochs=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return whole, full, attempt(c, "parts")


def other_strategy(c):
    """The first half runs under the strategy, and the second on one device."""
    attempt(c, "parts", crash=18, dropout=0)
    c.strategy = None
    return attempt(c, "whole", dropout=0), attempt(c, "parts", dropout=0)


def refusals(c):
    def contents():
        return {path: path.read_bytes() for path in c.folder.glob("checkpoints/*/*")}

    def fit(**options):
        return error_of(lambda: c.fit(compiled(c, **options), X, Y, epochs=2, model_dir=c.folder))

    def frozen():
        model = dense()
        model.layers[1].trainable = False
        return model

    c.fit(compiled(c), X, Y, model_dir=c.folder)
    before = contents()
    errors = {
        "layers": fit(make=lambda: dense(activation="relu")),
        "weights": fit(make=lambda: dense(use_bias=False)),
        "trainable weights": fit(make=frozen),
        "optimizer": fit(optimizer=keras.optimizers.Adam),
    }
    intact = contents() == before
    job_of(c.strategy).communicator.all_gather_object("every task has looked")
    if c.rank == 0:
        with zipfile.ZipFile(c.folder / "checkpoints" / "ckpt-9-9.zip", "w") as archive:
            archive.writestr("state.json", '{"format_version": 99}')
    return errors, intact, fit()


def in_validation_on_the_cpu(c):
    """Each task validates by itself there, and this validation would never end."""

    def preempt(logs):
        if c.rank == c.tasks - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        c.fit(
            compiled(c),
            X,
            Y,
            validation_data=tf.data.Dataset.from_tensors((X, Y)).repeat(),
            validation_steps=10**9,
            validation_device="CPU",
            callbacks=[keras.callbacks.LambdaCallback(on_test_begin=preempt)],
            model_dir=c.folder,
        )
    except su.Preempted:
        return [path.name for path in c.folder.glob("checkpoints/*")]
