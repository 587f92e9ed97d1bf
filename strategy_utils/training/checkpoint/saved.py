"""One checkpoint, as every task sees it. Only the chief touches the files."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategy_utils.runtime.jobs import Job
from strategy_utils.training.checkpoint import files
from strategy_utils.training.checkpoint.progress import Progress
from strategy_utils.training.data.cursor import Place

_PLACE = ("seed", "passes", "position", "pauses")  # They are stored with the progress.


def stored_progress(progress: Progress, place: Place) -> dict[str, Any]:
    """The part of a checkpoint from which `Saved` reads these two."""
    numbers = {name: getattr(place, name) for name in _PLACE}
    return {"progress": {**vars(progress), **numbers}, "data": place.iterators}


class Saved:
    """The checkpoint at `path`. Every task makes each call."""

    def __init__(self, path: str, job: Job) -> None:
        self.path, self._job, self._communicator = path, job, job.communicator
        self.state = job.communicator.on_chief("resuming", lambda: self._stored.state)
        self.version = self.state["format_version"]

    @functools.cached_property
    def _stored(self) -> files.Stored:
        return files.open_checkpoint(self.path)

    def progress(self) -> Progress:
        fields = self.get("progress")
        return Progress(**{name: value for name, value in fields.items() if name not in _PLACE})

    def place(self) -> Place:
        """Where the data was. Its iterators serve only as many tasks as saved them."""
        fields, iterators = self.state["progress"], self.get("data")
        place = Place(**{name: fields[name] for name in _PLACE})
        if iterators and len(iterators) == self._job.context.size:
            return dataclasses.replace(place, iterators=iterators)
        return place

    def get(self, key: str) -> Any:
        """A part of the state, with its arrays."""

        def filled(value: Any) -> Any:
            if isinstance(value, dict) and "__array__" in value:
                return self._array(value["__array__"])
            if isinstance(value, dict):
                return {name: filled(item) for name, item in value.items()}
            return list(map(filled, value)) if isinstance(value, list) else value

        return filled(self.state.get(key))

    def pieces(self, stored: dict[str, int]) -> Iterator[tf.Tensor]:
        """The runs of rows of a variable in the state."""
        own = iter(()) if self._job.context.rank else self._stored.pieces(stored["__array__"])
        while piece := self._communicator.all_gather_tensors(
            "resuming", [*itertools.islice(own, 1)]
        )[0]:
            self._job.health.progress()
            yield piece[0]

    def _array(self, number: int) -> np.ndarray:
        array = None if self._job.context.rank else self._stored.array(number)
        return self._communicator.broadcast("resuming", array)
