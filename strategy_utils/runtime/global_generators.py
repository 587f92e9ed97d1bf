"""NumPy's and Python's global generators on the tasks of a multi-worker job.

Scripts split and shuffle their data with them, so every task starts with the chief's. They are
not seeded by that: the chief's are new in each run.
"""

import functools
import random
import zlib
from typing import Any

import numpy as np

from strategy_utils.runtime.communicator import Communicator
from strategy_utils.runtime.jobs import Job


class GlobalGenerators:
    """Every task makes each call."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._mark: float | None = None
        self._are_apart = False

    def start(self) -> None:
        """When the job begins. A generator that the script has seeded is left as it is."""
        python_hashes = self._communicator.all_gather_object("seeding", hash(random.getstate()[1]))
        if len(set(python_hashes)) > 1:
            # Python keeps a spare normal value, which seeding discards. It shows a later `seed`.
            version, words, _ = random.getstate()
            random.setstate((version, words, random.Random().gauss()))
            self._take_python()
            self._mark = random.getstate()[2]
        if not any(self._communicator.all_gather_object("seeding", _is_numpy_seeded())):
            self._take_numpy()

    def take_chiefs(self) -> None:
        """Before Python code makes batches, in case one task has drawn alone."""
        if self._communicator.size == 1:
            return
        _, key, *rest = _numpy_state()
        own = [hash(random.getstate()[1]), zlib.crc32(key.tobytes() + repr(rest).encode())]
        python, numpy = zip(*self._communicator.all_gather_object("seeding", own), strict=True)
        if len(set(python)) > 1:
            self._take_python()
        if len(set(numpy)) > 1:
            self._take_numpy()
        self._are_apart = False

    def set_apart(self) -> None:
        """For an input function, whose workers must not draw alike unless the script says so."""
        self._are_apart = True
        if self._communicator.rank == 0:
            return
        if self._mark is not None and random.getstate()[2] == self._mark:
            version, words, _ = random.Random().getstate()
            random.setstate((version, words, self._mark))
        if not _is_numpy_seeded():
            np.random.set_state(np.random.RandomState().get_state())

    def rejoin(self) -> None:
        """Undoes `set_apart`, after the call that read the input function."""
        if not self._are_apart or self._communicator.size == 1:
            return
        self._are_apart = False
        own = [self._mark is not None and random.getstate()[2] == self._mark, _is_numpy_seeded()]
        marked, seeded = zip(*self._communicator.all_gather_object("seeding", own), strict=True)
        if all(marked):
            self._take_python()
        if not any(seeded):
            self._take_numpy()

    def _take_python(self) -> None:
        version, words, spare = self._chiefs(random.getstate())
        random.setstate((version, tuple(words), spare))

    def _take_numpy(self) -> None:
        name, key, *rest = _numpy_state()
        np.random.set_state(tuple(self._chiefs([name, key.tolist(), *rest])))

    def _chiefs(self, value: Any) -> Any:
        own = None if self._communicator.rank else value
        return self._communicator.all_gather_object("seeding", own)[0]


def generators_of(job: Job) -> GlobalGenerators:
    """With a single task, their methods do nothing."""
    return (
        _generators_of(job.communicator)
        if job.context.size > 1
        else GlobalGenerators(job.communicator)
    )


_generators_of = functools.cache(GlobalGenerators)


def _numpy_state() -> Any:
    return np.random.get_state()


def _is_numpy_seeded() -> bool:
    """`np.random.seed` discards the seed sequence that the generator began with."""
    return np.random.get_bit_generator().seed_seq is None  # type: ignore[attr-defined]
