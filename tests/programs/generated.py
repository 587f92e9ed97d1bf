"""Scripts put together from parts, chosen by a seed."""

import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import tensorflow as tf

import strategy_utils as su
from tests.programs import inputs
from tests.programs.common import keras
from tests.programs.inputs import AUTO, BATCH, COUNT, SPEC, Loader, X, Y, slices

PARTS = {
    "seeded": ["nothing", "everything", "NumPy", "TensorFlow", "each task otherwise"],
    "source": ["slices", "slices", "files", "from_generator", "PyDataset", "generator", "arrays"],
    "shuffle": ["none", "first", "after the map", "of batches", "once"],
    "map": ["none", "random", "parallel", "unordered", "Python"],
    "chief": ["nothing", "looks", "looks each epoch", "draws", "draws each epoch", "sets weights"],
    "step": ["split", "gathered"],
    "held out": ["nothing", "nothing", "by skip", "by take"],
    "after the batch": ["nothing", "a map", "rows moved", "unbatch", "repeat"],
    "passed as": ["data", "data", "an input function"],
}


def seed(c, what):
    inputs.unseeded(c)
    if what == "everything":
        keras.utils.set_random_seed(1)
    elif what == "NumPy":
        np.random.seed(1)
    elif what == "TensorFlow":
        tf.random.set_seed(1)
    elif what == "each task otherwise":
        keras.utils.set_random_seed(c.rank)


def held_out(c, data, parts):
    """Returns the rows to train on, and the ids of the others, which this task reads alone."""
    if parts["held out"] == "nothing" or parts["source"] != "slices":
        return data, []
    is_seeded_by_rank = parts["seeded"] == "each task otherwise"
    if is_seeded_by_rank:  # The global seed is part of a shuffle's, and other splits are refused.
        tf.random.set_seed(1)
    seed = 5 if parts["is stopped"] else None
    once = data.shuffle(COUNT, seed, reshuffle_each_iteration=False)
    if is_seeded_by_rank:
        tf.random.set_seed(c.rank)
    kept, others = once.skip(6), once.take(6)
    if parts["held out"] == "by take":
        kept, others = once.take(COUNT - 6), once.skip(COUNT - 6)
    return kept, [int(np.argmax(x)) for x, _ in others]


def rows_of(c, parts):
    if parts["source"] == "files":
        data = inputs.in_files(c.folder / str(c.rank), np.array_split(range(COUNT), 4))
    elif parts["source"] == "from_generator":
        data = tf.data.Dataset.from_generator(inputs.rows_in_random_order, output_signature=SPEC)
    else:
        data = slices((X, Y))
    data, others = held_out(c, data, parts)
    if parts["shuffle"] in ("first", "once"):
        data = data.shuffle(COUNT, reshuffle_each_iteration=parts["shuffle"] == "first")
    return data, others


def batches_of(data, parts, size):
    if parts["map"] == "random":
        data = data.map(inputs.noisy)
    elif parts["map"] == "Python":
        data = data.map(inputs.noisy_in_python, AUTO)
    elif parts["map"] != "none":
        data = data.map(inputs.noisy, AUTO, deterministic=parts["map"] == "parallel")
    if parts["shuffle"] == "after the map":
        data = data.shuffle(COUNT)
    data = data.batch(size)
    if parts["shuffle"] == "of batches":
        data = data.shuffle(5)
    if parts["after the batch"] == "a map":
        data = data.map(lambda x, y: (x, y + 1))
    elif parts["after the batch"] == "rows moved":
        data = data.map(lambda x, y: (x[::-1], y[::-1]))
    elif parts["after the batch"] == "unbatch":
        data = data.unbatch().batch(size)
    elif parts["after the batch"] == "repeat":
        data = data.repeat(1)
    return data.prefetch(AUTO)


def from_python(parts):
    shuffle = (lambda order: None) if parts["shuffle"] == "none" else np.random.shuffle
    noise = (lambda: 0) if parts["map"] == "none" else np.random.normal
    if parts["source"] == "PyDataset":
        return Loader(shuffle=shuffle, noise=noise)

    def generator():
        yield from inputs.endless(Loader(shuffle=shuffle, noise=noise))

    return generator()


def script(c, parts, **options):
    seed(c, parts["seeded"])
    alone = parts["chief"] if su.is_chief(c.strategy) else "nothing"
    options["step"], looked_at, others = parts["step"], None, []
    if alone == "draws":
        np.random.rand(), random.random(), tf.random.uniform([])
    if parts["source"] == "arrays":
        data = X
        options |= {"y": Y, "batch_size": BATCH, "shuffle": parts["shuffle"] != "none"}
    elif parts["source"] in ("PyDataset", "generator"):
        data = looked_at = from_python(parts)
        options["steps_per_epoch"] = 5 if parts["source"] == "generator" else None
    else:
        looked_at, others = rows_of(c, parts)
        if parts["passed as"] == "data":
            data = looked_at = batches_of(looked_at, parts, BATCH)
        else:
            data = lambda context: batches_of(inputs.shard(looked_at, context), parts, 3)  # noqa: E731

    def look(*_):
        if isinstance(looked_at, tf.data.Dataset):
            list(looked_at)
        elif isinstance(data, Loader):
            data[0]

    def set_bias(*_):
        inputs.counter(c.strategy, parts["step"]).layers[-1].bias.assign([2e5])

    if alone == "looks":
        look()
    hooks = {
        "looks each epoch": look,
        "draws each epoch": lambda *_: np.random.rand(),
        "sets weights": set_bias,
    }
    if alone in hooks:
        callback = keras.callbacks.LambdaCallback(on_epoch_end=hooks[alone])
        options["callbacks"] = [*options.get("callbacks", ()), callback]
    return {**inputs.counted(c, data, **options), "held out": others}


def parts_of(number, is_stopped):
    choose = random.Random(number).choice
    parts = {name: choose(choices) for name, choices in PARTS.items()}
    if parts["source"] == "PyDataset" and parts["chief"] == "draws":
        # One that is shuffled otherwise on the chief, and augments, looks like other data.
        parts["map"] = "none"
    return {**parts, "is stopped": is_stopped}


def outcome(c, parts, **options):
    try:
        return parts, script(c, parts, **options)
    except su.UsageError as error:
        return parts, repr(error)


def scripts(c, seeds):
    return [outcome(c, parts_of(number, False)) for number in seeds]


def killed(c, seeds):
    """Takes each script three steps into its second epoch, where the chief gets SIGKILL.

    A cluster takes seconds to start, so each script runs in a callback of the one before it, and
    one signal ends them all.
    """
    if not seeds:
        if su.is_chief(c.strategy):
            os.kill(os.getpid(), signal.SIGKILL)
        return
    epochs = []

    def after_step(step, logs):
        if len(epochs) == 2 and step == 2:
            killed(c, seeds[1:])

    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: epochs.append(1), on_train_batch_end=after_step
    )
    options = {"model_dir": c.folder / f"run{seeds[0]}", "checkpoint_steps": 1}
    script(c, parts_of(seeds[0], True), callbacks=[callback], **options)


def resumed(c, seeds):
    outcomes = []
    for number in seeds:
        folder = c.folder / f"run{number}"
        if su.is_chief(c.strategy):
            shutil.copytree(Path(os.environ["KILLED_SCRIPTS"], folder.name), folder)
        outcomes.append(outcome(c, parts_of(number, True), model_dir=folder, checkpoint_steps=1))
    return outcomes
