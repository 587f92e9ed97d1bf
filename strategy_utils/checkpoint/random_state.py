"""Python's and NumPy's global generators, as a part of a checkpoint."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.runtime.jobs import Job


def get_state(job: Job) -> list[Any]:
    """That of each task. Every task calls it."""
    numpy_state: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    own = [tf.constant(words, tf.uint32), tf.constant(numpy_state[1], tf.uint32)]
    arrays = job.communicator.all_gather_tensors("saving", own)
    rests = job.communicator.all_gather_object("saving", [version, gauss, *numpy_state[2:]])
    return [
        [
            [rest[0], python.numpy().tolist(), rest[1]],
            ["MT19937", numpy.numpy().tolist(), *rest[2:]],
        ]
        for (python, numpy), rest in zip(arrays, rests, strict=True)
    ]


def set_state(job: Job, states: list[Any]) -> None:
    """Another number of tasks keeps the state that it has."""
    if len(states) == job.context.size:
        (version, words, gauss), numpy_state = states[job.context.rank]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(numpy_state))


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """What the block draws will be drawn again."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
