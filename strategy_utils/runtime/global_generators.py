"""Keeps the global generators of NumPy, Python and PyTorch, if loaded, alike on a job's tasks.

Scripts split and shuffle their data with them, so every task starts with the chief's. They are
not seeded by that: the chief's are new in each run.
"""

import contextlib
import functools
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from strategy_utils.runtime.communicator import Communicator
from strategy_utils.runtime.jobs import Job


class GlobalGenerators:
    """Synchronises the tasks' global generators. Every task must call each method."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._mark: float | None = None
        self._are_apart = False

    def start(self) -> None:
        """Gives every task the chief's generators, except those that the script has seeded."""
        python_hashes = self._communicator.all_gather_object("seeding", hash(random.getstate()[1]))
        if len(set(python_hashes)) > 1:
            # Python keeps a spare normal value, which seeding discards. It shows a later `seed`.
            version, words, _ = random.getstate()
            random.setstate((version, words, random.Random().gauss()))
            self._take_python()
            self._mark = random.getstate()[2]
        if not any(self._communicator.all_gather_object("seeding", _is_numpy_seeded())):
            self._take_numpy()
        self._take_unseeded_torch()

    def take_chiefs(self) -> None:
        """Gives every task the chief's generators, in case one task has drawn alone."""
        if self._communicator.size == 1:
            return
        by_rank = self._communicator.all_gather_object("seeding", _hashes())
        python, numpy, torch = zip(*by_rank, strict=True)
        if None not in torch and len(set(torch)) > 1:
            self._take_torch()
        if len(set(python)) > 1:
            self._take_python()
        if len(set(numpy)) > 1:
            self._take_numpy()
        self._are_apart = False

    def set_apart(self) -> None:
        """Reseeds each worker's unseeded generators, so that input functions do not draw alike."""
        self._are_apart = True
        if self._communicator.rank == 0:
            return
        if self._mark is not None and random.getstate()[2] == self._mark:
            version, words, _ = random.Random().getstate()
            random.setstate((version, words, self._mark))
        if not _is_numpy_seeded():
            np.random.set_state(np.random.RandomState().get_state())
        if _is_torch_unseeded():
            _torch_generator().seed()

    def rejoin(self) -> None:
        """Undoes `set_apart`, after the call that read the input function."""
        if not self._are_apart or self._communicator.size == 1:
            return
        self._are_apart = False
        flags = [self._mark is not None and random.getstate()[2] == self._mark, _is_numpy_seeded()]
        marked, seeded = zip(*self._communicator.all_gather_object("seeding", flags), strict=True)
        if all(marked):
            self._take_python()
        if not any(seeded):
            self._take_numpy()
        self._take_unseeded_torch()

    def _take_unseeded_torch(self) -> None:
        if all(self._communicator.all_gather_object("seeding", _is_torch_unseeded())):
            self._take_torch()

    def _take_torch(self) -> None:
        state = self._communicator.broadcast("seeding", _torch_generator().get_state().numpy())
        _torch_generator().set_state(sys.modules["torch"].from_numpy(state))

    def _take_python(self) -> None:
        version, words, spare = self._from_chief(random.getstate())
        random.setstate((version, tuple(words), spare))

    def _take_numpy(self) -> None:
        name, key, *rest = _numpy_state()
        np.random.set_state(tuple(self._from_chief([name, key.tolist(), *rest])))

    def _from_chief(self, value: Any) -> Any:
        sent = None if self._communicator.rank else value
        return self._communicator.all_gather_object("seeding", sent)[0]


def generators_of(job: Job) -> GlobalGenerators:
    """Returns the job's `GlobalGenerators`, whose methods do nothing if it has a single task."""
    return (
        _generators_of(job.communicator)
        if job.context.size > 1
        else GlobalGenerators(job.communicator)
    )


_generators_of = functools.cache(GlobalGenerators)


def get_state() -> list[Any]:
    """Returns the state of this process's generators, as JSON."""
    (name, key, *rest), torch = _numpy_state(), _torch_generator()
    return [random.getstate(), [name, key.tolist(), *rest], torch and torch.get_state().tolist()]


def set_state(state: list[Any]) -> None:
    (version, words, spare), numpy, torch = state
    random.setstate((version, tuple(words), spare))
    np.random.set_state(tuple(numpy))
    if torch and _torch_generator():
        _torch_generator().set_state(sys.modules["torch"].from_numpy(np.array(torch, np.uint8)))


@contextlib.contextmanager
def fixed_seeds() -> Iterator[Callable[[], bool]]:
    """Seeds the generators for the block. Yields a function that tells whether it has drawn."""
    before = get_state()
    random.setstate(random.Random(1).getstate())
    np.random.set_state(np.random.RandomState(1).get_state())
    if torch := _torch_generator():
        torch.manual_seed(1)
    unused = _hashes()
    try:
        yield lambda: _hashes() != unused
    finally:
        set_state(before)


def _hashes() -> list[int | None]:
    """Returns hashes of the state of Python's, NumPy's and PyTorch's generators."""
    (_, key, *rest), torch = _numpy_state(), _torch_generator()
    numpy = zlib.crc32(key.tobytes() + repr(rest).encode())
    return [hash(random.getstate()[1]), numpy, torch and zlib.crc32(torch.get_state().numpy())]


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _is_torch_unseeded() -> bool:
    """Tells whether PyTorch has seeded itself, which takes more bits than a script's seed has."""
    torch = _torch_generator()
    return torch is not None and torch.initial_seed() >= 2**32


def _numpy_state() -> Any:
    return np.random.get_state()


def _is_numpy_seeded() -> bool:
    """Tells whether `np.random.seed` was called, which discards the generator's seed sequence."""
    return np.random.get_bit_generator().seed_seq is None  # type: ignore[attr-defined]
