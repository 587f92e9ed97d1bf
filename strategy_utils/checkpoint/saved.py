"""Reads one checkpoint on the chief, and sends its contents to every task."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils import storage
from strategy_utils.checkpoint import files
from strategy_utils.checkpoint.progress import Progress
from strategy_utils.data import format3
from strategy_utils.data.places import Place
from strategy_utils.errors import StrategyUtilsError
from strategy_utils.runtime.jobs import Job

_PLACE = ("seed", "passes", "position", "pauses", "orders")  # They are stored with the progress.


def stored_progress(progress: Progress, place: Place) -> dict[str, Any]:
    """Returns the entry of a checkpoint's state for the progress and the place in the data."""
    numbers = {name: getattr(place, name) for name in _PLACE}
    return {"progress": {**vars(progress), **numbers}}


class DamagedCheckpoint(StrategyUtilsError):
    """Raised for damage that shows only while a large checkpoint is being restored."""

    def __init__(self, path: str, damage: str) -> None:
        super().__init__(
            f"{path} is damaged: {damage}. Part of it is in the model by now. Run the same command "
            "again to resume from the checkpoint before it."
        )
        self.path, self.damage = path, damage


@contextlib.contextmanager
def setting_damage_aside(store: files.Checkpoints) -> Iterator[None]:
    """Sets aside a checkpoint that proves damaged in the block, so that the next run skips it."""
    try:
        yield
    except DamagedCheckpoint as error:
        store.set_aside(error.path, error.damage)
        raise


class SavedCheckpoint:
    """A checkpoint that the chief reads for all tasks. Every task must call each method."""

    def __init__(self, store: files.Checkpoints, path: str, job: Job) -> None:
        self.path, self._job, self._communicator = path, job, job.communicator
        self._stored = None if job.context.rank else store.open(path)
        self.state = job.communicator.on_chief("resuming", lambda: store.open(path).state)
        self.version = self.state["format_version"]

    def close(self) -> None:
        """Frees the arrays that have been read."""
        if self._stored:
            self._stored.close()

    def progress(self) -> Progress:
        progress = Progress.from_state(self.get("progress"))
        if self._older_seeds() is None:
            return progress
        order, width = progress.order
        return dataclasses.replace(progress, order=[order[:2], width])

    def place(self) -> Place:
        """Returns the position in the data at which the checkpoint was written."""
        fields = self.state["progress"]
        place = Place(**{name: fields[name] for name in _PLACE if name in fields})
        if (seeds := self._older_seeds()) is None:
            return place
        width, size = fields["order"][1], self._job.context.size
        orders = format3.orders(seeds, place.position, self.get("data"), bool(width), size)
        return dataclasses.replace(place, orders=orders)

    def _older_seeds(self) -> list[list[int]] | None:
        """Returns a dataset's seeds if they are stored in `order`, as up to format 3."""
        match self.state["progress"].get("order"):
            case [["dataset", _, seeds], _]:
                return seeds
        return None

    def get(self, key: str) -> Any:
        """Returns one entry of the state, with its arrays read."""

        def with_arrays(value: Any) -> Any:
            if isinstance(value, dict) and "__array__" in value:
                return self._array(value["__array__"])
            if isinstance(value, dict):
                return {name: with_arrays(item) for name, item in value.items()}
            return list(map(with_arrays, value)) if isinstance(value, list) else value

        return with_arrays(self.state.get(key))

    def pieces(self, stored: dict[str, int]) -> Iterator[tf.Tensor]:
        """Yields a stored variable as consecutive blocks of rows."""
        chiefs_pieces = self._stored.pieces(stored["__array__"]) if self._stored else iter(())
        while True:
            with self._reading():
                sent = [*itertools.islice(chiefs_pieces, 1)]
            piece = self._communicator.all_gather_tensors("resuming", sent)[0]
            if not piece:
                return
            self._job.health.progress()
            yield piece[0]

    def _array(self, number: int) -> np.ndarray:
        with self._reading():
            array = self._stored.array(number) if self._stored else None
        return self._communicator.broadcast("resuming", array)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except files.DAMAGE as error:
            raise DamagedCheckpoint(self.path, storage.cause_of(error)) from None
