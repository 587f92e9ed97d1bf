"""Converts Python's and NumPy's global generators to and from a checkpoint's state."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.runtime.jobs import Job


def get_state(job: Job) -> list[Any]:
    """Returns the state of every task's generators, by rank. Every task calls it."""
    numpy_state: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    word_tensors = [tf.constant(words, tf.uint32), tf.constant(numpy_state[1], tf.uint32)]
    arrays = job.communicator.all_gather_tensors("saving", word_tensors)
    rests = job.communicator.all_gather_object("saving", [version, gauss, *numpy_state[2:]])
    return [
        [
            [rest[0], python.numpy().tolist(), rest[1]],
            ["MT19937", numpy.numpy().tolist(), *rest[2:]],
        ]
        for (python, numpy), rest in zip(arrays, rests, strict=True)
    ]


def set_state(job: Job, states: list[Any]) -> None:
    """Restores this task's generators, unless the number of tasks has changed."""
    if len(states) == job.context.size:
        (version, words, gauss), numpy_state = states[job.context.rank]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(numpy_state))


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """Restores Python's and NumPy's global generators after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
