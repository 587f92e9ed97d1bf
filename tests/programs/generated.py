"""Scripts put together from parts, chosen by a seed."""

import random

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


def pipeline(c, parts):
    if parts["source"] == "files":
        data = inputs.in_files(c.folder / str(c.rank), np.array_split(range(COUNT), 4))
    elif parts["source"] == "from_generator":
        data = tf.data.Dataset.from_generator(inputs.rows_in_random_order, output_signature=SPEC)
    else:
        data = slices((X, Y))
    if parts["shuffle"] in ("first", "once"):
        data = data.shuffle(COUNT, reshuffle_each_iteration=parts["shuffle"] == "first")
    if parts["map"] == "random":
        data = data.map(inputs.noisy)
    elif parts["map"] == "Python":
        data = data.map(inputs.noisy_in_python, AUTO)
    elif parts["map"] != "none":
        data = data.map(inputs.noisy, AUTO, deterministic=parts["map"] == "parallel")
    if parts["shuffle"] == "after the map":
        data = data.shuffle(COUNT)
    data = data.batch(BATCH)
    return (data.shuffle(5) if parts["shuffle"] == "of batches" else data).prefetch(AUTO)


def from_python(parts):
    shuffle = (lambda order: None) if parts["shuffle"] == "none" else np.random.shuffle
    noise = (lambda: 0) if parts["map"] == "none" else np.random.normal
    if parts["source"] == "PyDataset":
        return Loader(shuffle=shuffle, noise=noise)

    def generator():
        yield from inputs.endless(Loader(shuffle=shuffle, noise=noise))

    return generator()


def script(c, parts):
    seed(c, parts["seeded"])
    alone = parts["chief"] if su.is_chief(c.strategy) else "nothing"
    options = {"step": parts["step"]}
    if alone == "draws":
        np.random.rand(), random.random(), tf.random.uniform([])
    if parts["source"] == "arrays":
        data = X
        options |= {"y": Y, "batch_size": BATCH, "shuffle": parts["shuffle"] != "none"}
    elif parts["source"] in ("PyDataset", "generator"):
        data = from_python(parts)
        options["steps_per_epoch"] = 5 if parts["source"] == "generator" else None
    else:
        data = pipeline(c, parts)

    def look(*_):
        if isinstance(data, tf.data.Dataset):
            list(data)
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
        options["callbacks"] = [keras.callbacks.LambdaCallback(on_epoch_end=hooks[alone])]
    return inputs.counted(c, data, **options)


def scripts(c, seeds):
    found = []
    for number in seeds:
        choose = random.Random(number).choice
        parts = {name: choose(choices) for name, choices in PARTS.items()}
        try:
            found.append((parts, script(c, parts)))
        except su.UsageError as error:
            found.append((parts, str(error)))
    return found
